//! What recording costs a real build that fills both cores: zstd's C source, with `make -j2`.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::Instant;

use super::measured_run::MeasuredRun;
use super::{proc_number, spread, under_bpftrace};
use crate::harness::{Fixture, RunExt, action, env_path, field_text, stdout};

/// The machine's speed drifts by more than is to be measured, so there are many short rounds, each
/// in another order.
const ROUNDS: usize = 96;
const PEERS_EVERY: usize = 8;
const MAKEFILE: &str = "\
CFLAGS = -Ilib -Ilib/common $(O)
slice: $(patsubst %.c,%.o,$(wildcard lib/common/*.c lib/decompress/*.c lib/dictBuilder/*.c))
whole: $(patsubst %.c,%.o,$(wildcard lib/*/*.c))
slice whole:\n\tar rcs $@.a $^\n";

fn build_slice() {
    let started = Instant::now();
    Command::new("make")
        .args(["-sBj2", "slice"])
        .assert_success();
    println!("{}", started.elapsed().as_secs_f64());
}

pub fn run(fixture: &Fixture) {
    fixture
        .command(["cp", "-r"])
        .arg(env_path("E2E_C_SOURCE"))
        .arg("lib")
        .assert_success();
    fixture.write("Makefile", MAKEFILE);
    wall_time(fixture);
    cpu_and_disk(fixture);
}

fn wall_time(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    let under = |prefix: &[&str]| {
        fixture.command(
            prefix
                .iter()
                .map(OsString::from)
                .chain(action::argv(build_slice)),
        )
    };
    let variants: [(&str, &dyn Fn() -> Command); 5] = [
        ("bare", &|| under(&[])),
        ("bare again", &|| under(&[])),
        ("sandtrail", &|| {
            under(&[&sandtrail, "run", "--require-kernel", "--"])
        }),
        ("bpftrace, names unresolved", &|| {
            under_bpftrace(fixture, &action::script(build_slice))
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
    for round in 0..ROUNDS {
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
        "\na slice of a C build, {:.2} s when bare: median wall time, with its 95% interval",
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

fn cpu_and_disk(fixture: &Fixture) {
    // For as long as this is open, the kernel adds up the time in each probe.
    const BPF_ENABLE_STATS: i32 = 32;
    let statistics = sys!(SYS_bpf, BPF_ENABLE_STATS, [0_u32].as_ptr(), 4);
    let mut recorded = MeasuredRun::start(
        fixture,
        "/usr/bin/time -f '%U\n%S' -o cpu make -sBj2 whole O=-O1",
        |run| run.stdout(Stdio::null()),
    );
    let fdinfo = format!("/proc/{}/fdinfo", recorded.pids[1]);
    let in_probes = || {
        let each = std::fs::read_dir(&fdinfo).unwrap().flatten();
        each.map(|file| proc_number(&file.path().display().to_string(), "run_time_ns:"))
            .sum::<f64>()
            / 1e9
    };
    let before = in_probes();
    let (collector, memory) = recorded.measure();
    let probes = in_probes() - before;
    sys!(SYS_close, statistics);
    let (listing, lost) = recorded.finish();
    let build = fixture
        .read("cpu")
        .lines()
        .map(|it| it.parse::<f64>().unwrap())
        .sum::<f64>();
    let events = listing["events"].as_f64().unwrap();
    let size = std::fs::metadata(field_text(&listing, "trail"))
        .unwrap()
        .len();
    println!("\nthe whole build, {build:.1} s of CPU: {events} events stored, and {lost} lost");
    println!(
        "  {:.2}% of that in the probes, and {:.2}% in the collector",
        probes / build * 100.0,
        collector / build * 100.0
    );
    println!(
        "  {:.0} MB resident in `run`, and {:.0} MB in its collector",
        memory[0], memory[1]
    );
    println!("  {:.0} bytes an event on disk", size as f64 / events);
}
