//! Tests of the net change, from events alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;

use super::fold::{FoldFinder, FoldKind};
use super::*;
use crate::event::{Access, Entry, Event, File, Kind, Source, Time};

/// Steps such as `create a, rename a b`, with paths beneath `/w`.
fn collect(steps: &str) -> ChangeCollector {
    let facts = WorkspaceFacts {
        root: Some(b"/w"[..].into()),
        ..WorkspaceFacts::default()
    };
    let mut collector = ChangeCollector::for_run(facts);
    for (step, seq) in steps.split(", ").filter(|it| !it.is_empty()).zip(1..) {
        let words: Vec<_> = step.split(' ').collect();
        let absolute = |word: &str| {
            Arc::from(if word.starts_with('/') {
                word.to_owned()
            } else {
                format!("/w/{word}")
            })
        };
        let kind = match words[0] {
            "create" | "write" | "read" => Kind::FileOpen,
            "mkdir" => Kind::FileMkdir,
            "delete" | "rmdir" => Kind::FileDelete,
            "link" => Kind::FileLink,
            _ => Kind::FileRename,
        };
        let mut event = Event::new(Time(seq as i64), kind, Source::Kernel);
        event.file = Some(File {
            path: absolute(words[1]),
            to: words.get(2).map(|to| absolute(to)),
            access: (words[0] == "read").then_some(Access::Read),
            created: words[0] == "create",
            folder: words[0] == "rmdir",
            replaced: (words[0] == "move").then_some(false),
            ..File::default()
        });
        collector.add(&Entry {
            v: 1,
            seq,
            host: Arc::default(),
            sandbox: Arc::default(),
            event,
        });
    }
    collector
}

fn net(steps: &str) -> String {
    let collector = collect(steps);
    let name = |path: &[u8]| collector.facts.short_name(path);
    let brief = |change: &FileChange| {
        let from = change
            .from
            .as_ref()
            .map(|from| name(from) + ">")
            .unwrap_or_default();
        let doubt = if change.is_uncertain { "?" } else { "" };
        format!("{:?}{doubt} {from}{}", change.kind, name(&change.path))
    };
    Vec::from_iter(collector.of_run().iter().map(brief)).join(", ")
}

#[test]
fn what_was_made_and_removed_is_no_change() {
    assert_eq!(net("create a, write a, delete a"), "");
    assert_eq!(net("create t, rename t a, delete a"), "");
    assert_eq!(
        net("mkdir d, create d/a, move d e, delete e/a, rmdir e"),
        ""
    );
    assert_eq!(
        net("move a b, move b a, create /t/#12, write /proc/7/uid_map"),
        ""
    );
}

#[test]
fn a_rename_replaces_only_what_is_known_to_be_there() {
    assert_eq!(net("create t, rename t a"), "Created? a");
    assert_eq!(net("create t, move t a"), "Created a");
    assert_eq!(net("read a, create t, rename t a"), "Modified a");
    assert_eq!(
        net("delete a, create a, write /proc/7/mem"),
        "Modified /proc/7/mem, Modified a"
    );
}

#[test]
fn a_file_is_followed_through_its_folder_and_its_links() {
    assert_eq!(
        net("move src lib, delete lib/a, rmdir lib"),
        "Deleted src, Deleted src/a"
    );
    assert_eq!(
        net("move src lib, write lib/a"),
        "Renamed src>lib, Renamed src/a>lib/a"
    );
    assert_eq!(net("link a t, write t, delete t"), "Modified a");
}

#[test]
fn only_generated_files_are_folded() {
    let collector = collect(
        "create .venv/a, create build/o, write dist/x.sh, create .git/index, create .git/hooks/h, create /tmp/t, write /etc/x",
    );
    let changes = collector.of_run();
    let folds = FoldFinder::new(&changes, &collector.facts);
    let shown = changes.iter().filter(|it| folds.fold_of(it).is_none());
    let shown: Vec<_> = shown
        .map(|it| collector.facts.short_name(&it.path))
        .collect();
    assert_eq!(shown, ["/etc/x", ".git/hooks/h", "dist/x.sh"]);
    assert!(matches!(
        folds.fold_of(&changes[1]),
        Some(FoldKind::Temporary(_))
    ));
}

/// A file system without folders of its own: each name leads to an inode and its count of writes.
#[derive(Clone, Default)]
struct FakeFolder {
    names: BTreeMap<String, usize>,
    writes: Vec<u32>,
}

impl FakeFolder {
    /// Returns the events of a step, if that can be done.
    fn apply(&mut self, action: u8, a: &str, b: &str) -> Option<String> {
        let inode = self.names.get(a).copied();
        match (action, inode) {
            (0, None) => {
                self.names.insert(a.into(), self.writes.len());
                self.writes.push(0);
                Some(format!("create {a}"))
            }
            (0, Some(inode)) => {
                self.writes[inode] += 1;
                Some(format!("write {a}"))
            }
            (1, Some(_)) => self.names.remove(a).map(|_| format!("delete {a}")),
            (2, Some(inode)) if !self.names.contains_key(b) => {
                self.names.insert(b.into(), inode);
                Some(format!("link {a} {b}"))
            }
            (3, Some(inode)) if self.names.get(b) != Some(&inode) => {
                self.names.remove(a);
                Some(match self.names.insert(b.into(), inode) {
                    Some(_) => format!("read {b}, rename {a} {b}"),
                    None => format!("move {a} {b}"),
                })
            }
            _ => None,
        }
    }

    fn version(&self, name: &str) -> Option<(usize, u32)> {
        self.names
            .get(name)
            .map(|inode| (*inode, self.writes[*inode]))
    }
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn the_changed_paths_are_those_that_differ(steps in prop::collection::vec((0..4_u8, "[a-e]", "[a-e]"), 0..30)) {
        let mut folder = FakeFolder::default();
        for name in ["a", "b", "c"] {
            folder.apply(0, name, "");
        }
        let start = folder.clone();
        let events: Vec<_> = steps.iter().filter_map(|(action, a, b)| folder.apply(*action, a, b)).collect();
        let collector = collect(&events.join(", "));
        let changes = collector.of_run();
        let paths = changes.iter().flat_map(|it| it.from.iter().chain([&it.path]));
        let mut listed: Vec<_> = paths.map(|it| collector.facts.short_name(it)).collect();
        listed.sort();
        let mut expected = vec!["a", "b", "c", "d", "e"];
        expected.retain(|name| start.version(name) != folder.version(name));
        prop_assert_eq!(listed, expected, "{:?}", events);
    }

    #[test]
    fn no_index_of_git_is_too_damaged_to_refuse(version in 2..5_u8, count in 0..4_u8, rest in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..300)) {
        let bytes = [&b"DIRC\0\0\0"[..], &[version, 0, 0, 0, count], &rest].concat();
        prop_assert!(git_index::parse(&bytes).is_none_or(|files| files.len() == usize::from(count)));
    }
}
