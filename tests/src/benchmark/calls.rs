//! A session of many calls: what reading it takes, and what a daemon's backlog of it costs.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{measure, usage};
use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, http, stderr, wait_until};

const CALLS: u32 = 20_000;

fn make_calls() {
    let mut client = McpClient::start_with(std::process::Command::new(
        std::env::var_os("SANDTRAIL").unwrap(),
    ));
    for number in 0..CALLS {
        client.call(&format!("echo {number} > file-{}", number % 500));
    }
}

pub fn run(fixture: &Fixture) {
    let is_up = Arc::new(AtomicBool::new(false));
    let url = http::serve({
        let is_up = is_up.clone();
        move |_, client| {
            let status = if is_up.load(Ordering::Relaxed) {
                "200 OK"
            } else {
                "503 Down\r\nretry-after: 1"
            };
            write!(client, "HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").unwrap()
        }
    });
    let target = format!("otlp={url},signals=logs+traces");
    let daemon = fixture.start_daemon(&["--cgroup", "boxes/*", "--export", &target]);
    fixture
        .sandbox_shell("long", &action::script(make_calls))
        .assert_success();
    fixture.remove_sandbox("long");
    fixture.wait_for_state("long", "stopped");
    let events = &fixture.query(&["sandboxes"])[0]["events"];
    println!("\na trail of {CALLS} calls and {events} events");

    let cpu = || usage(daemon.process.id().into()).cpu_nanoseconds / 1e9;
    let before = cpu();
    is_up.store(true, Ordering::Relaxed);
    wait_until("the backlog", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        daemon.status()["exporter_lag"] == 0
    });
    let backlog = cpu() - before;
    let timed = [
        "/usr/bin/time",
        "-f",
        "%U %S",
        "sh",
        "-c",
        "exec $SANDTRAIL export --to $0",
        &target,
    ];
    let times = stderr(&fixture.command(timed).assert_success());
    let export: f64 = times
        .lines()
        .last()
        .unwrap()
        .split(' ')
        .map(|it| it.parse::<f64>().unwrap())
        .sum();
    println!(
        "  the daemon's backlog  {backlog:.2} s of CPU, {:.2}x `export`",
        backlog / export
    );
    for reader in ["calls", "calls --json", "why file-7", "report"] {
        let (seconds, memory) = measure(fixture, &format!("$SANDTRAIL {reader}"));
        println!("  {reader:<21} {seconds:.2} s  {memory:.0} MB resident");
    }
}
