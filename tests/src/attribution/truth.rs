//! What really caused each event, from the model's log, the workload's file names and the kernel's
//! forks. It uses nothing that sandtrail says of calls or causes.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::workload::TWIN_TAG;
use crate::harness::field_text;

const SHELLS: [&str; 3] = ["/sh", "/bash", "/dash"];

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
    /// A process that touched no call's file, but whose command line shows that it served one of
    /// these calls: `tmux send-keys COMMAND`, or the first half of a pipe in a kept shell.
    OneOf(Vec<String>),
    /// What a kept shell does for itself or for its prompt, while these calls are open.
    KeptShell(Vec<String>),
    Housekeeping,
}

impl TrueCause {
    /// Whether it is right to name or to list these calls, of which there is at least one.
    pub fn allows(&self, claimed: &[&str]) -> bool {
        match self {
            TrueCause::Effect { call, .. }
            | TrueCause::InCallTree(call)
            | TrueCause::IncidentalAccess(call) => claimed.contains(&call.as_str()),
            TrueCause::OneOf(calls) => calls.iter().any(|call| claimed.contains(&call.as_str())),
            TrueCause::KeptShell(open) => {
                claimed.iter().all(|call| open.iter().any(|it| it == call))
            }
            TrueCause::Housekeeping => false,
        }
    }
}

/// A tool call, as the scripted model logged it.
pub struct SentCall {
    pub id: String,
    pub time: f64,
    /// When the model got the result.
    end: f64,
    pub arguments: String,
    /// These three are described in `workload.rs`. The first two may be empty.
    tag: String,
    command: String,
    only_reads: bool,
}

impl SentCall {
    fn is_open(&self, time: f64) -> bool {
        (self.time..self.end).contains(&time)
    }
}

/// What is known about a run independently of sandtrail's attribution.
pub struct GroundTruth {
    pub sent: Vec<SentCall>,
    /// By process: its parent, and when it was forked.
    forks: HashMap<String, (String, f64)>,
    /// By event.
    pub causes: Vec<TrueCause>,
}

pub fn seconds(event: &Value) -> f64 {
    let time: jiff::Timestamp = field_text(event, "time").parse().unwrap();
    time.as_microsecond() as f64 / 1e6
}

/// The name in a path that the workload chose, such as `t3x0` in `.t3x0.txt.7.tmp`.
fn tag(path: &str, work: &str) -> Option<String> {
    let tag = path
        .strip_prefix(work)?
        .split(['/', '.'])
        .find(|part| !part.is_empty())?;
    let is_numbered = tag
        .strip_prefix('t')
        .is_some_and(|rest| rest.split('x').all(|part| part.parse::<u32>().is_ok()));
    (is_numbered || tag.starts_with(TWIN_TAG)).then(|| tag.to_owned())
}

fn log_entries<'a>(log: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    log.iter().filter(move |line| line["event"] == kind)
}

fn sent_calls(log: &[Value]) -> Vec<SentCall> {
    let ends: HashMap<_, _> = log_entries(log, "result")
        .map(|line| (field_text(line, "id"), line["t"].as_f64().unwrap()))
        .collect();
    let sent_call = |line: &Value| SentCall {
        id: field_text(line, "id"),
        time: line["t"].as_f64().unwrap(),
        end: *ends.get(&field_text(line, "id")).unwrap_or(&f64::INFINITY),
        arguments: format!("{}{}", line["args"], field_text(line, "input")),
        tag: field_text(line, "tag"),
        command: field_text(line, "command"),
        only_reads: line["only_reads"] == true,
    };
    log_entries(log, "call").map(sent_call).collect()
}

/// Finds the call behind each event on a file that the workload named.
struct FileClassifier<'a> {
    sent: &'a [SentCall],
    work: &'a str,
    /// The call that made each temporary file. Only duplicate calls make those.
    creators: HashMap<String, String>,
    /// Each call and process whose requested read has been seen.
    counted_reads: HashSet<(String, String)>,
}

impl<'a> FileClassifier<'a> {
    fn new(sent: &'a [SentCall], log: &[Value], work: &'a str) -> FileClassifier<'a> {
        FileClassifier {
            sent,
            work,
            creators: log_entries(log, "made")
                .map(|line| (field_text(line, "file"), field_text(line, "id")))
                .collect(),
            counted_reads: HashSet::new(),
        }
    }

    /// `None` if the event is not about a call's file.
    fn classify(&mut self, event: &Value) -> Option<TrueCause> {
        let tag = ["file.path", "file.to"]
            .iter()
            .find_map(|field| tag(&field_text(event, field), self.work))?;
        // A busy Qwen Code can lose a command's output, which alone says which twin made the file.
        if tag.starts_with(TWIN_TAG) && !self.creators.contains_key(&tag) {
            let twins = self
                .sent
                .iter()
                .filter(|call| call.tag == TWIN_TAG && call.is_open(seconds(event)));
            return Some(TrueCause::OneOf(
                twins.map(|call| call.id.clone()).collect(),
            ));
        }
        let call = self.owner(&tag, seconds(event))?;
        let is_read = event["file"]["access"] == "read";
        if !event["error"].is_null() || (is_read && !self.count_requested_read(event, call)) {
            return Some(TrueCause::IncidentalAccess(call.id.clone()));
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
            None => call.tag == tag,
        };
        self.sent
            .iter()
            .rfind(|call| call.time <= time && owns_file(call))
    }

    /// Whether this is the read that the call asked for. Only a process's first one counts.
    fn count_requested_read(&mut self, event: &Value, call: &SentCall) -> bool {
        let is_git = field_text(event, "process.exe").ends_with("/git");
        if !call.only_reads || !call.is_open(seconds(event)) || is_git {
            return false;
        }
        self.counted_reads
            .insert((call.id.clone(), field_text(event, "process.id")))
    }
}

