//! Keys, through which calls and processes find each other without a search of the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use crate::event::{ProcessId, Time};

/// How many keys of processes are kept for calls that are reported late.
const INDEX_MAX: usize = 512 * 1024;

/// The hash of something that a call and a process can have in common, such as a command or an id.
/// Only the hash is kept, because a command can be large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(u64);

impl Digest {
    pub fn of(value: impl Hash) -> Digest {
        // Seeded afresh by each collector, so that a sandbox cannot make two commands collide.
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Digest(HASHER.hash_one(value))
    }
}

/// A digest, with the matcher that made it. Keys of different matchers never match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MatchKey {
    /// The matcher's position in the list of matchers. The strongest has 0.
    pub rank: usize,
    pub digest: Digest,
}

type Position = (Time, ProcessId);

/// The forks and execs that had each key, by time.
#[derive(Default)]
pub struct KeyIndex {
    entries: BTreeSet<(MatchKey, Position)>,
    /// The look-ups that are under way, each with how far it has got.
    lookups: BTreeMap<MatchKey, Position>,
}

impl KeyIndex {
    /// Returns `false` if there is no room for them.
    #[must_use]
    pub fn insert(&mut self, keys: &[MatchKey], time: Time, process: ProcessId) -> bool {
        if self.entries.len() + keys.len() > INDEX_MAX {
            return false;
        }
        self.entries
            .extend(keys.iter().map(|key| (*key, (time, process))));
        true
    }

    pub fn remove(&mut self, keys: &[MatchKey], time: Time, process: ProcessId) {
        for key in keys {
            self.entries.remove(&(*key, (time, process)));
        }
    }

    /// Has [`KeyIndex::next_found`] return the processes that have had `key` from `since` on.
    pub fn look_up(&mut self, key: MatchKey, since: Time) {
        let start = (since, ProcessId::default());
        if self.positions(key, start).next().is_some() {
            let position = self.lookups.entry(key).or_insert(start);
            *position = start.min(*position);
        }
    }

    pub fn is_looking_up(&self) -> bool {
        !self.lookups.is_empty()
    }

    pub fn next_found(&mut self) -> Option<ProcessId> {
        loop {
            let (key, start) = self.lookups.pop_first()?;
            let mut positions = self.positions(key, start);
            let (found, next) = (positions.next(), positions.next());
            drop(positions);
            if let Some(next) = next {
                self.lookups.insert(key, next);
            }
            if let Some((_, process)) = found {
                return Some(process);
            }
        }
    }

    fn positions(&self, key: MatchKey, start: Position) -> impl Iterator<Item = Position> {
        let from_start = self.entries.range((key, start)..);
        from_start
            .take_while(move |(other, _)| *other == key)
            .map(|(_, position)| *position)
    }
}
