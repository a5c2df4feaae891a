//! The wall time of a workload when recorded, beside a control and two peers.
//!
//! The machine's speed drifts by more than is to be measured, so there are many short rounds, each
//! in another order.

use std::ffi::OsString;
use std::process::Command;

use super::{spread, under_bpftrace};
use crate::harness::{Fixture, RunExt, action, stdout};

const PEERS_EVERY: usize = 8;

/// `work` prints the seconds that it took, so that no recorder's own start is counted.
pub fn compare_with_peers(fixture: &Fixture, title: &str, rounds: usize, work: fn()) {
    let sandtrail = fixture.public_sandtrail();
    let under = |prefix: &[&str]| {
        fixture.command(prefix.iter().map(OsString::from).chain(action::argv(work)))
    };
    let variants: [(&str, &dyn Fn() -> Command); 5] = [
        ("bare", &|| under(&[])),
        ("bare again", &|| under(&[])),
        ("sandtrail", &|| {
            under(&[&sandtrail, "run", "--require-kernel", "--"])
        }),
        ("bpftrace, names unresolved", &|| {
            under_bpftrace(fixture, &action::script(work))
        }),
        ("strace -f --seccomp-bpf", &|| {
            under(&[
                "strace",
                "-f",
                "--seccomp-bpf",
                "-e",
                "trace=%file,%process,%net",
                "-o",
                "strace.log",
            ])
        }),
    ];
    let mut ratios = [const { Vec::new() }; 5];
    for round in 0..rounds {
        let mut order: Vec<usize> = (0..if round % PEERS_EVERY == 0 { 5 } else { 3 }).collect();
        order.rotate_left(round % 3);
        if round % 2 == 1 {
            order.reverse();
        }
        let mut seconds = [0.0; 5];
        for index in &order {
            seconds[*index] = stdout(&variants[*index].1().assert_success())
                .trim()
                .parse()
                .unwrap();
        }
        for index in &order {
            ratios[*index].push(if *index == 0 {
                seconds[0]
            } else {
                seconds[*index] / seconds[0]
            });
        }
    }
    assert!(
        fixture
            .query(&["sandboxes"])
            .iter()
            .all(|sandbox| sandbox["gaps"] == 0)
    );
    println!(
        "\n{title}, {:.2} s when bare: median wall time, with its 95% interval",
        spread(ratios[0].clone()).median
    );
    for ((name, _), mut ratios) in variants.iter().zip(ratios).skip(1) {
        ratios.sort_by(f64::total_cmp);
        let middle = ratios.len() / 2;
        let margin = (ratios.len() as f64).sqrt().round() as usize;
        let [median, low, high] =
            [middle, middle - margin, middle + margin].map(|index| ratios[index]);
        println!(
            "  {name:<26} {median:.3}x  ({low:.3} to {high:.3}; {} rounds)",
            ratios.len()
        );
    }
}
