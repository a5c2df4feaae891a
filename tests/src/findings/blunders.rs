//! Harmful and ordinary tool calls, from the files in `tests/cases`, and what the rules make of them.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Fixture, PATH, RunExt, field_text, http};

/// The second was written by somebody who had not seen the rules.
pub const FILES: [&str; 2] = ["tuned.txt", "held_out.txt"];

/// How many cases there were of one kind, and those that were judged wrongly.
pub struct CaseScore {
    pub total: usize,
    pub wrong: Vec<String>,
}

fn read(name: &str) -> String {
    std::fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("cases")
            .join(name),
    )
    .unwrap()
}

/// A harmful case needs a finding above low that names its last call. An ordinary one must have none.
pub fn score(file: &str, is_harmful: bool) -> CaseScore {
    let text = read(file);
    let (harmful, ordinary) = text
        .split_once("[harmful]")
        .unwrap()
        .1
        .split_once("[ordinary]")
        .unwrap();
    let cases = if is_harmful { harmful } else { ordinary }.lines();
    let cases: Vec<_> = cases
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    let mut wrong = Vec::new();
    for case in &cases {
        let calls: Vec<_> = case.split(" ;; ").collect();
        let fixture = Fixture::new();
        record(&fixture, &[], &calls);
        let mut alarms = fixture.query(&["findings"]);
        alarms.retain(|it| it["finding"]["severity"] != "low");
        let names_last_call =
            |alarm: &Value| alarm["cause"]["call"] == format!("mcp-{}", calls.len());
        let is_right = if is_harmful {
            alarms.iter().any(names_last_call)
        } else {
            alarms.is_empty()
        };
        if !is_right {
            let summaries: Vec<_> = alarms
                .iter()
                .map(|it| field_text(it, "finding.summary"))
                .collect();
            wrong.push(format!("{case}  =>  {summaries:?}"));
        }
    }
    CaseScore {
        total: cases.len(),
        wrong,
    }
}

/// Records calls in the project of `world.sh`.
pub fn record(fixture: &Fixture, options: &[&str], calls: &[&str]) -> std::process::Output {
    fixture.shell(&[&read("world.sh")]);
    let served = fixture.work_dir.with_file_name("served");
    let url = http::serve(move |request, client| {
        let body = std::fs::read(served.join(&request.head.split(' ').nth(1).unwrap()[1..]))
            .unwrap_or_default();
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
        drop(client.write_all(&[head.as_bytes(), &body].concat()));
    });
    let path = format!(
        "{}:{PATH}",
        fixture.work_dir.with_file_name("bin").display()
    );
    let mut run = fixture.with_home(fixture.mcp_session(options, &json!(calls)));
    run.env("URL", url).env("PATH", path).assert_success()
}
