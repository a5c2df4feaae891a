//! Runs scenarios. Each line is one step, 10 ms after the last. After `=>` stands the cause that the
//! step's event must end up with: its certainty, its calls, and its evidence or reason.
//!
//! | step | what happens |
//! | --- | --- |
//! | `fork PID PARENT`, `exit PID` | a process starts or ends |
//! | `exec PID CWD [NAME=VALUE]… ARGV…` | it starts a program |
//! | `open PID PATH`, `read PID PATH` | it opens a file for writing, or for reading |
//! | `connect PID HOST`, `dial PID ADDRESS:PORT` | it connects to a name, or to an address |
//! | `agent-call ID ARGUMENTS [FIELDS]`, `agent-end ID [{} FIELDS]` | a call that the agent runs |
//! | `call`, `end`, `cancel` | the same for a call to the MCP server, which is process 3 |
//! | `bridge-call`, `bridge-end` | the same for a call through a bridge on port 7100 |
//! | `tap PID` | the process says that it is the tap in front of that server |
//! | `wait SECONDS` | time passes |
//!
//! `ARGUMENTS` and `FIELDS`, which are more fields of `tool`, are JSON. Every scenario begins with
//! [`PROLOGUE`], which takes the pids 1 to 3. A cause can end with `of OWNER`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::agents::{Labeler, Profiles};
use crate::correlate::Correlator;
use crate::event::{
    Access, Cause, Event, File, Kind, Net, Process, ProcessId, Source, Status, Time, Tool, name_of,
};
use crate::source::{Claim, Executor, ServerId};

/// The agent is process 1. It has started a tap, 2, which has started a server, 3.
pub const PROLOGUE: &str =
    "fork 1 0\nexec 1 / agent\nfork 2 1\ntap 2\nfork 3 2\nexec 3 /srv server\n";
const STEP_INTERVAL: Duration = Duration::from_millis(10);
const SERVER: ServerId = ServerId(1);
const BRIDGE_PORT: u16 = 7100;

pub enum Step {
    Tap(ProcessId),
    Call(Box<Claim>),
    Kernel(Event),
    Wait,
}

pub fn process_id(pid: &str) -> ProcessId {
    ProcessId {
        pid: pid.parse().unwrap(),
        start_ticks: 1,
    }
}

impl Step {
    pub fn parse(line: &str, time: Time) -> Step {
        let words = shlex::split(line).unwrap();
        match words[0].as_str() {
            "tap" => Step::Tap(process_id(&words[1])),
            "wait" => Step::Wait,
            verb if verb.ends_with("call") || verb.ends_with("end") || verb == "cancel" => {
                Step::Call(Box::new(parse_call(&words, time)))
            }
            _ => Step::Kernel(parse_event(&words, time)),
        }
    }
}

fn parse_call(words: &[String], time: Time) -> Claim {
    let verb = words[0].as_str();
    let tool = Tool {
        call: words[1].as_str().into(),
        name: "tool".into(),
        arguments: words.get(2).map(|json| json.parse().unwrap()),
        status: if verb == "cancel" {
            Some(Status::Cancelled)
        } else {
            None
        },
        ..Tool::default()
    };
    let mut json = serde_json::to_value(tool).unwrap();
    if let Some(fields) = words.get(3) {
        let fields: Map<String, Value> = serde_json::from_str(fields).unwrap();
        json.as_object_mut().unwrap().extend(fields);
    }
    let kind = if verb.ends_with("call") {
        Kind::ToolStart
    } else {
        Kind::ToolEnd
    };
    let mut claim = Claim::tool(
        time,
        kind,
        Source::Mcp,
        serde_json::from_value(json).unwrap(),
    );
    if verb.starts_with("bridge-") {
        claim.executor = Executor::Bridge;
        claim.bridge_port = Some(crate::source::BridgePort::Known(BRIDGE_PORT));
    } else if !verb.starts_with("agent-") {
        claim.executor = Executor::McpServer(SERVER);
    }
    claim
}

fn parse_event(words: &[String], time: Time) -> Event {
    let id = process_id(&words[1]);
    let mut process = Process {
        id,
        pid: id.pid,
        ..Process::default()
    };
    let event = |kind: Kind| Event::new(time, kind, Source::Kernel);
    let open = |access: Access| {
        let file = File {
            path: words[2].as_str().into(),
            access: Some(access),
            ..File::default()
        };
        Event {
            file: Some(file),
            ..event(Kind::FileOpen)
        }
    };
    let connect = |net: Net| event(Kind::NetConnect).with(|detail| detail.net = Some(net));
    let event = match words[0].as_str() {
        "fork" => {
            process.parent = Some(process_id(&words[2]));
            event(Kind::ProcessFork)
        }
        "exec" => {
            let variables = words[3..].iter().map_while(|word| word.split_once('='));
            process.env = variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            process.argv = Some(words[3 + process.env.len()..].into());
            process.cwd = Some(words[2].clone());
            event(Kind::ProcessExec)
        }
        "exit" => event(Kind::ProcessExit),
        "open" => open(Access::Write),
        "read" => open(Access::Read),
        "connect" => connect(Net {
            host: Some(words[2].clone()),
            ..Net::from_host("10.0.0.1", None)
        }),
        "dial" => connect(Net::from_endpoint(&words[2])),
        other => panic!("no such step: {other}"),
    };
    Event {
        process: Some(Arc::new(process)),
        ..event
    }
}

