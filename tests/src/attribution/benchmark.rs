//! The `attribution` benchmark: runs the chosen set-ups side by side, and prints their scores.

use std::fs;
use std::sync::mpsc::{self, Sender};
use std::thread;

use super::run::WorkloadRun;
use super::score::AttributionScore;
use super::selection::SetupSelection;
use super::setup::{AgentSetup, WITH_PROFILES, WITHOUT_PROFILES};
use super::table::{self, ScoreRow};
use super::workload::AgentWorkload;
use crate::harness::{Fixture, RunExt, env_path};

const FAULTS_SHOWN: usize = 8;

/// Leave to use a core. Dropping it lets the next set-up start.
struct CorePermit(Sender<()>);

impl Drop for CorePermit {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

pub fn benchmark(_: &Fixture) {
    let selection = SetupSelection::new(std::env::args().skip(3));
    let setups = [WITH_PROFILES, WITHOUT_PROFILES]
        .concat()
        .into_iter()
        .map(AgentSetup);
    let setups: Vec<_> = setups.filter(|setup| selection.includes(*setup)).collect();
    assert!(
        !setups.is_empty(),
        "no set-up has those words: {WITH_PROFILES:?} {WITHOUT_PROFILES:?}"
    );

    let rows = run_side_by_side(&setups, &selection);
    let (without, with): (Vec<_>, Vec<_>) = rows
        .into_iter()
        .partition(|row| row.setup.has("no-profiles"));
    table::print("Each agent as a user would run it", &with);
    table::print(
        "Through the proxy, with every profile switched off",
        &without,
    );
}

/// As many set-ups are busy as there are cores. Those that sleep through their long job do not count.
fn run_side_by_side(setups: &[AgentSetup], selection: &SetupSelection) -> Vec<ScoreRow> {
    let (release, free_cores) = mpsc::channel();
    for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
        drop(CorePermit(release.clone()));
    }
    thread::scope(|scope| {
        let mut runs = Vec::new();
        for &setup in setups {
            free_cores.recv().unwrap();
            let permit = CorePermit(release.clone());
            runs.push((
                setup,
                scope.spawn(move || measure(setup, selection, permit)),
            ));
        }
        runs.into_iter()
            .map(|(setup, run)| run.join().unwrap_or_else(|_| ScoreRow::failed(setup)))
            .collect()
    })
}

fn workload(setup: AgentSetup, selection: &SetupSelection) -> AgentWorkload {
    if selection.is_short {
        return AgentWorkload::SHORT;
    }
    let mut workload = AgentWorkload::FULL;
    workload.has_job = selection.has_job;
    // These are quick enough for many more calls.
    if matches!(setup.0, "plain proxy" | "plain proxy ids") {
        workload.turns = 240;
        workload.at_once_max = 16;
    }
    workload
}

fn measure(setup: AgentSetup, selection: &SetupSelection, permit: CorePermit) -> ScoreRow {
    let fixture = Fixture::new();
    let run = WorkloadRun::new(&fixture, setup, workload(setup, selection), || drop(permit));
    let score = AttributionScore::new(&run.ground_truth, &run.events);
    let alarms = crate::findings::alarms(&fixture);

    let mut report = format!(
        "\n{} ({} s of CPU): {score}\n",
        setup.0,
        cpu_seconds(&fixture)
    );
    let mut details = String::new();
    let unexplained = if setup.has_profile() {
        &score.unexplained_faults[..]
    } else {
        &[]
    };
    for (kind, faults) in [
        ("not run", &run.problems[..]),
        ("wrong", &score.wrong_claims),
        ("missed", &score.missed_effects),
        ("finding", &alarms),
        ("unexplained", unexplained),
    ] {
        for (index, fault) in faults.iter().enumerate() {
            details += &format!("{kind}: {fault}\n");
            if index < FAULTS_SHOWN {
                report += &format!("    {kind}: {fault}\n");
            }
        }
    }
    if selection.keeps_files {
        report += &keep_files(&fixture, setup, &run, &details);
    }
    print!("{report}");
    ScoreRow {
        setup,
        score,
        alarms: alarms.len(),
        is_complete: run.problems.is_empty(),
    }
}

/// What the model, the agent and sandtrail have used together.
fn cpu_seconds(fixture: &Fixture) -> u64 {
    let statistics = fs::read_to_string(fixture.cgroup.join("cpu.stat")).unwrap();
    let usage = statistics
        .lines()
        .find_map(|line| line.strip_prefix("usage_usec "));
    usage.unwrap().parse::<u64>().unwrap() / 1_000_000
}

/// Copies the run's folder beside the binary, with all its faults, and says where it is.
fn keep_files(fixture: &Fixture, setup: AgentSetup, run: &WorkloadRun, faults: &str) -> String {
    let parent = env_path("E2E_SANDTRAIL").with_file_name("attribution");
    let folder = parent.join(setup.0.replace(' ', "-"));
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&parent).unwrap();
    let root = fixture.work_dir.parent().unwrap();
    fixture
        .command(["cp", "-a"])
        .arg(root)
        .arg(&folder)
        .assert_success();
    fs::write(folder.join("faults.txt"), faults).unwrap();
    let log: String = run
        .model_log
        .iter()
        .map(|line| format!("{line}\n"))
        .collect();
    fs::write(folder.join("model.jsonl"), log).unwrap();
    format!("    kept in {}\n", folder.display())
}
