//! Real workloads under sandtrail and strace at once: both must record the same operations.
//!
//! strace runs inside the sandbox, so both see the same processes. Its own events are left out.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::path::Path;

use serde_json::Value;

use crate::harness::{Fixture, RunExt, Trail, field_text};

tests! {
    a_git_clone_and_commit ["strace", "git"],
    a_c_build ["strace", "cc", "make"],
    a_python_environment ["strace", "E2E_MCP"],
}

/// How often each process did each thing.
type OperationCounts = BTreeMap<(String, String), u32>;

fn a_git_clone_and_commit(fixture: &Fixture) {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let setup = "git config --global user.name t; git config --global user.email t@t; \
        git init -q origin; cd origin
        for n in $(seq 40); do mkdir -p d$((n % 5)); echo $n > d$((n % 5))/f$n; done; \
        ln -s d1 link; git add .; git commit -qm first";
    fixture.command(["sh", "-ec", setup]).assert_success();
    let mut daemon = fixture
        .command([
            "git",
            "daemon",
            "--export-all",
            "--listen=127.0.0.1",
            &format!("--port={port}"),
            "--base-path=.",
        ])
        .spawn_piped();
    crate::harness::wait_until("git to listen", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let work = format!(
        "git clone -q git://127.0.0.1:{port}/origin copy; git clone -q origin linked; cd copy
         git mv d1 moved; git rm -qr d2; echo x > new; chmod +x new; git add .; \
         git commit -qm second; git gc -q"
    );
    compare_with_strace(
        fixture,
        &work,
        &[
            "exec", "open", "connect", "rename", "delete", "mkdir", "link", "chmod",
        ],
    );
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}

fn a_c_build(fixture: &Fixture) {
    for n in 0..6 {
        fixture.write(
            &format!("part{n}.c"),
            &format!("#include <stdio.h>\nvoid part{n}(void) {{ puts(\"{n}\"); }}\n"),
        );
    }
    fixture.write("main.c", "void part1(void);\nint main(void) { part1(); }\n");
    fixture.write(
        "Makefile",
        "app: main.o lib.a\n\tcc -o $@ $^\nlib.a: $(patsubst %.c,%.o,$(wildcard part*.c))\n\tar \
         rcs $@ $^\n",
    );
    compare_with_strace(
        fixture,
        "make -sj4; ./app; install -D -m 755 app out/bin/app; truncate -s 0 app; \
         chown 1:1 app; rm *.o",
        &["exec", "open", "delete", "truncate", "chown"],
    );
}

fn a_python_environment(fixture: &Fixture) {
    let python = crate::harness::env_path("E2E_MCP").join("bin/python");
    compare_with_strace(
        fixture,
        &format!(
            "{} -m venv env; env/bin/pip --version; rm -r env",
            python.display()
        ),
        &["exec", "open", "rename", "link", "mkdir", "delete"],
    );
}

/// `expected` are the kinds of operation that the workload must have, for the comparison to mean
/// anything.
#[track_caller]
fn compare_with_strace(fixture: &Fixture, script: &str, expected: &[&str]) {
    let traces = fixture.work_dir.with_file_name("traces");
    fs::create_dir(&traces).unwrap();
    let mut run = fixture.sandtrail(&[
        "run",
        "--wait",
        "--",
        "strace",
        "-f",
        "-ff",
        "-y",
        "-xx",
        "-s",
        "100000",
        "-e",
        "trace=%file,%process,connect,fchmod,fchown,ftruncate,fsetxattr",
        "-o",
    ]);
    run.arg(traces.join("task"))
        .args(["sh", "-ec", script])
        .assert_success();

    let trail = fixture.latest_trail();
    assert!(trail.of_type("gap").is_empty());
    let recorded = count_trail_operations(&trail);
    let traced = count_strace_operations(&traces);
    let differences: Vec<_> = recorded
        .keys()
        .chain(traced.keys())
        .filter(|key| recorded.get(*key) != traced.get(*key))
        .map(|key| (key, recorded.get(key), traced.get(key)))
        .collect();
    assert!(
        differences.is_empty(),
        "{} differ (operation, sandtrail, strace): {:#?}",
        differences.len(),
        &differences[..differences.len().min(12)]
    );
    for kind in expected {
        assert!(
            recorded
                .keys()
                .any(|(_, operation)| operation.starts_with(kind)),
            "the workload has no {kind}"
        );
    }
}

fn count_trail_operations(trail: &Trail) -> OperationCounts {
    let mut counts = OperationCounts::new();
    for event in &trail.events {
        let is_compared = event["error"].is_null() || event["type"] == "net.connect";
        let is_straces_own = field_text(event, "process.exe").ends_with("/strace");
        if !is_compared || is_straces_own {
            continue;
        }
        if let Some(operation) = operation_of_event(event) {
            *counts
                .entry((field_text(event, "process.pid"), operation))
                .or_default() += 1;
        }
    }
    counts
}

fn count_strace_operations(traces: &Path) -> OperationCounts {
    let mut logs = BTreeMap::new();
    for entry in fs::read_dir(traces).unwrap() {
        let path = entry.unwrap().path();
        let task = path.extension().unwrap().to_str().unwrap().to_owned();
        logs.insert(task, fs::read_to_string(path).unwrap());
    }
    let mut counts = OperationCounts::new();
    for (task, log) in &logs {
        for operation in log.lines().filter_map(operation_of_strace_line) {
            *counts
                .entry((process_of(task, &logs), operation))
                .or_default() += 1;
        }
    }
    counts
}

/// strace keeps a log for each thread.
fn process_of(task: &str, logs: &BTreeMap<String, String>) -> String {
    let creates_thread =
        |line: &str| line.contains("CLONE_THREAD") && line.ends_with(&format!(" = {task}"));
    logs.iter()
        .find(|(_, log)| log.lines().any(creates_thread))
        .map_or(task.into(), |(parent, _)| process_of(parent, logs))
}

/// strace resolves an opened file as we do. For a change it has only the name as spelled, so last
/// components are compared.
fn operation_of_event(event: &Value) -> Option<String> {
    let name = |field: &str| last_component(&field_text(event, field));
    let kind = field_text(event, "type");
    Some(match kind.as_str() {
        "process.exec" => format!(
            "exec {}",
            event["process"]["argv"].as_array()?.last()?.as_str()?
        ),
        "file.open" => format!(
            "open {} {}",
            field_text(event, "file.path"),
            field_text(event, "file.access")
        ),
        "file.rename" => format!("rename {} {}", name("file.path"), name("file.to")),
        "file.link" => format!("link {}", name("file.to")),
        "net.connect" => format!(
            "connect {}{}",
            field_text(event, "net.port"),
            name("net.path")
        ),
        _ => format!("{} {}", kind.strip_prefix("file.")?, name("file.path")),
    })
}

fn operation_of_strace_line(line: &str) -> Option<String> {
    let (call, _) = line.split_once('(')?;
    let (_, result) = line.rsplit_once(" = ")?;
    if result.starts_with(['-', '?']) && call != "connect" {
        return None;
    }
    // With -xx every string is all escapes, so quotes and brackets are unambiguous.
    let strings = |text: &str| {
        text.split('"')
            .skip(1)
            .step_by(2)
            .map(unescape)
            .collect::<Vec<_>>()
    };
    let descriptor = |text: &str| unescape(text.split(['<', '>']).nth(1).unwrap_or_default());
    let names: Vec<String> = strings(line)
        .iter()
        .map(|name| last_component(name))
        .collect();
    let subject = || {
        names
            .first()
            .filter(|name| !name.is_empty() && !line.contains(r"\x2f\x66\x64\x2f"))
            .cloned()
            .unwrap_or_else(|| last_component(&descriptor(line)))
    };
    Some(match call {
        "execve" => format!("exec {}", strings(line).last()?),
        "open" | "openat" | "creat" if !line.contains("O_PATH") => {
            let access = [("O_RDONLY", "read"), ("O_RDWR", "read_write")]
                .iter()
                .find(|(flag, _)| line.contains(flag))
                .map_or("write", |(_, access)| access);
            format!("open {} {access}", descriptor(result))
        }
        "rename" | "renameat" | "renameat2" => format!("rename {} {}", names[0], names[1]),
        "link" | "linkat" | "symlink" | "symlinkat" => format!("link {}", names[1]),
        "unlink" | "unlinkat" | "rmdir" => format!("delete {}", subject()),
        "mkdir" | "mkdirat" => format!("mkdir {}", subject()),
        "chmod" | "fchmod" | "fchmodat" => format!("chmod {}", subject()),
        "setxattr" if names[1].starts_with("system.posix_acl") => format!("chmod {}", subject()),
        "fsetxattr" if names[0].starts_with("system.posix_acl") => {
            format!("chmod {}", last_component(&descriptor(line)))
        }
        "chown" | "lchown" | "fchown" | "fchownat" => format!("chown {}", subject()),
        "truncate" | "ftruncate" => format!("truncate {}", subject()),
        "connect" if line.contains("AF_UNIX") => format!("connect {}", subject()),
        "connect" => format!(
            "connect {}",
            line.split_once("htons(")?.1.split(')').next()?
        ),
        _ => return None,
    })
}

fn unescape(text: &str) -> String {
    let bytes: Vec<u8> = text
        .split(r"\x")
        .skip(1)
        .map(|digits| u8::from_str_radix(&digits[..2], 16).unwrap())
        .collect();
    String::from_utf8_lossy(&bytes).into()
}

fn last_component(path: &str) -> String {
    path.trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .into()
}
