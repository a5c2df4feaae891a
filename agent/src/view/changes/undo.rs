//! The plan of an undo as people and programs see it, and what no undo can put back.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashSet;
use serde_json::{Value, json};

use super::coverage::first_names;
use crate::changes::fold::{FoldFinder, FoldKind};
use crate::changes::listing::Listing;
use crate::changes::snapshot::undo::{UndoAction, UndoStep};
use crate::changes::{ChangeCollector, ChangeKind, FileChange, WorkspaceFacts, path};
use crate::event::{Entry, Kind};
use crate::model::git;
use crate::trail::TrailReader;
use crate::view::contacts::ContactTable;
use crate::view::style::{CHANGE, ERROR, PROGRAM, QUIET, paint};
use crate::view::text::{cell, command_line, count, escape};

const VERB_WIDTH: usize = 8;

fn verb(step: &UndoStep) -> &'static str {
    match step.action {
        UndoAction::Restore | UndoAction::MoveBack(_) => "restore",
        UndoAction::Remove | UndoAction::MoveAway => "remove",
        UndoAction::Leave(_) => "leave",
        UndoAction::Conflict(_) => "conflict",
    }
}

fn remark(step: &UndoStep) -> Option<String> {
    match &step.action {
        UndoAction::Leave(reason) => Some((*reason).to_owned()),
        UndoAction::Conflict(reason) => Some(reason.clone()),
        UndoAction::MoveBack(source) => Some(format!("by moving {} back", path::display(source))),
        _ if step.with_earlier.is_empty() => None,
        _ => Some(format!(
            "this undoes changes by {} too",
            step.with_earlier.join(", ")
        )),
    }
}

pub fn step_json(step: &UndoStep, root: &[u8]) -> Value {
    let (path, is_escaped) = path::to_text(&path::join(root, &step.path));
    let mut json = json!({"path": path, "action": verb(step)});
    if let Some(reason) = remark(step) {
        json["reason"] = reason.into();
    }
    for (flag, _) in [("folder", step.is_folder()), ("escaped", is_escaped)]
        .into_iter()
        .filter(|it| it.1)
    {
        json[flag] = true.into();
    }
    json
}

/// A line for each of the user's files, and one for each folder such as `.git`.
pub fn plan_lines(steps: &[UndoStep], root: &path::FilePath) -> Vec<String> {
    let facts = WorkspaceFacts {
        root: Some(root.clone()),
        ..WorkspaceFacts::default()
    };
    let changes: Vec<_> = steps.iter().map(|step| undone_change(step, root)).collect();
    let folds = FoldFinder::new(&changes, &facts);
    let holders: HashSet<&[u8]> = steps
        .iter()
        .flat_map(|step| path::ancestors(&step.path))
        .collect();
    let mut folded = BTreeMap::<_, u64>::new();
    let mut lines = Vec::new();
    for (step, change) in steps.iter().zip(&changes) {
        let remark = remark(step);
        let is_folded = |fold: &FoldKind| {
            remark.is_none() || (verb(step) == "leave" && matches!(fold, FoldKind::Git(_)))
        };
        match folds.fold_of(change).filter(is_folded) {
            _ if step.action == UndoAction::MoveAway => {}
            _ if step.is_folder() && remark.is_none() && holders.contains(&*step.path) => {}
            Some(FoldKind::Git(folder) | FoldKind::Generated(folder)) => {
                *folded.entry((folder, verb(step))).or_default() += u64::from(!step.is_folder());
            }
            _ => {
                let name = path::display(&step.path) + if step.is_folder() { "/" } else { "" };
                lines.push(line(
                    verb(step),
                    &remark.map_or(name.clone(), |it| format!("{name} ({it})")),
                ));
            }
        }
    }
    for ((folder, verb), files) in folded {
        let what = if files == 0 {
            "empty folders".into()
        } else {
            count(files, "file")
        };
        lines.push(line(
            verb,
            &format!("{what} in {}", facts.short_name(&folder)),
        ));
    }
    lines
}

