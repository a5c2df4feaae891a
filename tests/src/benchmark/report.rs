//! How long the report of a long session takes to write and to open.

use serde_json::{Value, json};

use super::{Spread, measure, spread};
use crate::harness::{Fixture, RunExt, action};

const CALLS: usize = 2000;

fn work() {
    let call = std::env::args().nth(3).unwrap();
    for n in 0..450 {
        drop(std::fs::File::open(format!("src/module-{n}.rs")));
    }
    for n in 0..20 {
        std::fs::write(format!("out/{call}-{n}.o"), "").unwrap();
    }
}

pub fn run(fixture: &Fixture) {
    fixture
        .command([
            "sh",
            "-c",
            "mkdir src out; for n in $(seq 0 449); do echo > src/module-$n.rs; done",
        ])
        .assert_success();
    fixture.write("work", &format!("exec {} $1", action::script(work)));
    let steps: Vec<Value> = (0..CALLS)
        .map(|call| json!(format!("sh work {call}")))
        .collect();
    fixture.mcp_session(&[], &steps.into()).assert_success();
    let events = &fixture.query(&["sandboxes"])[0]["events"];
    std::fs::remove_dir_all(fixture.work_dir.join("out")).unwrap();
    for command in [
        "baseline",
        "policy --format srt",
        "policy --format openshell",
    ] {
        let (seconds, memory) = measure(fixture, &format!("$SANDTRAIL {command}"));
        println!("`{command}` of {events} events: {seconds:.1} s and {memory:.0} MB");
    }
    let (seconds, memory) = measure(fixture, "$SANDTRAIL report");
    let Spread { median, min, max } = spread(
        (0..5)
            .map(|_| {
                crate::viewers::open_report(fixture, None)["milliseconds"]
                    .as_f64()
                    .unwrap()
            })
            .collect(),
    );
    let size = fixture.read("report.html").len() as f64 / 1e6;
    println!(
        "\nthe report of {events} events in {CALLS} calls: {size:.1} MB, \
         written in {seconds:.1} s and {memory:.0} MB"
    );
    println!("  Chromium opens it in {median} ms ({min} to {max})");
}
