//! What recording costs a real build that fills both cores: zstd's C source, with `make -j2`.

use std::process::{Command, Stdio};
use std::time::Instant;

use super::measured_run::MeasuredRun;
use super::proc_number;
use super::wall_time::compare_with_peers;
use crate::harness::{Fixture, RunExt, env_path, field_text};

const ROUNDS: usize = 96;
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
    compare_with_peers(fixture, "a slice of a C build", ROUNDS, build_slice);
    cpu_and_disk(fixture);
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
