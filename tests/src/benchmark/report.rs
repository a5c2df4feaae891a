//! How long the report of a long session takes to write and to open.

use serde_json::{Value, json};

use super::{measure, spread};
use crate::harness::{Scene, SpawnExt, act};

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

pub fn run(scene: &Scene) {
    scene
        .command([
            "sh",
            "-c",
            "mkdir src out; for n in $(seq 0 449); do echo > src/module-$n.rs; done",
        ])
        .succeed();
    scene.write("work", &format!("exec {} $1", act::script(work)));
    let steps: Vec<Value> = (0..CALLS)
        .map(|call| json!(format!("sh work {call}")))
        .collect();
    scene.session(&[], &steps.into()).succeed();
    let events = &scene.json(&["sandboxes"])[0]["events"];
    std::fs::remove_dir_all(scene.work.join("out")).unwrap();
    let (seconds, memory) = measure(scene, "$SANDTRAIL report");
    let (median, least, most) = spread(
        (0..5)
            .map(|_| {
                crate::viewers::open_report(scene, None)["milliseconds"]
                    .as_f64()
                    .unwrap()
            })
            .collect(),
    );
    let size = scene.read("report.html").len() as f64 / 1e6;
    println!(
        "\nthe report of {events} events in {CALLS} calls: {size:.1} MB, written in {seconds:.1} s and {memory:.0} MB"
    );
    println!("  Chromium opens it in {median} ms ({least} to {most})");
}
