//! A run that pauses before and after its workload, so that its CPU and memory can be read.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{proc_number, usage};
use crate::harness::{Fixture, RunExt};

pub struct MeasuredRun<'a> {
    fixture: &'a Fixture,
    run: Child,
    /// Those of `run` and of its collector.
    pub pids: [i64; 2],
}

impl<'a> MeasuredRun<'a> {
    pub fn start(
        fixture: &'a Fixture,
        work: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> MeasuredRun<'a> {
        for file in ["ready", "done"] {
            fixture.write(file, "");
        }
        let script = format!(
            "echo > ready; read line; {work} < /dev/null; sleep 0.1; echo > done; read line; true"
        );
        let run =
            adjust(&mut fixture.run_script(&["--require-kernel", "--name", "measured"], &script))
                .stdin(Stdio::piped())
                .spawn_piped();
        fixture.wait_for_file("ready");
        MeasuredRun {
            fixture,
            pids: [run.id().into(), fixture.collector_pid()],
            run,
        }
    }

    /// Runs the workload. Returns the CPU seconds of `run` and its collector together, and three
    /// sizes in MB: the peak RSS of each, and their joint PSS at the end. PSS is lower because they
    /// share the binary and the ring is mapped twice.
    pub fn measure(&mut self) -> (f64, [f64; 3]) {
        let cpu = || {
            self.pids
                .iter()
                .map(|pid| usage(*pid).cpu_nanoseconds)
                .sum::<f64>()
                / 1e9
        };
        let before = cpu();
        let mut peak = [0.0_f64; 2];
        self.run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        while self.fixture.read("done").is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(50));
            peak = [0, 1].map(|index| {
                peak[index].max(
                    proc_number(&format!("/proc/{}/status", self.pids[index]), "VmRSS:") / 1024.0,
                )
            });
        }
        let share = |pid: &i64| proc_number(&format!("/proc/{pid}/smaps_rollup"), "Pss:") / 1024.0;
        (
            cpu() - before,
            [peak[0], peak[1], self.pids.iter().map(share).sum()],
        )
    }

    /// Returns its line of `sandboxes`, and how many events it lost.
    pub fn finish(mut self) -> (Value, u64) {
        drop(self.run.stdin.take());
        assert!(self.run.wait_with_output().unwrap().status.success());
        let listing = self.fixture.query(&["sandboxes"]).remove(0);
        let gaps = if listing["gaps"] == 0 {
            Vec::new()
        } else {
            self.fixture.query(&["events", "--type", "gap"])
        };
        (
            listing,
            gaps.iter()
                .map(|gap| gap["gap"]["count"].as_u64().unwrap_or(1))
                .sum(),
        )
    }
}