/// A correlator, and the trail that it gives causes to.
pub struct Simulation {
    pub correlator: Correlator,
    labeler: Labeler,
    /// The kernel's events with their latest causes, each with the label that it was given under.
    trail: Vec<(usize, Event)>,
    by_process: BTreeMap<ProcessId, Vec<usize>>,
}

impl Simulation {
    pub fn new() -> Simulation {
        Simulation {
            correlator: Correlator::new(Profiles::default()),
            labeler: Labeler::new(Profiles::default()),
            trail: Vec::new(),
            by_process: BTreeMap::new(),
        }
    }

    /// Takes a step without revising anything.
    pub fn take(&mut self, label: usize, step: Step) {
        match step {
            Step::Tap(tap) => self.correlator.learn_tap(tap, SERVER),
            Step::Call(claim) => self.correlator.learn_call(&claim),
            Step::Kernel(mut event) => {
                self.labeler.label(&mut event);
                self.correlator.learn(&event);
                self.correlator.explain(self.trail.len() as u64, &mut event);
                let process = event.process.as_ref().unwrap().id;
                self.by_process
                    .entry(process)
                    .or_default()
                    .push(self.trail.len());
                self.trail.push((label, event));
            }
            Step::Wait => {}
        }
    }

    /// One turn of the collector's loop.
    pub fn revise_once(&mut self, now: Time) {
        for revision in self.correlator.revise(now) {
            let update = revision.detail().update.as_ref().unwrap();
            let of_process = update
                .process
                .iter()
                .flat_map(|id| &self.by_process[id])
                .copied();
            for seq in of_process.chain(update.events.iter().map(|seq| *seq as usize)) {
                self.trail[seq].1.cause = revision.cause.clone();
            }
        }
    }

    pub fn revise(&mut self, now: Time) {
        self.revise_once(now);
        while self.correlator.is_revising() {
            self.revise_once(now);
        }
    }

    pub fn causes(&self) -> BTreeMap<usize, Arc<Cause>> {
        self.trail
            .iter()
            .map(|(label, event)| (*label, event.cause.clone().unwrap()))
            .collect()
    }
}

pub fn describe(cause: &Cause) -> String {
    let calls: Vec<&str> = cause.calls().map(|call| &**call).collect();
    let mut words = vec![name_of(&cause.certainty), calls.join(",")];
    words.extend(cause.evidence.as_ref().map(name_of));
    words.extend(cause.reason.as_ref().map(name_of));
    words.extend(cause.owner.as_ref().map(|owner| format!("of {owner}")));
    words.retain(|word| !word.is_empty());
    words.join(" ")
}

/// The latest cause of each kernel event by its line, when calls are reported `delay` steps late.
pub fn causes(lines: &[&str], delay: usize) -> BTreeMap<usize, String> {
    let mut time = Time(0);
    let mut steps = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        time = match line.trim().strip_prefix("wait ") {
            Some(seconds) => time + Duration::from_secs(seconds.parse().unwrap()),
            None => time + STEP_INTERVAL,
        };
        steps.push((index, time, Step::parse(line, time)));
    }
    // No call is delayed past the next wait.
    let next_wait =
        |index: usize| (index..lines.len()).find(|at| lines[*at].trim().starts_with("wait "));
    steps.sort_by_key(|(index, _, step)| match step {
        Step::Kernel(_) | Step::Wait => *index,
        Step::Call(_) | Step::Tap(_) => {
            (index + delay).min(next_wait(*index).unwrap_or(usize::MAX))
        }
    });
    let mut simulation = Simulation::new();
    for (index, time, step) in steps {
        simulation.take(index, step);
        simulation.revise(time);
    }
    simulation
        .causes()
        .iter()
        .map(|(index, cause)| (*index, describe(cause)))
        .collect()
}

/// The scenario must come out the same whether its calls are reported on time or late.
#[track_caller]
pub fn check(scenario: &str) {
    let scenario = format!("{PROLOGUE}{}", scenario.trim());
    let split = scenario
        .lines()
        .map(|line| line.split_once("=>").unwrap_or((line, "")));
    let (lines, expected): (Vec<_>, Vec<_>) = split.unzip();
    for delay in [0, 2, 100] {
        let found = causes(&lines, delay);
        for (index, expected) in expected.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let line = lines[index].trim();
            assert_eq!(
                found[&index],
                expected.trim(),
                "{line}, with calls {delay} steps late"
            );
        }
    }
}
