//! `watch`, `events`, `calls`, `sandboxes` and `schema`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::Value;

use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, env_path, field_text, send_signal, stderr, stdout};

tests! {
    a_trail_is_never_overwritten_or_confused_with_a_log,
    export_says_how_many_it_sent,
    watchers_fast_and_slow_get_every_event,
    a_watch_ends_cleanly_on_interrupt_or_a_closed_pipe,
    a_watch_of_all_sandboxes_picks_up_new_ones,
    sandboxes_are_found_by_name_id_or_file,
    filters_narrow_the_events,
    hostile_text_stays_inert_and_recoverable,
    events_match_their_schema ["E2E_JSON_SCHEMA"],
}

fn events_of(watcher: Child) -> Vec<Value> {
    let output = watcher.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    stdout(&output)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn watchers_fast_and_slow_get_every_event(fixture: &Fixture) {
    let watch = || {
        fixture
            .sandtrail(&["watch", "busy", "--wait", "--all", "--json"])
            .spawn_piped()
    };
    let fast = watch();
    let slow = watch();
    let fast = std::thread::spawn(|| events_of(fast));
    fixture
        .run_script(
            &["--name", "busy"],
            "i=0; while [ $i -lt 5000 ]; do echo > f; i=$((i+1)); done",
        )
        .assert_success();
    let stored = fixture.latest_trail().events;
    // Nobody has read the slow one's pipe until now, when the run is over.
    assert!(stored.len() > 5000 && fast.join().unwrap() == stored && events_of(slow) == stored);
}

fn a_watch_ends_cleanly_on_interrupt_or_a_closed_pipe(fixture: &Fixture) {
    let mut run = fixture
        .run_script(&["--name", "idle"], "echo > ready; exec sleep 600")
        .spawn_piped();
    fixture.wait_for_file("ready");
    for interrupt in [true, false] {
        let mut watch = fixture
            .sandtrail(&["watch", "idle", "--since", "1h"])
            .spawn_piped();
        let mut lines = BufReader::new(watch.stdout.take().unwrap());
        assert!(
            (&mut lines)
                .lines()
                .any(|line| line.unwrap().contains("exec     sleep 600"))
        );
        if interrupt {
            send_signal(watch.id().into(), libc::SIGINT)
        } else {
            drop(lines)
        }
        let output = watch.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), stderr(&output)),
            (Some(0), String::new())
        );
    }
    let from_now = fixture
        .sandtrail(&["watch", "idle", "--json", "--type", "file,sandbox"])
        .spawn_piped();
    send_signal(run.id().into(), libc::SIGTERM);
    run.wait().unwrap();
    assert_eq!(
        events_of(from_now)
            .iter()
            .map(|event| field_text(event, "type"))
            .collect::<Vec<_>>(),
        ["sandbox.stop"]
    );
}

fn a_watch_of_all_sandboxes_picks_up_new_ones(fixture: &Fixture) {
    fixture
        .run_script(&["--name", "earlier"], "true")
        .assert_success();
    let mut watch = fixture
        .sandtrail(&["watch", "--type", "sandbox.stop", "--since", "1h"])
        .spawn_piped();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains(" earlier "));
    for name in ["one", "two"] {
        fixture
            .run_script(&["--name", name], "true")
            .assert_success();
        assert_eq!(
            lines.next().unwrap().unwrap().split_whitespace().nth(1),
            Some(name)
        );
    }
    drop(lines);
    assert!(watch.wait().unwrap().success());
}

fn sandboxes_are_found_by_name_id_or_file(fixture: &Fixture) {
    assert!(
        stderr(&fixture.sandtrail(&["events"]).assert_exit_code(1))
            .contains("make one with `sandtrail run")
    );
    for name in ["build", "build", "deploy"] {
        fixture
            .run_script(&["--name", name, "--probes", "off"], "true")
            .assert_success();
    }
    let listed = fixture.query(&["sandboxes"]);
    let ids: Vec<String> = listed
        .iter()
        .map(|sandbox| field_text(sandbox, "id"))
        .collect();
    let found = |wanted: &[&str]| {
        field_text(
            &fixture.query(&[&["events"], wanted].concat())[0],
            "sandbox.id",
        )
    };
    assert_eq!(
        [
            found(&[]),
            found(&["build"]),
            found(&[&ids[2][..12].to_lowercase()])
        ],
        ids[..]
    );
    assert_eq!(found(&[&field_text(&listed[2], "trail")]), ids[2]);
    assert!(
        stderr(&fixture.sandtrail(&["watch", "biuld"]).assert_exit_code(1))
            .contains("nearest names are: build, deploy")
    );
    assert!(
        stderr(
            &fixture
                .sandtrail(&["calls", &ids[0][..3]])
                .assert_exit_code(1)
        )
        .contains("give more of the id")
    );
    fixture.write("notes.db", &"not a trail ".repeat(100));
    assert!(
        stderr(
            &fixture
                .sandtrail(&["events", "notes.db"])
                .assert_exit_code(1)
        )
        .contains("cannot read the trail notes.db")
    );
}

