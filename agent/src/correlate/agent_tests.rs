//! Stories of what agents do, and recordings of the real ones. `cargo xtask bench recordings` makes those.

use serde_json::Value;

use super::tests::check;
use super::*;
use crate::event::Reason;

#[test]
fn an_id_tells_identical_commands_apart_and_cannot_be_changed() {
    check(
        r#"agent-call a '{"command":"ls"}'
        agent-call b '{"command":"ls"}'
        agent-call c '{"command":"id"}'
        fork 4 1                             => exact b id
        exec 4 / SANDTRAIL_CALL=b wrapper    => exact b id
        fork 5 4
        exec 5 / SANDTRAIL_CALL=a sh -c ls   => exact b id
        exec 5 / sh -c id                    => exact b id"#,
    );
}

#[test]
fn a_shell_that_serves_several_calls_is_no_wrapper_of_one() {
    check(
        r#"agent-call a '{"command":"ls"}'
        agent-call b '{"command":"id"}'
        fork 4 1
        exec 4 / bash   => ambiguous a,b
        fork 5 4
        exec 5 / ls     => exact a argv
        fork 6 4
        exec 6 / id     => exact b argv"#,
    );
    check(
        r#"agent-call a '{"command":"ls"}'
        fork 4 1
        fork 5 4
        exec 5 / ls   => exact a argv
        agent-end a
        agent-call b '{"command":"echo > f"}'
        open 4 /f     => ambiguous a,b"#,
    );
}

#[test]
fn a_trace_context_counts_only_where_it_first_appears() {
    check(
        r#"exec 3 / TRACEPARENT=t1 server
        call a {} '{"traceparent":"t1"}'
        call b {} '{"traceparent":"t2"}'
        fork 4 3
        exec 4 / TRACEPARENT=t1 ls   => ambiguous a,b
        fork 5 3
        exec 5 / TRACEPARENT=t2 ls   => exact b id"#,
    );
}

#[test]
fn a_result_settles_identical_commands() {
    check(
        r#"agent-call a '{"command":"ls"}'
        agent-call b '{"command":"ls"}'
        agent-call c '{"command":"id"}'
        agent-call d '{"command":"id"}'
        fork 4 1
        exec 4 / sh -c ls   => exact b pid
        fork 5 1
        exec 5 / sh -c ls   => exact a pid
        fork 6 1
        exec 6 / sh -c id   => exact d argv
        agent-end a {} '{"pid":5}'
        agent-end b {} '{"pid":4}'
        agent-end c {} '{"status":"denied"}'"#,
    );
}

#[test]
fn what_is_typed_into_a_terminal_is_the_typists() {
    check(
        r#"agent-call a '{"cmd":"sh"}'
        fork 4 1
        exec 4 / sh   => exact a argv
        agent-end a {} '{"terminal":7}'
        agent-call b '{"session_id":7,"chars":"x &"}'
        fork 5 4      => inferred b terminal
        agent-end b {} '{"terminal":7}'
        agent-call c '{"session_id":7,"chars":"echo > f"}'
        agent-call d '{"session_id":7,"chars":""}'
        open 4 /f     => inferred c terminal
        open 5 /g     => inferred b terminal"#,
    );
}

#[test]
fn a_scripts_command_is_the_scripts_until_its_own_call_is_known() {
    check(
        r#"agent-call s '{"input":"code"}' '{"name":"exec"}'
        fork 4 1
        exec 4 / CODEX_TOOL_CALL_ID=e1 ls   => inferred s script
        fork 5 1
        exec 5 / CODEX_TOOL_CALL_ID=e2 ls   => exact e2 id
        exit 5
        agent-call e2 {} '{"parent":"s"}'"#,
    );
}

#[test]
fn a_file_tool_owns_its_draft_but_not_a_neighbours() {
    check(
        r#"agent-call w '{"file_path":"/p/x/../a"}'
        agent-call r '{"file_path":"/p/a"}' '{"name":"Read"}'
        open 1 /p/a.tmp.12.9f   => inferred w path
        open 1 /p/.a.9f-1.tmp   => inferred w path
        open 1 /p/a.txt.tmp     => none unexplained
        open 1 /q/a.tmp         => none unexplained"#,
    );
}

#[test]
fn housekeeping_is_no_cover_for_other_work() {
    check(
        r#"exec 1 /p opencode
        agent-call a '{"command":"git status"}'
        fork 4 1
        exec 4 /p git status                     => none harness
        open 4 /h/.local/share/opencode/index    => none harness
        open 4 /h/.bashrc                        => none unexplained
        connect 4 example.com                    => none unexplained
        fork 5 1
        exec 5 /p sh -c 'git push'               => none unexplained
        exec 5 /p git push                       => none unexplained
        fork 6 1
        exec 6 /p sh -c '/bin/sandtrail hook'    => none harness"#,
    );
}

/// The latest cause of each event. With `are_calls_late`, no call is heard of until the kernel has told all.
fn replay(events: &[Event], are_calls_late: bool) -> Vec<Option<Arc<Cause>>> {
    let (mut correlator, mut events) = (Correlator::new(), events.to_vec());
    let mut order: Vec<_> = (0..events.len()).collect();
    order.sort_by_key(|at| {
        (
            are_calls_late && events[*at].detail().tool.is_some(),
            events[*at].time,
        )
    });
    for at in order {
        correlator.learn(&events[at], Executor::Agent);
        correlator.explain(at as u64, &mut events[at]);
        for revision in correlator.revise(events[at].time) {
            let update = revision.detail().update.clone().unwrap();
            for (seq, event) in (0..)
                .zip(&mut events)
                .filter(|(_, event)| event.cause.is_some())
            {
                if update.events.contains(&seq)
                    || event.process.as_ref().map(|process| process.id) == update.process
                {
                    event.cause = revision.cause.clone();
                }
            }
        }
    }
    events.into_iter().map(|event| event.cause).collect()
}

#[test]
fn recordings_of_real_agents_give_their_true_causes_in_either_order() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/correlate/recordings");
    let files: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(files.len() >= 5);
    for file in files {
        let lines: Vec<Value> = std::fs::read_to_string(&file)
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect();
        let events: Vec<Event> = lines
            .iter()
            .map(|line| serde_json::from_value(line.clone()).unwrap())
            .collect();
        let parent = |id: &str| {
            lines
                .iter()
                .find(|line| line["tool"]["call"] == id)
                .map(|line| &line["tool"]["parent"])
        };
        for ((line, on_time), late) in lines
            .iter()
            .zip(replay(&events, false))
            .zip(replay(&events, true))
        {
            assert_eq!(on_time, late, "{file:?}: {line}");
            let (Some(cause), call) = (on_time, &line["truth"][1]) else {
                continue;
            };
            let is_listed = cause.calls().any(|id| {
                *call == **id
                    || parent(id) == Some(call)
                    || (id.starts_with("exec-")
                        && parent(id).is_some_and(Value::is_null)
                        && line["truth"][0] != "names")
            });
            let is_right = match line["truth"][0].as_str().unwrap() {
                "names" => is_listed && cause.call.is_some(),
                "lists" => is_listed,
                "no other" => is_listed || cause.reason == Some(Reason::Harness),
                _ => cause.reason == Some(Reason::Harness),
            };
            assert!(is_right, "{file:?}: {cause:?} for {line}");
        }
    }
}
