//! A run that waits before and after its work, so that what it has used can be read.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{figure, usage};
use crate::harness::{Scene, SpawnExt};

pub struct Recorded<'a> {
    scene: &'a Scene,
    run: Child,
    /// Those of `run` and of its collector.
    pub pids: [i64; 2],
}

impl<'a> Recorded<'a> {
    pub fn start(
        scene: &'a Scene,
        work: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Recorded<'a> {
        for file in ["ready", "done"] {
            scene.write(file, "");
        }
        let script = format!(
            "echo > ready; read line; {work} < /dev/null; sleep 0.1; echo > done; read line; true"
        );
        let run = adjust(&mut scene.run(&["--require-kernel", "--name", "measured"], &script))
            .stdin(Stdio::piped())
            .start();
        scene.await_file("ready");
        Recorded {
            scene,
            pids: [run.id().into(), scene.collector()],
            run,
        }
    }

    /// Returns the seconds of CPU that the two took meanwhile, and the most megabytes that each held; and then
    /// both together, at the end. They share the program, and the ring is mapped twice.
    pub fn work(&mut self) -> (f64, [f64; 3]) {
        let cpu = || self.pids.iter().map(|pid| usage(*pid).0).sum::<f64>() / 1e9;
        let before = cpu();
        let mut most = [0.0_f64; 2];
        self.run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        while self.scene.read("done").is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(50));
            most = [0, 1].map(|at| {
                most[at].max(figure(&format!("/proc/{}/status", self.pids[at]), "VmRSS:") / 1024.0)
            });
        }
        let share = |pid: &i64| figure(&format!("/proc/{pid}/smaps_rollup"), "Pss:") / 1024.0;
        (
            cpu() - before,
            [most[0], most[1], self.pids.iter().map(share).sum()],
        )
    }

    /// Returns its line of `sandboxes`, and how many events it lost.
    pub fn finish(mut self) -> (Value, u64) {
        drop(self.run.stdin.take());
        assert!(self.run.wait_with_output().unwrap().status.success());
        let listing = self.scene.json(&["sandboxes"]).remove(0);
        let gaps = if listing["gaps"] == 0 {
            Vec::new()
        } else {
            self.scene.json(&["events", "--type", "gap"])
        };
        (
            listing,
            gaps.iter()
                .map(|gap| gap["gap"]["count"].as_u64().unwrap_or(1))
                .sum(),
        )
    }
}
