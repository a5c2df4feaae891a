//! A search program such as `rg` was given a call's `pattern`.

use std::sync::Arc;

use super::{ExecContext, ExecRule, Matcher};
use crate::agents::Profiles;
use crate::correlate::arguments::CallReport;
use crate::correlate::calls::CallWindow;
use crate::correlate::keys::Digest;
use crate::event::Evidence;
use crate::model::programs;

/// How many arguments of a search program are looked at.
const WORDS_MAX: usize = 128;

struct PatternMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    PatternMatcher
}

impl Matcher for PatternMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Pattern
    }

    fn call_keys(&mut self, _: &Arc<CallWindow>, report: &CallReport) -> Vec<Digest> {
        let pattern = report
            .tool
            .arguments
            .as_ref()
            .and_then(|it| it.get("pattern")?.as_str());
        Vec::from_iter(pattern.map(Digest::of))
    }

    fn exec_keys(&self, exec: &ExecContext) -> Vec<Digest> {
        if !programs::is_search(exec.argv) {
            return Vec::new();
        }
        let words = exec.argv.iter().skip(1).take(WORDS_MAX);
        // A lone dot is where it searches.
        let words = words.filter(|word| *word != ".");
        words
            .map(|word| Digest::of(word.strip_prefix("--glob=").unwrap_or(word)))
            .collect()
    }

    /// An agent starts a search program directly. Under a shell, it is a part of some command.
    fn exec_rule(&self) -> ExecRule {
        ExecRule::WithoutWrappers
    }
}
