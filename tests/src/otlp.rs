//! The three signals, as a real collector receives them.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use crate::harness::agent::{ScriptedModel, turn};
use crate::harness::rotel::{OtlpItem, Rotel};
use crate::harness::{Fixture, RunExt, action, http, mcp, stderr, test_program, wait_until};

tests! {
    three_signals_arrive_over_http ["E2E_ROTEL", "python3"],
    three_signals_arrive_over_grpc ["E2E_ROTEL", "python3"],
    a_receiver_that_accepts_only_logs_is_not_an_error ["python3"],
}

const AGENTS_TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CLIENTS_TRACE: &str = "11111111222222223333333344444444";

/// Two turns of an agent; then an MCP client, one of whose calls is denied and one unreadable.
pub fn session(fixture: &Fixture, options: &[&str]) -> (Command, ScriptedModel) {
    let bash = |command: &str| ("bash", json!({"command": command}));
    let first = turn(&[
        bash("echo a > a; ls a; ls absent"),
        bash("cat .aws/credentials; echo >> .bashrc; echo > .ssh/authorized_keys"),
    ]);
    let model = fixture.start_model(&json!([first, turn(&[bash("cat a; true")])]));
    for folder in [".aws", ".ssh"] {
        std::fs::create_dir_all(fixture.work_dir.join(folder)).unwrap();
    }
    fixture.write(".aws/credentials", "made up");
    let call = |id: u8, name: &str| {
        let meta = json!({"traceparent": format!("00-{CLIENTS_TRACE}-000000000000000{id}-01")});
        json!({
            "id": id,
            "method": "tools/call",
            "params": {"name": name, "arguments": {"command": "expr 1 + 2"}, "_meta": meta},
        })
    };
    fixture.write(
        "requests",
        &format!(
            "{}\n{}\n{{\"method\":\"tools/call\",\n",
            call(1, "add"),
            call(2, "rm")
        ),
    );
    fixture.write("server", &action::script(mcp::server));
    let agent = test_program("plain_agent.py");
    let address = http::free_address();
    let tap = |options: &str, lines: &str| {
        format!("sed -n {lines}p requests | $SANDTRAIL mcp --name sums {options} -- sh server")
    };
    let script = format!(
        "python3 {} http://{address}; {}; {}; true",
        agent.display(),
        tap("--deny rm", "1,2"),
        tap("", "3")
    );
    let mut run = fixture.run_script(
        &[&["--listen", &address, "--upstream", &model.url], options].concat(),
        &script,
    );
    run.env(
        "FIRST_TRACE",
        format!("00-{AGENTS_TRACE}-b7ad6b7169203331-01"),
    );
    (run, model)
}

fn three_signals_arrive_over_http(fixture: &Fixture) {
    let rotel = Rotel::start(fixture);
    three_signals_arrive(fixture, &rotel, &rotel.url, "http/protobuf");
}

fn three_signals_arrive_over_grpc(fixture: &Fixture) {
    let rotel = Rotel::start(fixture);
    three_signals_arrive(fixture, &rotel, &rotel.grpc_url, "grpc");
}