fn line(verb: &str, text: &str) -> String {
    let style = match verb {
        "restore" => PROGRAM,
        "remove" => CHANGE,
        "conflict" => ERROR.bold(),
        _ => QUIET,
    };
    format!("{} {}", paint(style, cell(verb, VERB_WIDTH)), escape(text))
}

fn undone_change(step: &UndoStep, root: &[u8]) -> FileChange {
    let kind = match (step.target, step.current) {
        (None, _) => ChangeKind::Created,
        (_, None) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    };
    FileChange::new(path::join(root, &step.path), kind, step.is_folder())
}

/// An escaped sentence for each kind of effect that stays. `calls` selects those of some calls.
pub fn lasting_effects(
    reader: &mut TrailReader,
    start: &Listing,
    calls: Option<&HashSet<Arc<str>>>,
) -> Result<Vec<String>> {
    let is_selected = |call: &Arc<str>| calls.is_none_or(|calls| calls.contains(call));
    let mut collector = ChangeCollector::for_run(WorkspaceFacts::read(reader)?);
    let mut contacts = ContactTable::default();
    let mut pushes = Vec::new();
    reader.for_each_distinct(|entry| {
        collector.add(&entry);
        let Entry { event, .. } = entry;
        if event.is_housekeeping() || (calls.is_some() && !event.calls().any(is_selected)) {
            return;
        }
        contacts.add(&event);
        if (event.kind, &event.error) == (Kind::ProcessExec, &None)
            && let Some(argv) = event.process.as_ref().and_then(|it| it.argv.as_ref())
            && git::subcommand(argv).is_some_and(|(name, _)| name == "push")
        {
            pushes.push(command_line(argv));
        }
    })?;

    let facts = &collector.facts;
    let changes = collector.of_run();
    let folds = FoldFinder::new(&changes, facts);
    let (mut outside, mut uncovered, mut moved_in) = (Vec::new(), Vec::new(), Vec::new());
    let is_inside = |path: &[u8]| path::is_within(path, &start.root);
    let mut changes = Vec::from_iter(&changes);
    changes.retain(|it| calls.is_none() || it.calls().into_iter().any(is_selected));
    for change in changes.iter().filter(|it| is_inside(&it.path)) {
        let from = change.from.as_ref().filter(|from| !is_inside(from));
        moved_in.extend(from.map(|from| facts.short_name(from)));
    }
    for change in changes.iter().filter(|it| !it.is_folder) {
        match path::relative(&change.path, &start.root) {
            Some(relative) => uncovered.extend(
                start
                    .unlisted_folder_above(relative)
                    .map(|it| path::display(it) + "/"),
            ),
            None => match folds.fold_of(change) {
                Some(FoldKind::Agent(_) | FoldKind::SetUp) => {}
                Some(FoldKind::Git(folder) | FoldKind::Generated(folder)) => {
                    outside.push((true, facts.short_name(&folder) + "/"))
                }
                fold => outside.push((fold.is_some(), facts.short_name(&change.path))),
            },
        }
    }
    outside.sort();
    let outside = outside.into_iter().map(|(_, name)| name).collect();

    let mut sentences = Vec::new();
    for (lead, mut names) in [
        ("changes outside the snapshot's folder", outside),
        ("changes in folders that the snapshot leaves out", uncovered),
        ("pushes", pushes),
        (
            "whatever was sent to other machines or programs",
            contacts.contacted(),
        ),
    ] {
        names.dedup();
        if !names.is_empty() {
            sentences.push(format!("cannot undo {lead}: {}", first_names(&names)));
        }
    }
    if !moved_in.is_empty() {
        sentences.push(format!(
            "cannot undo moves from outside the folder: {}",
            first_names(&moved_in)
        ));
    }
    Ok(sentences)
}
