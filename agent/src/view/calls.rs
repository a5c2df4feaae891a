//! Each call of a trail, with what it did.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;

use super::describe::outcome;
use super::effects::Effects;
pub use super::filter::is_call;
use super::style::{CALL, CHANGE, PLAIN, QUIET, STRONG, TROUBLE, paint};
use super::text::{cell, clip, clip_middle, inert, number};
use crate::event::{Certainty, Kind, Status, Time, Trust, name_of};
use crate::trail::Reader;

/// How many things of each sort an overview shows for a call.
const SHOWN: usize = 4;
const LABEL_WIDTH: usize = 10;

#[derive(Debug, Serialize)]
pub struct Call {
    pub call: Arc<str>,
    /// Its ids in other sources.
    aliases: Vec<String>,
    tool: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<String>,
    trust: Trust,
    time: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<serde_json::Value>,
    /// Absent while the call is open.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_ms: Option<f64>,
    effects: Effects,
    /// What this call or another that overlapped it did.
    #[serde(skip_serializing_if = "Effects::is_empty")]
    possible_effects: Effects,
}

pub fn gather(reader: &mut Reader) -> Result<Vec<Call>> {
    let (mut calls, mut places) = (Vec::<Call>::new(), HashMap::default());
    let is_live = reader.is_live();
    for entry in reader.landmarks(0)? {
        let Some(tool) = entry.event.detail.and_then(|detail| detail.tool) else { continue };
        if entry.event.kind == Kind::ToolStart {
            places.insert(tool.call.clone(), calls.len());
            calls.push(Call {
                call: tool.call,
                aliases: Vec::new(),
                tool: tool.name,
                server: tool.server,
                trust: tool.trust,
                time: entry.event.time,
                arguments: tool.arguments,
                status: (!is_live).then_some(Status::Lost),
                duration_ms: None,
                effects: Effects::default(),
                possible_effects: Effects::default(),
            });
        } else if let Some(place) = places.get(&tool.call) {
            (calls[*place].status, calls[*place].duration_ms) = (tool.status, tool.duration_ms);
        }
    }
    reader.with_routine = false;
    reader.for_each(|entry| {
        let Some(cause) = &entry.event.cause else { return Ok(()) };
        for place in cause.calls().filter_map(|call| places.get(call)) {
            let call = &mut calls[*place];
            if cause.certainty == Certainty::Ambiguous { &mut call.possible_effects } else { &mut call.effects }
                .add(&entry.event);
        }
        Ok(())
    })?;
    Ok(calls)
}

impl Call {
    /// With `in_full`, nothing is left out or cut.
    pub fn lines(&self, width: usize, in_full: bool) -> Vec<String> {
        let (width, shown) = if in_full { (usize::MAX / 4, usize::MAX) } else { (width.clamp(60, 400), SHOWN) };
        let status = self.status.map_or("running".into(), |status| outcome(status, self.duration_ms));
        let mut lines = vec![format!(
            "{} {} {}",
            paint(CALL, inert(&self.call)),
            paint(STRONG, inert(&self.tool)),
            paint(if self.status == Some(Status::Ok) { QUIET } else { TROUBLE }, format!("({status})")),
        )];
        let room = width - LABEL_WIDTH - 3;
        let mut add = |label: &str, style, text: String| {
            lines.push(format!("  {} {}", paint(QUIET, cell(label, LABEL_WIDTH)), paint(style, text)));
        };
        if in_full {
            add(
                "server",
                PLAIN,
                format!("{}, as seen in the {}", inert(self.server.as_deref().unwrap_or("none")), name_of(&self.trust)),
            );
        }
        if let Some(arguments) = &self.arguments {
            add("arguments", PLAIN, clip(&inert(&arguments.to_string()), room));
        }
        for (effects, style, mark) in [(&self.effects, PLAIN, ""), (&self.possible_effects, CHANGE, "?")] {
            for (label, items) in effects.labelled() {
                for (index, item) in items.iter().take(shown).enumerate() {
                    let text = if label == "ran" { clip(&inert(item), room) } else { clip_middle(&inert(item), room) };
                    add(&if index == 0 { format!("{label}{mark}") } else { String::new() }, style, text);
                }
                if items.len() > shown {
                    add("", QUIET, format!("and {} more", number((items.len() - shown) as u64)));
                }
            }
        }
        lines
    }
}
