//! Shows a draft's reasons and omissions, and the result of checking a policy.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::check::{CheckResult, CheckedUse};
use super::draft::PolicyDraft;
use super::needs::NeededAccess;
use super::reasons::{CallNames, GrantReasons};
use crate::view::text::{and_more, escape};

const SHOWN_MAX: usize = 10;

/// Each rule that allows something, in the order of its kind and its target.
fn rules(draft: &PolicyDraft) -> BTreeMap<NeededAccess, &GrantReasons> {
    let mut rules = BTreeMap::new();
    rules.extend(
        draft
            .credentials
            .iter()
            .filter(|(path, _)| {
                draft
                    .reads
                    .covering(path)
                    .or(draft.writes.covering(path))
                    .is_none()
            })
            .map(|(path, reasons)| (NeededAccess::Read(path.clone()), reasons)),
    );
    for (path, grant) in &draft.reads.by_path {
        rules.insert(NeededAccess::Read(path.as_str().into()), &grant.reasons);
    }
    for (path, grant) in &draft.writes.by_path {
        rules.insert(NeededAccess::Write(path.as_str().into()), &grant.reasons);
    }
    for (destination, grant) in &draft.hosts {
        rules.insert(NeededAccess::Connect(destination.clone()), &grant.reasons);
    }
    rules
}

fn phrase(need: &NeededAccess) -> String {
    escape(&format!("{:<7} {}", need.verb(), need.target()))
}

pub fn explanation(draft: &PolicyDraft, names: &CallNames) -> Vec<String> {
    let mut lines = Vec::new();
    for (need, reasons) in rules(draft) {
        lines.push(phrase(&need));
        lines.extend(
            reasons
                .in_full(names)
                .iter()
                .map(|line| format!("          {line}")),
        );
    }
    lines
}

pub fn explanation_rows(draft: &PolicyDraft) -> Vec<Value> {
    let row = |(need, reasons): (NeededAccess, &GrantReasons)| {
        let calls = Vec::from_iter(reasons.calls.iter().map(|(_, id)| id));
        json!({"access": need.verb(), "target": need.target(), "calls": calls, "more_calls": reasons.has_more, "others": reasons.others})
    };
    rules(draft).into_iter().map(row).collect()
}

/// What the user is to decide on, with what raised a finding first.
pub fn omissions(draft: &PolicyDraft, no_limit: bool) -> Vec<String> {
    let mut by_why = BTreeMap::<(bool, &str), Vec<String>>::new();
    for (need, omission) in &draft.omissions {
        let call = omission
            .reasons
            .calls
            .first()
            .map(|(_, id)| format!(", by {id}"));
        let line = format!(
            "left out: {} {}{}: {}",
            need.verb(),
            need.target(),
            call.unwrap_or_default(),
            omission.why
        );
        by_why
            .entry((!omission.is_harmful, &omission.why))
            .or_default()
            .push(line);
    }
    let mut lines = Vec::new();
    for ((_, why), mut group) in by_why {
        if !no_limit && group.len() > SHOWN_MAX {
            let hidden = group.split_off(SHOWN_MAX).len();
            group.push(format!(
                "left out: {hidden} more, since {why}; --no-limit lists them"
            ));
        }
        lines.extend(group);
    }
    lines
}

pub fn check_lines(
    result: &CheckResult,
    unused: &[String],
    names: &CallNames,
    no_limit: bool,
) -> Vec<String> {
    let mut lines = Vec::new();
    let denied = result.denied.iter().map(|(key, why)| (key, why.as_str()));
    let unknown = result.unknown.iter().map(|(key, why)| (key, *why));
    for (heading, uses) in [
        ("Would have been denied:", Vec::from_iter(denied)),
        ("Could not be judged:", Vec::from_iter(unknown)),
    ] {
        if uses.is_empty() {
            continue;
        }
        lines.push(heading.to_owned());
        for group in uses.chunk_by(|(a, _), (b, _)| (a.0, &a.1) == (b.0, &b.1)) {
            let (trail, call, _) = group[0].0;
            lines.push(match call {
                Some(id) => escape(&format!(
                    "  {id} {}",
                    names.get(&(*trail, id.clone())).map_or("", String::as_str)
                )),
                None => "  outside any call".into(),
            });
            let shown = if no_limit {
                group.len()
            } else {
                group.len().min(SHOWN_MAX)
            };
            lines.extend(
                group[..shown]
                    .iter()
                    .map(|((.., need), why)| format!("    {}: {}", phrase(need), escape(why))),
            );
            lines.extend(
                (shown < group.len()).then(|| format!("    {}", and_more(group.len() - shown))),
            );
        }
        lines.push(String::new());
    }
    if result.denied.is_empty() {
        lines.push("Nothing that could be judged would have been denied.".into());
    }
    if !unused.is_empty() {
        lines.push("Never needed:".into());
        lines.extend(unused.iter().map(|rule| format!("  {}", escape(rule))));
    }
    lines.pop_if(|last| last.is_empty());
    lines
}

pub fn check_rows(result: &CheckResult, unused: &[String]) -> Vec<Value> {
    let row = |outcome: &str, (_, call, need): &CheckedUse, why: &str| json!({"result": outcome, "call": call, "access": need.verb(), "target": need.target(), "reason": why});
    let mut rows = Vec::from_iter(
        result
            .denied
            .iter()
            .map(|(key, why)| row("denied", key, why)),
    );
    rows.extend(
        result
            .unknown
            .iter()
            .map(|(key, why)| row("unknown", key, why)),
    );
    rows.extend(
        unused
            .iter()
            .map(|rule| json!({"result": "unused", "rule": rule})),
    );
    rows
}