fn three_signals_arrive(fixture: &Fixture, rotel: &Rotel, url: &str, protocol: &str) {
    let (mut run, _model) = session(fixture, &[]);
    let settings = [
        ("ENDPOINT", url),
        ("PROTOCOL", protocol),
        ("COMPRESSION", "gzip"),
    ];
    let messages = stderr(
        &run.envs(settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)))
            .assert_success(),
    );
    assert!(
        messages.matches("sending events").count() == 1 && !messages.contains("cannot send"),
        "{messages}"
    );
    let records = rotel.records(fixture.query(&["events"]).len());
    wait_until("the last span", || rotel.output().contains("tools/call rm"));
    let spans = rotel.items("Span");

    let parent = |span: &OtlpItem| {
        spans
            .iter()
            .find(|it| (&it["Trace ID"], &it["ID"]) == (&span["Trace ID"], &span["Parent ID"]))
    };
    let find = |key: &str, value: &str| {
        spans
            .iter()
            .find(|span| span.get(key).is_some_and(|actual| actual.contains(value)))
            .unwrap()
    };
    let chain = |span| {
        Vec::from_iter(
            std::iter::successors(Some(span), |it: &&OtlpItem| parent(it)).map(|it| &*it["Name"]),
        )
    };
    let failed = find("process.exit.code", "2");
    assert!(
        chain(failed).ends_with(&["execute_tool bash", "chat m"])
            && failed["Trace ID"] == AGENTS_TRACE,
        "{spans:#?}"
    );
    assert_ne!(
        find("gen_ai.tool.call.arguments", "cat a;")["Trace ID"],
        AGENTS_TRACE
    );
    assert!(find("Name", "chat m").contains_key("gen_ai.usage.input_tokens"));

    let add = find("Name", "tools/call add");
    let sum = find("Name", "expr");
    let fields = [
        "Trace ID",
        "Parent ID",
        "mcp.method.name",
        "gen_ai.tool.name",
    ]
    .map(|name| &*add[name]);
    assert_eq!(
        fields,
        [CLIENTS_TRACE, "0000000000000001", "tools/call", "add"]
    );
    assert_eq!(
        (
            chain(sum).pop(),
            &*find("Name", "tools/call rm")["error.type"]
        ),
        (Some("tools/call add"), "denied")
    );

    let call_records: Vec<_> = records
        .iter()
        .filter(|record| record.contains_key("gen_ai.tool.call.id"))
        .collect();
    assert!(call_records.len() > 20);
    for record in call_records {
        let span = find("ID", &record["Span ID"]);
        assert!(
            ["Trace ID", "gen_ai.tool.call.id"]
                .iter()
                .all(|name| span[*name] == record[*name]),
            "{record:?}"
        );
    }
    let metrics = [
        "sandtrail.events",
        "sandtrail.calls",
        "gen_ai.client.token.usage",
        "sandtrail.exporter.lag",
    ];
    wait_until("the metrics", || {
        metrics.iter().all(|name| rotel.output().contains(name))
    });

    // Sent again from the stored trail, each span is the same.
    let again = Rotel::start(fixture);
    fixture
        .sandtrail(&[
            "export",
            "--to",
            &format!("otlp={},signals=traces", again.url),
        ])
        .assert_success();
    let ids = |spans: &[OtlpItem]| {
        Vec::from_iter(
            spans
                .iter()
                .map(|span| ["Trace ID", "ID", "Name"].map(|it| span.get(it).cloned())),
        )
    };
    wait_until("the same spans", || {
        ids(&again.items("Span")) == ids(&spans)
    });
}

fn a_receiver_that_accepts_only_logs_is_not_an_error(fixture: &Fixture) {
    let url = http::serve(|request, client| {
        let status = if request.head.contains("/v1/logs") {
            "204 No Content"
        } else {
            "404 Not Found"
        };
        write!(client, "HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").unwrap();
    });
    let (mut run, _model) = session(fixture, &[]);
    run.assert_success();
    let messages = stderr(
        &fixture
            .sandtrail(&["export", "--to", &format!("otlp={url}")])
            .assert_success(),
    );
    assert_eq!(messages.matches("takes no traces").count(), 1, "{messages}");
    fixture
        .sandtrail(&["export", "--to", &format!("otlp={url},signals=traces")])
        .assert_exit_code(1);

    let nowhere = http::serve(|_, client| {
        write!(
            client,
            "HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
        )
        .unwrap()
    });
    let messages = stderr(
        &fixture
            .sandtrail(&["export", "--to", &format!("otlp={nowhere}")])
            .assert_exit_code(1),
    );
    assert!(!messages.contains("left out"), "{messages}");
}
