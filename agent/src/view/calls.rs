//! Collects the calls of a trail, each with its effects.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;

use super::effects::Effects;
pub use super::filter::matches_call_id;
use super::text::escape;
use crate::event::{Certainty, Event, Kind, ProcessId};
use crate::model::{Call, CallTable};
use crate::trail::TrailReader;

/// A call with its effects. It dereferences to the call.
#[derive(Debug, Serialize)]
pub struct CallDetails {
    #[serde(flatten)]
    pub call: Call,
    pub effects: Effects,
    /// Effects that belong to this call or to another that overlapped it.
    #[serde(skip_serializing_if = "Effects::is_empty")]
    pub possible_effects: Effects,
}

impl Deref for CallDetails {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

/// The calls alone, without their effects.
pub fn read(reader: &mut TrailReader) -> Result<CallTable> {
    let is_live = reader.is_live();
    let mut calls = CallTable::default();
    for entry in reader.landmarks(0)? {
        calls.add(entry.event);
    }
    if !is_live {
        calls.mark_open_as_lost();
    }
    Ok(calls)
}

/// The calls with their effects.
pub fn with_effects(reader: &mut TrailReader) -> Result<Vec<CallDetails>> {
    let mut collector = EffectCollector::new(read(reader)?);
    reader.for_each_distinct(|entry| collector.add(&entry.event))?;
    Ok(collector.calls)
}

/// Adds each event to the effects of the calls that caused it.
pub struct EffectCollector {
    pub calls: Vec<CallDetails>,
    pub index_by_id: HashMap<Arc<str>, usize>,
    /// For each running process, the indexes of the calls for which it has run a program.
    running: HashMap<ProcessId, Vec<usize>>,
}

impl EffectCollector {
    pub fn new(calls: CallTable) -> EffectCollector {
        let without_effects = |call: Call| CallDetails {
            call,
            effects: Effects::default(),
            possible_effects: Effects::default(),
        };
        let calls: Vec<_> = calls.into_vec().into_iter().map(without_effects).collect();
        let index_by_id = calls
            .iter()
            .enumerate()
            .map(|(index, call)| (call.id.clone(), index))
            .collect();
        EffectCollector {
            calls,
            index_by_id,
            running: HashMap::default(),
        }
    }

    pub fn add(&mut self, event: &Event) {
        let Some(cause) = &event.cause else { return };
        let process = event.process.as_ref().map(|it| it.id).unwrap_or_default();
        if event.kind == Kind::ProcessExit {
            for index in self.running.remove(&process).unwrap_or_default() {
                self.calls[index].effects.record_exit(process);
                self.calls[index].possible_effects.record_exit(process);
            }
        }
        for index in cause.calls().filter_map(|call| self.index_by_id.get(call)) {
            let call = &mut self.calls[*index];
            if cause.certainty == Certainty::Ambiguous {
                call.possible_effects.add(event);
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
