//! The MCP bridge, which serves a stdio server over HTTP.

mod lifecycle;
mod policy;
mod protocol;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::http::ServerProcess;
use crate::harness::{Fixture, action};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [lifecycle::tests(), policy::tests(), protocol::tests()]
        .into_iter()
        .flatten()
        .collect()
}

fn command(fixture: &Fixture, options: &[&str], server: fn()) -> Command {
    let mut bridge = fixture.sandtrail(
        &[
            &["mcp", "--name", "shell", "--listen", "0"],
            options,
            &["--"],
        ]
        .concat(),
    );
    bridge.args(action::argv(server));
    bridge
}

fn bridge(fixture: &Fixture, options: &[&str], server: fn()) -> ServerProcess {
    ServerProcess::start(&mut command(fixture, options, server))
}

fn call(id: impl Into<Value>, tool: &str, command: &str) -> Value {
    json!({
        "jsonrpc": "2.0",
        "id": id.into(),
        "method": "tools/call",
        "params": {"name": tool, "arguments": {"command": command}},
    })
}

fn post_json(bridge: &ServerProcess, message: &Value) -> Value {
    bridge
        .connect()
        .post("", &[], format!("{message:#}").as_bytes())
        .json()
}

/// Keeps every line that it is sent, lists three tools, and answers all but a call to `wait`. A
/// call to `crash` ends it.
fn logging_server() {
    use std::io::Write;
    for line in std::io::stdin().lines().map(Result::unwrap) {
        writeln!(
            std::fs::File::options()
                .create(true)
                .append(true)
                .open("heard")
                .unwrap(),
            "{line}"
        )
        .unwrap();
        let message: Value = line.parse().unwrap();
        for request in message
            .as_array()
            .cloned()
            .unwrap_or(vec![message])
            .iter()
            .filter(|it| !it["id"].is_null())
        {
            match request["params"]["name"].as_str() {
                Some("crash") => std::process::exit(3),
                Some("wait") => {}
                _ => println!(
                    "{}",
                    json!({
                        "id": request["id"],
                        "result": {
                            "tools": [{"name": "git_log"}, {"name": "git_push"}, {"name": "rm"}],
                        },
                    })
                ),
            }
        }
    }
}