/// Finds the call behind a process, from the effects that it and its descendants had.
struct ProcessClassifier<'a> {
    ground_truth: &'a GroundTruth,
    /// By process: the calls that had an effect in its tree. One with several serves no one call.
    served: HashMap<String, HashSet<String>>,
    /// By process: its last exec.
    execs: HashMap<String, &'a Value>,
}

impl<'a> ProcessClassifier<'a> {
    fn new(
        ground_truth: &'a GroundTruth,
        events: &'a [Value],
        by_file: &[Option<TrueCause>],
    ) -> Self {
        let mut served = HashMap::<_, HashSet<_>>::new();
        let mut execs = HashMap::new();
        for (event, cause) in events.iter().zip(by_file) {
            let process = field_text(event, "process.id");
            if let Some(TrueCause::Effect { call, .. }) = cause {
                for (id, _) in ground_truth.ancestry(&process) {
                    served.entry(id).or_default().insert(call.clone());
                }
            }
            if event["type"] == "process.exec" && event["error"].is_null() {
                execs.insert(process, event);
            }
        }
        ProcessClassifier {
            ground_truth,
            served,
            execs,
        }
    }

    /// `None` if the process works for no call.
    fn classify(&self, event: &Value) -> Option<TrueCause> {
        // The process and its ancestors, up to the nearest one that serves several calls.
        let mut job = Vec::new();
        let mut is_in_kept_shell = false;
        for (id, born) in self.ground_truth.ancestry(&field_text(event, "process.id")) {
            if self.served.get(&id).is_some_and(|calls| calls.len() > 1) {
                is_in_kept_shell = self.is_shell(&id);
                break;
            }
            job.push((id, born));
        }
        if let Some(call) = job
            .iter()
            .find_map(|(id, born)| self.started_for(id, *born))
        {
            return Some(TrueCause::InCallTree(call.id.clone()));
        }
        for (id, born) in &job {
            let calls = self.named_by_command_line(id, *born, is_in_kept_shell);
            if !calls.is_empty() {
                return Some(TrueCause::OneOf(calls));
            }
        }
        let time = job.last().map_or_else(|| seconds(event), |(_, born)| *born);
        is_in_kept_shell.then(|| TrueCause::KeptShell(self.open_calls(time, |_| true)))
    }

    fn is_shell(&self, process: &str) -> bool {
        self.execs.get(process).is_some_and(|exec| {
            let program = field_text(exec, "process.exe");
            SHELLS.iter().any(|shell| program.ends_with(shell))
        })
    }

    /// The one call that a process served, if the process is not older than that call.
    fn started_for(&self, process: &str, born: f64) -> Option<&SentCall> {
        let id = self.served.get(process)?.iter().next()?;
        let call = self.ground_truth.sent.iter().find(|call| call.id == *id)?;
        (born >= call.time).then_some(call)
    }

    /// The open calls whose command is in a process's command line. In a kept shell it is the other
    /// way round: the command line is a part of the command.
    fn named_by_command_line(
        &self,
        process: &str,
        born: f64,
        is_in_kept_shell: bool,
    ) -> Vec<String> {
        let Some(argv) = self
            .execs
            .get(process)
            .and_then(|exec| exec["process"]["argv"].as_array())
        else {
            return Vec::new();
        };
        let words: Vec<_> = argv.iter().filter_map(Value::as_str).collect();
        let line = words.join(" ");
        self.open_calls(born, |call| {
            let is_part = is_in_kept_shell && call.command.contains(&line);
            !call.command.is_empty() && (is_part || line.contains(&call.command))
        })
    }

    fn open_calls(&self, time: f64, fits: impl Fn(&SentCall) -> bool) -> Vec<String> {
        let sent = self.ground_truth.sent.iter();
        sent.filter(|call| call.is_open(time) && fits(call))
            .map(|call| call.id.clone())
            .collect()
    }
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
            sent: sent_calls(log),
            forks,
            causes: Vec::new(),
        };

        // Files come first, since they show which process trees belong to which calls.
        let mut files = FileClassifier::new(&ground_truth.sent, log, work);
        let by_file: Vec<_> = events.iter().map(|event| files.classify(event)).collect();
        let processes = ProcessClassifier::new(&ground_truth, events, &by_file);
        let mut causes = Vec::new();
        for (event, by_file) in events.iter().zip(by_file) {
            causes.push(match by_file {
                Some(effect @ TrueCause::Effect { .. }) => effect,
                incidental => processes
                    .classify(event)
                    .or(incidental)
                    .unwrap_or(TrueCause::Housekeeping),
            });
        }
        ground_truth.causes = causes;
        ground_truth
    }

    /// The calls that should have had an effect, and had none. The agent refused them or failed, so
    /// they tested nothing.
    pub fn calls_without_effect(&self) -> Vec<&SentCall> {
        let mut with_effect = HashSet::new();
        for cause in &self.causes {
            if let TrueCause::Effect { call, .. } = cause {
                with_effect.insert(call);
            }
        }
        let sent = self.sent.iter();
        let (twins, mut others): (Vec<_>, Vec<_>) = sent
            .filter(|call| !call.tag.is_empty() && !with_effect.contains(&call.id))
            .partition(|call| call.tag == TWIN_TAG);
        // Some twins' output may be lost, but not that of all.
        if twins.len() == self.sent.iter().filter(|call| call.tag == TWIN_TAG).count() {
            others.extend(twins);
        }
        others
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
