//! What many sandboxes cost the daemon.

use std::time::{Duration, Instant};

use crate::harness::Fixture;
use crate::harness::daemon::Daemon;

fn usage(daemon: &Daemon) -> super::ProcessUsage {
    super::usage(daemon.process.id().into())
}

/// The percentage of a core that the daemon uses while nothing happens, over one whole round of its
/// housekeeping.
fn idle_cpu_percent(daemon: &Daemon) -> f64 {
    const SPAN: Duration = Duration::from_secs(60);
    let before = usage(daemon).cpu_nanoseconds;
    std::thread::sleep(SPAN);
    (usage(daemon).cpu_nanoseconds - before) / SPAN.as_nanos() as f64 * 100.0
}

pub fn run(fixture: &Fixture) {
    const SANDBOXES: usize = 500;
    const TURNS: usize = 10;
    fixture.write("file", "");
    let mut command = fixture.daemon_command(&[]);
    command.env("DESCRIPTORS", "1024");
    let daemon = Daemon::start(fixture, command);
    let empty = idle_cpu_percent(&daemon);
    let work = format!("for n in $(seq {TURNS}); do cat file > copy; sleep 1; done");
    let start = |n| {
        fixture
            .sandbox_shell(&format!("box-{n}"), &work)
            .spawn()
            .unwrap()
    };
    let mut shells: Vec<_> = (0..SANDBOXES).map(start).collect();
    let mut descriptors = 0;
    while shells
        .iter_mut()
        .any(|shell| shell.try_wait().unwrap().is_none())
    {
        descriptors = descriptors.max(daemon.descriptor_count());
        std::thread::sleep(Duration::from_millis(100));
    }
    std::thread::sleep(Duration::from_secs(2));
    let idle = idle_cpu_percent(&daemon);
    let status = daemon.status();
    let writes = |n| {
        fixture
            .query(&["events", &format!("box-{n}"), "--path", "copy"])
            .len()
    };
    assert!(
        status["sandboxes"] == SANDBOXES && (0..SANDBOXES).step_by(10).all(|n| writes(n) == TURNS),
        "{status}"
    );
    println!(
        "\n{SANDBOXES} sandboxes under one daemon, each running two programs a second, \
         with 1,024 descriptors allowed"
    );
    println!(
        "  {} events stored, {} lost",
        status["events"], status["lost"]
    );
    println!(
        "  at most {:.0} MB resident and {descriptors} descriptors",
        usage(&daemon).peak_resident_mb
    );
    println!("  {idle:.3}% of a core once they are idle, and {empty:.3}% before there were any");
    let stopping = Instant::now();
    daemon.stop();
    println!("  {:.2} s to stop", stopping.elapsed().as_secs_f64());
}
