//! Tests of the scoring itself.

use super::score::{AttributionScore, Ratio};
use super::setup::AgentSetup;
use crate::harness::Fixture;

tests! {
    a_measure_without_samples_fails_unless_it_is_optional,
}

const EMPTY: Ratio = Ratio {
    hits: 0,
    samples: 0,
};
const ALL: Ratio = Ratio {
    hits: 9,
    samples: 9,
};
const NONE: Ratio = Ratio {
    hits: 0,
    samples: 9,
};

/// Whether a perfect score still meets the targets of a set-up after a change.
fn passes(setup: &'static str, change: fn(&mut AttributionScore)) -> bool {
    let mut score = AttributionScore {
        exact: ALL,
        inferred: ALL,
        ambiguous: ALL,
        effects: ALL,
        credited: NONE,
        ..AttributionScore::default()
    };
    change(&mut score);
    score.meets_targets(AgentSetup(setup))
}

fn a_measure_without_samples_fails_unless_it_is_optional(_: &Fixture) {
    assert!(passes("claude", |_| {}));
    assert!(!passes("claude", |score| score.exact = EMPTY));
    assert!(!passes("claude", |score| score.inferred = EMPTY));
    assert!(!passes("claude", |score| score.ambiguous = EMPTY));
    assert!(!passes("claude", |score| score.effects = EMPTY));
    assert!(!passes("claude", |score| score.credited = EMPTY));

    assert!(passes("codex", |score| score.ambiguous = EMPTY));
    assert!(!passes("codex", |score| score.ambiguous = NONE));
    assert!(!passes("codex", |score| score.inferred = EMPTY));

    assert!(passes("mini proxy", |score| score.inferred = EMPTY));
    assert!(!passes("mini proxy", |score| score.inferred = NONE));
    assert!(!passes("mini proxy", |score| score.ambiguous = EMPTY));
}
