//! One run of an agent on the workload.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use super::setup::AgentSetup;
use super::truth::GroundTruth;
use super::workload::{AgentWorkload, JOB_FINISHED, JOB_STARTED};
use crate::harness::{Fixture, agent};

pub struct WorkloadRun {
    pub ground_truth: GroundTruth,
    pub events: Vec<Value>,
    pub model_log: Vec<Value>,
    /// The ways in which the agent did not do what the script asked.
    pub problems: Vec<String>,
}

impl WorkloadRun {
    /// `on_idle` is called once the run needs little more of the processor: when the workload's
    /// long job starts, or else at the end.
    pub fn new(
        fixture: &Fixture,
        setup: AgentSetup,
        workload: AgentWorkload,
        on_idle: impl FnOnce(),
    ) -> WorkloadRun {
        let script = workload.script(fixture, &*agent::find(setup.0));
        let mut model = fixture.start_model(&script);
        let messages = fixture.work_dir.with_file_name("stderr");
        let mut child = setup
            .command(fixture, &mut model)
            .stdout(Stdio::null())
            .stderr(File::create(&messages).unwrap())
            .spawn()
            .unwrap();
        while child.try_wait().unwrap().is_none() && !fixture.work_dir.join(JOB_STARTED).exists() {
            std::thread::sleep(Duration::from_millis(50));
        }
        on_idle();
        let status = child.wait().unwrap();
        let messages = String::from_utf8_lossy(&fs::read(messages).unwrap()).into_owned();
        let last_lines: Vec<_> = messages.lines().rev().take(30).collect();
        let last_lines = Vec::from_iter(last_lines.into_iter().rev()).join("\n");
        assert!(status.success(), "{}: {status}\n{last_lines}", setup.0);

        let events = fixture.query(&["events", "--all"]);
        let model_log = model.into_log();
        let ground_truth = GroundTruth::new(&model_log, &events, &fixture.path(""));
        let problems = problems(fixture, &script, &ground_truth);
        WorkloadRun {
            ground_truth,
            events,
            model_log,
            problems,
        }
    }
}

fn problems(fixture: &Fixture, script: &Value, ground_truth: &GroundTruth) -> Vec<String> {
    let mut problems = Vec::new();
    let turns = script.as_array().unwrap().iter();
    let scripted: usize = turns
        .map(|turn| turn["calls"].as_array().unwrap().len())
        .sum();
    let sent = ground_truth.sent.len();
    if sent != scripted {
        problems.push(format!("the model sent {sent} calls, not {scripted}"));
    }
    for call in ground_truth.calls_without_effect() {
        problems.push(format!(
            "{} had no effect: {:.200}",
            call.id, call.arguments
        ));
    }
    if fixture.work_dir.join(JOB_STARTED).exists() && !fixture.work_dir.join(JOB_FINISHED).exists()
    {
        problems.push("the background job was cut short".into());
    }
    problems
}
