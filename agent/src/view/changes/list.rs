//! A net change as a list for people: their own files, those elsewhere, and one line for each fold.

use std::sync::Arc;

use anstyle::Style;
use foldhash::HashMap;
use unicode_width::UnicodeWidthStr;

use super::folds::describe_fold;
use crate::changes::fold::SortedChanges;
use crate::changes::{ChangeKind, FileChange, WorkspaceFacts, path};
use crate::view::style::{CALL, CHANGE, ERROR, PLAIN, PROGRAM, QUIET, STRONG, paint};
use crate::view::text::{cell, clip_middle, count, escape};

/// A folder that was created or deleted with more files than this is one line.
const WHOLE_FOLDER_MIN: usize = 30;
/// `wrote` is for a file that was renamed into place, where nothing shows whether it is new.
const VERBS: [&str; 5] = ["created", "changed", "wrote", "deleted", "renamed"];
const VERB_WIDTH: usize = 8;
const NAME_COLUMN_MAX: usize = 56;
const CALLS_SHOWN: usize = 3;

/// Its texts are not yet escaped.
#[derive(Debug)]
pub struct ChangeLine {
    pub verb: &'static str,
    /// A short path. A folder's ends with a slash.
    pub name: String,
    from: Option<String>,
    remark: Option<String>,
    /// How many files it stands for. An empty folder counts as one.
    pub files: usize,
    pub calls: Vec<Arc<str>>,
    possible_calls: Vec<Arc<str>>,
}

#[derive(Debug)]
pub struct FoldLine {
    pub text: String,
    pub lines: Vec<ChangeLine>,
}

#[derive(Debug, Default)]
pub struct ChangeList {
    pub own: Vec<ChangeLine>,
    pub outside: Vec<ChangeLine>,
    pub folds: Vec<FoldLine>,
}

/// The renamed folders among some changes: the old path of each, by its new one.
pub struct MovedFolders<'a>(HashMap<&'a [u8], &'a [u8]>);

impl<'a> MovedFolders<'a> {
    pub fn new(changes: &'a [FileChange]) -> MovedFolders<'a> {
        let folders = changes.iter().filter(|it| it.is_folder);
        MovedFolders(
            folders
                .filter_map(|it| Some((&*it.path, it.from.as_deref()?)))
                .collect(),
        )
    }

    /// The outermost folder whose move is all that renamed a file.
    pub fn that_took<'c>(&self, change: &'c FileChange) -> Option<&'c [u8]> {
        let from = change.from.as_ref()?;
        let took_it = |folder: &&[u8]| {
            self.0
                .get(folder)
                .is_some_and(|old| path::moved(&change.path, folder, old) == *from)
        };
        path::ancestors(&change.path).filter(took_it).last()
    }
}

impl ChangeList {
    /// With `every_file`, no folder stands for the files in it.
    pub fn new(changes: &[FileChange], facts: &WorkspaceFacts, every_file: bool) -> ChangeList {
        let sorted = SortedChanges::new(changes, facts);
        let plain =
            |some: &[&FileChange]| some.iter().map(|it| ChangeLine::new(it, facts)).collect();
        let lines = |some: &[&FileChange]| {
            if every_file {
                plain(some)
            } else {
                by_whole_folders(some, changes, facts)
            }
        };
        ChangeList {
            own: lines(&sorted.own),
            outside: lines(&sorted.outside),
            folds: sorted
                .folds
                .iter()
                .map(|fold| FoldLine {
                    text: describe_fold(fold, facts),
                    lines: plain(&fold.changes),
                })
                .collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.own.is_empty() && self.outside.is_empty() && self.folds.is_empty()
    }

    /// How many files changed, without those that are folded.
    pub fn total(&self) -> usize {
        self.own
            .iter()
            .chain(&self.outside)
            .map(|line| line.files)
            .sum()
    }

    /// How many files each verb applies to, and how many of them are outside.
    pub fn counts(&self) -> Vec<(usize, &'static str)> {
        let with_verb = |verb: &'static str| {
            let lines = self
                .own
                .iter()
                .chain(&self.outside)
                .filter(|line| line.verb == verb);
            (
                lines.map(|line| line.files).sum(),
                if verb == "wrote" { "written" } else { verb },
            )
        };
        let outside = self.outside.iter().map(|line| line.files).sum();
        VERBS
            .into_iter()
            .map(with_verb)
            .chain([(outside, "of them outside the working folder")])
            .collect()
    }

    /// The form that `calls` and the summary show.
    pub fn by_label(&self) -> Vec<(&'static str, Vec<String>)> {
        let with_verb = |verb| {
            (
                verb,
                self.own
                    .iter()
                    .filter(|it| it.verb == verb)
                    .map(ChangeLine::text)
                    .collect(),
            )
        };
        let mut lists = Vec::from(VERBS.map(with_verb));
        lists.push((
            "outside",
            self.outside
                .iter()
                .map(|it| format!("{} {}", it.verb, it.text()))
                .collect(),
        ));
        lists.push((
            "also",
            self.folds.iter().map(|fold| fold.text.clone()).collect(),
        ));
        lists
    }

