//! An agent with no profile that types all its commands into one shell.

use serde_json::json;

use crate::attribution::{self, AgentSetup};
use crate::harness::agent::turn;
use crate::harness::{Fixture, RunExt};

tests! {
    each_write_through_a_pipe_names_its_call ["python3"],
    each_write_through_a_pty_names_its_call ["python3"],
    causes_are_right_through_a_pipe ["python3"],
    causes_are_right_through_a_pty ["python3"],
}

/// Each turn's calls: the command, and the file that it writes, if any.
const TURNS: &[&[(&str, &str)]] = &[
    // The shell starts during this call, and must not become its own.
    &[("ls -la", "")],
    &[("echo hi > builtin", "builtin")],
    &[("mkdir sub && cd sub", "sub")],
    &[("printf '%s\\n' a b >> appended; cd ..", "sub/appended")],
    &[("sort < base.txt | uniq > piped", "piped")],
    &[("for n in 1; do echo $n > loop$n; done", "loop1")],
    // The job writes while a later call is open.
    &[(
        "(until [ -e go ]; do sleep 0.02; done; echo > late) > /dev/null 2>&1 &",
        "late",
    )],
    &[
        ("echo > one", "one"),
        ("cp base.txt two", "two"),
        ("echo > three", "three"),
    ],
    &[("touch go; until [ -e late ]; do sleep 0.02; done", "go")],
];

fn check_writes(fixture: &Fixture, setup: &'static str) {
    fixture.write("base.txt", "old\n");
    let mut script = Vec::new();
    let mut expected = Vec::new();
    for (number, calls) in TURNS.iter().enumerate() {
        let mut tools = Vec::new();
        for (index, (command, file)) in calls.iter().enumerate() {
            tools.push(("bash", json!({"command": command})));
            if !file.is_empty() {
                expected.push((*file, vec![format!("call_mock0x{number}x{index}")]));
            }
        }
        script.push(turn(&tools));
    }
    let mut model = fixture.start_model(&script.into());
    AgentSetup(setup)
        .command(fixture, &mut model)
        .assert_success();

    let trail = fixture.latest_trail();
    let found: Vec<_> = expected
        .iter()
        .map(|(file, _)| (*file, trail.writers(file)))
        .collect();
    assert_eq!(found, expected);
}

fn each_write_through_a_pipe_names_its_call(fixture: &Fixture) {
    check_writes(fixture, "plain proxy pipe");
}

fn each_write_through_a_pty_names_its_call(fixture: &Fixture) {
    check_writes(fixture, "plain proxy pty");
}

fn causes_are_right_through_a_pipe(fixture: &Fixture) {
    attribution::check(fixture, "plain proxy pipe");
}

fn causes_are_right_through_a_pty(fixture: &Fixture) {
    attribution::check(fixture, "plain proxy pty");
}
