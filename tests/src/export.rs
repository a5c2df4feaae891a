//! OTLP delivery when the receiver misbehaves. The test with Rotel is in `mcp.rs`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Child;
use std::sync::{Arc, Mutex};

use crate::harness::{Scene, SpawnExt, eventually, given, stderr, text};

tests! {
    every_event_arrives_despite_refusals_and_a_size_limit,
    a_dead_receiver_delays_the_exit_only_briefly,
    a_wrong_setting_is_named_and_the_command_runs,
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub struct Rotel {
    pub url: String,
    log: PathBuf,
    _process: Child,
}

impl Rotel {
    pub fn start(scene: &Scene) -> Rotel {
        let python = fs::read_dir(given("E2E_ROTEL").join("lib")).unwrap().next().unwrap().unwrap().path();
        let (address, log) = (free_address(), scene.work.join("rotel.log"));
        let mut rotel = scene.command([python.join("site-packages/rotel/rotel-agent")]);
        rotel.args([
            "start",
            "--otlp-http-endpoint",
            &address,
            "--otlp-grpc-endpoint",
            &free_address(),
            "--exporter",
            "blackhole",
        ]);
        rotel.args(["--debug-log", "logs", "--debug-log-verbosity", "detailed"]);
        let file = File::create(&log).unwrap();
        let process = rotel.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        eventually("Rotel to listen", || TcpStream::connect(&address).is_ok());
        Rotel { url: format!("http://{address}"), log, _process: process }
    }

    /// What Rotel printed of each record, of which there must be exactly `count`.
    pub fn records(&self, count: usize) -> Vec<String> {
        let read = || {
            fs::read_to_string(&self.log).unwrap().split("LogRecord #").skip(1).map(str::to_owned).collect::<Vec<_>>()
        };
        eventually("Rotel to print the records", || {
            read().iter().filter(|record| record.contains("log.record.uid")).count() >= count
        });
        assert_eq!(read().len(), count);
        read()
    }
}

/// Answers each request as `answer` says for its number and size, and keeps the heads and bodies that it accepts.
pub fn receiver(answer: fn(usize, usize) -> &'static str) -> (String, Arc<Mutex<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, accepted) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(String::new())));
    let kept = accepted.clone();
    std::thread::spawn(move || {
        for (number, client) in listener.incoming().flatten().enumerate() {
            let mut request = BufReader::new(&client);
            let head: Vec<String> =
                (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let mut body =
                vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap()];
            request.read_exact(&mut body).unwrap();
            let status = answer(number, body.len());
            if status.starts_with('2') {
                *kept.lock().unwrap() += &(head.join("\n") + &String::from_utf8_lossy(&body));
            }
            if !status.is_empty() {
                write!(&client, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
            }
        }
    });
    (url, accepted)
}

fn every_event_arrives_despite_refusals_and_a_size_limit(scene: &Scene) {
    let (url, accepted) = receiver(|number, size| match number {
        0 => "",
        1 => "429 Slow Down\r\nretry-after: 1",
        2 => "401 Unauthorized",
        3 => "503 Unavailable",
        _ if size > 64 * 1024 => "413 Too Large",
        _ => "200 OK",
    });
    let mut run =
        scene.run(&["--all"], "i=0; while [ $i -lt 2000 ]; do echo > f; i=$((i+1)); done; /bin/true --token Zq1flag");
    let output =
        run.env("OTEL_EXPORTER_OTLP_ENDPOINT", &url).env("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=a%20b").succeed();
    assert!(
        stderr(&output).starts_with(&format!("sandtrail: sending events to {url}/v1/logs\nsandtrail: cannot send"))
            && !stderr(&output).contains("still in the trail"),
        "{}",
        stderr(&output)
    );

    let (accepted, events) = (accepted.lock().unwrap(), scene.trail().events);
    let marker = text(&events[0], "sandbox.id") + "-";
    // In protobuf, a short string has its length in the byte before it.
    let seq = |at: usize| accepted[at + marker.len()..at + usize::from(accepted.as_bytes()[at - 1])].parse().unwrap();
    let received: Vec<usize> = accepted.match_indices(&marker).map(|(at, _)| seq(at)).collect();
    assert_eq!((received.len(), BTreeSet::from_iter(received)), (events.len(), (1..=events.len()).collect()));
    assert!(accepted.contains("x-tenant: a b") && !accepted.contains("Zq1flag"));
}

fn a_dead_receiver_delays_the_exit_only_briefly(scene: &Scene) {
    let endpoint = format!("http://user:Zq1pass@{}", free_address());
    let output = stderr(&scene.run(&[], "exit 3").env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).exit_with(3));
    assert!(output.contains("events from seq 1 on did not reach") && output.contains("Connection refused"), "{output}");
    assert!(!output.contains("Zq1pass"));
    assert_eq!(scene.json(&["sandboxes"])[0]["state"], "stopped");
}

fn a_wrong_setting_is_named_and_the_command_runs(scene: &Scene) {
    let output = stderr(&scene.run(&[], "exit 3").env("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost").exit_with(3));
    assert!(
        output.starts_with("sandtrail: events will not be exported: OTEL_EXPORTER_OTLP_ENDPOINT must be a URL"),
        "{output}"
    );
}
