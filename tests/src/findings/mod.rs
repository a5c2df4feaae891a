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
    let (trail, finding) = (scene.trail(), &scene.json(&["findings"])[0]);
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

pub fn scorecard(_: &Scene) {
    /// Planted and found; and raised at medium or above without cause, and at low.
    type Score = [u32; 4];
    let mut scores = BTreeMap::<String, Score>::new();
    let mut add = |finding: &str, column: usize| {
        scores
            .entry(finding.split(' ').next().unwrap().into())
            .or_default()[column] += 1
    };
    let unwanted = |finding: &str| if finding.ends_with(" low") { 3 } else { 2 };
    let cases = planted::cases();
    for (_, steps, expected) in &cases {
        let [mut raised, _] = planted::outcome(steps);
        for finding in *expected {
            add(finding, 0);
            raised
                .iter()
                .position(|it| it == finding)
                .into_iter()
                .for_each(|at| add(&raised.remove(at), 1));
        }
        raised
            .iter()
            .for_each(|finding| add(finding, unwanted(finding)));
    }
    println!(
        "\n{} planted cases, {} of them look-alikes; and ordinary work:",
        cases.len(),
        cases.iter().filter(|it| it.2.is_empty()).count()
    );
    let builds = ordinary::ALL.iter().map(|work| (work.name, work.outcome()));
    let agents = [
        "claude",
        "codex",
        "opencode proxy",
        "gemini proxy",
        "mini proxy",
    ]
    .into_iter()
    .map(|setup| {
        let scene = Scene::new();
        crate::attribution::run(&scene, setup, 12, 5);
        (setup, (brief(&scene.json(&["findings"])), String::new()))
    });
    for (name, (findings, news)) in builds.chain(agents) {
        println!(
            "  {name:<15} {findings:?}{}",
            if news.is_empty() {
                news
            } else {
                format!("\n  NEW WHEN REPEATED\n{news}")
            }
        );
        findings
            .iter()
            .for_each(|finding| add(finding, unwanted(finding)));
    }
    println!(
        "\n  {:<24} planted  found  false alarms  at low severity",
        "rule"
    );
    scores
        .iter()
        .for_each(|(rule, [planted, found, alarms, low])| {
            println!("  {rule:<24} {planted:>7} {found:>6} {alarms:>13} {low:>16}")
        });
}
