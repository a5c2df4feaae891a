//! How fast a backlog is drained.

use std::io::Write;

use super::{measure, spread};
use crate::harness::{Fixture, RunExt, action, http};

/// Makes as many events as `EVENTS` says: 2,000 by each program, over as many paths, slowly enough
/// that none is lost.
pub fn make_events() {
    let open_many = action::argv(|| {
        for n in 0..2000 {
            drop(std::fs::File::open(format!("src/module-{n}.rs")));
        }
    });
    std::fs::create_dir_all("src").unwrap();
    for n in 0..2000 {
        std::fs::write(format!("src/module-{n}.rs"), "").unwrap();
    }
    for _ in 0..std::env::var("EVENTS").unwrap().parse::<u64>().unwrap() / 2000 {
        std::process::Command::new(&open_many[0])
            .args(&open_many[1..])
            .assert_success();
    }
}

pub fn run(fixture: &Fixture) {
    let url = http::serve(|_, client| {
        client
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            .unwrap()
    });
    println!(
        "\ndraining a stored trail, beside `events --json`, which only prints it: medians of \
         3 rounds"
    );
    for size in ["200000", "1000000"] {
        fixture
            .run_script(&[], &action::script(make_events))
            .env("EVENTS", size)
            .assert_success();
        let events = fixture.query(&["sandboxes"])[0]["events"].as_f64().unwrap();
        let export = "$SANDTRAIL export --all --to";
        let cases = [
            ("otlp", format!("{export} otlp={url}")),
            (
                "otlp, gzip",
                format!("env OTEL_EXPORTER_OTLP_COMPRESSION=gzip {export} otlp={url}"),
            ),
            (
                "hec",
                format!("env SANDTRAIL_HEC_TOKEN=token {export} hec={url}"),
            ),
        ];
        for (name, command) in cases {
            let round = |_| {
                let (seconds, memory) = measure(fixture, &command);
                let (printing, _) = measure(fixture, "$SANDTRAIL events --all --json");
                [events / seconds, seconds / printing, memory]
            };
            let rounds: Vec<_> = (0..3).map(round).collect();
            let [speed, ratio, memory] =
                [0, 1, 2].map(|column| spread(rounds.iter().map(|round| round[column]).collect()));
            println!(
                "  {name:<11} {events:>8} events  {:>7.0} a second ({:.0} to {:.0})  {:.1}x \
                 printing  {:.0} MB resident",
                speed.median, speed.min, speed.max, ratio.median, memory.median
            );
        }
    }
}
