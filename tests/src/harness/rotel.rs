//! A real OpenTelemetry collector, and what it prints of all that it receives.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Child;

use super::http::free_address;
use super::{Scene, eventually, given};

pub struct Rotel {
    pub url: String,
    pub grpc_url: String,
    log: PathBuf,
    _process: Child,
}

/// The fields and attributes of a log record or a span.
pub type Item = BTreeMap<String, String>;

impl Rotel {
    pub fn start(scene: &Scene) -> Rotel {
        let python = fs::read_dir(given("E2E_ROTEL").join("lib"))
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let http = free_address();
        let grpc = free_address();
        let log = scene.work.with_file_name(format!("rotel-{http}.log"));
        let mut rotel = scene.command([python.join("site-packages/rotel/rotel-agent")]);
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
        eventually("Rotel to listen", || {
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

    pub fn printed(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// `sort` is `LogRecord`, `Span`, `ResourceLog` or `ResourceSpans`.
    pub fn items(&self, sort: &str) -> Vec<Item> {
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
        self.printed()
            .split(&format!("{sort} #"))
            .skip(1)
            .map(item)
            .collect()
    }

    /// Of which there must be exactly `count`.
    pub fn records(&self, count: usize) -> Vec<Item> {
        let whole = || {
            self.items("LogRecord")
                .iter()
                .filter(|record| record.contains_key("Span ID"))
                .count()
        };
        eventually("Rotel to print the records", || whole() >= count);
        assert_eq!(whole(), count);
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
