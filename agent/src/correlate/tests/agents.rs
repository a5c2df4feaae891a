//! What real agents are known to do.

use super::scenario::{Simulation, Step, check, describe};
use crate::event::{Source, Time};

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
fn what_is_typed_into_a_terminal_belongs_to_the_call_that_typed() {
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
fn a_file_tool_owns_its_temporary_file_but_not_a_neighbours() {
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
    // A pending cause reads as `unexplained` once the transcript has had its time.
    check(
        r#"exec 1 /p opencode
        agent-call a '{"command":"git status"}'
        fork 4 1
        exec 4 /p git status                     => none harness of opencode
        open 4 /h/.local/share/opencode/index    => none harness of opencode
        open 4 /h/.bashrc                        => none pending
        connect 4 example.com                    => none pending
        fork 5 1
        exec 5 /p sh -c 'git push'               => none pending
        exec 5 /p git push                       => none pending
        fork 6 1
        exec 6 /p sh -c '/bin/sandtrail hook'    => none harness of sandtrail"#,
    );
}

#[test]
fn a_call_lasts_to_the_end_of_the_millisecond_in_which_its_transcript_ends_it() {
    let mut simulation = Simulation::new();
    let steps = [
        (0, "fork 1 0"),
        (1_000_000, r#"agent-call a '{"file_path":"/a"}'"#),
        (2_000_000, "agent-end a"),
        (2_999_999, "open 1 /a"),
        (3_000_001, "open 1 /a"),
    ];
    for (index, (time, line)) in steps.into_iter().enumerate() {
        let mut step = Step::parse(line, Time(time));
        if let Step::Call(claim) = &mut step {
            claim.event.source = Source::ClaudeCode;
        }
        simulation.take(index, step);
    }
    let causes = [3, 4].map(|index| describe(&simulation.causes()[&index]));
    assert_eq!(causes, ["inferred a path", "none unexplained"]);
}

#[test]
fn a_hook_is_housekeeping_that_has_no_owner() {
    check(
        r#"exec 1 /p claude
        fork 4 1
        exec 4 /p /bin/sh -c ./start.sh
        open 4 /p/started     => none harness
        open 1 /h/.claude/a   => none harness of claude-code"#,
    );
}
