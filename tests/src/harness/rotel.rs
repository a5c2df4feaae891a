//! Rotel, a real OpenTelemetry collector, and a parser of its debug output.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Child;

use super::http::free_address;
use super::{Fixture, env_path, wait_until};

pub struct Rotel {
    pub url: String,
    pub grpc_url: String,
    log: PathBuf,
    _process: Child,
}

/// The fields and attributes of a log record or a span.
pub type OtlpItem = BTreeMap<String, String>;

impl Rotel {
    pub fn start(fixture: &Fixture) -> Rotel {
        let python = fs::read_dir(env_path("E2E_ROTEL").join("lib"))
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let http = free_address();
        let grpc = free_address();
        let log = fixture.work_dir.with_file_name(format!("rotel-{http}.log"));
        let mut rotel = fixture.command([python.join("site-packages/rotel/rotel-agent")]);
        rotel.args([
            "start",
            "--otlp-http-endpoint",
            &http,
            "--otlp-grpc-endpoint",
            &grpc,
            "--exporter",
            "blackhole",
        ]);
        rotel.args(["logs", "traces", "metrics"].map(|signal| format!("--debug-log={signal}")));
        let file = File::create(&log).unwrap();
        let process = rotel
            .arg("--debug-log-verbosity=detailed")
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn();
        wait_until("Rotel to listen", || {
            [&http, &grpc]
                .iter()
                .all(|address| TcpStream::connect(address).is_ok())
        });
        Rotel {
            url: format!("http://{http}"),
            grpc_url: format!("http://{grpc}"),
            log,
            _process: process.unwrap(),
        }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// `kind` is `LogRecord`, `Span`, `ResourceLog` or `ResourceSpans`.
    pub fn items(&self, kind: &str) -> Vec<OtlpItem> {
        let is_heading = |line: &&str| {
            line.split_once(" #")
                .is_some_and(|(word, _)| !word.trim().contains([' ', ':']))
        };
        let item = |text: &str| {
            text.lines()
                .skip(1)
                .take_while(|line| !is_heading(line))
                .filter_map(parse_field)
                .collect()
        };
        self.output()
            .split(&format!("{kind} #"))
            .skip(1)
            .map(item)
            .collect()
    }

    /// Waits for `count` log records and returns them. More than that is a failure.
    pub fn records(&self, count: usize) -> Vec<OtlpItem> {
        let complete_count = || {
            self.items("LogRecord")
                .iter()
                .filter(|record| record.contains_key("Span ID"))
                .count()
        };
        wait_until("Rotel to print the records", || complete_count() >= count);
        assert_eq!(complete_count(), count);
        self.items("LogRecord")
    }
}

/// Parses a field, `Name: value`, or an attribute, `-> name: Type(value)`.
fn parse_field(line: &str) -> Option<(String, String)> {
    let (name, value) = line.trim().trim_start_matches("-> ").split_once(':')?;
    let is_attribute = line.contains("-> ") && value.ends_with(')');
    let value = match value.trim().split_once('(') {
        Some((_, rest)) if is_attribute => &rest[..rest.len() - 1],
        _ => value.trim(),
    };
    Some((name.trim().to_owned(), value.to_owned()))
}
