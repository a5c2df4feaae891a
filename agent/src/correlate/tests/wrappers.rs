//! Commands inside wrappers, and paths under any key, for agents that have no profile.

use proptest::prelude::*;
use serde_json::json;

use super::scenario::check;

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r#"'"'"'"#))
}

#[test]
fn a_command_is_found_in_a_wrapper_that_nobody_has_seen() {
    check(
        r#"agent-call a '{"command":"echo hi > f"}'
        agent-call b '{"do":"ls *.c | wc -l"}'
        agent-call c '{"steps":[{"run":["git","add","."]}]}'
        agent-call d '{"command":"pwd"}'
        fork 4 1
        exec 4 / bash -c -l 'umask 22; ( trap x EXIT; echo hi > f ); sync'   => exact a argv
        fork 5 1
        exec 5 / jail --run 'cd /p && sh -c "ls *.c | wc -l"'                => exact b argv
        fork 6 1
        exec 6 / git add .                                                   => exact c argv
        fork 7 1
        exec 7 / bash -c '. env; eval pwd; save'                             => exact d argv"#,
    );
}

#[test]
fn a_command_among_other_programs_or_as_a_lone_word_is_no_match() {
    check(
        r#"agent-call a '{"command":"ls"}'
        fork 4 1
        exec 4 / sh -c 'ls; git status'   => none unexplained
        fork 5 1
        exec 5 / sh -c 'which ls'         => none unexplained
        fork 6 1
        exec 6 / sh -c 'ls > listing'     => none unexplained"#,
    );
}

#[test]
fn the_longer_of_two_commands_that_fit_is_the_one() {
    check(
        r#"agent-call a '{"command":"make all"}'
        agent-call b '{"command":"cd x; make all"}'
        fork 4 1
        exec 4 / sh -c 'set -e; cd x; make all; exit $?'   => exact b argv
        fork 5 1
        exec 5 / sh -c 'set -e; make all; exit $?'         => exact a argv"#,
    );
}

#[test]
fn a_result_can_name_a_wrapper_of_the_command() {
    check(
        r#"agent-call a '{"command":"ls"}'
        agent-call b '{"command":"ls"}'
        fork 10 1
        fork 11 10
        exec 11 / ls   => exact a pid
        agent-end a {} '{"pid":10}'"#,
    );
}

#[test]
fn a_path_is_resolved_as_its_tool_would() {
    check(
        r#"fork 9 99
        exec 9 /p agent
        agent-call a '{"command":"create","path":"/p/a"}'
        agent-call b '{"input":"*** Begin Patch\n*** Add File: src/b.ts\n+x"}'
        agent-call c '{"target":"c.txt","workdir":"sub"}'
        agent-call d '{"file":"/docs/d.md"}'
        agent-call e '{"where":["../e","~/f"]}'
        open 9 /p/a           => inferred a path
        open 9 /p/sub/c.txt   => inferred c path
        open 9 /p/docs/d.md   => inferred d path
        open 9 /e             => inferred e path
        open 9 /home/u/f      => inferred e path
        open 9 /q/c.txt       => none unexplained
        fork 10 9
        exec 10 / patcher
        open 10 /p/src/b.ts   => inferred b path
        read 10 /p/a          => none unexplained"#,
    );
}

#[test]
fn a_relative_path_starts_where_the_process_was_at_the_time() {
    check(
        r#"fork 10 1
        exec 10 /p worker
        agent-call a '{"path":"a.txt"}'
        open 10 /p/a.txt   => inferred a path
        open 10 /q/a.txt   => none unexplained
        agent-end a
        exec 10 /q other"#,
    );
}

#[test]
fn an_agent_without_a_profile_keeps_its_own_state() {
    check(
        r#"fork 9 99
        exec 9 /p env scout
        exec 9 /p node /usr/bin/scout
        open 9 /h/.scout/chat   => none harness of scout
        open 9 /p/.scout/rules  => none unexplained
        open 9 /h/.other/chat   => none unexplained"#,
    );
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn a_command_is_found_at_any_depth_of_quoting(
        text in "[a-z '\"$*;|()!]{0,12}",
        wrappers in prop::collection::vec(0..3_usize, 1..4),
    ) {
        let command = format!("echo {} > f", quote(&text));
        let mut script = command.clone();
        for wrapper in wrappers {
            let before = ["source s && eval", "exec bwrap --dev /dev bash -c", "X=1 ssh box"][wrapper];
            script = format!("{before} {} < /dev/null; sync", quote(&script));
        }
        let call = quote(&json!({"command": command}).to_string());
        check(&format!("agent-call a {call}\nfork 4 1\nexec 4 / sh -c {} => exact a argv", quote(&script)));
    }
}

#[test]
fn an_id_at_a_later_exec_chooses_among_identical_commands_but_names_no_other_call() {
    check(
        r#"agent-call a '{"cmd":"ls -l"}'
        agent-call b '{"cmd":"ls -l"}'
        agent-call c '{"cmd":"pwd"}'
        fork 4 1
        exec 4 / set-up bash -c 'ls -l'                    => exact b id
        exec 4 / SANDTRAIL_CALL=b bash -c 'ls -l'
        fork 5 1
        exec 5 / set-up bash -c 'ls -l'                    => ambiguous a,b
        exec 5 / SANDTRAIL_CALL=c ls -l"#,
    );
}

#[test]
fn a_command_that_is_only_quoted_has_not_been_run() {
    check(
        r#"agent-call a '{"command":"touch a"}'
        fork 4 1
        exec 4 / git commit -m 'touch a'                      => none unexplained
        fork 5 1
        exec 5 / sh -c 'echo "touch a" >> log; git add .'     => none unexplained
        fork 6 1
        exec 6 / sh -c 'line="touch a"; eval "$line"; save'   => exact a argv"#,
    );
}

#[test]
fn a_diff_and_the_keys_of_a_table_name_files() {
    check(
        r#"exec 1 /p agent
        agent-call a '{"patch":"--- /dev/null\n+++ b/a.c\n+x"}'
        agent-call b '{"files":{"b.c":"x"}}'
        open 1 /p/a.c   => inferred a path
        open 1 /p/b.c   => inferred b path"#,
    );
}
