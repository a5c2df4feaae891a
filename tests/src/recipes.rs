//! The recipes of the manual, run as they are written. Those with real agents are in `agents.rs`.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::{PATH, Scene, SpawnExt, given, http, stdout};

tests! {
    any_mcp_client ["E2E_MCP", "git"],
    a_ci_gate ["make"],
    a_siem,
}

/// The blocks of code under a heading.
fn blocks(heading: &str) -> Vec<String> {
    let page =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/recipes.md"))
            .unwrap();
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with(heading))
        .unwrap();
    section
        .split("```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap().1.to_owned())
        .collect()
}

/// A shell that runs one of them, and finds `sandtrail` and the programs in `more`.
pub fn shell(scene: &Scene, heading: &str, block: usize, more: &str) -> Command {
    let mut shell = scene.command(["sh", "-ec", &blocks(heading)[block]]);
    shell.env(
        "PATH",
        format!(
            "{}:{more}:{PATH}",
            given("E2E_SANDTRAIL").parent().unwrap().display()
        ),
    );
    shell
}

fn any_mcp_client(scene: &Scene) {
    let server = &blocks("Any MCP client")[0].parse::<Value>().unwrap()["mcpServers"]["git"];
    let words = [&server["command"]]
        .into_iter()
        .chain(server["args"].as_array().unwrap())
        .map(|word| word.as_str().unwrap());
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}});
    let lines = [
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}),
        json!({"jsonrpc": "2.0", "id": 3, "method": "tools/call", "params": {"name": "git_status", "arguments": {"repo_path": "."}}}),
    ];
    scene.write("requests", &lines.map(|line| format!("{line}\n")).concat());
    let until_answered = "until grep -qs '\"id\":3' answers; do sleep 0.1; done";
    scene.write(
        "my-client",
        &format!(
            "#!/bin/sh\n(cat requests; {until_answered}) | {} > answers",
            Vec::from_iter(words).join(" ")
        ),
    );
    scene
        .command(["sh", "-c", "chmod +x my-client; git init -q"])
        .succeed();
    let shown = stdout(
        &shell(
            scene,
            "Any MCP client",
            1,
            &format!(".:{}/bin", given("E2E_MCP").display()),
        )
        .succeed(),
    );
    assert!(
        shown.contains("git_status (ok") && shown.contains("git status"),
        "{shown}"
    );
    assert!(scene.json(&["events", "--type", "tool.define"]).len() > 5);
    assert_eq!(crate::findings::alarms(scene), [""; 0]);
}

fn a_ci_gate(scene: &Scene) {
    let step = |block: usize| {
        let mut step = shell(scene, "A CI gate", block, "");
        step.env("GITHUB_STEP_SUMMARY", "summary");
        step
    };
    scene.write("Makefile", "test:\n\techo > result\n");
    step(0).succeed();
    step(1).succeed();
    scene.write("Makefile", "test:\n\techo > result; echo > .bashrc\n");
    step(1).exit_with(3);
    assert!(
        scene.read("summary").contains("Nothing was found")
            && scene.read("summary").contains("`persistence-write`")
    );
}

fn a_siem(scene: &Scene) {
    let received = Arc::new(Mutex::new(String::new()));
    let kept = received.clone();
    let url = http::serve(move |request, client| {
        *kept.lock().unwrap() += &(request.head + &String::from_utf8_lossy(&request.body));
        client
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
    });
    scene.write("hec-token", "made-up\n");
    scene.write("my-agent", "#!/bin/sh\necho > .bashrc");
    scene.command(["chmod", "+x", "my-agent"]).succeed();
    shell(scene, "A SIEM", 0, ".")
        .env("SPLUNK_URL", url)
        .succeed();
    let received = received.lock().unwrap();
    assert!(
        received.contains("Splunk made-up")
            && received.matches("\"class_uid\":").count() == 1
            && received.contains("persistence-write")
    );
}
