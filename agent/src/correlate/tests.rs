//! Each case is a short story, one step a line, with the cause that a step must end up with after `=>`.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::event::{File, Net, Process, Tool, name_of};

/// The agent is process 1. It has started a tap, 2, which has started a server, 3.
const PROLOGUE: &str = "fork 1 0\nexec 1 / agent\nfork 2 1\ntap 2\nfork 3 2\nexec 3 /srv server\n";

/// The nanoseconds from one step to the next.
const STEP: i64 = 10_000_000;

enum Step {
    Tap(ProcessId),
    Event(Event, Executor),
}

fn id(pid: &str) -> ProcessId {
    ProcessId {
        pid: pid.parse().unwrap(),
        start_ticks: 1,
    }
}

fn step(index: usize, line: &str) -> Step {
    let words = shlex::split(line).unwrap();
    let word = |at: usize| words[at].as_str();
    let mut event = Event::new(Time(index as i64 * STEP), Kind::Gap, Source::Kernel);
    let mut process = Process::default();
    let mut seat = Executor::Agent;
    match word(0) {
        "tap" => return Step::Tap(id(word(1))),
        "call" | "agent-call" | "bridge-call" | "end" | "bridge-end" | "cancel" | "agent-end" => {
            let arguments = words.get(2).map(|json| serde_json::from_str(json).unwrap());
            let tool = Tool {
                call: word(1).into(),
                name: "tool".into(),
                arguments,
                status: (word(0) == "cancel").then_some(Status::Cancelled),
                ..Tool::default()
            };
            // More fields can follow the arguments.
            let mut json = serde_json::to_value(tool).unwrap();
            json.as_object_mut().unwrap().extend(
                words
                    .get(3)
                    .into_iter()
                    .flat_map(|more| serde_json::from_str::<serde_json::Map<_, _>>(more).unwrap()),
            );
            let tool = serde_json::from_value(json).unwrap();
            seat = match word(0).split_once('-') {
                Some(("agent", _)) => Executor::Agent,
                Some(_) => Executor::Bridge,
                None => Executor::McpServer(ServerId(1)),
            };
            event.kind = if word(0).ends_with("call") {
                Kind::ToolStart
            } else {
                Kind::ToolEnd
            };
            event.source = Source::Mcp;
            event = event.with(|detail| detail.tool = Some(tool));
        }
        "fork" => (event.kind, process.parent) = (Kind::ProcessFork, Some(id(word(2)))),
        "exec" => {
            let variables = words[3..].iter().map_while(|word| word.split_once('='));
            process.env = variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let argv = words[3 + process.env.len()..].into();
            (event.kind, process.cwd, process.argv) =
                (Kind::ProcessExec, Some(word(2).into()), Some(argv))
        }
        "exit" => event.kind = Kind::ProcessExit,
        "open" => {
            (event.kind, event.file) = (
                Kind::FileOpen,
                Some(File {
                    path: word(2).into(),
                    ..File::default()
                }),
            )
        }
        "connect" => {
            let net = Net {
                address: "10.0.0.1".parse().ok(),
                host: Some(word(2).into()),
                ..Net::default()
            };
            event = Event {
                kind: Kind::NetConnect,
                ..event
            }
            .with(|detail| detail.net = Some(net));
        }
        "dial" => {
            event = Event {
                kind: Kind::NetConnect,
                ..event
            }
            .with(|detail| detail.net = Some(Net::from_endpoint(word(2))));
        }
        other => panic!("no such step: {other}"),
    }
    if event.source == Source::Kernel {
        event.process = Some(Arc::new(Process {
            id: id(word(1)),
            pid: id(word(1)).pid,
            ..process
        }));
    }
    Step::Event(event, seat)
}

fn describe(cause: &Cause) -> String {
    let calls: Vec<&str> = cause.calls().map(|call| &**call).collect();
    let why = cause
        .evidence
        .map(|evidence| name_of(&evidence))
        .or(cause.reason.map(|reason| name_of(&reason)));
    [
        name_of(&cause.certainty),
        calls.join(","),
        why.unwrap_or_default(),
    ]
    .join(" ")
    .split_whitespace()
    .collect::<Vec<_>>()
    .join(" ")
}

/// The latest cause of each kernel step, when the tap's news arrives `delay` steps late.
fn causes(lines: &[&str], delay: usize) -> BTreeMap<usize, String> {
    let mut steps: Vec<_> = lines
        .iter()
        .enumerate()
        .map(|(index, line)| (index, step(index, line)))
        .collect();
    steps.sort_by_key(|(index, step)| match step {
        Step::Event(event, _) if event.source == Source::Kernel => *index,
        _ => index + delay,
    });
    let mut correlator = Correlator::new();
    let mut trail: BTreeMap<usize, Event> = BTreeMap::new();
    for (index, step) in steps {
        match step {
            Step::Tap(tap) => correlator.learn_tap(tap, ServerId(1)),
            Step::Event(mut event, seat) => {
                correlator.learn(&event, seat);
                correlator.explain(index as u64, &mut event);
                trail.insert(index, event);
            }
        }
        for revision in correlator.revise(Time(index as i64 * STEP)) {
            let update = revision.detail().update.clone().unwrap();
            for (seq, event) in &mut trail {
                let process = event.process.as_ref().map(|process| process.id);
                if update.events.contains(&(*seq as u64))
                    || (process.is_some() && process == update.process)
                {
                    event.cause = revision.cause.clone();
                }
            }
        }
    }
    trail
        .iter()
        .filter_map(|(index, event)| Some((*index, describe(event.cause.as_ref()?))))
        .collect()
}

