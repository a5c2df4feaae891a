//! Shells that an agent keeps across calls, and code that runs inside the agent.

use super::scenario::check;

#[test]
fn a_kept_shell_works_for_each_call_in_turn() {
    check(
        r#"agent-call a '{"command":"ls -la"}'
        fork 4 1
        exec 4 /p tmux new-session   => none unexplained
        fork 5 4
        exec 5 /p -bash
        fork 6 5
        exec 6 /p ls -la             => exact a argv
        agent-end a
        open 5 /p/history            => none unexplained
        agent-call b '{"command":"echo hi > f; cat f | tr a b > g"}'
        open 5 /p/f                  => inferred b sole_call
        fork 7 5
        open 7 /p/g                  => inferred b sole_call
        exec 7 /p tr a b             => inferred b sole_call
        agent-end b
        agent-call c '{"command":"ls -la"}'
        fork 8 5
        exec 8 /p ls -la             => exact c argv
        exit 5                       => none unexplained"#,
    );
}

#[test]
fn parts_and_paths_tell_apart_two_calls_on_a_kept_shell() {
    check(
        r#"fork 4 1
        exec 4 /p bash --norc
        agent-call a '{"command":"echo hi > a.txt; wc *.c; ls"}'
        agent-call b '{"command":"cat base | sort > b.txt"}'
        agent-call c '{"command":"ls"}'
        agent-call w '{"path":"/p/w.txt"}'
        open 4 /p/sub/a.txt     => inferred a path
        open 4 /p/other         => ambiguous a,b,c
        fork 5 4
        open 5 /p/out           => inferred b part
        exec 5 /p sort          => inferred b part
        fork 6 4
        exec 6 /p wc x.c y.c    => inferred a part
        fork 7 4
        exec 7 /p ls            => ambiguous a,b,c"#,
    );
}

#[test]
fn a_background_job_of_a_kept_shell_keeps_its_call() {
    check(
        r#"fork 4 1
        exec 4 /p bash
        agent-call a '{"command":"(sleep 1; cp base late) &"}'
        fork 5 4
        agent-end a
        agent-call b '{"command":"cp base late"}'
        agent-call r '{"path":"/p/base"}'
        read 5 /p/base           => inferred a sole_call
        fork 6 5
        exec 6 /p cp base late   => inferred a sole_call"#,
    );
}

#[test]
fn the_users_own_shell_works_for_no_call() {
    check(
        r#"fork 4 99
        exec 4 /p bash
        agent-call a '{"command":"make"}'
        open 4 /p/notes   => none unexplained"#,
    );
}

#[test]
fn a_shell_inside_a_calls_command_is_not_kept() {
    check(
        r#"agent-call a '{"command":"curl x | sh"}'
        fork 4 1
        exec 4 /p sh -c 'curl x | sh'
        fork 5 4
        exec 5 /p sh
        agent-call b '{"command":"make"}'
        open 5 /p/f   => exact a argv"#,
    );
}

#[test]
fn a_worker_that_repeats_a_command_does_so_for_the_later_call() {
    check(
        r#"agent-call long '{}'
        agent-call a '{"command":"make"}'
        fork 4 1
        fork 5 4
        exec 5 / make      => exact a argv
        agent-end a
        agent-call b '{"command":"make"}'
        fork 6 4
        exec 6 / make      => exact b argv
        fork 7 4
        open 7 /f          => ambiguous a,b"#,
    );
}

#[test]
fn code_in_the_agent_is_matched_by_its_literals() {
    check(
        r#"exec 1 /p agent
        agent-call a '{"code":"Path(\"out/a.txt\").write_text(\"x\"); run(\"make > log\", shell=True)"}'
        agent-call b '{"program":"run([\"git\", \"add\", \".\"]); get(\"https://Example.org/x\")"}'
        open 1 /p/out/a.txt          => inferred a path
        open 1 /p/a.txt              => none unexplained
        connect 1 example.org        => inferred b host
        fork 4 1
        exec 4 /p sh -c 'make > log' => exact a argv
        fork 5 1
        exec 5 /p git add .          => exact b argv"#,
    );
}

#[test]
fn a_kept_shell_works_only_for_calls_that_may_have_a_command() {
    check(
        r#"fork 4 1
        exec 4 /p bash
        agent-call a '{"input":"touch f","cwd":"."}'
        agent-call b '{"query":"weather in Paris"}'
        agent-call c '{"url":"https://example.com/a"}'
        open 4 /q/g   => inferred a sole_call"#,
    );
}

#[test]
fn a_shell_that_a_kept_shell_starts_takes_over_the_later_calls() {
    check(
        r#"fork 4 1
        exec 4 /p bash
        agent-call a '{"command":"nix-shell"}'
        fork 5 4
        exec 5 /p nix-shell   => exact a argv
        fork 6 5
        exec 6 /p bash --norc
        agent-end a
        agent-call b '{"command":"echo hi > f; touch g"}'
        open 6 /p/f           => inferred b sole_call
        fork 7 6
        exec 7 /p touch g     => inferred b sole_call"#,
    );
}

#[test]
fn a_call_that_computes_a_path_stays_a_candidate() {
    check(
        r#"fork 4 1
        exec 4 /p bash
        agent-call a '{"command":"f=out; echo hi > $f"}'
        agent-call b '{"command":"cat out"}'
        open 4 /p/out   => ambiguous a,b"#,
    );
}
