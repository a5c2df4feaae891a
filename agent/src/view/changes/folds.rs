//! The one line that stands for a group of changes, such as "a commit".

use crate::changes::fold::{ChangeFold, FoldKind};
use crate::changes::{ChangeKind, FileChange, WorkspaceFacts, path};
use crate::view::text::count;

/// It is not yet escaped.
pub fn describe_fold(fold: &ChangeFold, facts: &WorkspaceFacts) -> String {
    let mut files = count(fold.changes.len() as u64, "file");
    if fold.changes.iter().all(|it| it.kind == ChangeKind::Deleted) {
        files += " deleted";
    }
    match &fold.kind {
        FoldKind::Git(folder) => {
            let place = format!("{files} in {}", facts.short_name(folder));
            match git_actions(folder, &fold.changes).join(", ") {
                actions if actions.is_empty() => place,
                actions => format!("{actions} ({place})"),
            }
        }
        FoldKind::Generated(folder) | FoldKind::Temporary(folder) => {
            format!("{files} in {}", facts.short_name(folder))
        }
        FoldKind::Agent(agent) => format!("{files} of {agent}'s own"),
        FoldKind::SetUp => format!("{files} for a sandbox's set-up"),
    }
}

/// What git has done, as far as the names of its files tell.
fn git_actions(folder: &[u8], changes: &[&FileChange]) -> Vec<String> {
    let find = |wanted: &str| {
        let is_wanted = |name: &[u8]| path::is_within(name, wanted.as_bytes());
        changes
            .iter()
            .find(|it| path::relative(&it.path, folder).is_some_and(is_wanted))
    };
    let head = find("HEAD").map(|it| it.kind);
    let has_moved = find("refs/heads").is_some() || find("logs/HEAD").is_some();
    let mut actions: Vec<String> = Vec::new();
    match head {
        Some(ChangeKind::Deleted) => return vec!["the repository was deleted".into()],
        Some(ChangeKind::Renamed) => return vec!["the repository was moved".into()],
        Some(ChangeKind::Created) if find("config").is_some() => {
            actions.push("a new repository".into())
        }
        Some(_) => actions.push("a checkout".into()),
        None => {}
    }
    match find("COMMIT_EDITMSG")
        .filter(|_| has_moved)
        .map(|it| it.calls().len())
    {
        Some(0 | 1) => actions.push("a commit".into()),
        Some(calls) => actions.push(format!("commits by {calls} calls")),
        None if head.is_none()
            && find("logs/refs/heads").is_some()
            && find("packed-refs").is_none() =>
        {
            actions.push("a change of branches".into())
        }
        None => {}
    }
    match find("refs/stash").map(|it| it.kind) {
        Some(ChangeKind::Created) => actions.push("a stash".into()),
        Some(_) => actions.push("a change of stashes".into()),
        None => {}
    }
    if find("FETCH_HEAD").is_some() {
        actions.push("a fetch".into());
    }
    actions
}