/// The story must come out the same whether its calls are reported on time or late.
#[track_caller]
pub(super) fn check(story: &str) {
    let story = format!("{PROLOGUE}{}", story.trim());
    let (lines, expected): (Vec<_>, Vec<_>) = story
        .lines()
        .map(|line| line.split_once("=>").unwrap_or((line, "")))
        .unzip();
    for delay in [0, 2, 100] {
        let found = causes(&lines, delay);
        for (index, expected) in expected
            .iter()
            .enumerate()
            .filter(|(_, expected)| !expected.is_empty())
        {
            assert_eq!(
                found[&index],
                expected.trim(),
                "{}, with calls {delay} steps late",
                lines[index].trim()
            );
        }
    }
}

#[test]
fn a_whole_command_is_exact_from_the_root_of_its_wrappers() {
    check(
        r#"call a '{"command":"make all"}'
        call b '{"command":"make"}'
        fork 10 3                     => exact a argv
        exec 10 /srv wrapper          => exact a argv
        fork 11 10                    => exact a argv
        fork 12 10
        exec 12 /srv sh -c 'make all' => exact a argv
        open 11 /out                  => exact a argv
        fork 20 3
        exec 20 /srv /usr/bin/make    => exact b argv"#,
    );
}

#[test]
fn part_of_a_command_is_no_match() {
    check(
        r#"agent-call a '{"command":"ls"}'
        fork 10 1
        exec 10 / sh -c 'ls /tmp' => none unexplained
        fork 11 1
        exec 11 / grep -c ls      => none unexplained"#,
    );
}

#[test]
fn descendants_keep_their_call_after_it_returns() {
    check(
        r#"call a '{"command":"start"}'
        fork 10 3
        exec 10 /srv sh -c start
        fork 11 10
        exit 10
        end a
        call b '{"command":"other"}'
        open 11 /log             => exact a argv
        fork 12 11
        exec 12 /srv sh -c other => exact a argv"#,
    );
}

#[test]
fn identical_commands_at_once_are_ambiguous() {
    check(
        r#"call a '{"command":"ls"}'
        call b '{"command":"ls"}'
        call c '{"command":"pwd"}'
        fork 10 3
        exec 10 /srv sh -c ls => ambiguous a,b"#,
    );
}

#[test]
fn a_server_acts_for_its_sole_open_call() {
    check(
        r#"open 3 /before => none harness
        call a '{}'
        open 3 /during  => inferred a sole_call
        fork 10 3       => inferred a sole_call
        open 1 /agent   => none unexplained
        open 2 /tap     => none unexplained
        call b '{}'
        open 3 /both    => ambiguous a,b
        open 10 /child  => inferred a sole_call
        end a
        end b
        open 3 /after   => none harness"#,
    );
}

#[test]
fn arguments_tell_overlapping_calls_apart() {
    check(
        r#"call a '{"repo_path":"/one","url":"https://Example.org/x"}'
        call b '{"repo_path":"/two"}'
        open 3 /one/file       => inferred a path
        open 3 /oneself        => ambiguous a,b
        connect 3 example.org  => inferred a host
        fork 10 3              => inferred b path
        exec 10 /two git add   => inferred b path
        open 10 /etc/gitconfig => inferred b path
        call c '{}'
        open 3 /one/file       => ambiguous a,b,c
        open 3 /one            => inferred a path"#,
    );
}

#[test]
fn in_the_agent_only_a_named_path_is_evidence() {
    check(
        r#"agent-call a '{"file_path":"/p/a.txt"}'
        open 1 /p/a.txt => inferred a path
        open 1 /p/b.txt => none unexplained
        fork 10 1       => none unexplained
        end a
        open 1 /p/a.txt => none unexplained"#,
    );
}

#[test]
fn a_shell_kept_from_an_earlier_call_runs_later_commands() {
    check(
        r#"call a '{}'
        fork 10 3
        exec 10 /srv bash  => inferred a sole_call
        end a
        call b '{"command":"ls -l"}'
        fork 11 10
        exec 11 /srv ls -l => exact b argv
        open 10 /history   => inferred a sole_call"#,
    );
}

#[test]
fn a_worker_from_an_earlier_call_serves_the_call_that_names_its_file() {
    check(
        r#"call a '{"command":"ls"}'
        fork 10 3
        fork 11 10
        exec 11 /srv ls  => exact a argv
        end a
        call b '{"path":"/b","command":"pwd"}'
        open 10 /b       => inferred b path
        fork 12 10
        exec 12 /srv pwd => exact b argv
        open 11 /b       => exact a argv"#,
    );
}

