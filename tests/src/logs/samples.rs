//! Real logs, as their projects have published them, and the counts that are known for each.

use std::path::{Path, PathBuf};

use crate::harness::{Fixture, RunExt, SAMPLES, Trail, env_path, field_text};

tests! {
    agents_logs_give_their_counts ["SANDTRAIL_SAMPLES"],
    openshells_logs_give_their_counts ["SANDTRAIL_SAMPLES"],
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn import(fixture: &Fixture, part_of_name: &str) -> Trail {
    let is_wanted = |path: &PathBuf| {
        path.file_name()
            .unwrap()
            .to_string_lossy()
            .contains(part_of_name)
    };
    fixture
        .sandtrail(&["import"])
        .arg(
            files(&env_path(SAMPLES))
                .into_iter()
                .find(is_wanted)
                .unwrap(),
        )
        .assert_success();
    let trail = fixture.latest_trail();
    assert!(trail.of_type("gap").is_empty());
    trail
}

fn agents_logs_give_their_counts(fixture: &Fixture) {
    // Calls, results, errors, requests; then tokens: fresh input, cache writes, cache reads,
    // output.
    let known: [(&str, [u64; 8]); 10] = [
        ("claude_session", [4, 4, 1, 6, 74, 5158, 93553, 844]),
        ("2b4ed4c0", [9, 9, 6, 10, 2, 9462, 212147, 180]),
        ("29ccd257", [1, 1, 0, 2, 2, 7996, 36009, 2]),
        ("ef958aa1", [40, 40, 0, 17, 1308, 102189, 728660, 22901]),
        ("agent-a36efb", [7, 7, 0, 6, 11, 28741, 118168, 2508]),
        ("agent-a6aa8a", [6, 6, 0, 5, 10, 17715, 101254, 3122]),
        ("agent-aef063", [6, 6, 0, 5, 10, 16998, 100730, 2373]),
        ("codex_session", [5, 5, 2, 7, 26740 - 22912, 0, 22912, 408]),
        (
            "T12-41-04",
            [118, 118, 0, 28, 1751428 - 1651968, 0, 1651968, 14600],
        ),
        ("T13-19-38", [1, 0, 0, 1, 34469 - 3456, 0, 3456, 431]),
    ];
    for (name, expected) in known {
        let trail = import(fixture, name);
        let sum = |kind: &str| -> u64 {
            trail
                .of_type("inference.end")
                .iter()
                .filter_map(|it| it["inference"][format!("{kind}_tokens")].as_u64())
                .sum()
        };
        let errors = trail
            .of_type("tool.end")
            .iter()
            .filter(|end| field_text(end, "tool.status") != "ok")
            .count() as u64;
        let [calls, results, requests] = ["tool.start", "tool.end", "inference.end"]
            .map(|kind| trail.of_type(kind).len() as u64);
        let [input, written, read, output] =
            ["input", "cache_write", "cache_read", "output"].map(sum);
        assert_eq!(
            [
                calls,
                results,
                errors,
                requests,
                input - written - read,
                written,
                read,
                output
            ],
            expected,
            "{name}"
        );
    }
}

fn openshells_logs_give_their_counts(fixture: &Fixture) {
    let known = [
        (
            "ocsf-corpus",
            "CONFIG 11, EVENT 2, HTTP 3, HTTP allow 2, HTTP deny 1, NET 9, NET allow 4, \
             NET deny 3, SSH 2",
        ),
        (
            "doc-examples.log",
            "CONFIG 8, FINDING 1, HTTP 4, HTTP allow 3, HTTP deny 1, NET 11, NET allow 3, \
             NET deny 4, PROC 1, SSH 2",
        ),
        ("doc-examples-ocsf", "API 1, NET 2, NET allow 1, NET deny 1"),
    ];
    for (name, expected) in known {
        let mut counts = std::collections::BTreeMap::<String, u32>::new();
        for event in import(fixture, name)
            .events
            .iter()
            .filter(|event| event["source"] == "openshell")
        {
            let class = field_text(event, "log.class")
                .split(':')
                .next()
                .unwrap()
                .to_owned();
            if let Some(action) = event["policy"]["action"].as_str() {
                *counts.entry(format!("{class} {action}")).or_default() += 1;
            }
            *counts.entry(class).or_default() += 1;
        }
        assert_eq!(
            counts
                .iter()
                .map(|(key, count)| format!("{key} {count}"))
                .collect::<Vec<_>>()
                .join(", "),
            expected
        );
    }
}
