//! What the probes cost.

use std::ffi::OsString;
use std::process::Command;
use std::time::Instant;

use super::{ROUNDS, Spread, compare, spread, under_bpftrace};
use crate::harness::{Fixture, RunExt, action, stdout};

const OPENS: u32 = 100_000;

/// Prints the nanoseconds that one turn of `work` takes.
fn time(iterations: u32, work: impl Fn()) {
    let started = Instant::now();
    for _ in 0..iterations {
        work();
    }
    println!(
        "{}",
        started.elapsed().as_nanos() as f64 / f64::from(iterations)
    );
}

fn open_and_close() {
    let path = std::ffi::CString::new(
        std::env::current_dir()
            .unwrap()
            .join("file")
            .into_os_string()
            .into_encoded_bytes(),
    )
    .unwrap();
    // strace is too slow for the full count.
    let iterations = if std::env::var_os("FEWER").is_some() {
        OPENS / 20
    } else {
        OPENS
    };
    time(iterations, || {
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
    stdout(&command.assert_success()).trim().parse().unwrap()
}

pub fn run(fixture: &Fixture) {
    fixture.write("file", "");
    let under = |prefix: &[&str], work: fn()| {
        fixture.command(prefix.iter().map(OsString::from).chain(action::argv(work)))
    };
    let sandtrail = fixture.public_sandtrail();

    let recorded = || {
        let nanoseconds = measure(under(
            &[&sandtrail, "run", "--require-kernel", "--"],
            open_and_close,
        ));
        let sandbox = &fixture.query(&["sandboxes"])[0];
        assert!(
            sandbox["gaps"] == 0 && sandbox["events"].as_u64() > Some(OPENS.into()),
            "not every event was stored: {sandbox}"
        );
        nanoseconds
    };
    let traced = || {
        let mut strace = under(
            &[
                "strace",
                "-f",
                "--seccomp-bpf",
                "-e",
                "trace=openat",
                "-o",
                "strace.log",
            ],
            open_and_close,
        );
        strace.env("FEWER", "1");
        measure(strace)
    };
    let bare = || measure(under(&[], open_and_close));
    compare(
        "open + close in a sandbox",
        &[
            ("bare", &bare),
            ("bare again", &bare),
            ("sandtrail", &recorded),
            ("bpftrace, names unresolved", &|| {
                measure(under_bpftrace(fixture, &action::script(open_and_close)))
            }),
            ("strace -f --seccomp-bpf", &traced),
        ],
    );

    let beside = |mut commands: Vec<Command>| {
        let mut children = Vec::new();
        for command in &mut commands {
            fixture.write("ready", "");
            children.push(command.stdin(std::process::Stdio::piped()).spawn_piped());
            fixture.wait_for_file("ready");
        }
        let nanoseconds = measure(under(&[], idle_call));
        for child in &mut children {
            child.wait().unwrap();
        }
        nanoseconds
    };
    let wait = "echo > ready; read line";
    fixture.write("wait", wait);
    let runs = |count: usize| {
        beside(Vec::from_iter(
            (0..count).map(|_| fixture.run_script(&["--require-kernel"], wait)),
        ))
    };
    let empty_probe = || {
        let program = "tracepoint:raw_syscalls:sys_exit /0/ {}";
        beside(vec![fixture.command([
            "bpftrace",
            "-q",
            "-e",
            program,
            "-c",
            "/bin/sh wait",
        ])])
    };
    compare(
        "getppid outside any sandbox",
        &[
            ("bare", &|| measure(under(&[], idle_call))),
            ("bpftrace, an empty probe", &empty_probe),
            ("beside one run", &|| runs(1)),
            ("beside eight runs", &|| runs(8)),
        ],
    );

    let start = |_| {
        let started = Instant::now();
        fixture
            .sandtrail(&["run", "--require-kernel", "--", "true"])
            .assert_success();
        started.elapsed().as_secs_f64()
    };
    let Spread { median, min, max } = spread((0..ROUNDS).map(start).collect());
    println!("\n`sandtrail run -- true`: {median:.2} s ({min:.2} to {max:.2})");
}
