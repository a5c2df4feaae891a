//! The JSON of `changes`: one row for each file or link.

use std::sync::Arc;

use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::changes::fold::{FoldFinder, FoldKind};
use crate::changes::{ChangeKind, FileChange, WorkspaceFacts};
use crate::event::text::Encoding;

#[skip_serializing_none]
#[derive(Serialize)]
pub struct ChangeRow<'a> {
    path: String,
    change: ChangeKind,
    from: Option<String>,
    calls: Vec<&'a Arc<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    possible_calls: Vec<&'a Arc<str>>,
    /// The kind of line that it is folded into for people.
    fold: Option<&'static str>,
    /// Each of these flags is left out unless it is true.
    edited: Option<bool>,
    outside: Option<bool>,
    uncertain: Option<bool>,
    escaped: Option<bool>,
}

pub fn change_rows<'a>(
    changes: &'a [FileChange],
    facts: &'a WorkspaceFacts,
) -> impl Iterator<Item = ChangeRow<'a>> {
    let folds = FoldFinder::new(changes, facts);
    changes
        .iter()
        .filter(|it| !it.is_folder)
        .map(move |change| {
            let encoding =
                Encoding::for_all(change.from.as_deref().into_iter().chain([&*change.path]));
            ChangeRow {
                path: encoding.text(&change.path),
                change: change.kind,
                from: change.from.as_ref().map(|from| encoding.text(from)),
                calls: change.calls(),
                possible_calls: change.possible_calls(),
                fold: folds.fold_of(change).map(|fold| match fold {
                    FoldKind::Git(_) => "git",
                    FoldKind::Generated(_) => "generated",
                    FoldKind::Temporary(_) => "temporary",
                    FoldKind::Agent(_) => "agent",
                    FoldKind::SetUp => "set_up",
                }),
                edited: change.is_edited.then_some(true),
                outside: facts.relative(&change.path).is_none().then_some(true),
                uncertain: change.is_uncertain.then_some(true),
                escaped: encoding.escaped.then_some(true),
            }
        })
}
