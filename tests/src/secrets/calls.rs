//! Tool calls with secrets as agents type them, and calls that only look so.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Fixture, RunExt, SAMPLES, env_path, field_text};

tests! {
    the_sample_calls ["SANDTRAIL_SAMPLES", "bash", "setpriv"],
    the_held_out_calls ["bash", "setpriv"],
}

/// How many cases there were, and the names of those that went wrong.
struct MaskScore {
    total: usize,
    wrong: Vec<String>,
}

impl MaskScore {
    #[track_caller]
    fn assert_at_most(&self, percent: usize) {
        assert!(
            self.wrong.len() * 100 <= self.total * percent,
            "{:#?}",
            self.wrong
        );
    }
}

fn held_out() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("cases")
}

fn random_secret(random: &mut fastrand::Rng) -> String {
    let len = random.usize(16..=32);
    (0..len).map(|_| random.alphanumeric()).collect()
}

/// As a person would choose it.
fn chosen_secret(random: &mut fastrand::Rng) -> String {
    let word = random
        .choice(["Sunshine", "tr0ubador", "Winter", "dragonfly"])
        .unwrap();
    format!("{word}{}", random.u32(1000..10_000))
}

/// Makes the calls, each with a secret of its own. Their programs are stubs, run without privileges.
fn record(
    fixture: &Fixture,
    file: &Path,
    mut secret: impl FnMut() -> String,
) -> Vec<(Value, String)> {
    fs::create_dir(fixture.path("stubs")).unwrap();
    fixture.write(
        "stubs/rc",
        r#"command_not_found_handle() { exec -a "$1" /bin/true "${@:2}"; }"#,
    );
    fixture.write("shell", "#!/bin/sh\nexec /usr/bin/setpriv --reuid=65534 --regid=65534 --clear-groups /bin/bash \"$@\"\n");
    // `cp` writes the program, so that no other test's fork can have it open.
    fixture
        .command(["cp", "shell", "stubs/sh"])
        .assert_success();
    fs::set_permissions(fixture.path("stubs/sh"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut cases = Vec::new();
    for line in fs::read_to_string(file).unwrap().lines() {
        let secret = secret();
        cases.push((
            line.replacen("@@", &secret, 1).parse::<Value>().unwrap(),
            secret,
        ));
    }
    let steps = cases
        .iter()
        .map(|(case, _)| case["arguments"].clone())
        .collect();
    fixture
        .mcp_session(&[], &steps)
        .env("PATH", fixture.path("stubs"))
        .env("BASH_ENV", fixture.path("stubs/rc"))
        .assert_success();
    assert_eq!(fixture.query(&["calls"]).len(), cases.len());
    cases
}

fn leaks(folder: &Path, secret: impl FnMut() -> String) -> MaskScore {
    let fixture = Fixture::new();
    let cases = record(&fixture, &folder.join("secrets.jsonl"), secret);
    let trail = fs::read(field_text(&fixture.query(&["sandboxes"])[0], "trail")).unwrap();
    let bytes = String::from_utf8_lossy(&trail);
    let stored = cases
        .iter()
        .filter(|(_, secret)| bytes.contains(&secret[secret.len() - 10..]));
    MaskScore {
        total: cases.len(),
        wrong: stored.map(|(case, _)| field_text(case, "name")).collect(),
    }
}

fn wrong_masks(folder: &Path) -> MaskScore {
    let fixture = Fixture::new();
    let cases = record(&fixture, &folder.join("harmless.jsonl"), String::new);
    let calls = fixture.query(&["calls"]);
    let masked = cases
        .iter()
        .zip(calls)
        .filter(|(_, call)| call.to_string().contains("[redacted]"));
    MaskScore {
        total: cases.len(),
        wrong: masked
            .map(|((case, _), _)| field_text(case, "name"))
            .collect(),
    }
}

fn assert_within_goals(folder: &Path) {
    let mut random = fastrand::Rng::with_seed(1);
    leaks(folder, || random_secret(&mut random)).assert_at_most(5);
    wrong_masks(folder).assert_at_most(10);
}

fn the_sample_calls(_: &Fixture) {
    assert_within_goals(&env_path(SAMPLES).join("cases"));
}

fn the_held_out_calls(_: &Fixture) {
    assert_within_goals(&held_out());
}

pub fn scorecard() {
    let samples =
        std::env::var_os(SAMPLES).map(|_| ("sample calls", env_path(SAMPLES).join("cases")));
    for (title, folder) in samples.into_iter().chain([("held-out calls", held_out())]) {
        let mut random = fastrand::Rng::with_seed(2);
        let scores = [
            (
                "random secrets stored",
                leaks(&folder, || random_secret(&mut random)),
            ),
            (
                "chosen passwords stored",
                leaks(&folder, || chosen_secret(&mut random)),
            ),
            ("look-alikes masked", wrong_masks(&folder)),
        ];
        println!("\n{title}");
        for (what, MaskScore { total, wrong }) in scores {
            println!("  {} of {total} {what} {wrong:?}", wrong.len());
        }
    }
}