fn filters_narrow_the_events(fixture: &Fixture) {
    fixture
        .run_script(
            &[],
            "echo > a.txt; cat absent.txt /etc/passwd; mv a.txt b.log",
        )
        .assert_success();
    let types = |filter: &[&str]| {
        fixture
            .query(&[&["events"], filter].concat())
            .iter()
            .map(|event| field_text(event, "type"))
            .collect::<Vec<_>>()
    };
    assert_eq!(types(&["--path", "*.txt"]), ["file.open", "file.rename"]);
    assert_eq!(
        types(&["--path", "*.txt", "--all", "--type", "file.open"]).len(),
        2
    );
    assert_eq!(types(&["--path", "b.log"]), ["file.rename"]);
    assert_eq!(
        types(&["--type", "sandbox,file.rename"]),
        ["sandbox.start", "file.rename", "sandbox.stop"]
    );
    let renamed = field_text(fixture.latest_trail().of_type("file.rename")[0], "time");
    assert_eq!(
        types(&["--since", &renamed, "--until", &renamed]),
        ["file.rename"]
    );
    assert!(
        stderr(
            &fixture
                .sandtrail(&["events", "--type", "files"])
                .assert_exit_code(2)
        )
        .contains("file.open")
    );
}

fn hostile_text_stays_inert_and_recoverable(fixture: &Fixture) {
    let trail = fixture.record(|| {
        McpClient::start().call(
            "n=$(printf 'a\\377\\n\\033[2J\\\\\\302\\233z'); mkdir \"$n\"; cd \"$n\"; \
                /bin/true \"$n\" '\x1b[H'",
        );
    });
    let name = "a\\xff\n\x1b[2J\\\\\u{9b}z";
    assert_eq!(
        trail.summaries("file.mkdir", &["file.path", "file.escaped"]),
        [format!("{name} escaped")]
    );
    let exec = &trail.of_type("process.exec").last().unwrap()["process"];
    assert_eq!(
        [
            field_text(exec, "cwd"),
            exec["argv"][1].as_str().unwrap().into(),
            field_text(exec, "escaped")
        ],
        [&fixture.path(name), name, "true"]
    );
    for command in [
        &["events"][..],
        &["calls"],
        &["watch", "e2e", "--since", "1h"],
        &["events", "--json"],
    ] {
        let shown = stdout(
            &fixture
                .sandtrail(command)
                .env("CLICOLOR_FORCE", "1")
                .assert_success(),
        );
        assert!(
            shown.contains("[2J")
                && !shown.contains("\x1b[2J")
                && !shown.contains("\x1b[H")
                && !shown.contains('\u{9b}')
        );
        assert!(!shown.contains("xff\n"));
    }
}

fn events_match_their_schema(fixture: &Fixture) {
    let action = || {
        McpClient::start().call("mkdir d; ln -s d l; chmod 700 d; chown 1 d; mv d e; cat absent");
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        drop((
            std::net::TcpStream::connect(listener.local_addr().unwrap()),
            listener.accept(),
        ));
    };
    fixture
        .sandtrail(&["run", "--all", "--output", "events", "--"])
        .args(action::argv(action))
        .assert_success();
    fs::write(
        fixture.path("schema"),
        fixture.sandtrail(&["schema"]).assert_success().stdout,
    )
    .unwrap();
    let check = "import json, jsonschema
validator = jsonschema.Draft202012Validator(json.load(open('schema')))
events = [json.loads(line) for line in open('events')]
for event in events:
    validator.validate(event)
assert not validator.is_valid({**events[0], 'type': 'other'}) and not \
validator.is_valid({**events[0], 'net': 1})
print(len({event['type'] for event in events}))";
    let kinds = stdout(
        &fixture
            .command([env_path("E2E_JSON_SCHEMA").join("bin/python")])
            .args(["-c", check])
            .assert_success(),
    );
    assert!(kinds.trim().parse::<u32>().unwrap() >= 17, "{kinds}");
}

fn a_trail_is_never_overwritten_or_confused_with_a_log(fixture: &Fixture) {
    fixture
        .run_script(&["--trail", "copy.db", "--output", "lines"], "true")
        .assert_success();
    let cases: [(&[&str], i32, &str); 7] = [
        (&["report", "-o", "copy.db"], 1, "is a trail"),
        (&["baseline", "-o", "copy.db"], 1, "is a trail"),
        (&["export", "--to", "ocsf=copy.db"], 1, "is a trail"),
        (
            &["run", "--output", "copy.db", "--", "true"],
            125,
            "is a trail",
        ),
        (&["import", "copy.db"], 1, "is a trail already"),
        (&["events", "lines"], 1, "is not a trail"),
        (
            &["events", "--type", "exec"],
            2,
            "did you mean process.exec?",
        ),
    ];
    for (arguments, status, words) in cases {
        let messages = stderr(&fixture.sandtrail(arguments).assert_exit_code(status));
        assert!(messages.contains(words), "{messages}");
    }
    assert_eq!(
        fixture.query(&["events", "copy.db"]),
        fixture.query(&["events"])
    );
}

fn export_says_how_many_it_sent(fixture: &Fixture) {
    fixture
        .run_script(&[], "for n in $(seq 300); do echo > $n; done")
        .assert_success();
    let messages = stderr(
        &fixture
            .sandtrail(&["export", "--to", "ocsf=out,types=sandbox"])
            .assert_success(),
    );
    assert!(
        messages.contains("sent 2 of ") && fixture.read("out").lines().count() == 2,
        "{messages}"
    );
    let cut_off = fixture
        .command(["sh", "-c", "$SANDTRAIL export --to ocsf=- | head -c 1"])
        .assert_success();
    assert_eq!(stderr(&cut_off), "");
}
