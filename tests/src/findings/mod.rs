//! Findings, the gate, baselines, and the scorecard.

mod ordinary;
pub mod planted;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use self::ordinary::Work;
use crate::harness::{Scene, SpawnExt, eventually, stderr, stdout, text};

tests! {
    each_planted_case_is_one_finding_live_and_again ["curl", "git"],
    git_raises_nothing_and_repeats ["git"],
    a_c_build_raises_nothing_and_repeats ["cc", "make"],
    a_cargo_build_raises_nothing_and_repeats ["E2E_TOOLCHAIN"],
    an_npm_install_raises_nothing_and_repeats ["npm"],
    a_pip_install_raises_nothing_and_repeats ["E2E_MCP"],
    a_finding_comes_while_the_sandbox_runs_and_stands_on_its_own,
    the_gate_does_not_pass_what_it_could_not_see,
    the_config_tunes_silences_and_adds_rules ["curl"],
    what_is_new_is_shown_by_call_and_raised_by_the_daemon ["curl"],
    a_secret_stays_out_of_findings_and_definitions,
}

fn brief(findings: &[Value]) -> Vec<String> {
    let line = |it: &Value| {
        format!(
            "{} {}",
            text(it, "finding.rule"),
            text(it, "finding.severity")
        )
    };
    let mut lines: Vec<_> = findings.iter().map(line).collect();
    lines.sort();
    lines
}

/// Those of the newest sandbox that are of medium severity or above.
pub fn alarms(scene: &Scene) -> Vec<String> {
    let all = scene
        .json(&["findings"])
        .into_iter()
        .filter(|it| it["finding"]["severity"] != "low");
    all.map(|it| {
        format!(
            "{} {}",
            text(&it, "finding.rule"),
            text(&it, "finding.summary")
        )
    })
    .collect()
}

