//! What really caused each event, from the model's log, the workload's file names and the kernel's forks. It uses
//! nothing that sandtrail says of calls or causes.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::harness::text;

#[derive(Clone, Debug, PartialEq)]
pub enum Truth {
    /// A change to a call's file, or the read that a call asked for.
    Effect {
        call: String,
        has_twin: bool,
    },
    /// Anything else by a process that was started for a call.
    Within(String),
    /// The agent looked at a call's file, for that call or for itself.
    Glance(String),
    Housekeeping,
}

pub struct Sent {
    pub id: String,
    pub time: f64,
    pub arguments: String,
    only_reads: bool,
}

pub struct Record {
    pub sent: Vec<Sent>,
    /// By process: its parent, and when it was forked.
    pub forks: HashMap<String, (String, f64)>,
    /// By event.
    pub truths: Vec<Truth>,
}

pub fn seconds(event: &Value) -> f64 {
    text(event, "time")
        .parse::<jiff::Timestamp>()
        .unwrap()
        .as_microsecond() as f64
        / 1e6
}

/// The name in a path that the workload chose, such as `t3x0` in `.t3x0.txt.7.tmp`.
fn tag(event: &Value, work: &str) -> Option<String> {
    let path = text(event, "file.path");
    let tag = path
        .strip_prefix(work)?
        .split(['/', '.'])
        .find(|part| !part.is_empty())?;
    let is_numbered = tag
        .strip_prefix('t')
        .is_some_and(|rest| rest.split('x').all(|part| part.parse::<u32>().is_ok()));
    (is_numbered || tag.starts_with("same")).then(|| tag.to_owned())
}

impl Record {
    pub fn new(log: &[Value], events: &[Value], work: &str) -> Record {
        let of = |kind: &'static str| log.iter().filter(move |line| line["event"] == kind);
        let call = |line: &Value| Sent {
            id: text(line, "id"),
            time: line["t"].as_f64().unwrap(),
            arguments: format!("{}{}", line["args"], text(line, "input")),
            only_reads: ["read", "Read", "Grep"]
                .iter()
                .any(|name| text(line, "name").starts_with(name)),
        };
        let fork = |event: &Value| {
            (
                text(event, "process.id"),
                (text(event, "process.parent"), seconds(event)),
            )
        };
        let forks = events
            .iter()
            .filter(|event| event["type"] == "process.fork")
            .map(fork)
            .collect();
        let mut record = Record {
            sent: of("call").map(call).collect(),
            forks,
            truths: Vec::new(),
        };
        let made: HashMap<_, _> = of("made")
            .map(|line| (text(line, "file"), text(line, "id")))
            .collect();
        let results: HashMap<_, _> = of("result")
            .map(|line| (text(line, "id"), line["t"].as_f64().unwrap()))
            .collect();

        let (mut roots, mut have_read) = (HashMap::new(), HashSet::new());
        let mut judge = |event: &Value| {
            let (tag, time, process) =
                (tag(event, work)?, seconds(event), text(event, "process.id"));
            let names = |call: &&Sent| {
                made.get(&tag).map_or_else(
                    || call.arguments.contains(&format!("{tag}.")),
                    |id| *id == call.id,
                )
            };
            let call = record
                .sent
                .iter()
                .filter(names)
                .rfind(|call| call.time <= time)?;
            let is_read = event["file"]["access"] == "read";
            let is_asked_for =
                || call.only_reads && results.get(&call.id).is_some_and(|end| time < *end);
            if !event["error"].is_null()
                || (is_read
                    && !(is_asked_for()
                        && !text(event, "process.exe").ends_with("/git")
                        && have_read.insert((call.id.clone(), process.clone()))))
            {
                return Some(Truth::Glance(call.id.clone()));
            }
            roots.extend(
                record
                    .line(&process)
                    .filter(|(_, born)| *born >= call.time)
                    .last()
                    .map(|(root, _)| (root, call.id.clone())),
            );
            Some(Truth::Effect {
                call: call.id.clone(),
                has_twin: made.contains_key(&tag),
            })
        };
        let by_file: Vec<_> = events.iter().map(&mut judge).collect();
        let complete = |(event, by_file): (&Value, Option<Truth>)| {
            let within = record
                .line(&text(event, "process.id"))
                .find_map(|(id, _)| roots.get(&id))
                .cloned()
                .map(Truth::Within);
            let effect = by_file
                .clone()
                .filter(|truth| matches!(truth, Truth::Effect { .. }));
            effect.or(within).or(by_file).unwrap_or(Truth::Housekeeping)
        };
        record.truths = events.iter().zip(by_file).map(complete).collect();
        record
    }

    /// A process and its ancestors that were forked in the sandbox, each with its time of birth.
    pub fn line(&self, process: &str) -> impl Iterator<Item = (String, f64)> + use<'_> {
        let ids = std::iter::successors(Some(process.to_owned()), |id| {
            Some(self.forks.get(id)?.0.clone())
        });
        ids.filter_map(|id| Some((id.clone(), self.forks.get(&id)?.1)))
    }
}
