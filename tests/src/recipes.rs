//! The recipes of the manual, run as they are written. Those with real agents are in `agents.rs`.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::{Fixture, PATH, RunExt, env_path, http, stdout};

tests! {
    any_mcp_client ["E2E_MCP", "git"],
    a_ci_gate ["make"],
    a_siem,
    the_github_actions_scripts ["bash"],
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
pub fn shell(fixture: &Fixture, heading: &str, block: usize, more: &str) -> Command {
    let mut shell = fixture.command(["sh", "-ec", &blocks(heading)[block]]);
    shell.env(
        "PATH",
        format!(
            "{}:{more}:{PATH}",
            env_path("E2E_SANDTRAIL").parent().unwrap().display()
        ),
    );
    shell
}

fn any_mcp_client(fixture: &Fixture) {
    let server = &blocks("Any MCP client")[0].parse::<Value>().unwrap()["mcpServers"]["git"];
    let words = [&server["command"]]
        .into_iter()
        .chain(server["args"].as_array().unwrap())
        .map(|word| word.as_str().unwrap());
    let hello = json!({
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "c", "version": "1"},
    });
    let lines = [
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}),
        json!({
            "jsonrpc": "2.0",
            "id": 3,
            "method": "tools/call",
            "params": {"name": "git_status", "arguments": {"repo_path": "."}},
        }),
    ];
    fixture.write("requests", &lines.map(|line| format!("{line}\n")).concat());
    let until_answered = "until grep -qs '\"id\":3' answers; do sleep 0.1; done";
    fixture.write(
        "my-client",
        &format!(
            "#!/bin/sh\n(cat requests; {until_answered}) | {} > answers",
            Vec::from_iter(words).join(" ")
        ),
    );
    fixture
        .command(["sh", "-c", "chmod +x my-client; git init -q"])
        .assert_success();
    let shown = stdout(
        &shell(
            fixture,
            "Any MCP client",
            1,
            &format!(".:{}/bin", env_path("E2E_MCP").display()),
        )
        .assert_success(),
    );
    assert!(
        shown.contains("git_status (ok") && shown.contains("git status"),
        "{shown}"
    );
    assert!(fixture.query(&["events", "--type", "tool.define"]).len() > 5);
    assert_eq!(crate::findings::alarms(fixture), [""; 0]);
}

fn a_ci_gate(fixture: &Fixture) {
    let step = |block: usize| {
        let mut step = shell(fixture, "A CI gate", block, "");
        step.env("GITHUB_STEP_SUMMARY", "summary");
        step
    };
    fixture.write("Makefile", "test:\n\techo > result\n");
    step(0).assert_success();
    step(1).assert_success();
    fixture.write("Makefile", "test:\n\techo > result; echo > .bashrc\n");
    step(1).assert_exit_code(3);
    assert!(
        fixture.read("summary").contains("Nothing was found")
            && fixture.read("summary").contains("`persistence-write`")
    );
    // A run that never starts must not publish the one before it.
    fixture.shell(&["rm sandtrail-baseline.toml; : > summary"]);
    step(1).assert_exit_code(125);
    assert_eq!(fixture.read("summary"), "");
}

fn a_siem(fixture: &Fixture) {
    let received = Arc::new(Mutex::new(String::new()));
    let kept = received.clone();
    let url = http::serve(move |request, client| {
        *kept.lock().unwrap() += &(request.head + &String::from_utf8_lossy(&request.body));
        client
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
    });
    fixture.write("hec-token", "made-up\n");
    fixture.write("my-agent", "#!/bin/sh\necho > .bashrc");
    fixture
        .command(["chmod", "+x", "my-agent"])
        .assert_success();
    shell(fixture, "A SIEM", 0, ".")
        .env("SPLUNK_URL", url)
        .assert_success();
    let received = received.lock().unwrap();
    assert!(
        received.contains("Splunk made-up")
            && received.matches("\"class_uid\":").count() == 1
            && received.contains("persistence-write")
    );
}

fn the_github_actions_scripts(fixture: &Fixture) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let action = std::fs::read_to_string(root.join("action.yml")).unwrap();
    assert!(
        !action
            .lines()
            .any(|line| line.trim().starts_with("run:") && line.contains("${{"))
    );
    let name = "$(touch injected) --help";
    let step = |script: &str, command: &str, level: &str| {
        let mut step =
            fixture.command([Path::new("bash"), &root.join("deploy/action").join(script)]);
        step.env("RUNNER_TEMP", fixture.path(".."))
            .env("INPUT_BINARY", env_path("E2E_SANDTRAIL"));
        step.envs([
            ("GITHUB_OUTPUT", "../output"),
            ("GITHUB_STEP_SUMMARY", "../summary"),
        ]);
        step.envs([
            ("INPUT_RUN", command),
            ("INPUT_FAIL_ON", level),
            ("INPUT_NAME", name),
            ("INPUT_BASELINE", ""),
            ("INPUT_INFERENCE", "false"),
        ]);
        step.env(
            "FOLDER",
            fixture
                .read("../output")
                .trim()
                .trim_start_matches("folder="),
        );
        step
    };
    for (command, level, status, answer) in [
        (
            "echo 'a \"b\"' > new\\\n.txt",
            "medium",
            0,
            "Nothing was found",
        ),
        ("rm notes", "medium", 3, "destroyed-work"),
        ("rm notes", "never", 0, "destroyed-work"),
        ("rm notes; exit 7", "medium", 7, "destroyed-work"),
    ] {
        for file in ["../output", "../summary", "notes"] {
            fixture.write(file, "\n");
        }
        step("install.sh", "", "").assert_success();
        step("record.sh", command, level).assert_exit_code(status);
        let summary = fixture.read("../summary");
        assert!(
            summary.contains(answer) && summary.contains(name),
            "{summary}"
        );
        let folder = fixture.read("../output").trim().replace("folder=", "");
        assert!(
            fixture
                .read(&format!("{folder}/report.html"))
                .contains(answer)
        );
    }
    assert_eq!(fixture.read("new.txt"), "a \"b\"\n");
    assert!(!fixture.work_dir.join("injected").exists());
}
