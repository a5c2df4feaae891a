//! Tests of `sandtrail daemon`.

mod access;
mod containers;
mod discovery;
mod lifecycle;
mod limits;

pub use limits::many_paths;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [
        discovery::tests(),
        lifecycle::tests(),
        limits::tests(),
        access::tests(),
        containers::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
