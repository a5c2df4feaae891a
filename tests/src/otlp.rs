//! The three signals, as a real collector receives them.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use crate::harness::agent::{Model, turn};
use crate::harness::rotel::{Item, Rotel};
use crate::harness::{Scene, SpawnExt, act, eventually, http, mcp, program, stderr};

tests! {
    three_signals_arrive_over_http ["E2E_ROTEL", "python3"],
    three_signals_arrive_over_grpc ["E2E_ROTEL", "python3"],
    a_store_of_logs_alone_is_no_failure ["python3"],
}

const AGENTS_TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CLIENTS_TRACE: &str = "11111111222222223333333344444444";

/// Two turns of an agent; then an MCP client, one of whose calls is denied and one unreadable.
pub fn session(scene: &Scene, options: &[&str]) -> (Command, Model) {
    let bash = |command: &str| ("bash", json!({"command": command}));
    let first = turn(&[
        bash("echo a > a; ls a; ls absent"),
        bash("cat .aws/credentials; echo >> .bashrc; echo > .ssh/authorized_keys"),
    ]);
    let model = scene.model(&json!([first, turn(&[bash("cat a; true")])]));
    for folder in [".aws", ".ssh"] {
        std::fs::create_dir_all(scene.work.join(folder)).unwrap();
    }
    scene.write(".aws/credentials", "made up");
    let call = |id: u8, name: &str| {
        let meta = json!({"traceparent": format!("00-{CLIENTS_TRACE}-000000000000000{id}-01")});
        json!({"id": id, "method": "tools/call", "params": {"name": name, "arguments": {"command": "expr 1 + 2"}, "_meta": meta}})
    };
    scene.write(
        "requests",
        &format!(
            "{}\n{}\n{{\"method\":\"tools/call\",\n",
            call(1, "add"),
            call(2, "rm")
        ),
    );
    scene.write("server", &act::script(mcp::server));
    let agent = program("plain_agent.py");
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
    let mut run = scene.run(
        &[&["--listen", &address, "--upstream", &model.url], options].concat(),
        &script,
    );
    run.env(
        "FIRST_TRACE",
        format!("00-{AGENTS_TRACE}-b7ad6b7169203331-01"),
    );
    (run, model)
}

fn three_signals_arrive_over_http(scene: &Scene) {
    let rotel = Rotel::start(scene);
    three_signals_arrive(scene, &rotel, &rotel.url, "http/protobuf");
}

fn three_signals_arrive_over_grpc(scene: &Scene) {
    let rotel = Rotel::start(scene);
    three_signals_arrive(scene, &rotel, &rotel.grpc_url, "grpc");
}

fn three_signals_arrive(scene: &Scene, rotel: &Rotel, url: &str, protocol: &str) {
    let (mut run, _model) = session(scene, &[]);
    let settings = [
        ("ENDPOINT", url),
        ("PROTOCOL", protocol),
        ("COMPRESSION", "gzip"),
    ];
    let said = stderr(
        &run.envs(settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)))
            .succeed(),
    );
    assert!(
        said.matches("sending events").count() == 1 && !said.contains("cannot send"),
        "{said}"
    );
    let records = rotel.records(scene.json(&["events"]).len());
    eventually("the last span", || {
        rotel.printed().contains("tools/call rm")
    });
    let spans = rotel.items("Span");

    let parent = |span: &Item| {
        spans
            .iter()
            .find(|it| (&it["Trace ID"], &it["ID"]) == (&span["Trace ID"], &span["Parent ID"]))
    };
    let find = |key: &str, value: &str| {
        spans
            .iter()
            .find(|span| span.get(key).is_some_and(|its| its.contains(value)))
            .unwrap()
    };
    let chain = |span| {
        Vec::from_iter(
            std::iter::successors(Some(span), |it: &&Item| parent(it)).map(|it| &*it["Name"]),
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

    let of_calls: Vec<_> = records
        .iter()
        .filter(|record| record.contains_key("gen_ai.tool.call.id"))
        .collect();
    assert!(of_calls.len() > 20);
    for record in of_calls {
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
    eventually("the metrics", || {
        metrics.iter().all(|name| rotel.printed().contains(name))
    });

    // Sent again from the stored trail, each span is the same.
    let again = Rotel::start(scene);
    scene
        .sandtrail(&[
            "export",
            "--to",
            &format!("otlp={},signals=traces", again.url),
        ])
        .succeed();
    let ids = |spans: &[Item]| {
        Vec::from_iter(
            spans
                .iter()
                .map(|span| ["Trace ID", "ID", "Name"].map(|it| span.get(it).cloned())),
        )
    };
    eventually("the same spans", || {
        ids(&again.items("Span")) == ids(&spans)
    });
}

fn a_store_of_logs_alone_is_no_failure(scene: &Scene) {
    let url = http::serve(|request, client| {
        let status = if request.head.contains("/v1/logs") {
            "204 No Content"
        } else {
            "404 Not Found"
        };
        write!(client, "HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").unwrap();
    });
    let (mut run, _model) = session(scene, &[]);
    run.succeed();
    let said = stderr(
        &scene
            .sandtrail(&["export", "--to", &format!("otlp={url}")])
            .succeed(),
    );
    assert_eq!(said.matches("takes no traces").count(), 1, "{said}");
    scene
        .sandtrail(&["export", "--to", &format!("otlp={url},signals=traces")])
        .exit_with(1);

    let nowhere = http::serve(|_, client| {
        write!(
            client,
            "HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
        )
        .unwrap()
    });
    let said = stderr(
        &scene
            .sandtrail(&["export", "--to", &format!("otlp={nowhere}")])
            .exit_with(1),
    );
    assert!(!said.contains("left out"), "{said}");
}
