//! What a workload usually does, as a short file that a person can review.

mod item;
mod learn;
mod meter;
mod names;

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::HashSet;
use globset::GlobSet;
use serde::{Deserialize, Serialize};

pub use self::item::{Item, Observer, Sort, is_excused};
pub use self::learn::Learner;
pub use self::meter::{Meter, Rate};
use super::{patterns, rules};

const HEADING: &str = "\
# What this workload usually does; `sandtrail diff` shows whatever else a run did. Review it, and edit it as you like.
# ./ is where the sandbox started, and ~/ a home folder. ? is a letter, * part of a name, and ** all beneath a folder.
# What may be written may be read. No wildcard covers a credential or a start-up file.
";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Baseline {
    pub version: i64,
    pub programs: Vec<String>,
    pub hosts: Vec<String>,
    pub writes: Vec<String>,
    pub reads: Vec<String>,
    /// The most within ten seconds.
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

/// A baseline, ready to be asked.
pub struct Known {
    programs: GlobSet,
    hosts: GlobSet,
    /// The hosts without their ports.
    names: GlobSet,
    writes: GlobSet,
    reads: GlobSet,
    spelled_out: HashSet<(bool, String)>,
    rates: BTreeMap<Rate, u64>,
}

impl Known {
    pub fn new(baseline: &Baseline) -> Result<Known> {
        // `folder/**` covers the folder too.
        let paths = |globs: &mut dyn Iterator<Item = &String>| {
            patterns::compile(
                globs
                    .flat_map(|glob| [Some(&**glob), glob.strip_suffix("/**")])
                    .flatten(),
                true,
            )
        };
        let Baseline {
            programs,
            hosts,
            writes,
            reads,
            rates,
            ..
        } = baseline;
        let readable = reads.iter().chain(writes).map(|glob| (false, glob.clone()));
        Ok(Known {
            programs: paths(&mut programs.iter())?,
            hosts: patterns::compile(hosts, false)?,
            names: patterns::compile(hosts.iter().map(|host| item::without_port(host)), false)?,
            writes: paths(&mut writes.iter())?,
            reads: paths(&mut reads.iter().chain(writes))?,
            spelled_out: readable
                .chain(writes.iter().map(|glob| (true, glob.clone())))
                .collect(),
            rates: rates.clone(),
        })
    }

    pub fn has(&self, Item { sort, text }: &Item) -> bool {
        let is_write = *sort == Sort::Write;
        match sort {
            Sort::Read | Sort::Write if rules::is_sensitive(text, is_write) => {
                self.spelled_out
                    .contains(&(is_write, names::generalise(text)))
                    || self.spelled_out.contains(&(is_write, text.clone()))
            }
            Sort::Program => self.programs.is_match(text),
            Sort::Read => self.reads.is_match(text),
            Sort::Write => self.writes.is_match(text),
            Sort::Host => self.hosts.is_match(text),
            Sort::Name => self.names.is_match(text),
        }
    }

    pub fn usual(&self, rate: Rate) -> Option<u64> {
        self.rates.get(&rate).copied()
    }
}
