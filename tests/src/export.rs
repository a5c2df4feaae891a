//! OTLP delivery when the receiver misbehaves.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::harness::http::{ServerProcess, free_address, serve};
use crate::harness::{
    Fixture, RunExt, action, env_path, field_text, stderr, test_program, wait_until,
};

tests! {
    every_event_arrives_despite_refusals_and_a_size_limit,
    grpc_uses_mutual_tls_and_obeys_throttling ["E2E_SIEM", "openssl"],
    a_stalled_receiver_is_recorded_as_degraded_then_ok,
    a_partial_success_is_counted_and_not_sent_again,
    events_deleted_before_export_become_a_gap,
    a_dead_receiver_delays_the_exit_only_briefly,
    an_invalid_setting_is_reported_and_the_command_runs,
    a_brief_receiver_outage_loses_no_event,
    headers_go_only_to_the_receiver_that_they_are_for,
    the_daemon_sends_its_metrics_when_it_stops,
    the_backlog_of_a_removed_export_is_reported,
}

/// Answers each request as `answer` says for its number and size, and keeps the heads and bodies
/// that it accepts.
pub fn receiver(answer: fn(usize, usize) -> &'static str) -> (String, Arc<Mutex<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let accepted = Arc::new(Mutex::new(String::new()));
    let stored = accepted.clone();
    std::thread::spawn(move || {
        for (number, client) in listener.incoming().flatten().enumerate() {
            let mut request = BufReader::new(&client);
            let head: Vec<String> = (&mut request)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            request.read_exact(&mut body).unwrap();
            let status = answer(number, body.len());
            if status.starts_with('2') {
                *stored.lock().unwrap() += &(head.join("\n") + &String::from_utf8_lossy(&body));
            }
            if !status.is_empty() {
                write!(
                    &client,
                    "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                )
                .unwrap();
            }
        }
    });
    (url, accepted)
}

fn every_event_arrives_despite_refusals_and_a_size_limit(fixture: &Fixture) {
    let (url, accepted) = receiver(|number, size| match number {
        0 => "",
        1 => "429 Slow Down\r\nretry-after: 1",
        2 => "401 Unauthorized",
        3 => "503 Unavailable",
        _ if size > 64 * 1024 => "413 Too Large",
        _ => "200 OK",
    });
    let mut run = fixture.run_script(
        &["--all"],
        "i=0; while [ $i -lt 2000 ]; do echo > f; i=$((i+1)); done; /bin/true --token Zq1flag",
    );
    run.env("OTEL_METRICS_EXPORTER", "none");
    let output = run
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &url)
        .env("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=a%20b")
        .assert_success();
    assert!(
        stderr(&output).starts_with(&format!(
            "sandtrail: sending events to {url}/v1/logs\nsandtrail: cannot send"
        )) && !stderr(&output).contains("still in the trail"),
        "{}",
        stderr(&output)
    );

    let accepted = accepted.lock().unwrap();
    let events = fixture.latest_trail().events;
    let marker = field_text(&events[0], "sandbox.id") + "-";
    // In protobuf, a short string has its length in the byte before it.
    let seq = |at: usize| {
        accepted[at + marker.len()..at + usize::from(accepted.as_bytes()[at - 1])]
            .parse()
            .unwrap()
    };
    let received: Vec<usize> = accepted
        .match_indices(&marker)
        .map(|(at, _)| seq(at))
        .collect();
    assert_eq!(
        (received.len(), BTreeSet::from_iter(received)),
        (events.len(), (1..=events.len()).collect())
    );
    assert!(accepted.contains("x-tenant: a b") && !accepted.contains("Zq1flag"));
}

fn a_dead_receiver_delays_the_exit_only_briefly(fixture: &Fixture) {
    let endpoint = format!("http://user:Zq1pass@{}", free_address());
    let output = stderr(
        &fixture
            .run_script(&[], "exit 3")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
            .assert_exit_code(3),
    );
    assert!(
        output.contains("events from seq 1 on did not reach")
            && output.contains("Connection refused"),
        "{output}"
    );
    assert!(!output.contains("Zq1pass"));
    assert_eq!(fixture.query(&["sandboxes"])[0]["state"], "stopped");
}

