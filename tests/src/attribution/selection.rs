//! The words after `cargo xtask bench attribution --`, which `xtask/src/main.rs` describes.

use super::setup::AgentSetup;

const OPTIONS: [&str; 3] = ["short", "no-job", "keep"];

pub struct SetupSelection {
    /// A set-up is chosen if it fits all the words of any one list.
    alternatives: Vec<Vec<String>>,
    pub is_short: bool,
    pub has_job: bool,
    pub keeps_files: bool,
}

impl SetupSelection {
    pub fn new(arguments: impl Iterator<Item = String>) -> SetupSelection {
        let line = Vec::from_iter(arguments).join(" ");
        let has = |option: &str| line.split([' ', ',']).any(|word| word == option);
        let words = |alternative: &str| {
            let words = alternative.split_whitespace();
            words
                .filter(|word| !OPTIONS.contains(word))
                .map(str::to_owned)
                .collect()
        };
        SetupSelection {
            alternatives: line.split(',').map(words).collect(),
            is_short: has("short"),
            has_job: !has("no-job"),
            keeps_files: has("keep"),
        }
    }

    pub fn includes(&self, setup: AgentSetup) -> bool {
        let fits = |word: &String| match word.strip_prefix('-') {
            Some(unwanted) => !setup.has(unwanted),
            None => setup.has(word),
        };
        self.alternatives.iter().any(|words| words.iter().all(fits))
    }
}
