//! `watch`, `events`, `calls`, `sandboxes` and `schema`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::Value;

use crate::harness::mcp::Client;
use crate::harness::{Scene, SpawnExt, act, given, signal, stderr, stdout, text};

tests! {
    a_trail_is_never_written_over_or_mistaken,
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

fn watchers_fast_and_slow_get_every_event(scene: &Scene) {
    let watch = || {
        scene
            .sandtrail(&["watch", "busy", "--wait", "--all", "--json"])
            .start()
    };
    let fast = watch();
    let slow = watch();
    let fast = std::thread::spawn(|| events_of(fast));
    scene
        .run(
            &["--name", "busy"],
            "i=0; while [ $i -lt 5000 ]; do echo > f; i=$((i+1)); done",
        )
        .succeed();
    let stored = scene.trail().events;
    // Nobody has read the slow one's pipe until now, when the run is over.
    assert!(stored.len() > 5000 && fast.join().unwrap() == stored && events_of(slow) == stored);
}

fn a_watch_ends_cleanly_on_interrupt_or_a_closed_pipe(scene: &Scene) {
    let mut run = scene
        .run(&["--name", "idle"], "echo > ready; exec sleep 600")
        .start();
    scene.await_file("ready");
    for interrupt in [true, false] {
        let mut watch = scene.sandtrail(&["watch", "idle", "--since", "1h"]).start();
        let mut lines = BufReader::new(watch.stdout.take().unwrap());
        assert!(
            (&mut lines)
                .lines()
                .any(|line| line.unwrap().contains("exec     sleep 600"))
        );
        if interrupt {
            signal(watch.id().into(), libc::SIGINT)
        } else {
            drop(lines)
        }
        let output = watch.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), stderr(&output)),
            (Some(0), String::new())
        );
    }
    let from_now = scene
        .sandtrail(&["watch", "idle", "--json", "--type", "file,sandbox"])
        .start();
    signal(run.id().into(), libc::SIGTERM);
    run.wait().unwrap();
    assert_eq!(
        events_of(from_now)
            .iter()
            .map(|event| text(event, "type"))
            .collect::<Vec<_>>(),
        ["sandbox.stop"]
    );
}

fn a_watch_of_all_sandboxes_picks_up_new_ones(scene: &Scene) {
    scene.run(&["--name", "earlier"], "true").succeed();
    let mut watch = scene
        .sandtrail(&["watch", "--type", "sandbox.stop", "--since", "1h"])
        .start();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains(" earlier "));
    for name in ["one", "two"] {
        scene.run(&["--name", name], "true").succeed();
        assert_eq!(
            lines.next().unwrap().unwrap().split_whitespace().nth(1),
            Some(name)
        );
    }
    drop(lines);
    assert!(watch.wait().unwrap().success());
}

