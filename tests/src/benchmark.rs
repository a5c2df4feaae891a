//! What recording costs, as ratios within one run. The machine's speed drifts, so the contenders take turns.

use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::daemon::Daemon;
use crate::harness::{Scene, SpawnExt, act, stdout};

const ROUNDS: usize = 11;
const OPENS: u32 = 100_000;

/// Prints the nanoseconds that one turn of `work` takes.
fn time(turns: u32, work: impl Fn()) {
    let started = Instant::now();
    (0..turns).for_each(|_| work());
    println!("{}", started.elapsed().as_nanos() as f64 / f64::from(turns));
}

fn open_and_close() {
    let path =
        std::ffi::CString::new(std::env::current_dir().unwrap().join("file").into_os_string().into_encoded_bytes())
            .unwrap();
    // strace is too slow for the full count.
    let turns = if std::env::var_os("FEWER").is_some() { OPENS / 20 } else { OPENS };
    time(turns, || {
        let file = sys!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_RDONLY);
        sys!(SYS_close, file);
    });
}

fn idle_call() {
    time(1_000_000, || {
        sys!(SYS_getppid);
    });
}

fn measure(mut command: Command) -> f64 {
    stdout(&command.succeed()).trim().parse().unwrap()
}

/// The median, the least and the most.
fn spread(mut values: Vec<f64>) -> (f64, f64, f64) {
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2], values[0], values[values.len() - 1])
}

/// The first contender is the bare one.
fn compare(title: &str, contenders: &[(&str, &dyn Fn() -> f64)]) {
    let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(|_| contenders.iter().map(|(_, run)| run()).collect()).collect();
    println!("\n{title}: medians of {ROUNDS} rounds");
    for (index, (name, _)) in contenders.iter().enumerate() {
        let (nanoseconds, ..) = spread(rounds.iter().map(|round| round[index]).collect());
        let (ratio, least, most) = spread(rounds.iter().map(|round| round[index] / round[0]).collect());
        println!("  {name:<26} {nanoseconds:>8.0} ns  {ratio:>6.2}x  ({least:.2} to {most:.2})");
    }
}

pub fn run() {
    let scene = Scene::new();
    scene.write("file", "");
    let under = |prefix: &[&str], work: fn()| scene.command(prefix.iter().map(OsString::from).chain(act::argv(work)));
    let sandtrail = scene.public_sandtrail();

    let recorded = || {
        let nanoseconds = measure(under(&[&sandtrail, "run", "--require-kernel", "--"], open_and_close));
        let sandbox = &scene.json(&["sandboxes"])[0];
        assert!(
            sandbox["gaps"] == 0 && sandbox["events"].as_u64() > Some(OPENS.into()),
            "not every event was stored: {sandbox}"
        );
        nanoseconds
    };
    let traced = || {
        let mut strace =
            under(&["strace", "-f", "--seccomp-bpf", "-e", "trace=openat", "-o", "strace.log"], open_and_close);
        strace.env("FEWER", "1");
        measure(strace)
    };
    let bare = || measure(under(&[], open_and_close));
    compare(
        "open + close in a sandbox",
        &[("bare", &bare), ("bare again", &bare), ("sandtrail", &recorded), ("strace -f --seccomp-bpf", &traced)],
    );

    let beside_a_run = || {
        let mut run =
            scene.run(&["--require-kernel"], "echo > ready; read line").stdin(std::process::Stdio::piped()).start();
        scene.await_file("ready");
        let nanoseconds = measure(under(&[], idle_call));
        scene.write("ready", "");
        run.wait().unwrap();
        nanoseconds
    };
    compare(
        "getppid outside any sandbox",
        &[("bare", &|| measure(under(&[], idle_call))), ("beside sandtrail", &beside_a_run)],
    );

    many_sandboxes(&scene);

    let start = |_| {
        let started = Instant::now();
        scene.sandtrail(&["run", "--require-kernel", "--", "true"]).succeed();
        started.elapsed().as_secs_f64()
    };
    let (median, least, most) = spread((0..ROUNDS).map(start).collect());
    println!("\n`sandtrail run -- true`: {median:.2} s ({least:.2} to {most:.2})");
}

/// The daemon's nanoseconds on a CPU so far, and its peak resident megabytes.
fn usage(daemon: &Daemon) -> (f64, f64) {
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let folder = std::path::PathBuf::from(format!("/proc/{}", daemon.process.id()));
    let first_number = |text: &str| text.split_whitespace().next().map_or(0.0, |number| number.parse::<f64>().unwrap());
    let threads = std::fs::read_dir(folder.join("task")).unwrap().flatten();
    let cpu = threads.map(|thread| first_number(&read(thread.path().join("schedstat")))).sum();
    (cpu, first_number(read(folder.join("status")).split("VmHWM:").nth(1).unwrap()) / 1024.0)
}

/// The percentage of a core that the daemon uses while nothing happens, over one whole round of its housekeeping.
fn idle_share(daemon: &Daemon) -> f64 {
    const SPAN: Duration = Duration::from_secs(60);
    let (before, _) = usage(daemon);
    std::thread::sleep(SPAN);
    (usage(daemon).0 - before) / SPAN.as_nanos() as f64 * 100.0
}

fn many_sandboxes(scene: &Scene) {
    const SANDBOXES: usize = 500;
    const TURNS: usize = 10;
    let mut command = scene.daemon_command(&[]);
    command.env("DESCRIPTORS", "1024");
    let daemon = Daemon::start(scene, command);
    let empty = idle_share(&daemon);
    let work = format!("for n in $(seq {TURNS}); do cat file > copy; sleep 1; done");
    let start = |n| scene.boxed(&format!("box-{n}"), &work).spawn().unwrap();
    let mut shells: Vec<_> = (0..SANDBOXES).map(start).collect();
    let mut descriptors = 0;
    while shells.iter_mut().any(|shell| shell.try_wait().unwrap().is_none()) {
        descriptors = descriptors.max(daemon.descriptors());
        std::thread::sleep(Duration::from_millis(100));
    }
    std::thread::sleep(Duration::from_secs(2));
    let (idle, status) = (idle_share(&daemon), daemon.status());
    let writes = |n| scene.json(&["events", &format!("box-{n}"), "--path", "copy"]).len();
    assert!(status["sandboxes"] == SANDBOXES && (0..SANDBOXES).step_by(10).all(|n| writes(n) == TURNS), "{status}");
    println!(
        "\n{SANDBOXES} sandboxes under one daemon, each running two programs a second, with 1,024 descriptors allowed"
    );
    println!("  {} events stored, {} lost", status["events"], status["lost"]);
    println!("  at most {:.0} MB resident and {descriptors} descriptors", usage(&daemon).1);
    println!("  {idle:.3}% of a core once they are idle, and {empty:.3}% before there were any");
    let stopping = Instant::now();
    daemon.stop();
    println!("  {:.2} s to stop", stopping.elapsed().as_secs_f64());
}
