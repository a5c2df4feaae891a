//! Each call of a trail, with what it did.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::describe::outcome;
use super::effects::Effects;
pub use super::filter::is_call;
use super::style::{CALL, CHANGE, ERROR, PLAIN, QUIET, STRONG, paint};
use super::text::{cell, clip, clip_middle, inert, number};
use crate::event::{Certainty, Event, Kind, ProcessId, Source, Status, Time, Tool, Trust, name_of};
use crate::trail::Reader;

/// How many things of each sort an overview shows for a call.
const SHOWN: usize = 4;
const LABEL_WIDTH: usize = 10;

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct CallDetails {
    pub call: Arc<str>,
    /// Its ids in other sources.
    aliases: Vec<Arc<str>>,
    /// Who has told of it.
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
    /// What this call or another that overlapped it did.
    #[serde(skip_serializing_if = "Effects::is_empty")]
    pub possible_effects: Effects,
}

/// Calls in the order in which they were first told of, without their effects.
#[derive(Default)]
pub struct CallList {
    pub list: Vec<CallDetails>,
    index_by_id: HashMap<Arc<str>, usize>,
}

impl CallList {
    pub fn add(
        &mut self,
        Event {
            time,
            source,
            detail,
            kind,
            ..
        }: Event,
    ) {
        let Some(tool) = detail
            .and_then(|detail| detail.tool)
            .filter(|_| kind != Kind::Finding)
        else {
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
pub fn list(reader: &mut Reader) -> Result<Vec<CallDetails>> {
    let (mut calls, is_live) = (CallList::default(), reader.is_live());
    for entry in reader.landmarks(0)? {
        calls.add(entry.event);
    }
    calls
        .list
        .iter_mut()
        .filter(|_| !is_live)
        .for_each(|call| _ = call.status.get_or_insert(Status::Lost));
    Ok(calls.list)
}

pub fn gather(reader: &mut Reader) -> Result<Vec<CallDetails>> {
    let mut collector = EffectCollector::new(list(reader)?);
    reader.for_each_once(|entry| collector.add(&entry.event))?;
    Ok(collector.calls)
}

/// Gives calls their effects.
pub struct EffectCollector {
    pub calls: Vec<CallDetails>,
    pub index_by_id: HashMap<Arc<str>, usize>,
    /// The calls for which each living process has run a program.
    living: HashMap<ProcessId, Vec<usize>>,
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
            living: HashMap::default(),
        }
    }

    pub fn add(&mut self, event: &Event) {
        let (Some(cause), process) = (
            &event.cause,
            event.process.as_ref().map(|it| it.id).unwrap_or_default(),
        ) else {
            return;
        };
        let ended = (event.kind == Kind::ProcessExit).then(|| self.living.remove(&process));
        for index in ended.flatten().unwrap_or_default() {
            self.calls[index].effects.record_exit(process);
            self.calls[index].possible_effects.record_exit(process);
        }
        for index in cause.calls().filter_map(|call| self.index_by_id.get(call)) {
            let call = &mut self.calls[*index];
            if cause.certainty == Certainty::Ambiguous {
                &mut call.possible_effects
            } else {
                &mut call.effects
            }
            .add(event);
            if event.kind == Kind::ProcessExec {
                self.living.entry(process).or_default().push(*index);
            }
        }
    }
}

impl CallDetails {
    pub fn is(&self, wanted: &str) -> bool {
        self.aliases
            .iter()
            .chain([&self.call])
            .any(|id| is_call(id, wanted))
    }

    /// The host's word outranks the sandbox's, and a source that knows of a failure knows more than one that does not.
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
        (self.server, self.parent) = (
            self.server.take().or(tool.server),
            self.parent.take().or(tool.parent),
        );
        self.aliases
            .extend(tool.alias.filter(|alias| !self.aliases.contains(alias)));
        self.sources
            .extend((!self.sources.contains(&source)).then_some(source));
    }

    /// One inert line: its id, its tool and its arguments.
    pub fn one_line(&self) -> String {
        inert(format!("{} {} {}", self.call, self.tool, self.main_argument()).trim_end())
    }

    /// Its command, its subject or its one argument, or else all of them as JSON.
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

    /// As `calls --json` has it, less its effects.
    pub fn json_without_effects(&self) -> serde_json::Value {
        let mut json = serde_json::to_value(self).unwrap_or_default();
        json.as_object_mut()
            .map(|members| members.remove("effects"));
        json
    }

    /// With `in_full`, nothing is left out or cut.
    pub fn lines(&self, width: usize, in_full: bool) -> Vec<String> {
        let (width, shown) = if in_full {
            (usize::MAX / 4, usize::MAX)
        } else {
            (width.clamp(60, 400), SHOWN)
        };
        let status = self
            .status
            .map_or("running".into(), |status| outcome(status, self.duration_ms));
        let mut lines = vec![format!(
            "{} {} {}",
            paint(CALL, inert(&self.call)),
            paint(
                STRONG,
                inert(if self.tool.is_empty() {
                    "?"
                } else {
                    &self.tool
                })
            ),
            paint(
                if self.status == Some(Status::Ok) {
                    QUIET
                } else {
                    ERROR
                },
                format!("({status})")
            ),
        )];
        let room = width - LABEL_WIDTH - 3;
        let mut add = |label: &str, style, text: String| {
            lines.push(format!(
                "  {} {}",
                paint(QUIET, cell(label, LABEL_WIDTH)),
                paint(style, text)
            ));
        };
        if in_full {
            if let Some(server) = &self.server {
                add("server", PLAIN, inert(server));
            }
            let sources: Vec<_> = self.sources.iter().map(name_of).collect();
            let word = if self.trust == Trust::Host {
                "on the host"
            } else {
                "which the sandbox could have written"
            };
            add("seen by", PLAIN, format!("{}, {word}", sources.join(", ")));
            for alias in &self.aliases {
                add("alias", PLAIN, inert(alias));
            }
        }
        if let Some(parent) = &self.parent {
            add("part of", PLAIN, inert(parent));
        }
        if let Some(arguments) = &self.arguments {
            add(
                "arguments",
                PLAIN,
                clip(&inert(&arguments.to_string()), room),
            );
        }
        for (effects, style, mark) in [
            (&self.effects, PLAIN, ""),
            (&self.possible_effects, CHANGE, "?"),
        ] {
            for (label, items) in effects.by_label() {
                for (index, item) in items.iter().take(shown).enumerate() {
                    let text = if matches!(label, "ran" | "running") {
                        clip(&inert(item), room)
                    } else {
                        clip_middle(&inert(item), room)
                    };
                    add(
                        &if index == 0 {
                            format!("{label}{mark}")
                        } else {
                            String::new()
                        },
                        style,
                        text,
                    );
                }
                if items.len() > shown {
                    add(
                        "",
                        QUIET,
                        format!("and {} more", number((items.len() - shown) as u64)),
                    );
                }
            }
        }
        lines
    }
}
