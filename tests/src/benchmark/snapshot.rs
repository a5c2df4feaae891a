//! What a snapshot costs, beside `cp -a` and `git status`.

use std::time::Instant;

use serde_json::json;

use super::{compare_over, measure};
use crate::harness::{Fixture, RunExt, wait_until};

const FILES: usize = 50_000;
const FILE_BYTES: usize = 10_000;
const ROUNDS: usize = 5;
const CALLS: usize = 100;

/// Its files differ, and are a hundred to a folder.
fn make_tree(fixture: &Fixture, files: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = [0; FILE_BYTES];
    for number in 0..files {
        let folder = fixture
            .work_dir
            .join(format!("{}/{}", number / 1000, number / 100));
        std::fs::create_dir_all(&folder).unwrap();
        random.fill(&mut bytes);
        std::fs::write(folder.join(number.to_string()), bytes).unwrap();
    }
}

pub fn run(fixture: &Fixture) {
    make_tree(fixture, FILES);
    // The repository is beside the tree, so that the snapshot and the copy get the same files.
    let git = "git --git-dir=../repository --work-tree=.";
    fixture.shell(&[&format!("{git} init -q; {git} -c core.compression=0 add -A; {git} commit -qm first; sleep 1; {git} status -s")]);
    let time = |preparation: &str, script: &str| {
        fixture.shell(&[preparation, "sync"]);
        let started = Instant::now();
        fixture.shell(&[script]);
        started.elapsed().as_nanos() as f64
    };
    // Loading the probes takes as long with or without a snapshot, so they are left out.
    let until_start = |preparation: &str| {
        fixture.shell(&[preparation, "sync"]);
        let times = fixture.shell(&[
            "date +%s%N",
            "$SANDTRAIL run --snapshot --probes off -- date +%s%N",
        ]);
        let times: Vec<f64> = times.lines().map(|it| it.parse().unwrap()).collect();
        times[1] - times[0]
    };
    let title = "50,000 files and 500 MB, until the command starts";
    compare_over(
        ROUNDS,
        &format!("{title}, the first time"),
        &[
            ("cp -a", &|| {
                time("rm -rf ../copy ../data", "cp -a . ../copy")
            }),
            ("run --snapshot", &|| until_start("rm -rf ../copy ../data")),
        ],
    );
    compare_over(
        2 * ROUNDS + 1,
        &format!("{title}, later"),
        &[
            ("git status", &|| time("", &format!("{git} status -s"))),
            ("run --snapshot", &|| until_start("")),
        ],
    );
    fixture.shell(&["rm -rf ../data"]);
    for (what, command) in [
        ("the first snapshot", "run --snapshot -- rm -r 0"),
        ("undo", "undo --yes"),
    ] {
        println!(
            "  peak memory of {what}: {:.0} MB",
            measure(fixture, &format!("$SANDTRAIL {command}")).1
        );
    }

    let small = Fixture::new();
    make_tree(&small, FILES / 10);
    compare_over(
        ROUNDS,
        "CPU of `run` for each call that changes one file",
        &[
            ("5,000 files", &|| cost_of_a_call(&small)),
            ("50,000 files", &|| cost_of_a_call(fixture)),
        ],
    );
}

fn cost_of_a_call(fixture: &Fixture) -> f64 {
    fixture.shell(&["rm -f ../ready ../go ../done ../end"]);
    let pause = |said: &str, awaited: &str| {
        json!(format!(
            "echo > ../{said}; until test -e ../{awaited}; do sleep 0.05; done"
        ))
    };
    let mut steps = vec![pause("ready", "go")];
    for number in 0..CALLS {
        steps.extend([
            json!(format!("echo more >> 1/10/{}", 1000 + number)),
            json!(0.02),
        ]);
    }
    steps.extend([json!(0.2), pause("done", "end")]);
    let run = fixture
        .mcp_session(&["--snapshot"], &json!(steps))
        .spawn_piped();
    let cpu_at = |said: &str, awaited: &str| {
        wait_until(said, || !fixture.read(said).is_empty());
        let cpu = super::usage(run.id().into()).cpu_nanoseconds;
        fixture.write(awaited, "");
        cpu
    };
    let before = cpu_at("../ready", "../go");
    let cost = (cpu_at("../done", "../end") - before) / CALLS as f64;
    assert!(run.wait_with_output().unwrap().status.success());
    cost
}