#[test]
fn a_server_that_its_launcher_starts_during_a_call_is_not_tied_to_it() {
    check(
        r#"exec 3 /srv sh start.sh
        call a '{"command":"ls"}'
        fork 4 3
        exec 4 /srv python server.py
        fork 10 4
        exec 10 /srv ls => exact a argv
        end a
        call b '{}'
        open 4 /file    => inferred b sole_call"#,
    );
}

#[test]
fn a_server_that_is_a_shell_script_is_not_taken_for_a_launcher() {
    check(
        "exec 3 /srv sh server.sh\ncall a '{\"command\":\"ls\"}'\nfork 10 3 => exact a argv\nexec 10 /srv ls => exact a argv",
    );
}

#[test]
fn a_connection_to_a_bridge_is_for_the_call_that_follows() {
    check(
        r#"dial 1 127.0.0.1:9100 => inferred a bridge
        bridge-call a '{}'
        dial 1 127.0.0.1:8080    => none unexplained
        bridge-end a
        dial 1 127.0.0.1:9100    => ambiguous b,c
        bridge-call b '{}'
        bridge-call c '{}'
        bridge-end b
        bridge-end c
        dial 1 127.0.0.1:9100    => none unexplained"#,
    );
}

#[test]
fn a_call_that_the_agent_and_a_tap_both_see_is_one() {
    check(
        r#"agent-call a '{"path":"/a"}'
        agent-call a '{"path":"/b"}'
        call a '{"path":"/a"}'
        open 3 /c => inferred a sole_call
        open 1 /b => inferred a path
        end a
        open 1 /b => none unexplained"#,
    );
}

#[test]
fn a_cancelled_call_may_still_be_at_work() {
    check("call a '{}'\ncancel a\ncall b '{}'\nopen 3 /file => ambiguous a,b");
}

#[test]
fn ended_processes_are_forgotten() {
    let mut correlator = Correlator::new();
    for pid in 1..1000 {
        for line in [
            format!("fork {pid} {}", pid - 1),
            format!("exit {}", pid - 1),
        ] {
            let Step::Event(mut event, _) = step(pid, &line) else {
                unreachable!()
            };
            correlator.learn(&event, Executor::Agent);
            correlator.explain(0, &mut event);
        }
    }
    correlator.revise(Time(1000 * STEP) + MEMORY);
    assert_eq!(
        (1..1000)
            .filter(|pid| correlator.tree.get(id(&pid.to_string())).is_some())
            .count(),
        1
    );
    assert!(correlator.history.is_empty());
}

/// A session in which a server runs calls that overlap. Returns its steps, and the call behind each.
fn session(choices: &[(u8, u8)]) -> Vec<(String, Option<usize>)> {
    let mut lines: Vec<_> = PROLOGUE
        .lines()
        .map(|line| (line.to_owned(), None))
        .collect();
    let (mut open, mut processes, mut next) = (Vec::new(), Vec::new(), 10);
    for &(action, pick) in choices {
        next += 1;
        let pick = usize::from(pick);
        let call = open.get(pick % open.len().max(1)).copied();
        let process = processes.get(pick % processes.len().max(1)).copied();
        match (action, call, process) {
            (0, ..) => {
                open.push((next, pick % 3));
                lines.push((
                    format!(
                        r#"call c{next} '{{"command":"job {}","path":"/{next}"}}'"#,
                        pick % 3
                    ),
                    None,
                ));
            }
            (1, Some((call, job)), _) => {
                processes.push((next, call));
                lines.push((format!("fork {next} 3"), Some(call)));
                lines.push((format!("exec {next} /srv sh -c 'job {job}'"), Some(call)));
            }
            (2, Some((call, _)), _) => lines.push((
                format!("open 3 /{}/file", if pick % 2 == 0 { call } else { 0 }),
                Some(call),
            )),
            (3, Some((call, _)), _) => {
                open.retain(|(other, _)| *other != call);
                lines.push((format!("end c{call}"), None));
            }
            (4, _, Some((parent, call))) => {
                processes.push((next, call));
                lines.push((format!("fork {next} {parent}"), Some(call)));
                lines.push((format!("exec {next} /srv job {}", pick % 3), Some(call)));
            }
            (5, _, Some((pid, call))) => {
                lines.push((format!("open {pid} /{call}/file"), Some(call)))
            }
            _ => {}
        }
    }
    lines
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn the_true_call_is_named_however_late_it_is_reported(
        choices in prop::collection::vec((0..6_u8, any::<u8>()), 0..60),
        delay in 1..40_usize,
    ) {
        let session = session(&choices);
        let lines: Vec<&str> = session.iter().map(|(line, _)| line.as_str()).collect();
        let on_time = causes(&lines, 0);
        for (index, (line, truth)) in session.iter().enumerate() {
            if let Some(truth) = truth {
                let is_named = on_time[&index].split([' ', ',']).any(|word| word == format!("c{truth}"));
                prop_assert!(is_named, "{line}: {} is not c{truth}", on_time[&index]);
            }
        }
        prop_assert_eq!(causes(&lines, delay), on_time);
    }
}
