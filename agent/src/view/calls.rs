//! Collects the calls of a trail, each with its effects.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::effects::Effects;
pub use super::filter::matches_call_id;
use super::text::escape;
use crate::event::{Certainty, Event, Kind, ProcessId, Source, Status, Time, Tool, Trust};
use crate::trail::TrailReader;

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct CallDetails {
    pub call: Arc<str>,
    /// Its ids in other sources.
    pub(super) aliases: Vec<Arc<str>>,
    /// The sources that reported it.
    pub sources: Vec<Source>,
    pub parent: Option<Arc<str>>,
    pub tool: Arc<str>,
    /// The `inference.id` of the reply that asked for it.
    pub inference: Option<String>,
    pub server: Option<String>,
    pub trust: Trust,
    pub time: Time,
    pub arguments: Option<serde_json::Value>,
    /// Absent while the call is open.
    pub status: Option<Status>,
    pub duration_ms: Option<f64>,
    pub effects: Effects,
    /// Effects that belong to this call or to another that overlapped it.
    #[serde(skip_serializing_if = "Effects::is_empty")]
    pub possible_effects: Effects,
}

/// Calls in the order in which they were first reported, without their effects.
#[derive(Default)]
pub struct CallList {
    pub list: Vec<CallDetails>,
    index_by_id: HashMap<Arc<str>, usize>,
}

impl CallList {
    pub fn add(&mut self, event: Event) {
        let Event {
            time,
            source,
            kind,
            detail,
            ..
        } = event;
        if kind == Kind::Finding {
            return;
        }
        let Some(tool) = detail.and_then(|detail| detail.tool) else {
            return;
        };
        // Either half of a call can be missing from a log.
        let index = *self
            .index_by_id
            .entry(tool.call.clone())
            .or_insert(self.list.len());
        if index == self.list.len() {
            self.list.push(CallDetails {
                call: tool.call.clone(),
                time,
                trust: tool.trust,
                ..CallDetails::default()
            });
        }
        self.list[index].merge(tool, source, time);
    }

    /// Once there are twice as many, forgets all but the latest `count` and those that are open.
    pub fn keep_latest(&mut self, count: usize) {
        if self.list.len() > 2 * count {
            let mut old = 0..self.list.len() - count;
            self.list
                .retain(|call| old.next().is_none() || call.status.is_none());
            self.index_by_id = self
                .list
                .iter()
                .enumerate()
                .map(|(index, call)| (call.call.clone(), index))
                .collect();
        }
    }
}

/// The calls alone, without their effects.
pub fn list(reader: &mut TrailReader) -> Result<Vec<CallDetails>> {
    let is_live = reader.is_live();
    let mut calls = CallList::default();
    for entry in reader.landmarks(0)? {
        calls.add(entry.event);
    }
    if !is_live {
        for call in &mut calls.list {
            call.status.get_or_insert(Status::Lost);
        }
    }
    Ok(calls.list)
}

/// The calls by their ids, without their effects.
pub fn by_id(reader: &mut TrailReader) -> Result<HashMap<Arc<str>, CallDetails>> {
    let calls = list(reader)?.into_iter();
    Ok(calls.map(|call| (call.call.clone(), call)).collect())
}

/// The calls with their effects.
pub fn with_effects(reader: &mut TrailReader) -> Result<Vec<CallDetails>> {
    let mut collector = EffectCollector::new(list(reader)?);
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
    pub fn new(calls: Vec<CallDetails>) -> EffectCollector {
        let index_by_id = calls
            .iter()
            .enumerate()
            .map(|(index, call)| (call.call.clone(), index))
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

impl CallDetails {
    pub fn has_id(&self, wanted: &str) -> bool {
        self.aliases
            .iter()
            .chain([&self.call])
            .any(|id| matches_call_id(id, wanted))
    }

    /// A report from the host overrides one from the sandbox, and a failure overrides a success.
    fn merge(&mut self, tool: Tool, source: Source, time: Time) {
        let outranks = (self.trust, tool.trust) == (Trust::Sandbox, Trust::Host);
        if self.tool.is_empty() {
            self.tool = tool.name;
        }
        if tool.arguments.is_some() && (self.arguments.is_none() || outranks) {
            self.arguments = tool.arguments;
        }
        if outranks {
            self.trust = Trust::Host;
        }
        if tool.status.is_some() && matches!(self.status, None | Some(Status::Ok | Status::Lost)) {
            self.status = tool.status;
        }
        self.time = self.time.min(time);
        self.inference = self.inference.take().or(tool.inference);
        self.duration_ms = self.duration_ms.or(tool.duration_ms);
        self.server = self.server.take().or(tool.server);
        self.parent = self.parent.take().or(tool.parent);
        if let Some(alias) = tool.alias
            && !self.aliases.contains(&alias)
        {
            self.aliases.push(alias);
        }
        if !self.sources.contains(&source) {
            self.sources.push(source);
        }
    }

    /// One escaped line: its id, its tool and its main argument.
    pub fn one_line(&self) -> String {
        escape(format!("{} {} {}", self.call, self.tool, self.main_argument()).trim_end())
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

    /// The object of `calls --json`, without `effects`.
    pub fn json_without_effects(&self) -> serde_json::Value {
        let mut json = serde_json::to_value(self).unwrap_or_default();
        if let Some(members) = json.as_object_mut() {
            members.remove("effects");
        }
        json
    }
}
