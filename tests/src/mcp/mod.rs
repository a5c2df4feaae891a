//! The MCP tap.

mod causes;
mod tap;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [causes::tests(), tap::tests()]
        .into_iter()
        .flatten()
        .collect()
}
