//! Collects the calls of a trail, each with its effects.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::effects::Effects;
pub use super::filter::matches_call_id;
use super::text::escape;
use crate::changes::{ChangeCollector, WorkspaceFacts};
use crate::event::{Certainty, Entry, Kind, ProcessId};
use crate::model::{Call, CallTable};
use crate::trail::TrailReader;

/// A call with its effects. It dereferences to the call.
#[derive(Debug, Serialize)]
pub struct CallDetails {
    #[serde(flatten)]
    pub call: Call,
    pub effects: Effects,
    /// Effects that belong to this call or to another that overlapped it.
    /// Few calls have any, and there can be very many calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub possible_effects: Option<Box<Effects>>,
}

impl Deref for CallDetails {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

/// The calls alone, without their effects, in the order in which they began.
pub fn read(reader: &mut TrailReader) -> Result<CallTable> {
    let is_live = reader.is_live();
    let mut calls = CallTable::default();
    reader.for_each_landmark(|entry| calls.add(entry.event))?;
    calls.sort_by_start();
    if !is_live {
        calls.mark_open_as_lost();
    }
    Ok(calls)
}

/// The one call that an argument names.
pub fn find<'a>(calls: &'a [Call], wanted: &str, sandbox: &str) -> Result<&'a Call> {
    let matching: Vec<_> = calls.iter().filter(|call| call.has_id(wanted)).collect();
    match (calls.iter().find(|call| *call.id == *wanted), &matching[..]) {
        (Some(call), _) | (_, &[call]) => Ok(call),
        (_, []) => bail!("{sandbox} has no call {wanted:?}; `sandtrail calls` lists them"),
        _ => bail!(
            "{} calls of {sandbox} match {wanted:?}; give more of the id",
            matching.len()
        ),
    }
}

/// The ids of a call and of the calls that are a part of it.
pub fn with_parts(calls: &[Call], whole: &Call) -> HashSet<Arc<str>> {
    let mut ids = HashSet::from_iter([whole.id.clone()]);
    for call in calls {
        if call
            .parent
            .as_ref()
            .is_some_and(|parent| ids.contains(parent))
        {
            ids.insert(call.id.clone());
        }
    }
    ids
}

/// The calls with their effects.
pub fn with_effects(reader: &mut TrailReader) -> Result<Vec<CallDetails>> {
    let mut collector = EffectCollector::new(reader)?;
    reader.for_each_distinct(|entry| collector.add(&entry))?;
    Ok(collector.finish())
}

/// Adds each event to the effects of the calls that caused it.
pub struct EffectCollector {
    calls: Vec<CallDetails>,
    changes: ChangeCollector,
    index_by_id: HashMap<Arc<str>, usize>,
    /// For each running process, the indexes of the calls for which it has run a program.
    running: HashMap<ProcessId, Vec<usize>>,
}

impl EffectCollector {
    pub fn new(reader: &mut TrailReader) -> Result<EffectCollector> {
        let calls = read(reader)?;
        let without_effects = |call: Call| CallDetails {
            call,
            effects: Effects::default(),
            possible_effects: None,
        };
        let calls: Vec<_> = calls.into_vec().into_iter().map(without_effects).collect();
        let index_by_id = calls
            .iter()
            .enumerate()
            .map(|(index, call)| (call.id.clone(), index))
            .collect();
        Ok(EffectCollector {
            calls,
            changes: ChangeCollector::for_calls(WorkspaceFacts::read(reader)?),
            index_by_id,
            running: HashMap::default(),
        })
    }

    pub fn finish(mut self) -> Vec<CallDetails> {
        for CallDetails {
            call,
            effects,
            possible_effects,
        } in &mut self.calls
        {
            effects.set_changes(self.changes.take_call(&call.id, false), &self.changes.facts);
            let possible_changes = self.changes.take_call(&call.id, true);
            if !possible_changes.is_empty() {
                let possible = possible_effects.get_or_insert_default();
                possible.set_changes(possible_changes, &self.changes.facts);
            }
            possible_effects.take_if(|possible| possible.is_empty());
            effects.truncated |= self.changes.is_truncated();
        }
        self.calls
    }

    pub fn add(&mut self, entry: &Entry) {
        self.changes.add(entry);
        let event = &entry.event;
        let Some(cause) = &event.cause else { return };
        let process = event.process.as_ref().map(|it| it.id).unwrap_or_default();
        if event.kind == Kind::ProcessExit {
            for index in self.running.remove(&process).unwrap_or_default() {
                self.calls[index].effects.record_exit(process);
                if let Some(possible) = &mut self.calls[index].possible_effects {
                    possible.record_exit(process);
                }
            }
        }
        for index in cause.calls().filter_map(|call| self.index_by_id.get(call)) {
            let call = &mut self.calls[*index];
            if cause.certainty == Certainty::Ambiguous {
                call.possible_effects.get_or_insert_default().add(event);
            } else {
                call.effects.add(event);
            }
            if event.kind == Kind::ProcessExec {
                self.running.entry(process).or_default().push(*index);
            }
        }
    }
}

/// How views speak of a call.
impl Call {
    pub fn has_id(&self, wanted: &str) -> bool {
        self.aliases
            .iter()
            .chain([&self.id])
            .any(|id| matches_call_id(id, wanted))
    }

    /// One escaped line: its id, its tool and its main argument.
    pub fn one_line(&self) -> String {
        escape(format!("{} {} {}", self.id, self.tool, self.main_argument()).trim_end())
    }

    /// Its command, pattern, URL, path or only argument; otherwise all its arguments as JSON.
    pub fn main_argument(&self) -> String {
        let Some(arguments) = &self.arguments else {
            return String::new();
        };
        let only = arguments
            .as_object()
            .filter(|all| all.len() == 1)
            .and_then(|all| all.values().next());
        let main = [
            "command",
            "cmd",
            "pattern",
            "url",
            "file_path",
            "filePath",
            "path",
        ]
        .iter()
        .find_map(|name| arguments.get(name))
        .or(only)
        .unwrap_or(arguments);
        main.as_str()
            .map_or_else(|| arguments.to_string(), str::to_owned)
    }
}
