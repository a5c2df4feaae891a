//! What bounds the correlator's memory and work, and the gaps that it leaves at those bounds.

use std::time::Duration;

use super::scenario::{Simulation, Step, describe, process_id};
use crate::correlate::tree::PROCESS_LIMITS;
use crate::correlate::{RETENTION, STEPS_PER_REVISION};
use crate::event::Time;

fn at(milliseconds: u64) -> Time {
    Time(0) + Duration::from_millis(milliseconds)
}

fn run(simulation: &mut Simulation, time: Time, lines: &str) {
    for line in lines.lines() {
        simulation.take(0, Step::parse(line, time));
    }
}

fn with_agent() -> Simulation {
    let mut simulation = Simulation::new();
    run(&mut simulation, at(0), "fork 1 0\nexec 1 / agent");
    simulation
}

/// The cause of the latest event.
fn last_cause(simulation: &Simulation) -> String {
    describe(&simulation.causes()[&0])
}

fn gaps(simulation: &mut Simulation) -> Vec<String> {
    let gaps = simulation.correlator.overflow.all_gaps(at(0));
    gaps.iter()
        .map(|gap| gap.detail().gap.clone().unwrap().problem.unwrap())
        .collect()
}

/// Has the correlator learn of processes, whose events are not explained.
fn add_idle_processes(simulation: &mut Simulation, time: Time, count: u32) {
    for pid in 100..100 + count {
        for line in [format!("fork {pid} 1"), format!("exec {pid} / idle {pid}")] {
            if let Step::Kernel(event) = Step::parse(&line, time) {
                simulation.correlator.learn(&event);
            }
        }
    }
}

#[test]
fn ended_processes_are_forgotten() {
    let mut simulation = Simulation::new();
    for pid in 1..1000 {
        run(
            &mut simulation,
            at(pid),
            &format!("fork {pid} {0}\nexit {0}", pid - 1),
        );
    }
    simulation.revise(at(1000) + RETENTION);
    let processes = &simulation.correlator.engine.tree.processes;
    let is_known = |pid: &u32| processes.get(process_id(&pid.to_string())).is_some();
    assert_eq!((1..1000).filter(is_known).count(), 1);
    assert_eq!(simulation.correlator.history.len(), 0);
}

#[test]
fn the_work_for_a_late_call_does_not_grow_with_the_tree() {
    let steps_with = |processes: u32| {
        let mut simulation = with_agent();
        add_idle_processes(&mut simulation, at(20), processes);
        run(&mut simulation, at(30), "fork 2 1\nexec 2 / sh -c make");
        simulation.revise(at(30));
        let before = simulation.correlator.engine.steps();
        run(
            &mut simulation,
            at(10),
            r#"agent-call a '{"command":"make"}'"#,
        );
        run(&mut simulation, at(40), "agent-end a");
        simulation.revise(at(50));
        assert_eq!(last_cause(&simulation), "exact a argv");
        simulation.correlator.engine.steps() - before
    };
    assert_eq!(steps_with(10), steps_with(10_000));
}

#[test]
fn late_calls_are_worked_off_a_bounded_part_at_a_time() {
    let mut simulation = with_agent();
    for pid in 2..3000 {
        run(
            &mut simulation,
            at(20),
            &format!("fork {pid} 1\nexec {pid} / job {}", pid % 200),
        );
    }
    run(&mut simulation, at(20), "open 1 /7");
    let before = simulation.correlator.engine.steps();
    for job in 0..200 {
        let call = format!(r#"agent-call c{job} '{{"command":"job {job}"}}'"#);
        run(&mut simulation, at(10), &call);
    }
    run(
        &mut simulation,
        at(10),
        r#"agent-call last '{"path":"/7"}'"#,
    );
    assert!(simulation.correlator.engine.steps() - before < 1000);

    let mut turns = 0;
    while simulation.correlator.is_revising() {
        let before = simulation.correlator.engine.steps();
        simulation.revise_once(at(30));
        assert!(simulation.correlator.engine.steps() - before < STEPS_PER_REVISION + 1000);
        turns += 1;
    }
    assert!(turns > 1);
    assert_eq!(last_cause(&simulation), "inferred last path");
    assert!(gaps(&mut simulation).is_empty());
}

#[test]
fn a_process_beyond_the_limit_leaves_a_gap() {
    let mut simulation = with_agent();
    let Step::Kernel(mut fork) = Step::parse("fork 2 1", at(1)) else {
        unreachable!()
    };
    for pid in 2..=PROCESS_LIMITS.total as u32 + 1 {
        assert!(simulation.correlator.overflow.is_empty());
        std::sync::Arc::make_mut(fork.process.as_mut().unwrap())
            .id
            .pid = pid;
        simulation.correlator.learn(&fork);
    }
    assert!(gaps(&mut simulation)[0].contains("too many processes"));
}

#[test]
fn too_many_open_calls_or_named_paths_leave_a_gap() {
    let mut simulation = with_agent();
    let paths = Vec::from_iter((0..300).map(|n| format!("/{n}")));
    run(
        &mut simulation,
        at(1),
        &format!("agent-call a '{}'", serde_json::json!({"paths": paths})),
    );
    assert!(gaps(&mut simulation)[0].contains("too many paths"));
    for call in 0..4096 {
        run(&mut simulation, at(1), &format!("agent-call c{call} {{}}"));
    }
    assert!(gaps(&mut simulation)[0].contains("too many calls"));
}

#[test]
fn a_call_that_comes_after_its_effects_were_forgotten_leaves_a_gap() {
    let cases = [
        ("open 1 /a", r#"{"path":"/a"}"#, 1),
        ("fork 2 1\nexec 2 / ls\nexit 2", r#"{"command":"ls"}"#, 1),
        ("open 1 /a", r#"{"command":"ls"}"#, 0),
    ];
    for (effects, arguments, expected) in cases {
        let mut simulation = with_agent();
        run(&mut simulation, at(20), effects);
        simulation.revise(at(30) + RETENTION);
        run(
            &mut simulation,
            at(25),
            &format!("agent-call later '{arguments}'"),
        );
        assert!(gaps(&mut simulation).is_empty());
        run(
            &mut simulation,
            at(10),
            &format!("agent-call a '{arguments}'"),
        );
        assert_eq!(gaps(&mut simulation).len(), expected, "{effects}");
    }
}

#[test]
fn a_late_call_is_not_forgotten_before_all_its_processes_have_it() {
    let mut simulation = with_agent();
    for pid in 2..3000 {
        run(
            &mut simulation,
            at(20),
            &format!("fork {pid} 1\nexec {pid} / job"),
        );
    }
    run(
        &mut simulation,
        at(10),
        r#"agent-call a '{"command":"job"}'"#,
    );
    run(&mut simulation, at(30), "agent-end a");
    simulation.revise(at(40) + RETENTION);
    assert_eq!(last_cause(&simulation), "exact a argv");
}

#[test]
fn more_script_than_can_be_parsed_leaves_a_gap() {
    let mut simulation = with_agent();
    run(&mut simulation, at(1), r#"agent-call a '{"command":"ls"}'"#);
    let script = "x ".repeat(600_000);
    run(
        &mut simulation,
        at(2),
        &format!("fork 2 1\nexec 2 / sh -c '{script}'"),
    );
    assert!(gaps(&mut simulation)[0].contains("too much script"));
}
