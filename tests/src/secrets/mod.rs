//! What is masked, what must not be, and what an operator can leave out.

mod bodies;
mod calls;
mod tokens;

use crate::harness::Fixture;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [tokens::tests(), calls::tests(), bodies::tests()]
        .into_iter()
        .flatten()
        .collect()
}

pub fn scorecard(fixture: &Fixture) {
    tokens::scorecard(fixture);
    calls::scorecard();
}