fn an_invalid_setting_is_reported_and_the_command_runs(fixture: &Fixture) {
    let output = stderr(
        &fixture
            .run_script(&[], "exit 3")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost")
            .assert_exit_code(3),
    );
    assert!(
        output.starts_with(
            "sandtrail: events will not be exported: OTEL_EXPORTER_OTLP_ENDPOINT must be a URL"
        ),
        "{output}"
    );
}

const ACCEPTED: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

fn grpc_uses_mutual_tls_and_obeys_throttling(fixture: &Fixture) {
    crate::siem::make_certificate(fixture);
    let receiver = ServerProcess::start(&mut fixture.command([
        env_path("E2E_SIEM").join("bin/python"),
        test_program("grpc_receiver.py"),
    ]));
    fixture
        .run_script(
            &[],
            "i=0; while [ $i -lt 500 ]; do echo > f; i=$((i+1)); done",
        )
        .assert_success();
    let mut export = fixture.sandtrail(&[
        "export",
        "--to",
        &format!("otlp={},protocol=grpc,ca_file=own.pem", receiver.url),
    ]);
    let settings = [
        ("CLIENT_CERTIFICATE", "own.pem"),
        ("CLIENT_KEY", "own.key"),
        ("COMPRESSION", "gzip"),
    ];
    let messages = stderr(
        &export
            .envs(settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)))
            .assert_success(),
    );
    assert!(messages.contains("gRPC status 8 slow down"), "{messages}");
    let ids: Vec<_> = fixture
        .query(&["events"])
        .iter()
        .map(|it| format!("{}-{}", field_text(it, "sandbox.id"), it["seq"]))
        .collect();
    assert_eq!(Vec::from_iter(fixture.read("received").lines()), ids);
}

fn a_stalled_receiver_is_recorded_as_degraded_then_ok(fixture: &Fixture) {
    let awake = fixture.work_dir.join("awake");
    let url = serve(move |_, client| {
        if awake.exists() {
            let _ = client.write_all(ACCEPTED);
        }
    });
    let until = |state: &str| {
        format!(
            "until $SANDTRAIL events --type health --json | grep -q '\"{state}\"'; \
             do sleep 0.2; done"
        )
    };
    let mut run = fixture.run_script(
        &["--export", &format!("otlp={url},signals=logs")],
        &format!("{}; echo > awake; {}", until("degraded"), until("ok")),
    );
    assert!(
        !stderr(
            &run.env("OTEL_EXPORTER_OTLP_TIMEOUT", "500")
                .assert_success()
        )
        .contains("did not reach")
    );
    let health_events = fixture
        .latest_trail()
        .summaries("health", &["health.part", "health.state"]);
    assert_eq!(
        health_events[..2],
        ["degraded", "ok"].map(|state| format!("export otlp at {url} {state}"))
    );
}

fn a_partial_success_is_counted_and_not_sent_again(fixture: &Fixture) {
    let is_second = AtomicBool::new(false);
    let url = serve(move |_, client| {
        let reply: &[u8] =
            b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\n\x0a\x08\x08\x02\x12\x04old\x1b";
        client
            .write_all(if is_second.swap(true, Ordering::SeqCst) {
                b"nonsense"
            } else {
                reply
            })
            .unwrap();
    });
    fixture.run_script(&[], "true").assert_success();
    let export = || fixture.sandtrail(&["export", "--resume", "--to", &format!("otlp={url}")]);
    assert!(stderr(&export().assert_exit_code(1)).contains(r"rejected 2 events: old\x1b."));
    assert!(stderr(&export().assert_success()).contains("all of it already"));
}

