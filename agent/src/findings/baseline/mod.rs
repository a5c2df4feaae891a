//! Baselines: what a workload usually does, as a short file that a person can review.

mod item;
mod learn;
mod meter;
mod names;

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::HashSet;
use globset::GlobSet;
use serde::{Deserialize, Serialize};

pub use self::item::{BaselineItem, ItemExtractor, ItemKind, is_ignored_housekeeping};
pub use self::learn::{BaselineLearner, ENTRIES_LISTED_MAX};
pub use self::meter::{Rate, RateMeter};
pub use self::names::is_temporary_name;
use super::patterns;

const HEADING: &str = "\
# What this workload usually does; `sandtrail diff` shows whatever else a run did. Review it, and edit it as you like.
# ./ is where the sandbox started, and ~/ a home folder. ? is a letter, * part of a name, and ** all beneath a folder.
# What may be written may be read. No wildcard covers a credential or a start-up file.
";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Baseline {
    pub version: i64,
    /// Whether `hosts` has the names that direct connections gave their servers. An older baseline
    /// has only their addresses, and the same workload must still match it.
    pub server_names: bool,
    pub programs: Vec<String>,
    pub hosts: Vec<String>,
    /// Hosts that may be asked for, as long as a proxy denies them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<String>,
    pub writes: Vec<String>,
    pub reads: Vec<String>,
    /// The highest count of each within ten seconds.
    pub rates: BTreeMap<Rate, u64>,
}

impl Baseline {
    pub const VERSION: i64 = 1;

    pub fn to_text(&self) -> Result<String> {
        let text = toml::to_string_pretty(self)?
            .replace("\n[rates]", "\n# The most within ten seconds.\n[rates]");
        Ok(HEADING.to_owned() + &text)
    }
}

/// A baseline with its globs compiled.
pub struct BaselineMatcher {
    programs: GlobSet,
    hosts: GlobSet,
    denied: GlobSet,
    /// The hosts without their ports.
    names: GlobSet,
    writes: GlobSet,
    reads: GlobSet,
    /// The entries as written. A sensitive path must equal one; no wildcard covers it.
    exact_entries: HashSet<(ItemKind, String)>,
    rates: BTreeMap<Rate, u64>,
    has_server_names: bool,
}

impl BaselineMatcher {
    pub fn new(baseline: &Baseline) -> Result<BaselineMatcher> {
        let Baseline {
            programs,
            hosts,
            writes,
            reads,
            rates,
            ..
        } = baseline;
        let mut exact_entries = HashSet::default();
        for glob in reads.iter().chain(writes) {
            exact_entries.insert((ItemKind::Read, glob.clone()));
        }
        for glob in writes {
            exact_entries.insert((ItemKind::Write, glob.clone()));
        }
        Ok(BaselineMatcher {
            programs: compile_paths(programs)?,
            hosts: patterns::compile(hosts, false)?,
            denied: patterns::compile(hosts.iter().chain(&baseline.denied), false)?,
            names: patterns::compile(hosts.iter().map(|host| item::without_port(host)), false)?,
            writes: compile_paths(writes)?,
            reads: compile_paths(reads.iter().chain(writes))?,
            exact_entries,
            rates: rates.clone(),
            has_server_names: baseline.server_names,
        })
    }

    /// Extracts the kinds of item that this baseline can list.
    pub fn extractor(&self) -> ItemExtractor {
        let mut extractor = ItemExtractor::default();
        extractor.skips_server_names = !self.has_server_names;
        extractor
    }

    pub fn contains(
        &self,
        BaselineItem {
            kind,
            text,
            is_sensitive,
        }: &BaselineItem,
    ) -> bool {
        match kind {
            _ if *is_sensitive => {
                self.exact_entries
                    .contains(&(*kind, names::generalise(text)))
                    || self.exact_entries.contains(&(*kind, text.clone()))
            }
            ItemKind::Program => self.programs.is_match(text),
            ItemKind::Read => self.reads.is_match(text),
            ItemKind::Write => self.writes.is_match(text),
            ItemKind::Host => self.hosts.is_match(text),
            ItemKind::Denied => self.denied.is_match(text),
            ItemKind::Name => self.names.is_match(text),
        }
    }

    pub fn usual_rate(&self, rate: Rate) -> Option<u64> {
        self.rates.get(&rate).copied()
    }
}

fn compile_paths<'a>(globs: impl IntoIterator<Item = &'a String>) -> Result<GlobSet> {
    let mut all = Vec::new();
    for glob in globs {
        all.push(glob.as_str());
        // `folder/**` covers the folder itself too.
        all.extend(glob.strip_suffix("/**"));
    }
    patterns::compile(all, true)
}
