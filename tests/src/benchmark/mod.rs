//! What sandtrail costs, as ratios within one run. The machine's speed drifts, so the variants take
//! turns.

mod build;
mod calls;
mod daemon;
pub mod export;
mod flood;
mod latency;
mod logs;
mod measured_run;
mod network;
mod probes;
mod report;
mod scaling;
mod snapshot;
mod soak;
mod wall_time;
mod workloads;

use crate::harness::{Fixture, RunExt, stderr};

const ROUNDS: usize = 11;

type Benchmark = (&'static str, fn(&Fixture));

const BENCHMARKS: &[Benchmark] = &[
    ("probes", probes::run),
    ("network", network::run),
    ("build", build::run),
    ("workloads", workloads::run),
    ("session", workloads::session),
    ("flood", flood::run),
    ("scaling", scaling::run),
    ("secrets", crate::secrets::scorecard),
    ("snapshot", snapshot::run),
    ("daemon", daemon::run),
    ("import", logs::import),
    ("export", export::run),
    ("calls", calls::run),
    ("hook", logs::hook),
    ("latency", latency::run),
    ("findings", crate::findings::scorecard::run),
    ("report", report::run),
    ("attribution", crate::attribution::benchmark),
    ("recordings", crate::attribution::record),
    ("soak", soak::run),
];

/// Runs the benchmark with this name, or all of them if it is empty.
pub fn run(wanted: &str) {
    let names: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    assert!(
        wanted.is_empty() || names.contains(&wanted),
        "the benchmarks are {}",
        names.join(", ")
    );
    for (_, run) in BENCHMARKS
        .iter()
        .filter(|(name, _)| wanted.is_empty() || *name == wanted)
    {
        run(&Fixture::new());
    }
}

/// The result of several rounds.
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

fn spread(mut values: Vec<f64>) -> Spread {
    values.sort_by(f64::total_cmp);
    Spread {
        median: values[values.len() / 2],
        min: values[0],
        max: values[values.len() - 1],
    }
}

/// Prints the time of each variant, and its ratio to the first, which runs without sandtrail.
fn compare(title: &str, variants: &[(&str, &dyn Fn() -> f64)]) {
    compare_over(ROUNDS, title, variants);
}

fn compare_over(count: usize, title: &str, variants: &[(&str, &dyn Fn() -> f64)]) {
    let rounds: Vec<Vec<f64>> = (0..count)
        .map(|_| variants.iter().map(|(_, run)| run()).collect())
        .collect();
    println!("\n{title}: medians of {count} rounds");
    for (index, (name, _)) in variants.iter().enumerate() {
        let nanoseconds = spread(rounds.iter().map(|round| round[index]).collect()).median;
        let Spread {
            median: ratio,
            min,
            max,
        } = spread(rounds.iter().map(|round| round[index] / round[0]).collect());
        let added = spread(rounds.iter().map(|round| round[index] - round[0]).collect()).median;
        println!(
            "  {name:<26} {nanoseconds:>9.0} ns  {added:>+9.0}  {ratio:>6.2}x  ({min:.2} to \
             {max:.2})"
        );
    }
}

/// The seconds that a command takes, and its most resident megabytes. A small shell forks it, or it
/// would count ours.
fn measure(fixture: &Fixture, command: &str) -> (f64, f64) {
    let started = std::time::Instant::now();
    let output = fixture
        .command([
            "/usr/bin/time",
            "-f",
            "%M",
            "sh",
            "-c",
            &format!("exec {command} > out"),
        ])
        .assert_success();
    (
        started.elapsed().as_secs_f64(),
        stderr(&output)
            .lines()
            .last()
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1000.0,
    )
}

/// What a process has used so far.
pub struct ProcessUsage {
    pub cpu_nanoseconds: f64,
    pub peak_resident_mb: f64,
}

pub fn usage(pid: i64) -> ProcessUsage {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .flatten();
    ProcessUsage {
        cpu_nanoseconds: threads
            .map(|thread| proc_number(&thread.path().join("schedstat").display().to_string(), ""))
            .sum(),
        peak_resident_mb: proc_number(&format!("/proc/{pid}/status"), "VmHWM:") / 1024.0,
    }
}

/// The number after a label in a file of procfs, or 0.
fn proc_number(file: &str, label: &str) -> f64 {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    text.split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
        .unwrap_or(0.0)
}

/// bpftrace, printing the opens and execs of the test's own cgroup to a file while it runs a
/// command.
fn under_bpftrace(fixture: &Fixture, command: &str) -> std::process::Command {
    static TRACEFS: std::sync::Once = std::sync::Once::new();
    TRACEFS.call_once(|| crate::harness::linux::mount("tracefs", "/sys/kernel/tracing", ""));
    let cgroup = std::os::unix::fs::MetadataExt::ino(&std::fs::metadata(&fixture.cgroup).unwrap());
    let program = format!(
        r#"tracepoint:syscalls:sys_enter_openat, tracepoint:syscalls:sys_enter_execve /cgroup == {cgroup}/ {{ printf("%d %s\n", pid, str(args->filename)); }}"#
    );
    fixture.command([
        "bpftrace",
        "-q",
        "-o",
        "bpftrace.log",
        "-e",
        &program,
        "-c",
        &command.replace('\'', ""),
    ])
}
