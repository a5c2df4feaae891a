//! The regular expressions of a profile. `build.rs` compiles this file too.

use std::ops::Range;
use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use serde::{Deserialize, Serialize};

/// How large one list of patterns may be once it is compiled.
const COMPILED_BYTES_MAX: usize = 256 << 10;
const PATTERNS_MAX: usize = 64;

/// A list of patterns, any of which may match. It is compiled when it is first used, so that a run
/// pays only for the agents that it meets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "WrittenPatterns", into = "WrittenPatterns")]
pub struct PatternSet {
    patterns: Vec<String>,
    compiled: OnceLock<Regex>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "give a pattern in quotes, or a list of them")]
enum WrittenPatterns {
    One(String),
    Many(Vec<String>),
}

impl From<WrittenPatterns> for PatternSet {
    fn from(written: WrittenPatterns) -> PatternSet {
        let patterns = match written {
            WrittenPatterns::One(pattern) => vec![pattern],
            WrittenPatterns::Many(patterns) => patterns,
        };
        PatternSet {
            patterns,
            compiled: OnceLock::new(),
        }
    }
}

impl From<PatternSet> for WrittenPatterns {
    fn from(set: PatternSet) -> WrittenPatterns {
        WrittenPatterns::Many(set.patterns)
    }
}

impl PatternSet {
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub fn is_match(&self, text: &str) -> bool {
        !self.is_empty() && self.regex().is_match(text.as_bytes())
    }

    /// The bytes of the first match.
    pub fn find(&self, text: &str) -> Option<Range<usize>> {
        if self.is_empty() {
            return None;
        }
        Some(self.regex().find(text.as_bytes())?.range())
    }

    pub fn validate(&self) -> Result<(), String> {
        if self.patterns.len() > PATTERNS_MAX {
            return Err(format!(
                "there are more than {PATTERNS_MAX} patterns; join some with |"
            ));
        }
        for pattern in &self.patterns {
            let regex = compile(pattern).map_err(|reason| format!("'{pattern}' {reason}"))?;
            if regex.is_match(b"") {
                return Err(format!(
                    "'{pattern}' matches the empty text; make it narrower"
                ));
            }
        }
        compile(&self.joined()).map_err(|reason| format!("the whole list {reason}"))?;
        Ok(())
    }

    fn regex(&self) -> &Regex {
        self.compiled.get_or_init(|| {
            compile(&self.joined()).expect("a profile is validated before it is used")
        })
    }

    fn joined(&self) -> String {
        let groups: Vec<_> = self
            .patterns
            .iter()
            .map(|pattern| format!("(?:{pattern})"))
            .collect();
        groups.join("|")
    }
}

/// Rules out, in one search, nearly every text that none of several lists matches.
#[derive(Debug)]
pub struct PatternPrefilter {
    lists: Vec<String>,
    /// `None` if the lists are too large to be searched together.
    compiled: OnceLock<Option<RegexSet>>,
}

impl PatternPrefilter {
    pub fn new<'a>(sets: impl Iterator<Item = &'a PatternSet>) -> PatternPrefilter {
        let sets = sets.filter(|set| !set.is_empty());
        PatternPrefilter {
            lists: sets.map(PatternSet::joined).collect(),
            compiled: OnceLock::new(),
        }
    }

    pub fn may_match(&self, text: &str) -> bool {
        let compile = || {
            let mut builder = RegexSetBuilder::new(&self.lists);
            builder
                .unicode(false)
                .size_limit(COMPILED_BYTES_MAX)
                .build()
                .ok()
        };
        let compiled = self.compiled.get_or_init(compile).as_ref();
        compiled.is_none_or(|set| set.is_match(text.as_bytes()))
    }
}

fn compile(pattern: &str) -> Result<Regex, String> {
    // Unicode's classes are large, and slow to build.
    let built = RegexBuilder::new(pattern)
        .unicode(false)
        .size_limit(COMPILED_BYTES_MAX)
        .build();
    built.map_err(|error| {
        // The lines before the last only repeat the pattern.
        let message = error.to_string();
        let reason = message.lines().last().unwrap_or_default();
        format!(
            "is not a valid regular expression: {}",
            reason.trim_start_matches("error: ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_that_are_too_large_together_rule_nothing_out() {
        let set = PatternSet::from(WrittenPatterns::One("a[a-z]{2000}".into()));
        set.validate().unwrap();
        assert!(!PatternPrefilter::new([&set].into_iter()).may_match("b"));
        assert!(PatternPrefilter::new([&set; 16].into_iter()).may_match("b"));
    }
}