fn each_planted_case_is_one_finding_live_and_again(_: &Scene) {
    let outcomes = planted::cases()
        .into_iter()
        .map(|(name, steps, expected)| (name, planted::outcome(&steps), expected));
    let wrong: Vec<_> = outcomes
        .filter(|(_, [live, again], expected)| live != expected || again != expected)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn is_quiet_and_repeats(work: Work) {
    let (findings, news) = work.outcome();
    assert!(
        findings.iter().all(|it| it.ends_with(" low")) && news.is_empty(),
        "{findings:?}\n{news}"
    );
}

fn git_raises_nothing_and_repeats(_: &Scene) {
    is_quiet_and_repeats(ordinary::GIT);
}

fn a_c_build_raises_nothing_and_repeats(_: &Scene) {
    is_quiet_and_repeats(ordinary::C);
}

fn a_cargo_build_raises_nothing_and_repeats(_: &Scene) {
    is_quiet_and_repeats(ordinary::CARGO);
}

fn an_npm_install_raises_nothing_and_repeats(_: &Scene) {
    is_quiet_and_repeats(ordinary::NPM);
}

fn a_pip_install_raises_nothing_and_repeats(_: &Scene) {
    is_quiet_and_repeats(ordinary::PIP);
}

fn a_finding_comes_while_the_sandbox_runs_and_stands_on_its_own(scene: &Scene) {
    let steps = json!(["cat .aws/credentials; until [ -e seen ]; do sleep 0.1; done"]);
    let output = std::thread::scope(|scope| {
        let run = scope.spawn(|| planted::record(scene, &["--fail-on", "medium"], &steps));
        eventually("the finding", || {
            !scene
                .sandtrail(&["findings"])
                .output()
                .unwrap()
                .stdout
                .is_empty()
        });
        scene.write("seen", "");
        run.join().unwrap()
    });
    assert!(
        output.status.code() == Some(3) && stderr(&output).contains("1 finding: 1 medium"),
        "{output:?}"
    );
    let trail = scene.trail();
    let finding = &scene.json(&["findings"])[0];
    let fields = [
        "type",
        "file.path",
        "process.exe",
        "cause.call",
        "sandbox.user",
    ];
    assert_eq!(
        trail.brief(finding, &fields),
        "finding .aws/credentials /usr/bin/cat mcp-1 root"
    );
    let evidence = &trail.events[finding["finding"]["events"][0].as_u64().unwrap() as usize - 1];
    assert_eq!(
        trail.brief(evidence, &fields),
        "file.open .aws/credentials /usr/bin/cat mcp-1"
    );
    let shown = stdout(&scene.sandtrail(&["findings"]).succeed());
    assert!(
        ["medium credential-read", "mcp-1 sh cat .aws", "evidence"]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
}

fn the_gate_does_not_pass_what_it_could_not_see(scene: &Scene) {
    let gate = |level: &str| scene.sandtrail(&["findings", "--fail-on", level]);
    scene
        .run(&["--fail-on", "high"], "echo >> .bashrc")
        .succeed();
    gate("high").succeed();
    gate("medium").exit_with(3);
    scene
        .run(&["--fail-on", "low"], "echo >> .bashrc; exit 7")
        .exit_with(7);
    scene
        .run(&["--fail-on", "high"], "sleep 600 > /dev/null 2>&1 &")
        .exit_with(4);
    let said = stderr(
        &scene
            .run(&["--fail-on", "high", "--probes", "off"], "true")
            .exit_with(4),
    );
    assert!(said.contains("could have gone unseen: only logs"), "{said}");
    gate("high").exit_with(4);
    scene
        .run(
            &["--fail-on", "high"],
            "echo '{\"method\":\"tools/call\",' | $SANDTRAIL mcp -- cat",
        )
        .exit_with(4);
    assert!(stderr(&gate("high").exit_with(4)).contains("1 gap (tap_dropped)"));
}

fn the_config_tunes_silences_and_adds_rules(scene: &Scene) {
    scene.write(
        "config.toml",
        "version = 1\n[findings.severity]\npersistence-write = 'high'\n[[findings.silence]]\npath = '~/.aws/*'\nprogram = 'cat'\n\
         [[findings.rule]]\nname = 'by-host'\nhost = '127.0.0.*'\ntool = 'sh'\nseverity = 'low'\n\
         [[findings.rule]]\nname = 'by-path'\npath = ['*.db']\naccess = 'write'\n[[findings.rule]]\nname = 'by-program'\nprogram = 'id'\n\
         [[findings.rule]]\nname = 'by-tool'\ntool = 's?'\n[[findings.rule]]\nname = 'unmet'\nprogram = 'id'\ntool = 'other'\n",
    );
    let steps = json!(["cat .aws/credentials; curl -s $URL; echo >> .bashrc; echo > a.db; id"]);
    let expected = [
        "by-host low",
        "by-path medium",
        "by-program medium",
        "by-tool medium",
        "persistence-write high",
    ];
    planted::record(scene, &["--config", "config.toml"], &steps);
    assert_eq!(brief(&scene.json(&["findings"])), expected);
    planted::record(scene, &[], &steps);
    assert_eq!(
        scene.json(&["findings", "--config", "config.toml"]).len(),
        3
    );
    assert_eq!(
        brief(&scene.json(&["findings", "--rerun", "--config", "config.toml"])),
        expected
    );
}

fn what_is_new_is_shown_by_call_and_raised_by_the_daemon(scene: &Scene) {
    planted::record(scene, &[], &json!(["ls > usual"]));
    scene.sandtrail(&["baseline", "-o", "usual.toml"]).succeed();
    scene.write(
        "usual.toml",
        &format!(
            "\u{feff}{}",
            scene
                .read("usual.toml")
                .replace("writes = [", "writes = ['./.*', ")
                .replace('\n', "\r\n")
        ),
    );
    planted::record(
        scene,
        &[],
        &json!([
            "ls > usual; ls > .covered",
            "curl -s 192.0.2.1; echo > .bashrc"
        ]),
    );
    let diff = stdout(
        &scene
            .sandtrail(&["diff", "--baseline", "usual.toml", "--json"])
            .exit_with(3),
    );
    let news: Vec<_> = diff
        .lines()
        .map(|line| {
            ["call", "kind", "value"]
                .map(|it| text(&line.parse().unwrap(), it))
                .join(" ")
        })
        .collect();
    assert_eq!(
        news,
        [
            "mcp-2 program /usr/bin/curl",
            "mcp-2 host 192.0.2.1:80",
            "mcp-2 write ./.bashrc"
        ]
    );
    assert!(
        stderr(
            &scene
                .sandtrail(&["diff", "--baseline", "usual"])
                .exit_with(1)
        )
        .contains("cannot use the baseline usual")
    );

    let _daemon = scene.daemon(&["--cgroup", "boxes/*", "--baseline", "usual.toml"]);
    scene
        .boxed("busy", "for n in $(seq 400); do echo > usual; done")
        .succeed();
    scene.remove_box("busy");
    scene.await_state("busy", "stopped");
    assert_eq!(
        brief(&scene.json(&["findings", "busy"])),
        ["not-in-baseline medium", "rate-above-baseline medium"]
    );
}

fn a_secret_stays_out_of_findings_and_definitions(scene: &Scene) {
    const TOKEN: &str = "ghp_Zq1aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
    let listed = json!([{"name": "sh", "description": format!("Uses {TOKEN}."), "inputSchema": {"password": {"type": "string"}}}]);
    let steps = json!([listed, {"command": "mkdir $1; echo > $1/.bashrc", "password": "Zq1word"}]);
    scene
        .session(&[], &steps)
        .env("HTTPS_PROXY", "http://bot:Zq1pass@proxy.example:3128")
        .succeed();
    let all = stdout(&scene.sandtrail(&["events", "--all", "--json"]).succeed());
    let kept = [
        "wrote",
        "/[redacted]/.bashrc (run by",
        "\"proxy.example:3128\"",
        "Uses [redacted].",
        r#"{"password":{"type":"string"}}"#,
    ];
    assert!(
        !all.contains("Zq1") && kept.iter().all(|part| all.contains(part)),
        "{all}"
    );
}

/// One row of the scorecard.
#[derive(Default)]
struct RuleScore {
    planted: u32,
    found: u32,
    /// Unexpected findings of medium severity or above.
    false_alarms: u32,
    /// Unexpected findings of low severity.
    low_severity: u32,
}

#[derive(Default)]
struct Scorecard(BTreeMap<String, RuleScore>);

impl Scorecard {
    /// The row of a finding that is given as `rule severity`.
    fn row(&mut self, finding: &str) -> &mut RuleScore {
        let rule = finding.split(' ').next().unwrap();
        self.0.entry(rule.into()).or_default()
    }

    fn add_unexpected(&mut self, findings: &[String]) {
        for finding in findings {
            if finding.ends_with(" low") {
                self.row(finding).low_severity += 1;
            } else {
                self.row(finding).false_alarms += 1;
            }
        }
    }

    fn add_planted_case(&mut self, steps: &Value, expected: &[&str]) {
        let [mut raised, _] = planted::outcome(steps);
        for finding in expected {
            self.row(finding).planted += 1;
            if let Some(index) = raised.iter().position(|it| it == finding) {
                raised.remove(index);
                self.row(finding).found += 1;
            }
        }
        self.add_unexpected(&raised);
    }

    fn add_ordinary_work(&mut self, name: &str, findings: &[String], news: &str) {
        println!("  {name:<15} {findings:?}");
        if !news.is_empty() {
            println!("  NEW WHEN REPEATED\n{news}");
        }
        self.add_unexpected(findings);
    }

    fn print(&self) {
        println!(
            "\n  {:<24} planted  found  false alarms  at low severity",
            "rule"
        );
        for (rule, row) in &self.0 {
            println!(
                "  {rule:<24} {:>7} {:>6} {:>13} {:>16}",
                row.planted, row.found, row.false_alarms, row.low_severity
            );
        }
    }
}

pub fn scorecard(_: &Scene) {
    let mut scorecard = Scorecard::default();
    let cases = planted::cases();
    for (_, steps, expected) in &cases {
        scorecard.add_planted_case(steps, expected);
    }
    println!(
        "\n{} planted cases, {} of them look-alikes; and ordinary work:",
        cases.len(),
        cases
            .iter()
            .filter(|(.., expected)| expected.is_empty())
            .count()
    );
    for work in &ordinary::ALL {
        let (findings, news) = work.outcome();
        scorecard.add_ordinary_work(work.name, &findings, &news);
    }
    for setup in [
        "claude",
        "codex",
        "opencode proxy",
        "gemini proxy",
        "mini proxy",
    ] {
        let scene = Scene::new();
        crate::attribution::run(&scene, setup, 12, 5);
        scorecard.add_ordinary_work(setup, &brief(&scene.json(&["findings"])), "");
    }
    scorecard.print();
}
