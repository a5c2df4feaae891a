//! When something fails around the collector, the workload continues and every loss is recorded.

mod damage;
mod disk;
mod host;
mod hostile;
mod storage;

use std::process::{Child, Stdio};

use crate::harness::{Fixture, RunExt, stderr, stdout, wait_until};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [
        damage::tests(),
        disk::tests(),
        host::tests(),
        hostile::tests(),
        storage::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Starts a run that pauses between two scripts until its stdin gives a line or closes.
fn start_pausing_run(fixture: &Fixture, options: &[&str], first: &str, second: &str) -> Child {
    let run = fixture
        .run_script(
            options,
            &format!("{first}; echo > ready; read line; {second}"),
        )
        .stdin(Stdio::piped())
        .spawn_piped();
    wait_until("the first half", || {
        !stdout(
            &fixture
                .sandtrail(&["events", "--path", "ready"])
                .output()
                .unwrap(),
        )
        .is_empty()
    });
    run
}

/// Lets a paused run finish, and returns its stderr.
fn resume_and_wait(mut run: Child) -> String {
    drop(run.stdin.take());
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    stderr(&output)
}
