//! The collector's time and memory at some work, and at ten times as much.

use std::fs::File;

use super::measured_run::MeasuredRun;
use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, action, linux};

/// Slowly enough that nothing is lost.
fn open_each(count: usize, name: impl Fn(usize) -> String) {
    for number in 0..count {
        drop(File::open(name(number)));
        if number % 1000 == 999 {
            std::thread::sleep(std::time::Duration::from_millis(3));
        }
    }
}

fn size() -> usize {
    std::env::var("SIZE").unwrap().parse().unwrap()
}

fn open_calls() {
    let mut client = McpClient::start();
    for call in 0..size() {
        client.send(serde_json::json!({"command": format!("sleep 3; echo > made-{call}")}));
    }
    open_each(200_000, |_| "absent".into());
    for _ in 0..size() {
        client.receive();
    }
}

pub fn run(fixture: &Fixture) {
    let cases: [(&str, usize, fn()); 4] = [
        ("events", 200_000, || {
            open_each(size(), |number| format!("absent-{}", number % 100))
        }),
        ("distinct paths", 200_000, || {
            open_each(size(), |number| format!("absent-{number}"))
        }),
        ("processes", 10_000, || {
            for _ in 0..size() {
                linux::wait(linux::fork(|| {}));
            }
        }),
        ("open calls", 25, open_calls),
    ];
    println!("\nthe collector at ten times the work");
    for (name, size, work) in cases {
        let [(cpu, memory), (more_cpu, more_memory)] = [size, 10 * size].map(|size| {
            let mut recorded = MeasuredRun::start(fixture, &action::script(work), |run| {
                run.env("SIZE", size.to_string())
            });
            let (cpu, [_, memory, _]) = recorded.measure();
            assert_eq!(recorded.finish().1, 0, "events were lost");
            (cpu, memory)
        });
        println!(
            "  {size:>7} {name:<15} {cpu:.2} s, then {:.1}x;  {memory:.0} MB, \
             then {more_memory:.0} MB",
            more_cpu / cpu
        );
    }
}
