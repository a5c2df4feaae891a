//! What a number of events add up to.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::HashSet;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::changes::{ChangeKind, FileChanges};
use super::describe::sentence;
use super::text::{clip, command_line};
use crate::correlate::profiles;
use crate::event::{Access, Event, Kind, Process, ProcessId, Source};

/// How many distinct things of one sort are kept, and how long each may be.
const ITEMS_MAX: usize = 100_000;
const ITEM_WIDTH_MAX: usize = 4096;

/// Distinct things, in the order in which they first came.
#[derive(Debug, Default)]
pub struct DistinctItems {
    pub list: Vec<String>,
    seen: HashSet<u64>,
}

#[derive(Debug, Default)]
pub struct Effects {
    pub ran: DistinctItems,
    pub changes: FileChanges,
    pub read: DistinctItems,
    pub contacted: DistinctItems,
    /// Attempts that failed.
    pub refused: DistinctItems,
    /// The programs that have not been seen to end.
    running: BTreeMap<ProcessId, String>,
    /// A list was cut at its limit.
    pub truncated: bool,
}

impl DistinctItems {
    /// Returns whether it had to be left out.
    fn add(&mut self, item: &str) -> bool {
        let is_full = self.list.len() >= ITEMS_MAX;
        if !is_full && self.seen.insert(self.seen.hasher().hash_one(item)) {
            self.list.push(if item.len() > ITEM_WIDTH_MAX {
                clip(item, ITEM_WIDTH_MAX)
            } else {
                item.to_owned()
            });
        }
        is_full
    }

    fn has(&self, item: &str) -> bool {
        self.seen.contains(&self.seen.hasher().hash_one(item))
    }
}

impl Effects {
    /// The wrappers that an agent puts round a command, and their files, are left out.
    pub fn add(&mut self, event: &Event) {
        // What a log says of files and programs was not observed.
        let observed = event
            .process
            .as_deref()
            .filter(|_| event.source == Source::Kernel || event.kind == Kind::ProcessLeave);
        let is_scaffolding = |path: &str| {
            profiles::is_scaffolding(observed.and_then(Process::name).unwrap_or_default(), path)
        };
        self.truncated |= match (event.kind, observed, &event.file, &event.detail().net) {
            _ if event.is_denial() => self.refused.add(&sentence(event)),
            (_, None, ..) | (Kind::Gap | Kind::NetClose, ..) => false,
            (_, _, Some(file), _) if is_scaffolding(file.to.as_ref().unwrap_or(&file.path)) => {
                false
            }
            // Making a path from its end up fails on the way.
            (Kind::FileMkdir, ..) if event.error.as_deref() == Some("ENOENT") => false,
            // `mv` first tries not to replace.
            (Kind::FileRename, ..) if event.error.as_deref() == Some("EEXIST") => false,
            _ if event.error.is_some() => self.refused.add(&sentence(event)),
            (Kind::ProcessExec, Some(process), ..) => self.run(process),
            // A subshell has had no exec.
            (Kind::ProcessLeave, Some(process), ..) => {
                self.running.entry(process.id).or_insert_with(|| {
                    format!("{} {}", process.pid, process.name().unwrap_or("?"))
                });
                false
            }
            (Kind::NetConnect, _, _, Some(net)) => self.contacted.add(&net.endpoint()),
            (_, _, Some(file), _) if file.access == Some(Access::Read) && !file.created => {
                !self.changes.has_created(&file.path) && self.read.add(&file.path)
            }
            (kind, _, Some(file), _) if self.changes.len() < ITEMS_MAX => {
                self.changes.add(kind, file, |path| self.read.has(path));
                false
            }
            (_, _, file, _) => file.is_some(),
        };
    }

    /// Whoever the exit is credited to.
    pub fn record_exit(&mut self, process: ProcessId) {
        self.running.remove(&process);
    }

    fn run(&mut self, process: &Process) -> bool {
        let Some(argv) = process.argv.as_deref().and_then(profiles::without_wrapper) else {
            return false;
        };
        // What the command itself starts is shown as it is, however much it looks like a wrapper.
        let is_within = process
            .parent
            .into_iter()
            .chain([process.id])
            .any(|id| self.running.contains_key(&id));
        let line = clip(
            &command_line(process.argv.as_ref().filter(|_| is_within).unwrap_or(&argv)),
            ITEM_WIDTH_MAX,
        );
        self.running
            .insert(process.id, format!("{} {line}", process.pid));
        self.ran.add(&line)
    }

    pub fn by_label(&self) -> [(&'static str, Vec<String>); 9] {
        let files = |change: ChangeKind| self.changes.paths_with(&[change]);
        [
            ("ran", self.ran.list.clone()),
            ("created", files(ChangeKind::Created)),
            ("changed", files(ChangeKind::Changed)),
            ("wrote", files(ChangeKind::Placed)),
            ("deleted", files(ChangeKind::Deleted)),
            ("read", self.read.list.clone()),
            ("contacted", self.contacted.list.clone()),
            ("refused", self.refused.list.clone()),
            ("running", self.running.values().cloned().collect()),
        ]
    }

    pub fn is_empty(&self) -> bool {
        self.by_label().iter().all(|(_, items)| items.is_empty())
    }
}

/// For programs, `wrote` takes in `created` and `changed` too.
impl Serialize for Effects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (label, items) in self.by_label() {
            let written = (label == "wrote").then(|| {
                self.changes.paths_with(&[
                    ChangeKind::Created,
                    ChangeKind::Changed,
                    ChangeKind::Placed,
                ])
            });
            map.serialize_entry(label, &written.unwrap_or(items))?;
        }
        if self.truncated {
            map.serialize_entry("truncated", &true)?;
        }
        map.end()
    }
}
