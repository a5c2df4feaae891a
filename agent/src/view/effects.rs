//! Sums up events as programs run, files changed and read, hosts contacted and failures.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::HashSet;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::changes::{ChangeKind, FileChanges};
use super::contacts::ContactTable;
use super::describe::describe_line;
use super::text::{clip, command_line};
use crate::event::{Event, File, Kind, Process, ProcessId, Source};
use crate::model::Operation;
use crate::model::programs::argv_without_wrapper;

/// How many distinct items of one kind are kept, and how long each may be.
const ITEMS_MAX: usize = 100_000;
const ITEM_WIDTH_MAX: usize = 4096;

/// Distinct strings, in order of first appearance.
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
    pub contacts: ContactTable,
    /// Attempts that failed.
    pub refused: DistinctItems,
    /// The programs that have not been seen to end.
    running: BTreeMap<ProcessId, String>,
    /// A list was cut at its limit.
    pub truncated: bool,
}

impl DistinctItems {
    /// Returns true if the list is full, and so the item was dropped.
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
    /// The wrappers that an agent puts around a command, and their files, are left out.
    pub fn add(&mut self, event: &Event) {
        let net = event.detail().net.as_ref();
        if !event.routine {
            self.contacts.add(event);
            self.truncated |= self.contacts.is_full;
        }
        if event.is_denial() {
            let line = match (event.kind, net) {
                (Kind::NetDestination, Some(net)) => net.endpoint(),
                _ => describe_line(event),
            };
            self.truncated |= self.refused.add(&line);
            return;
        }
        // Files and programs that only a log reports were not observed.
        let is_observed = event.source == Source::Kernel || event.kind == Kind::ProcessLeave;
        let Some(process) = event.process.as_deref() else {
            return;
        };
        if !is_observed || is_noise(event) || net.is_some_and(|net| net.relayed) {
            return;
        }
        match (event.kind, &event.file) {
            _ if event.error.is_some() => self.truncated |= self.refused.add(&describe_line(event)),
            (Kind::ProcessExec, ..) => self.add_exec(process),
            // A subshell has had no exec, so it is not listed yet.
            (Kind::ProcessLeave, ..) => {
                let line = format!("{} {}", process.pid, process.name().unwrap_or("?"));
                self.running.entry(process.id).or_insert(line);
            }
            (kind, Some(file)) => self.add_file(kind, file),
            _ => {}
        }
    }

    fn add_file(&mut self, kind: Kind, file: &File) {
        if let Operation::Read(_) = Operation::on_file(kind, file) {
            if !self.changes.has_created(&file.path) {
                self.truncated |= self.read.add(&file.path);
            }
        } else if self.changes.len() < ITEMS_MAX {
            self.changes.add(kind, file, |path| self.read.has(path));
        } else {
            self.truncated = true;
        }
    }

    /// Called for every exit, even one that is attributed to another call.
    pub fn record_exit(&mut self, process: ProcessId) {
        self.running.remove(&process);
    }

    fn add_exec(&mut self, process: &Process) {
        let Some(argv) = process.argv.as_deref() else {
            return;
        };
        let Some(unwrapped) = argv_without_wrapper(process) else {
            return;
        };
        // What the command itself starts is shown whole, even if it looks like a wrapper.
        let mut lineage = process.parent.into_iter().chain([process.id]);
        let is_within_command = lineage.any(|id| self.running.contains_key(&id));
        let shown = if is_within_command { argv } else { &unwrapped };
        let line = clip(&command_line(shown), ITEM_WIDTH_MAX);
        self.running
            .insert(process.id, format!("{} {line}", process.pid));
        self.truncated |= self.ran.add(&line);
    }

    pub fn by_label(&self) -> [(&'static str, Vec<String>); 10] {
        let files = |change: ChangeKind| self.changes.paths_with(&[change]);
        [
            ("ran", self.ran.list.clone()),
            ("created", files(ChangeKind::Created)),
            ("changed", files(ChangeKind::Changed)),
            ("wrote", files(ChangeKind::Placed)),
            ("deleted", files(ChangeKind::Deleted)),
            ("read", self.read.list.clone()),
            ("contacted", self.contacts.contacted()),
            ("through", self.contacts.routes()),
            ("refused", self.refused.list.clone()),
            ("running", self.running.values().cloned().collect()),
        ]
    }

    pub fn is_empty(&self) -> bool {
        self.by_label().iter().all(|(_, items)| items.is_empty())
    }
}

fn is_noise(event: &Event) -> bool {
    match (event.kind, event.error.as_deref()) {
        (Kind::Gap | Kind::NetClose, _) => true,
        // Some programs create a path by trying the deepest folder first.
        (Kind::FileMkdir, Some("ENOENT")) => true,
        // `mv` first tries a rename that does not replace.
        (Kind::FileRename, Some("EEXIST")) => true,
        _ => event.file.as_ref().is_some_and(|file| file.wrapper),
    }
}

/// In JSON, `wrote` also includes `created` and `changed`.
impl Serialize for Effects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (label, mut items) in self.by_label() {
            if label == "wrote" {
                let written = [ChangeKind::Created, ChangeKind::Changed, ChangeKind::Placed];
                items = self.changes.paths_with(&written);
            }
            map.serialize_entry(label, &items)?;
        }
        if self.truncated {
            map.serialize_entry("truncated", &true)?;
        }
        map.end()
    }
}
