//! How fast logs are imported, and how long a hook holds its agent up.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::{compare, measure, spread};
use crate::harness::{Fixture, RunExt, action, stdout};
use crate::logs::{SESSION, stamp};

const CODE: &str = "    let value = table.get(\"key\").map(|entry| entry.weight * 2); // naïve\n";

fn filler(bytes: usize) -> String {
    CODE.repeat(bytes / CODE.len() + 1)
}

/// Ids are random, as real ones are.
fn id(step: u64) -> String {
    format!("{:024x}", step.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// One call, in the proportions of published transcripts: about 7 KB over four lines, a fifth of
/// the calls writes.
fn claude_code(step: u64, time: &str) -> Vec<Value> {
    let record = |kind: &str, message: Value| {
        json!({"parentUuid": SESSION, "isSidechain": false, "userType": "external", "cwd": "/home/user/project", "sessionId": SESSION,
               "version": "2.1.0", "gitBranch": "main", "type": kind, "message": message, "uuid": SESSION, "timestamp": time})
    };
    let usage = json!({
        "input_tokens": 4,
        "cache_creation_input_tokens": 90,
        "cache_read_input_tokens": 8000,
        "output_tokens": 31,
        "service_tier": "standard",
    });
    let reply = |block: Value| {
        record(
            "assistant",
            json!({
                "id": format!("msg_{}", id(step)),
                "model": "model-1",
                "role": "assistant",
                "content": [block],
                "usage": usage,
            }),
        )
    };
    let (name, input) = match step % 5 {
        0 => (
            "Write",
            json!({
                "file_path": format!("/home/user/project/src/{step}.rs"),
                "content": format!("// {step}\n{}", filler(1500)),
            }),
        ),
        _ => (
            "Bash",
            json!({
                "command": format!("cargo test --package app case_{step} 2>&1 | tail -20"),
                "description": "Run the tests",
            }),
        ),
    };
    let call = format!("toolu_{}", id(step));
    let mut result = record(
        "user",
        json!({
            "role": "user",
            "content": [{"tool_use_id": call, "type": "tool_result", "content": filler(1500)}],
        }),
    );
    result["toolUseResult"] = json!({"stdout": filler(1500), "stderr": "", "interrupted": false});
    let attachment = json!({
        "type": "attachment",
        "sessionId": SESSION,
        "timestamp": time,
        "attachment": {"content": filler(400)},
    });
    vec![
        reply(json!({"type": "text", "text": filler(300)})),
        reply(json!({"type": "tool_use", "id": call, "name": name, "input": input})),
        result,
        attachment,
    ]
}

/// One call: about 5 KB over six lines.
fn codex(step: u64, time: &str) -> Vec<Value> {
    let usage = |tokens: u64| {
        json!({
            "input_tokens": tokens,
            "cached_input_tokens": 0,
            "output_tokens": 1,
            "total_tokens": tokens + 1,
        })
    };
    let count = json!({
        "type": "token_count",
        "info": {"total_token_usage": usage(step * 9), "last_token_usage": usage(9)},
    });
    let call = format!("call_{}", id(step));
    let arguments =
        json!({"cmd": format!("cargo test case_{step}"), "workdir": "/home/user/project"});
    let records = [
        (
            "turn_context",
            json!({"cwd": "/home/user/project", "model": "model-1"}),
        ),
        (
            "response_item",
            json!({"type": "reasoning", "encrypted_content": "A".repeat(1600)}),
        ),
        (
            "response_item",
            json!({
                "type": "function_call",
                "name": "exec_command",
                "arguments": arguments.to_string(),
                "call_id": call,
            }),
        ),
        ("event_msg", count.clone()),
        (
            "response_item",
            json!({
                "type": "function_call_output",
                "call_id": call,
                "output": format!("Process exited with code 0\nOutput:\n{}", filler(1800)),
            }),
        ),
        ("event_msg", count),
    ];
    records
        .map(|(kind, payload)| json!({"timestamp": time, "type": kind, "payload": payload}))
        .into()
}

/// Every line, of 130 bytes, is an event.
fn openshell(step: u64, time: &str) -> Vec<Value> {
    let verdict = format!(
        "ALLOWED /usr/bin/curl({}) -> host-{}.example:443 [policy:packages engine:opa]",
        step % 30_000,
        step % 97
    );
    vec![format!("{time} OCSF NET:OPEN [INFO] {verdict}").into()]
}

pub fn import(fixture: &Fixture) {
    type Generator = fn(u64, &str) -> Vec<Value>;
    let cases: [(&str, Generator, u64); 4] = [
        ("claude-code", claude_code, 100),
        ("claude-code", claude_code, 1000),
        ("codex", codex, 100),
        ("openshell", openshell, 100),
    ];
    println!(
        "\nimport, beside `jq empty` on 100 MB, which parses and keeps nothing: medians of 3 rounds"
    );
    for (format, generate, megabytes) in cases {
        let mut log = BufWriter::new(File::create(fixture.work_dir.join("log")).unwrap());
        let mut size = 0;
        let mut steps = 0;
        while size < megabytes * 1_000_000 {
            steps += 1;
            for record in generate(
                steps,
                &stamp(SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + steps)),
            ) {
                let line = record
                    .as_str()
                    .map_or_else(|| record.to_string(), str::to_owned);
                size += line.len() as u64 + 1;
                writeln!(log, "{line}").unwrap();
            }
        }
        log.into_inner().unwrap().sync_all().unwrap();
        let round = |_| {
            let _ = fs::remove_dir_all(&fixture.data_dir);
            let (seconds, memory) = measure(fixture, "$SANDTRAIL import --json log");
            let report: Value = fixture.read("out").parse().unwrap();
            assert!(
                report["gaps"] == 0 && (report["calls"] == steps || report["decisions"] == steps),
                "{report}"
            );
            let peer = measure(
                fixture,
                &format!(
                    "head -c 100000000 log | sed '$d' | jq {} empty",
                    if format == "openshell" { "-R" } else { "" }
                ),
            );
            [
                megabytes as f64 / seconds,
                memory,
                megabytes as f64 / seconds / (100.0 / peer.0),
                report["events"].as_f64().unwrap() / seconds,
            ]
        };
        let rounds: Vec<_> = (0..3).map(round).collect();
        let [speed, memory, ratio, events] =
            [0, 1, 2, 3].map(|column| spread(rounds.iter().map(|round| round[column]).collect()));
        println!(
            "  {format:<12} {megabytes:>4} MB  {:>4.0} MB/s ({:.0} to {:.0})  {:.1}x jq  \
             {:>7.0} events/s  {:.0} MB resident",
            speed.median, speed.min, speed.max, ratio.median, events.median, memory.median
        );
    }
}

/// Prints the median nanoseconds that the command in `HOOK` takes.
fn time_hook() {
    let once = |step: u64| {
        let input = json!({
            "session_id": SESSION,
            "hook_event_name": "PreToolUse",
            "tool_name": "Bash",
            "tool_use_id": id(step),
            "tool_input": {"command": "cargo test --workspace"},
        });
        let words = std::env::var("HOOK").unwrap();
        let started = Instant::now();
        let (program, argument) = words.rsplit_once(' ').unwrap();
        assert!(
            Command::new(program)
                .arg(argument)
                .stdout(Stdio::null())
                .output_with_stdin(input.to_string().as_bytes())
                .status
                .success()
        );
        started.elapsed().as_nanos() as f64
    };
    println!("{}", spread((0..51).map(once).collect()).median);
}

pub fn hook(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    let time = |prefix: &[&str], hook: &str| {
        let argv = prefix.iter().map(Into::into).chain(action::argv(time_hook));
        stdout(&fixture.command(argv).env("HOOK", hook).assert_success())
            .trim()
            .parse()
            .unwrap()
    };
    let hook = format!("{sandtrail} hook");
    let variants: [(&str, &dyn Fn() -> f64); 3] = [
        ("cat", &|| time(&[], "cat -")),
        ("hook, in a run", &|| {
            time(&[&sandtrail, "run", "--require-kernel", "--"], &hook)
        }),
        ("hook, to its log", &|| time(&[], &hook)),
    ];
    compare("one hook, from its start to its end", &variants);
}