fn events_deleted_before_export_become_a_gap(fixture: &Fixture) {
    let awake = fixture.work_dir.join("awake");
    let received = Arc::new(Mutex::new(Vec::new()));
    let stored = received.clone();
    let url = serve(move |request, client| {
        if !awake.exists() {
            let _ = client
                .write_all(b"HTTP/1.1 503 Busy\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n");
            return;
        }
        let events =
            serde_json::Deserializer::from_slice(&request.body).into_iter::<serde_json::Value>();
        stored
            .lock()
            .unwrap()
            .extend(events.map(|it| it.unwrap()["event"]["unmapped"]["sandtrail"].take()));
        client.write_all(ACCEPTED).unwrap();
    });
    fixture.write("token", "token");
    let config = format!(
        "version = 1\ndaemon.cgroups = ['boxes/*']\ndaemon.exports = \
         ['hec={url},all,secret_file=token']\nretention.max_sandbox_size = '1M'"
    );
    fixture.write("config.toml", &config);
    let _daemon = fixture.start_daemon(&["--config", "config.toml"]);
    fixture
        .sandbox_shell("big", &action::script(crate::daemon::many_paths))
        .assert_success();
    fixture.remove_sandbox("big");
    fixture.wait_for_state("big", "stopped");
    fixture.write("awake", "");
    wait_until("the end", || {
        received
            .lock()
            .unwrap()
            .last()
            .is_some_and(|last| last["type"] == "sandbox.stop")
    });
    let received = received.lock().unwrap();
    let missed_count = |it: &serde_json::Value| {
        if it["gap"]["problem"].is_string() {
            it["gap"]["count"].as_u64()
        } else {
            None
        }
    };
    assert!(received.iter().any(|it| missed_count(it) > Some(1000)));
    assert_eq!(
        received.last().unwrap()["seq"],
        received
            .iter()
            .map(|it| missed_count(it).unwrap_or(1))
            .sum::<u64>()
    );
}

fn a_brief_receiver_outage_loses_no_event(fixture: &Fixture) {
    let (url, accepted) = receiver(|number, _| if number < 16 { "500 Oops" } else { "200 OK" });
    fixture.run_script(&[], "true").assert_success();
    fixture
        .sandtrail(&["export", "--to", &format!("otlp={url}")])
        .assert_success();
    assert!(accepted.lock().unwrap().contains("sandtrail.sandbox.start"));
}

fn headers_go_only_to_the_receiver_that_they_are_for(fixture: &Fixture) {
    let [
        (usual, usual_received),
        (other, other_received),
        (own, own_received),
    ] = [(); 3].map(|()| receiver(|_, _| "200 OK"));
    fixture.write("headers", "x-key=own\n");
    let exports = [
        "--export",
        &format!("otlp={other}"),
        "--export",
        &format!("otlp={own},secret_file=headers"),
    ];
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*usual),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=usual"),
    ];
    fixture
        .run_script(&exports, "true")
        .envs(variables)
        .assert_success();
    let key = |accepted: Arc<Mutex<String>>| {
        ["usual", "own"].map(|key| accepted.lock().unwrap().contains(&format!("x-key: {key}")))
    };
    assert_eq!(
        [usual_received, other_received, own_received].map(key),
        [[true, false], [false, false], [false, true]]
    );
}

fn the_daemon_sends_its_metrics_when_it_stops(fixture: &Fixture) {
    let (url, accepted) = receiver(|_, _| "200 OK");
    fixture
        .start_daemon(&[
            "--cgroup",
            "boxes/*",
            "--export",
            &format!("otlp={url},signals=metrics"),
        ])
        .stop();
    assert!(accepted.lock().unwrap().contains("sandtrail.sandboxes"));
}

fn the_backlog_of_a_removed_export_is_reported(fixture: &Fixture) {
    let dead = format!("otlp=http://{},signals=logs", free_address());
    let daemon = fixture.start_daemon(&["--cgroup", "boxes/*", "--export", &dead]);
    fixture.sandbox_shell("owed", "true").assert_success();
    fixture.remove_sandbox("owed");
    fixture.wait_for_state("owed", "stopped");
    daemon.stop();
    let messages = fixture.start_daemon(&["--cgroup", "boxes/*"]).log();
    assert!(
        messages.contains("no longer configured has not had all of 1 trail,"),
        "{messages}"
    );
}
