//! Replays of real agents, which `cargo xtask bench recordings` records.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::scenario::{Simulation, Step};
use crate::event::{Cause, Event, Reason};
use crate::source::Claim;

/// The latest cause of each event, by its line. With `are_calls_late`, no call is reported until
/// after the kernel's last event.
fn replay(lines: &[Value], are_calls_late: bool) -> BTreeMap<usize, Arc<Cause>> {
    let parse = |line: &Value| serde_json::from_value::<Event>(line.clone()).unwrap();
    let mut events: Vec<_> = lines.iter().map(parse).enumerate().collect();
    events.sort_by_key(|(_, event)| (are_calls_late && event.detail().tool.is_some(), event.time));
    let mut simulation = Simulation::new();
    for (index, event) in events {
        let time = event.time;
        let step = match event.kind.name() {
            "tool.start" | "tool.end" => Step::Call(Box::new(Claim::new(event))),
            "tool.seen" => continue,
            _ => Step::Kernel(event),
        };
        simulation.take(index, step);
        simulation.revise(time);
    }
    simulation.causes()
}

/// Each line's `truth` is what its cause must do, and the true call.
fn is_right(cause: &Cause, truth: &Value, lines: &[Value]) -> bool {
    let (demand, true_call) = (truth[0].as_str().unwrap(), &truth[1]);
    let is_true_call = |id: &Arc<str>| {
        let start = lines.iter().find(|line| line["tool"]["call"] == **id);
        let parent = start.map(|line| &line["tool"]["parent"]);
        // The command of one of two identical scripts has no parent.
        let is_orphan = id.starts_with("exec-") && parent.is_some_and(Value::is_null);
        *true_call == **id || parent == Some(true_call) || (is_orphan && demand != "names")
    };
    let is_listed = cause.calls().any(is_true_call);
    match demand {
        "names" => is_listed && cause.call.is_some(),
        "lists" => is_listed,
        "no other" => is_listed || cause.reason == Some(Reason::Harness),
        _ => cause.reason == Some(Reason::Harness),
    }
}

#[test]
fn recordings_of_real_agents_give_their_true_causes_in_either_order() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/correlate/recordings");
    let files: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    assert!(files.len() >= 5);
    for file in files {
        let text = std::fs::read_to_string(&file).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let (on_time, late) = (replay(&lines, false), replay(&lines, true));
        assert!(on_time.len() > 100, "{file:?}");
        for (index, cause) in on_time {
            let line = &lines[index];
            assert_eq!(cause, late[&index], "{file:?}: {line}");
            assert!(
                is_right(&cause, &line["truth"], &lines),
                "{file:?}: {cause:?} for {line}"
            );
        }
    }
}