    /// The form that `changes` shows.
    pub fn lines(&self, width: usize, unfolded: bool) -> Vec<String> {
        let widths = self
            .own
            .iter()
            .chain(&self.outside)
            .map(|line| escape(&line.text()).width());
        let column = widths
            .filter(|it| *it <= NAME_COLUMN_MAX)
            .max()
            .unwrap_or(0);
        let format = |lines: &[ChangeLine]| {
            Vec::from_iter(lines.iter().map(|line| line.format(column, width)))
        };
        let mut paragraphs = vec![format(&self.own)];
        if !self.outside.is_empty() {
            let heading = paint(CHANGE.bold(), "Outside the working folder:");
            paragraphs.push([vec![heading], format(&self.outside)].concat());
        }
        if unfolded {
            for fold in &self.folds {
                paragraphs.push(
                    [
                        vec![paint(STRONG, escape(&fold.text) + ":")],
                        format(&fold.lines),
                    ]
                    .concat(),
                );
            }
        } else {
            let line = |fold: &FoldLine| {
                paint(
                    QUIET,
                    format!("{} {}", cell("also", VERB_WIDTH), escape(&fold.text)),
                )
            };
            paragraphs.push(self.folds.iter().map(line).collect());
        }
        paragraphs.retain(|lines| !lines.is_empty());
        paragraphs.join(&String::new())
    }
}

/// How the items under a label of [`ChangeList::by_label`] are painted.
pub fn label_style(label: &str) -> Style {
    match label {
        "outside" => CHANGE.bold(),
        "also" => QUIET,
        _ => PLAIN,
    }
}

/// Lets a folder that moved, came or went as a whole stand for its files.
fn by_whole_folders(
    shown: &[&FileChange],
    all: &[FileChange],
    facts: &WorkspaceFacts,
) -> Vec<ChangeLine> {
    let moved = MovedFolders::new(all);
    let folders: HashMap<&[u8], &FileChange> = all
        .iter()
        .filter(|it| it.is_folder)
        .map(|it| (&*it.path, it))
        .collect();
    let holder_of = |change: &FileChange| {
        let is_alike =
            |folder: &&[u8]| folders.get(folder).is_some_and(|it| it.kind == change.kind);
        let holder = match change.kind {
            ChangeKind::Renamed if !change.is_edited => moved.that_took(change),
            ChangeKind::Created | ChangeKind::Deleted => {
                // The working folder, and those above it, have no name to show.
                let is_named = |folder: &&[u8]| {
                    facts
                        .root
                        .as_ref()
                        .is_none_or(|root| !path::is_within(root, folder))
                };
                path::ancestors(&change.path)
                    .take_while(is_alike)
                    .filter(is_named)
                    .last()
            }
            _ => None,
        };
        folders.get(holder?).copied()
    };
    let mut held = HashMap::<&[u8], Vec<&FileChange>>::default();
    for change in shown.iter().filter(|it| !it.is_folder) {
        if let Some(folder) = holder_of(change) {
            held.entry(&folder.path).or_default().push(change);
        }
    }
    held.retain(|_, files| files[0].kind == ChangeKind::Renamed || files.len() > WHOLE_FOLDER_MIN);

    let mut lines = Vec::new();
    for change in shown {
        let is_held = holder_of(change)
            .is_some_and(|it| it.kind == ChangeKind::Renamed || held.contains_key(&*it.path));
        if !is_held && !held.contains_key(&*change.path) {
            lines.push(ChangeLine::new(change, facts));
        }
    }
    for (folder, files) in &held {
        let mut line = ChangeLine::new(folders[folder], facts);
        line.files = files.len();
        line.remark = Some(count(files.len() as u64, "file"));
        for call in files.iter().flat_map(|file| file.calls()) {
            if !line.calls.contains(call) {
                line.calls.push(call.clone());
            }
        }
        lines.push(line);
    }
    lines.sort_by(|a, b| a.name.cmp(&b.name));
    lines
}

impl ChangeLine {
    fn new(change: &FileChange, facts: &WorkspaceFacts) -> ChangeLine {
        let name = |path: &[u8]| facts.short_name(path) + if change.is_folder { "/" } else { "" };
        let remark = match &change.last_path {
            Some(last) => Some(format!("as {}", name(last))),
            None => change.is_edited.then(|| "and changed".to_owned()),
        };
        ChangeLine {
            verb: match change.kind {
                ChangeKind::Created if change.is_uncertain => "wrote",
                ChangeKind::Created => "created",
                ChangeKind::Modified => "changed",
                ChangeKind::Deleted => "deleted",
                ChangeKind::Renamed => "renamed",
            },
            name: name(&change.path),
            from: change.from.as_deref().map(name),
            remark,
            files: 1,
            calls: change.calls().into_iter().cloned().collect(),
            possible_calls: change.possible_calls().into_iter().cloned().collect(),
        }
    }

    /// As in `src/ → lib/ (7 files)`.
    pub fn text(&self) -> String {
        let from = self
            .from
            .as_ref()
            .map(|from| format!("{from} → "))
            .unwrap_or_default();
        let remark = self
            .remark
            .as_ref()
            .map(|remark| format!(" ({remark})"))
            .unwrap_or_default();
        format!("{from}{}{remark}", self.name)
    }

    fn format(&self, column: usize, width: usize) -> String {
        let style = match self.verb {
            "created" => PROGRAM,
            "deleted" => ERROR,
            _ => CHANGE,
        };
        let verb = paint(style, cell(self.verb, VERB_WIDTH));
        let name = clip_middle(&escape(&self.text()), width.max(40) - VERB_WIDTH - 1);
        let mut calls: Vec<_> = self.calls.iter().map(|call| escape(call)).collect();
        calls.extend(self.possible_calls.iter().map(|call| escape(call) + "?"));
        if calls.len() > CALLS_SHOWN {
            calls.splice(
                ..=calls.len() - CALLS_SHOWN,
                [format!(
                    "{},",
                    count((calls.len() + 1 - CALLS_SHOWN) as u64, "call")
                )],
            );
        }
        if calls.is_empty() {
            return format!("{verb} {name}");
        }
        format!(
            "{verb} {}  {}",
            cell(&name, column.max(name.width())),
            paint(CALL, calls.join(" "))
        )
    }
}
