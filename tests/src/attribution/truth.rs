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

impl Truth {
    pub fn call(&self) -> Option<&str> {
        match self {
            Truth::Effect { call, .. } | Truth::Within(call) | Truth::Glance(call) => Some(call),
            Truth::Housekeeping => None,
        }
    }
}

/// A tool call, as the scripted model logged it.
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

impl Sent {
    fn from_log(line: &Value) -> Sent {
        let tool = text(line, "name");
        Sent {
            id: text(line, "id"),
            time: line["t"].as_f64().unwrap(),
            arguments: format!("{}{}", line["args"], text(line, "input")),
            only_reads: ["read", "Read", "Grep"]
                .iter()
                .any(|name| tool.starts_with(name)),
        }
    }
}

/// Finds the call behind each event on a file that the workload named.
struct FileClassifier<'a> {
    record: &'a Record,
    work: &'a str,
    /// The call that made each temporary file. Only duplicate calls make those.
    creators: HashMap<String, String>,
    /// When the model got each call's result.
    result_times: HashMap<String, f64>,
    /// The topmost process that was forked for a call, and that call.
    roots: HashMap<String, String>,
    /// Each call and process whose requested read has been seen.
    counted_reads: HashSet<(String, String)>,
}

impl<'a> FileClassifier<'a> {
    fn new(record: &'a Record, log: &[Value], work: &'a str) -> FileClassifier<'a> {
        FileClassifier {
            record,
            work,
            creators: log_entries(log, "made")
                .map(|line| (text(line, "file"), text(line, "id")))
                .collect(),
            result_times: log_entries(log, "result")
                .map(|line| (text(line, "id"), line["t"].as_f64().unwrap()))
                .collect(),
            roots: HashMap::new(),
            counted_reads: HashSet::new(),
        }
    }

    /// `None` if the event is not about a call's file.
    fn classify(&mut self, event: &Value) -> Option<Truth> {
        let tag = tag(event, self.work)?;
        let call = self.owner(&tag, seconds(event))?;
        let is_read = event["file"]["access"] == "read";
        if !event["error"].is_null() || (is_read && !self.count_requested_read(event, call)) {
            return Some(Truth::Glance(call.id.clone()));
        }
        let ancestors = self.record.line(&text(event, "process.id"));
        if let Some((root, _)) = ancestors.filter(|(_, born)| *born >= call.time).last() {
            self.roots.insert(root, call.id.clone());
        }
        Some(Truth::Effect {
            call: call.id.clone(),
            has_twin: self.creators.contains_key(&tag),
        })
    }

    /// The last call up to `time` that made or named the file with this tag.
    fn owner(&self, tag: &str, time: f64) -> Option<&'a Sent> {
        let owns_file = |call: &Sent| match self.creators.get(tag) {
            Some(creator) => *creator == call.id,
            None => call.arguments.contains(&format!("{tag}.")),
        };
        self.record
            .sent
            .iter()
            .rfind(|call| call.time <= time && owns_file(call))
    }

    /// Whether this is the read that the call asked for. Only a process's first one counts.
    fn count_requested_read(&mut self, event: &Value, call: &Sent) -> bool {
        let is_open = self
            .result_times
            .get(&call.id)
            .is_some_and(|end| seconds(event) < *end);
        if !call.only_reads || !is_open || text(event, "process.exe").ends_with("/git") {
            return false;
        }
        self.counted_reads
            .insert((call.id.clone(), text(event, "process.id")))
    }
}

fn log_entries<'a>(log: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    log.iter().filter(move |line| line["event"] == kind)
}

impl Record {
    pub fn new(log: &[Value], events: &[Value], work: &str) -> Record {
        let mut forks = HashMap::new();
        for fork in events
            .iter()
            .filter(|event| event["type"] == "process.fork")
        {
            forks.insert(
                text(fork, "process.id"),
                (text(fork, "process.parent"), seconds(fork)),
            );
        }
        let mut record = Record {
            sent: log_entries(log, "call").map(Sent::from_log).collect(),
            forks,
            truths: Vec::new(),
        };

        // Files come first, since they show which process trees belong to which calls.
        let mut classifier = FileClassifier::new(&record, log, work);
        let by_file: Vec<_> = events
            .iter()
            .map(|event| classifier.classify(event))
            .collect();
        let roots = classifier.roots;
        for (event, by_file) in events.iter().zip(by_file) {
            let by_process = record
                .line(&text(event, "process.id"))
                .find_map(|(id, _)| roots.get(&id));
            record.truths.push(match (by_file, by_process) {
                (Some(effect @ Truth::Effect { .. }), _) => effect,
                (_, Some(call)) => Truth::Within(call.clone()),
                (Some(incidental), None) => incidental,
                (None, None) => Truth::Housekeeping,
            });
        }
        record
    }

    /// The last call that the model had sent by `time`.
    pub fn latest_call(&self, time: f64) -> Option<&Sent> {
        self.sent[..self.sent.partition_point(|call| call.time <= time)].last()
    }

    /// A process and its ancestors that were forked in the sandbox, each with its time of birth.
    pub fn line(&self, process: &str) -> impl Iterator<Item = (String, f64)> + use<'_> {
        let ids = std::iter::successors(Some(process.to_owned()), |id| {
            Some(self.forks.get(id)?.0.clone())
        });
        ids.filter_map(|id| Some((id.clone(), self.forks.get(&id)?.1)))
    }
}
