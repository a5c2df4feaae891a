//! Each limit leaves a gap when it could hide a finding, and none in ordinary work.

use serde_json::json;

use super::*;
use crate::event::{Status, Tool};

/// What there was too much of, for each gap. Nothing is flushed until the end.
fn overflows_with(policy: FindingsPolicy, events: impl IntoIterator<Item = Event>) -> Vec<String> {
    let mut engine = RuleEngine::new(Arc::new(policy));
    for (event, seq) in events.into_iter().zip(1..) {
        engine.observe(seq, &event);
    }
    let raised = engine.flush(Time::MAX);
    assert!(!engine.has_pending());
    let problems = raised
        .iter()
        .filter_map(|event| event.detail().gap.as_ref()?.problem.as_ref());
    problems
        .filter_map(|problem| Some(problem.split_once("too many ")?.1.to_owned()))
        .collect()
}

fn overflows(events: impl IntoIterator<Item = Event>) -> Vec<String> {
    overflows_with(FindingsPolicy::default(), events)
}

fn write(pid: u32, path: &str) -> Event {
    open(0, pid, path, Access::Write, by_call("a"))
}

fn read_credential(pid: u32) -> Event {
    open(0, pid, "/h/.aws/credentials", Access::Read, by_call("a"))
}

fn by_process(kind: Kind, second: i64, pid: u32) -> Event {
    Event {
        kind,
        file: None,
        ..open(second, pid, "", Access::Read, by_call("a"))
    }
}

fn connect(pid: u32) -> Event {
    by_process(Kind::NetConnect, 0, pid)
        .with(|detail| detail.net = Some(Net::from_host("192.0.2.1", Some(443))))
}

fn exec(pid: u32, program: &str) -> Event {
    let mut event = by_process(Kind::ProcessExec, 0, pid);
    let process = Arc::make_mut(event.process.as_mut().unwrap());
    process.exe = Some(program.into());
    process.argv = Some(vec![program.into()]);
    event
}

fn tool_event(kind: Kind, call: u32, name: &str) -> Event {
    let tool = Tool {
        call: call.to_string().into(),
        name: name.into(),
        status: (kind == Kind::ToolEnd).then_some(Status::Ok),
        annotations: Some(json!({"readOnlyHint": true})),
        ..Tool::default()
    };
    Event::new(Time(0), kind, Source::Mcp).with(|detail| detail.tool = Some(tool))
}

#[test]
fn a_full_queue_leaves_a_gap_unless_its_rule_is_off() {
    let flood = || (0..3000).map(|pid| write(pid, "/h/.bashrc"));
    assert_eq!(overflows(flood()), ["matches at once"]);
    let settings = toml::from_str("severity.persistence-write = 'off'").unwrap();
    let policy = FindingsPolicy::new(&settings, None).unwrap();
    assert_eq!(overflows_with(policy, flood()), [""; 0]);
}

#[test]
fn a_sampled_rule_leaves_a_gap_only_for_matches_that_it_would_confirm() {
    let policy =
        || FindingsPolicy::new(&FindingsSettings::default(), Some(&Baseline::default())).unwrap();
    let by_calls = (0..3000).map(|pid| write(pid, "/a"));
    assert_eq!(overflows_with(policy(), by_calls), ["matches at once"]);

    let own = |n| {
        open(
            0,
            1,
            &format!("/{n}"),
            Access::Write,
            Cause::harness_of("codex"),
        )
    };
    assert_eq!(overflows_with(policy(), (0..40).map(own)), [""; 0]);
    let hidden = Event {
        cause: own(0).cause,
        ..connect(1)
    };
    assert_eq!(
        overflows_with(policy(), (0..40).map(own).chain([hidden])),
        ["matches by one process"]
    );
}

#[test]
fn a_finding_stands_for_the_further_matches_of_its_process() {
    let writes = (0..40).map(|n| write(1, &format!("/{n}/.bashrc")));
    assert_eq!(overflows(writes), [""; 0]);
}

#[test]
fn the_credential_rule_reports_its_limits() {
    assert_eq!(
        overflows((0..300).map(read_credential)),
        ["credential reads"]
    );
    let connections = || (0..300).map(connect);
    assert_eq!(overflows(connections()), [""; 0]);
    assert_eq!(
        overflows(connections().chain([read_credential(0)])),
        ["open connections"]
    );
    let reads = (0..300).map(|_| read_credential(1));
    assert_eq!(
        overflows([connect(1)].into_iter().chain(reads)),
        ["matches at once"]
    );
}

#[test]
fn the_download_rule_reports_its_limits() {
    let download = |program| {
        let writes = (0..40_000).map(|n| write(1, &format!("/{n}")));
        [exec(1, program), connect(1)].into_iter().chain(writes)
    };
    assert_eq!(overflows(download("/bin/wget")), ["downloaded files"]);
    assert_eq!(overflows(download("/bin/npm")), [""; 0]);

    assert_eq!(overflows((0..1100).map(connect)), ["connected processes"]);
    let short_lived = |pid| [connect(pid), by_process(Kind::ProcessExit, 0, pid)];
    assert_eq!(overflows((0..1100).flat_map(short_lived)), [""; 0]);

    let redirect = |pid| [exec(pid, "/bin/sh"), write(pid, "/a")];
    assert_eq!(overflows((0..1100).flat_map(redirect)), ["redirections"]);
}

#[test]
fn the_tool_definition_rule_reports_its_limits() {
    let tools = (0..8193).map(|n| tool_event(Kind::ToolDefine, 0, &format!("t{n}")));
    assert_eq!(overflows(tools), ["tools", "tools"]);

    let calls = |kinds: &[Kind]| {
        let mut events = vec![tool_event(Kind::ToolDefine, 0, "t")];
        for call in 0..8193 {
            events.extend(kinds.iter().map(|kind| tool_event(*kind, call, "t")));
        }
        events
    };
    assert_eq!(overflows(calls(&[Kind::ToolStart])), ["calls"]);
    assert_eq!(overflows(calls(&[Kind::ToolStart, Kind::ToolEnd])), [""; 0]);
}

#[test]
fn the_outlived_call_rule_reports_its_limits() {
    let fork = |pid| by_process(Kind::ProcessFork, 0, pid);
    let end = |call| tool_event(Kind::ToolEnd, call, "t");
    assert_eq!(overflows((0..33_000).map(fork)), ["running processes"]);
    assert_eq!(overflows((0..33_000).map(end)), ["returned calls"]);

    let build = || (0..1100).flat_map(|pid| [fork(pid), by_process(Kind::ProcessExit, 5, pid)]);
    assert_eq!(overflows(build()), [""; 0]);
    assert_eq!(overflows(build().chain([end(0)])), ["exited processes"]);
}
