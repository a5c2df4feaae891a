//! What really caused each event, from the model's log, the workload's file names and the kernel's
//! forks. It uses nothing that sandtrail says of calls or causes.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::harness::field_text;

#[derive(Clone, Debug, PartialEq)]
pub enum TrueCause {
    /// A change to a call's file, or the read that a call asked for.
    Effect {
        call: String,
        is_duplicate: bool,
    },
    /// Anything else by a process that was started for a call.
    InCallTree(String),
    /// The agent looked at a call's file, for that call or for itself.
    IncidentalAccess(String),
    Housekeeping,
}

impl TrueCause {
    pub fn call(&self) -> Option<&str> {
        match self {
            TrueCause::Effect { call, .. }
            | TrueCause::InCallTree(call)
            | TrueCause::IncidentalAccess(call) => Some(call),
            TrueCause::Housekeeping => None,
        }
    }
}

/// A tool call, as the scripted model logged it.
pub struct SentCall {
    pub id: String,
    pub time: f64,
    pub arguments: String,
    only_reads: bool,
}

/// What is known about a run independently of sandtrail's attribution.
pub struct GroundTruth {
    pub sent: Vec<SentCall>,
    /// By process: its parent, and when it was forked.
    pub forks: HashMap<String, (String, f64)>,
    /// By event.
    pub causes: Vec<TrueCause>,
}

pub fn seconds(event: &Value) -> f64 {
    field_text(event, "time")
        .parse::<jiff::Timestamp>()
        .unwrap()
        .as_microsecond() as f64
        / 1e6
}

/// The name in a path that the workload chose, such as `t3x0` in `.t3x0.txt.7.tmp`.
fn tag(event: &Value, work: &str) -> Option<String> {
    let path = field_text(event, "file.path");
    let tag = path
        .strip_prefix(work)?
        .split(['/', '.'])
        .find(|part| !part.is_empty())?;
    let is_numbered = tag
        .strip_prefix('t')
        .is_some_and(|rest| rest.split('x').all(|part| part.parse::<u32>().is_ok()));
    (is_numbered || tag.starts_with("same")).then(|| tag.to_owned())
}

impl SentCall {
    fn from_log(line: &Value) -> SentCall {
        let tool = field_text(line, "name");
        SentCall {
            id: field_text(line, "id"),
            time: line["t"].as_f64().unwrap(),
            arguments: format!("{}{}", line["args"], field_text(line, "input")),
            only_reads: ["read", "Read", "Grep"]
                .iter()
                .any(|name| tool.starts_with(name)),
        }
    }
}

/// Finds the call behind each event on a file that the workload named.
struct FileClassifier<'a> {
    ground_truth: &'a GroundTruth,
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
    fn new(ground_truth: &'a GroundTruth, log: &[Value], work: &'a str) -> FileClassifier<'a> {
        FileClassifier {
            ground_truth,
            work,
            creators: log_entries(log, "made")
                .map(|line| (field_text(line, "file"), field_text(line, "id")))
                .collect(),
            result_times: log_entries(log, "result")
                .map(|line| (field_text(line, "id"), line["t"].as_f64().unwrap()))
                .collect(),
            roots: HashMap::new(),
            counted_reads: HashSet::new(),
        }
    }

    /// `None` if the event is not about a call's file.
    fn classify(&mut self, event: &Value) -> Option<TrueCause> {
        let tag = tag(event, self.work)?;
        let call = self.owner(&tag, seconds(event))?;
        let is_read = event["file"]["access"] == "read";
        if !event["error"].is_null() || (is_read && !self.count_requested_read(event, call)) {
            return Some(TrueCause::IncidentalAccess(call.id.clone()));
        }
        let ancestors = self.ground_truth.ancestry(&field_text(event, "process.id"));
        if let Some((root, _)) = ancestors.filter(|(_, born)| *born >= call.time).last() {
            self.roots.insert(root, call.id.clone());
        }
        Some(TrueCause::Effect {
            call: call.id.clone(),
            is_duplicate: self.creators.contains_key(&tag),
        })
    }

    /// The last call up to `time` that made or named the file with this tag.
    fn owner(&self, tag: &str, time: f64) -> Option<&'a SentCall> {
        let owns_file = |call: &SentCall| match self.creators.get(tag) {
            Some(creator) => *creator == call.id,
            None => call.arguments.contains(&format!("{tag}.")),
        };
        self.ground_truth
            .sent
            .iter()
            .rfind(|call| call.time <= time && owns_file(call))
    }

    /// Whether this is the read that the call asked for. Only a process's first one counts.
    fn count_requested_read(&mut self, event: &Value, call: &SentCall) -> bool {
        let is_open = self
            .result_times
            .get(&call.id)
            .is_some_and(|end| seconds(event) < *end);
        if !call.only_reads || !is_open || field_text(event, "process.exe").ends_with("/git") {
            return false;
        }
        self.counted_reads
            .insert((call.id.clone(), field_text(event, "process.id")))
    }
}

fn log_entries<'a>(log: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    log.iter().filter(move |line| line["event"] == kind)
}

impl GroundTruth {
    pub fn new(log: &[Value], events: &[Value], work: &str) -> GroundTruth {
        let mut forks = HashMap::new();
        for fork in events
            .iter()
            .filter(|event| event["type"] == "process.fork")
        {
            forks.insert(
                field_text(fork, "process.id"),
                (field_text(fork, "process.parent"), seconds(fork)),
            );
        }
        let mut ground_truth = GroundTruth {
            sent: log_entries(log, "call").map(SentCall::from_log).collect(),
            forks,
            causes: Vec::new(),
        };

        // Files come first, since they show which process trees belong to which calls.
        let mut classifier = FileClassifier::new(&ground_truth, log, work);
        let by_file: Vec<_> = events
            .iter()
            .map(|event| classifier.classify(event))
            .collect();
        let roots = classifier.roots;
        for (event, by_file) in events.iter().zip(by_file) {
            let by_process = ground_truth
                .ancestry(&field_text(event, "process.id"))
                .find_map(|(id, _)| roots.get(&id));
            ground_truth.causes.push(match (by_file, by_process) {
                (Some(effect @ TrueCause::Effect { .. }), _) => effect,
                (_, Some(call)) => TrueCause::InCallTree(call.clone()),
                (Some(incidental), None) => incidental,
                (None, None) => TrueCause::Housekeeping,
            });
        }
        ground_truth
    }

    /// The last call that the model had sent by `time`.
    pub fn latest_call(&self, time: f64) -> Option<&SentCall> {
        self.sent[..self.sent.partition_point(|call| call.time <= time)].last()
    }

    /// A process and its ancestors that were forked in the sandbox, each with its time of birth.
    pub fn ancestry(&self, process: &str) -> impl Iterator<Item = (String, f64)> + use<'_> {
        let ids = std::iter::successors(Some(process.to_owned()), |id| {
            Some(self.forks.get(id)?.0.clone())
        });
        ids.filter_map(|id| Some((id.clone(), self.forks.get(&id)?.1)))
    }
}
