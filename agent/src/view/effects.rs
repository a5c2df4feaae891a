//! Sums up events as programs run, files changed and read, hosts contacted and failures.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::HashSet;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::changes::{ChangeList, MovedFolders};
use super::contacts::ContactTable;
use super::describe::describe_line;
use super::text::{clip, command_line};
use crate::changes::{ChangeKind, FileChange, WorkspaceFacts, path};
use crate::event::{Event, File, Kind, Process, ProcessId, Source};
use crate::model::Operation;
use crate::model::programs::argv_without_wrapper;

/// How many distinct items of one kind are kept, and how long each may be.
const ITEMS_MAX: usize = 100_000;
const ITEM_WIDTH_MAX: usize = 4096;

const REFUSALS: [&str; 3] = ["EACCES", "EPERM", "EROFS"];
/// Programs try a change to find out what is there, and then go another way.
const ANSWERS: [&str; 8] = [
    "EEXIST",
    "EINVAL",
    "EISDIR",
    "ENOENT",
    "ENOTDIR",
    "ENOTEMPTY",
    "EOPNOTSUPP",
    "EXDEV",
];

/// Distinct strings, in order of first appearance.
#[derive(Debug, Default)]
pub struct DistinctItems {
    pub list: Vec<String>,
    seen: HashSet<u64>,
}

#[derive(Debug, Default)]
pub struct Effects {
    pub ran: DistinctItems,
    /// These two are empty until [`Effects::set_changes`].
    pub changes: Vec<FileChange>,
    pub change_list: ChangeList,
    /// Reading one of its own new files is not worth a line.
    created: DistinctItems,
    pub read: DistinctItems,
    pub contacts: ContactTable,
    /// Attempts that permissions, a policy or a proxy did not allow.
    pub refused: DistinctItems,
    /// Attempts that went wrong for another reason.
    pub failed: DistinctItems,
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
            _ if event.error.is_some() => self.add_error(event),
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

    fn add_error(&mut self, event: &Event) {
        let error = event.error.as_deref().unwrap_or_default();
        // A file that cannot be opened is a failure, except that git finds out so which folders it lacks.
        let path = Operation::of(event).changed_path();
        let is_change = path.is_some_and(|it| {
            event.kind != Kind::FileOpen || error == "EEXIST" || it.contains("/objects/")
        });
        if REFUSALS.contains(&error) {
            self.truncated |= self.refused.add(&describe_line(event));
        } else if !is_change || !ANSWERS.contains(&error) {
            self.truncated |= self.failed.add(&describe_line(event));
        }
    }

    fn add_file(&mut self, kind: Kind, file: &File) {
        if file.created || kind == Kind::FileMkdir {
            self.created.add(&file.path);
        } else if matches!(Operation::on_file(kind, file), Operation::Read(_))
            && !self.created.has(&file.path)
        {
            self.truncated |= self.read.add(&file.path);
        }
    }

    pub fn set_changes(&mut self, changes: Vec<FileChange>, facts: &WorkspaceFacts) {
        self.change_list = ChangeList::new(&changes, facts, false);
        self.changes = changes;
        // Most calls change one file or two, and a list starts with room for four.
        self.changes.shrink_to_fit();
        self.change_list.own.shrink_to_fit();
        self.change_list.outside.shrink_to_fit();
    }

    /// Called for every exit, even one that is attributed to another call.
    pub fn record_exit(&mut self, process: ProcessId) {
        self.running.remove(&process);
        // An emptied map keeps its first node.
        if self.running.is_empty() {
            self.running.clear();
        }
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

    /// As people read it, with short names and with the less important changes folded.
    pub fn by_label(&self) -> Vec<(&'static str, Vec<String>)> {
        let mut lists = vec![("ran", self.ran.list.clone())];
        lists.extend(self.change_list.by_label());
        lists.extend(self.other_lists());
        lists
    }

    fn other_lists(&self) -> [(&'static str, Vec<String>); 6] {
        [
            ("read", self.read.list.clone()),
            ("contacted", self.contacts.contacted()),
            ("through", self.contacts.routes()),
            ("refused", self.refused.list.clone()),
            ("failed", self.failed.list.clone()),
            ("running", self.running.values().cloned().collect()),
        ]
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.by_label().iter().all(|(_, items)| items.is_empty())
    }

    fn changed_paths(&self, is_wanted: impl Fn(&FileChange) -> bool) -> Vec<String> {
        self.changes
            .iter()
            .filter(|it| is_wanted(it))
            .map(|it| path::display(&it.path))
            .collect()
    }
}

fn is_noise(event: &Event) -> bool {
    matches!(event.kind, Kind::Gap | Kind::NetClose)
        || event.file.as_ref().is_some_and(|file| file.wrapper)
}

/// In JSON, `wrote` also includes `created` and `changed`. A file that was itself renamed is also
/// in `deleted` by its old name, and in `wrote` by its new one. One that moved with its folder is
/// only in `renamed`.
impl Serialize for Effects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let moved = MovedFolders::new(&self.changes);
        let is_plain_move = |it: &FileChange| !it.is_edited && moved.that_took(it).is_some();
        let mut deleted = self.changed_paths(|it| it.kind == ChangeKind::Deleted);
        let mut renamed = Vec::new();
        for change in &self.changes {
            let Some(from) = change.from.as_deref().map(path::display) else {
                continue;
            };
            if !change.is_folder && moved.that_took(change).is_none() {
                deleted.push(from.clone());
            }
            renamed.push(serde_json::json!({"from": from, "to": path::display(&change.path)}));
        }
        deleted.sort();
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("ran", &self.ran.list)?;
        map.serialize_entry(
            "created",
            &self.changed_paths(|it| it.kind == ChangeKind::Created && !it.is_uncertain),
        )?;
        map.serialize_entry(
            "changed",
            &self.changed_paths(|it| it.kind == ChangeKind::Modified),
        )?;
        map.serialize_entry(
            "wrote",
            &self.changed_paths(|it| it.kind != ChangeKind::Deleted && !is_plain_move(it)),
        )?;
        map.serialize_entry("deleted", &deleted)?;
        map.serialize_entry("renamed", &renamed)?;
        for (label, items) in self.other_lists() {
            map.serialize_entry(label, &items)?;
        }
        if self.truncated {
            map.serialize_entry("truncated", &true)?;
        }
        map.end()
    }
}
