//! The general rules, which need no profile.

use super::scenario::check;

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
        open 10 /history   => inferred b sole_call"#,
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
        r#"dial 1 127.0.0.1:7100 => inferred a bridge
        bridge-call a '{}'
        dial 1 127.0.0.1:8080    => none unexplained
        dial 1 127.0.0.1:9100    => none unexplained
        bridge-end a
        dial 1 127.0.0.1:7100    => ambiguous b,c
        bridge-call b '{}'
        bridge-call c '{}'
        bridge-end b
        bridge-end c
        dial 1 127.0.0.1:7100    => none unexplained"#,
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
fn a_background_job_keeps_its_call_when_its_parents_have_been_forgotten() {
    check(
        r#"agent-call a '{"command":"(server &); sleep 100"}'
        fork 10 1
        exec 10 / sh -c '(server &); sleep 100'
        fork 11 10
        fork 12 11
        exit 11
        exec 12 / server         => exact a argv
        wait 100
        open 12 /log             => exact a argv
        exit 10
        agent-end a {} '{"pid":10}'
        open 12 /log             => exact a argv"#,
    );
}

#[test]
fn a_process_keeps_a_call_that_has_been_forgotten() {
    check(
        r#"agent-call long '{"command":"sleep 100"}'
        agent-call a '{"command":"server"}'
        fork 10 1
        exec 10 / server         => exact a argv
        agent-end a
        wait 100
        agent-end long {} '{"status":"denied"}'
        exec 10 / sleep 100      => exact a argv
        open 10 /log             => exact a argv"#,
    );
}

#[test]
fn a_process_that_runs_many_programs_can_match_with_its_last() {
    let wrappers = "exec 10 / wrapper\n".repeat(40);
    check(&format!(
        "agent-call a '{{\"command\":\"ls\"}}'\nfork 10 1\n{wrappers}exec 10 / ls => exact a argv"
    ));
}