fn sandboxes_are_found_by_name_id_or_file(scene: &Scene) {
    assert!(
        stderr(&scene.sandtrail(&["events"]).exit_with(1)).contains("make one with `sandtrail run")
    );
    for name in ["build", "build", "deploy"] {
        scene
            .run(&["--name", name, "--probes", "off"], "true")
            .succeed();
    }
    let listed = scene.json(&["sandboxes"]);
    let ids: Vec<String> = listed.iter().map(|sandbox| text(sandbox, "id")).collect();
    let found = |wanted: &[&str]| {
        text(
            &scene.json(&[&["events"], wanted].concat())[0],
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
    assert_eq!(found(&[&text(&listed[2], "trail")]), ids[2]);
    assert!(
        stderr(&scene.sandtrail(&["watch", "biuld"]).exit_with(1))
            .contains("nearest names are: build, deploy")
    );
    assert!(
        stderr(&scene.sandtrail(&["calls", &ids[0][..3]]).exit_with(1))
            .contains("give more of the id")
    );
    scene.write("notes.db", &"not a trail ".repeat(100));
    assert!(
        stderr(&scene.sandtrail(&["events", "notes.db"]).exit_with(1))
            .contains("cannot read the trail notes.db")
    );
}

fn filters_narrow_the_events(scene: &Scene) {
    scene
        .run(
            &[],
            "echo > a.txt; cat absent.txt /etc/passwd; mv a.txt b.log",
        )
        .succeed();
    let types = |filter: &[&str]| {
        scene
            .json(&[&["events"], filter].concat())
            .iter()
            .map(|event| text(event, "type"))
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
    let renamed = text(scene.trail().of("file.rename")[0], "time");
    assert_eq!(
        types(&["--since", &renamed, "--until", &renamed]),
        ["file.rename"]
    );
    assert!(
        stderr(&scene.sandtrail(&["events", "--type", "files"]).exit_with(2)).contains("file.open")
    );
}

fn hostile_text_stays_inert_and_recoverable(scene: &Scene) {
    let trail = scene.record(|| {
        Client::start()
            .call("n=$(printf 'a\\377\\n\\033[2J\\\\\\302\\233z'); mkdir \"$n\"; cd \"$n\"; /bin/true \"$n\" '\x1b[H'");
    });
    let name = "a\\xff\n\x1b[2J\\\\\u{9b}z";
    assert_eq!(
        trail.list("file.mkdir", &["file.path", "file.escaped"]),
        [format!("{name} escaped")]
    );
    let exec = &trail.of("process.exec").last().unwrap()["process"];
    assert_eq!(
        [
            text(exec, "cwd"),
            exec["argv"][1].as_str().unwrap().into(),
            text(exec, "escaped")
        ],
        [&scene.path(name), name, "true"]
    );
    for command in [
        &["events"][..],
        &["calls"],
        &["watch", "e2e", "--since", "1h"],
        &["events", "--json"],
    ] {
        let shown = stdout(
            &scene
                .sandtrail(command)
                .env("CLICOLOR_FORCE", "1")
                .succeed(),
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

fn events_match_their_schema(scene: &Scene) {
    let act = || {
        Client::start().call("mkdir d; ln -s d l; chmod 700 d; chown 1 d; mv d e; cat absent");
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        drop((
            std::net::TcpStream::connect(listener.local_addr().unwrap()),
            listener.accept(),
        ));
    };
    scene
        .sandtrail(&["run", "--all", "--output", "events", "--"])
        .args(act::argv(act))
        .succeed();
    fs::write(
        scene.path("schema"),
        scene.sandtrail(&["schema"]).succeed().stdout,
    )
    .unwrap();
    let check = "import json, jsonschema
validator = jsonschema.Draft202012Validator(json.load(open('schema')))
events = [json.loads(line) for line in open('events')]
for event in events:
    validator.validate(event)
assert not validator.is_valid({**events[0], 'type': 'other'}) and not validator.is_valid({**events[0], 'net': 1})
print(len({event['type'] for event in events}))";
    let kinds = stdout(
        &scene
            .command([given("E2E_JSON_SCHEMA").join("bin/python")])
            .args(["-c", check])
            .succeed(),
    );
    assert!(kinds.trim().parse::<u32>().unwrap() >= 17, "{kinds}");
}

fn a_trail_is_never_written_over_or_mistaken(scene: &Scene) {
    scene
        .run(&["--trail", "copy.db", "--output", "lines"], "true")
        .succeed();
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
        let said = stderr(&scene.sandtrail(arguments).exit_with(status));
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(scene.json(&["events", "copy.db"]), scene.json(&["events"]));
}

fn export_says_how_many_it_sent(scene: &Scene) {
    scene
        .run(&[], "for n in $(seq 300); do echo > $n; done")
        .succeed();
    let said = stderr(
        &scene
            .sandtrail(&["export", "--to", "ocsf=out,types=sandbox"])
            .succeed(),
    );
    assert!(
        said.contains("sent 2 of ") && scene.read("out").lines().count() == 2,
        "{said}"
    );
    let cut_off = scene
        .command(["sh", "-c", "$SANDTRAIL export --to ocsf=- | head -c 1"])
        .succeed();
    assert_eq!(stderr(&cut_off), "");
}
