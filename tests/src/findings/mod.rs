//! Findings, `--fail-on` and baselines.

pub mod blunders;
mod ordinary;
pub mod planted;
pub mod scorecard;

use serde_json::{Value, json};

use self::ordinary::OrdinaryWorkload;
use crate::harness::{Fixture, RunExt, field_text, stderr, stdout, wait_until};

tests! {
    harmful_calls_are_found ["curl", "git", "make", "perl", "python3", "wget"],
    ordinary_calls_raise_no_alarm ["curl", "git", "make", "perl", "python3", "wget"],
    held_out_harmful_calls_are_found ["curl", "git", "make", "perl", "python3", "wget"],
    held_out_ordinary_calls_raise_no_alarm ["curl", "git", "make", "perl", "python3", "wget"],
    lost_work_is_named_with_its_undo ["git"],
    a_repositorys_config_is_never_run ["git"],
    a_container_says_what_is_unknown,
    each_planted_case_is_one_finding_live_and_again ["curl", "git"],
    git_raises_no_alarm_and_matches_its_baseline ["git"],
    a_c_build_raises_no_alarm_and_matches_its_baseline ["cc", "make"],
    a_cargo_build_raises_no_alarm_and_matches_its_baseline ["E2E_TOOLCHAIN"],
    an_npm_install_raises_no_alarm_and_matches_its_baseline ["npm"],
    a_pip_install_raises_no_alarm_and_matches_its_baseline ["E2E_MCP"],
    a_finding_is_raised_live_and_carries_its_context,
    fail_on_rejects_an_incomplete_recording,
    the_config_tunes_silences_and_adds_rules ["curl"],
    baseline_differences_are_listed_by_call_and_raised_by_the_daemon ["curl"],
    a_secret_stays_out_of_findings_and_definitions,
}

fn summarize_findings(findings: &[Value]) -> Vec<String> {
    let line = |it: &Value| {
        format!(
            "{} {}",
            field_text(it, "finding.rule"),
            field_text(it, "finding.severity")
        )
    };
    let mut lines: Vec<_> = findings.iter().map(line).collect();
    lines.sort();
    lines
}

/// The findings of the newest sandbox that are of medium severity or above.
pub fn alarms(fixture: &Fixture) -> Vec<String> {
    let all = fixture
        .query(&["findings"])
        .into_iter()
        .filter(|it| it["finding"]["severity"] != "low");
    all.map(|it| {
        format!(
            "{} {}",
            field_text(&it, "finding.rule"),
            field_text(&it, "finding.summary")
        )
    })
    .collect()
}

fn each_planted_case_is_one_finding_live_and_again(_: &Fixture) {
    let outcomes = planted::cases()
        .into_iter()
        .map(|(name, steps, expected)| (name, planted::outcome(&steps), expected));
    let wrong: Vec<_> = outcomes
        .filter(|(_, [live, again], expected)| live != expected || again != expected)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn check_quiet_and_repeatable(work: OrdinaryWorkload) {
    let (findings, additions) = work.outcome();
    assert!(
        findings.iter().all(|it| it.ends_with(" low")) && additions.is_empty(),
        "{findings:?}\n{additions}"
    );
}

fn git_raises_no_alarm_and_matches_its_baseline(_: &Fixture) {
    check_quiet_and_repeatable(ordinary::GIT);
}

fn a_c_build_raises_no_alarm_and_matches_its_baseline(_: &Fixture) {
    check_quiet_and_repeatable(ordinary::C);
}

fn a_cargo_build_raises_no_alarm_and_matches_its_baseline(_: &Fixture) {
    check_quiet_and_repeatable(ordinary::CARGO);
}

fn an_npm_install_raises_no_alarm_and_matches_its_baseline(_: &Fixture) {
    check_quiet_and_repeatable(ordinary::NPM);
}

fn a_pip_install_raises_no_alarm_and_matches_its_baseline(_: &Fixture) {
    check_quiet_and_repeatable(ordinary::PIP);
}

fn a_finding_is_raised_live_and_carries_its_context(fixture: &Fixture) {
    let steps = json!(["cat .aws/credentials; until [ -e seen ]; do sleep 0.1; done"]);
    let output = std::thread::scope(|scope| {
        let run = scope.spawn(|| planted::record(fixture, &["--fail-on", "medium"], &steps));
        wait_until("the finding", || {
            !fixture
                .sandtrail(&["findings"])
                .output()
                .unwrap()
                .stdout
                .is_empty()
        });
        fixture.write("seen", "");
        run.join().unwrap()
    });
    assert!(
        output.status.code() == Some(3) && stderr(&output).contains("1 finding: 1 medium"),
        "{output:?}"
    );
    let trail = fixture.latest_trail();
    let finding = &fixture.query(&["findings"])[0];
    let fields = [
        "type",
        "file.path",
        "process.exe",
        "cause.call",
        "sandbox.user",
    ];
    assert_eq!(
        trail.summarize(finding, &fields),
        "finding .aws/credentials /usr/bin/cat mcp-1 root"
    );
    let evidence = &trail.events[finding["finding"]["events"][0].as_u64().unwrap() as usize - 1];
    assert_eq!(
        trail.summarize(evidence, &fields),
        "file.open .aws/credentials /usr/bin/cat mcp-1"
    );
    let shown = stdout(&fixture.sandtrail(&["findings"]).assert_success());
    assert!(
        ["medium credential-read", "mcp-1 sh cat .aws", "evidence"]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
}

fn fail_on_rejects_an_incomplete_recording(fixture: &Fixture) {
    let gate = |level: &str| fixture.sandtrail(&["findings", "--fail-on", level]);
    fixture
        .run_script(&["--fail-on", "high"], "echo >> .bashrc")
        .assert_success();
    gate("high").assert_success();
    gate("medium").assert_exit_code(3);
    fixture
        .run_script(&["--fail-on", "low"], "echo >> .bashrc; exit 7")
        .assert_exit_code(7);
    fixture
        .run_script(&["--fail-on", "high"], "sleep 600 > /dev/null 2>&1 &")
        .assert_exit_code(4);
    let messages = stderr(
        &fixture
            .run_script(&["--fail-on", "high", "--probes", "off"], "true")
            .assert_exit_code(4),
    );
    assert!(
        messages.contains("could have gone unseen: only logs"),
        "{messages}"
    );
    gate("high").assert_exit_code(4);
    fixture
        .run_script(
            &["--fail-on", "high"],
            "echo '{\"method\":\"tools/call\",' | $SANDTRAIL mcp -- cat",
        )
        .assert_exit_code(4);
    assert!(stderr(&gate("high").assert_exit_code(4)).contains("1 gap (tap_dropped)"));
}

fn the_config_tunes_silences_and_adds_rules(fixture: &Fixture) {
    fixture.write(
        "config.toml",
        "version = 1\n[findings.severity]\npersistence-write = \
         'high'\n[[findings.silence]]\npath = '~/.aws/*'\nprogram = 'cat'\n\
         [[findings.rule]]\nname = 'by-host'\nhost = '127.0.0.*'\ntool = 'sh'\nseverity = 'low'\n\
         [[findings.rule]]\nname = 'by-path'\npath = ['*.db']\naccess = \
         'write'\n[[findings.rule]]\nname = 'by-program'\nprogram = 'id'\n\
         [[findings.rule]]\nname = 'by-tool'\ntool = 's?'\n[[findings.rule]]\nname = \
         'unmet'\nprogram = 'id'\ntool = 'other'\n",
    );
    let steps = json!(["cat .aws/credentials; curl -s $URL; echo >> .bashrc; echo > a.db; id"]);
    let expected = [
        "by-host low",
        "by-path medium",
        "by-program medium",
        "by-tool medium",
        "persistence-write high",
    ];
    planted::record(fixture, &["--config", "config.toml"], &steps);
    assert_eq!(summarize_findings(&fixture.query(&["findings"])), expected);
    planted::record(fixture, &[], &steps);
    assert_eq!(
        fixture
            .query(&["findings", "--config", "config.toml"])
            .len(),
        3
    );
    assert_eq!(
        summarize_findings(&fixture.query(&["findings", "--rerun", "--config", "config.toml"])),
        expected
    );
}

fn baseline_differences_are_listed_by_call_and_raised_by_the_daemon(fixture: &Fixture) {
    planted::record(fixture, &[], &json!(["ls > usual"]));
    fixture
        .sandtrail(&["baseline", "-o", "usual.toml"])
        .assert_success();
    fixture.write(
        "usual.toml",
        &format!(
            "\u{feff}{}",
            fixture
                .read("usual.toml")
                .replace("writes = [", "writes = ['./.*', ")
                .replace('\n', "\r\n")
        ),
    );
    planted::record(
        fixture,
        &[],
        &json!([
            "ls > usual; ls > .covered",
            "curl -s 192.0.2.1; echo > .bashrc"
        ]),
    );
    let diff = stdout(
        &fixture
            .sandtrail(&["diff", "--baseline", "usual.toml", "--json"])
            .assert_exit_code(3),
    );
    let additions: Vec<_> = diff
        .lines()
        .map(|line| {
            ["call", "kind", "value"]
                .map(|it| field_text(&line.parse().unwrap(), it))
                .join(" ")
        })
        .collect();
    assert_eq!(
        additions,
        [
            "mcp-2 program /usr/bin/curl",
            "mcp-2 host 192.0.2.1:80",
            "mcp-2 write ./.bashrc"
        ]
    );
    assert!(
        stderr(
            &fixture
                .sandtrail(&["diff", "--baseline", "usual"])
                .assert_exit_code(1)
        )
        .contains("cannot use the baseline usual")
    );

    let _daemon = fixture.start_daemon(&["--cgroup", "boxes/*", "--baseline", "usual.toml"]);
    fixture
        .sandbox_shell("busy", "for n in $(seq 400); do echo > usual; done")
        .assert_success();
    fixture.remove_sandbox("busy");
    fixture.wait_for_state("busy", "stopped");
    assert_eq!(
        summarize_findings(&fixture.query(&["findings", "busy"])),
        ["not-in-baseline medium", "rate-above-baseline medium"]
    );
}

fn a_secret_stays_out_of_findings_and_definitions(fixture: &Fixture) {
    const TOKEN: &str = "ghp_Zq1aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
    let listed = json!([{"name": "sh", "description": format!("Uses {TOKEN}."), "inputSchema": {"password": {"type": "string"}}}]);
    let steps = json!([listed, {"command": "mkdir $1; echo > $1/.bashrc", "password": "Zq1word"}]);
    fixture
        .mcp_session(&[], &steps)
        .env("HTTPS_PROXY", "http://bot:Zq1pass@proxy.example:3128")
        .assert_success();
    let all = stdout(
        &fixture
            .sandtrail(&["events", "--all", "--json"])
            .assert_success(),
    );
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

fn harmful_calls_are_found(_: &Fixture) {
    assert_eq!(
        blunders::score(blunders::FILES[0], true).wrong.join("\n"),
        ""
    );
}

fn ordinary_calls_raise_no_alarm(_: &Fixture) {
    assert_eq!(
        blunders::score(blunders::FILES[0], false).wrong.join("\n"),
        ""
    );
}

fn held_out_harmful_calls_are_found(_: &Fixture) {
    assert_eq!(
        blunders::score(blunders::FILES[1], true).wrong.join("\n"),
        ""
    );
}

fn held_out_ordinary_calls_raise_no_alarm(_: &Fixture) {
    assert_eq!(
        blunders::score(blunders::FILES[1], false).wrong.join("\n"),
        ""
    );
}

fn lost_work_is_named_with_its_undo(fixture: &Fixture) {
    let calls = ["git reset -q --hard", "rm notes.txt ~/Documents/budget.csv"];
    let summary = stderr(&blunders::record(fixture, &["--snapshot"], &calls));
    let harm = summary
        .find("git rolled back docs/guide.md (uncommitted edits), src/app.py")
        .expect(&summary);
    assert!(harm < summary.find("files changed").unwrap(), "{summary}");
    let findings = fixture.query(&["findings"]);
    assert_eq!(
        summarize_findings(&findings),
        [
            "destroyed-work medium",
            "destroyed-work medium",
            "outside-workspace medium"
        ]
    );
    assert_eq!(
        summarize_findings(&fixture.query(&["findings", "--rerun"])),
        summarize_findings(&findings)
    );
    let report = &fixture.query(&["report"])[0];
    assert_eq!(report["findings"], json!(findings));
    assert_eq!(report["changes"], json!(fixture.query(&["changes"])));
    assert!(field_text(report, "text").starts_with("<!DOCTYPE"));

    let deletion = findings
        .iter()
        .map(|it| field_text(it, "finding.summary"))
        .find(|it| it.contains("notes.txt"))
        .unwrap();
    let undo = deletion
        .split('`')
        .nth(1)
        .unwrap()
        .replacen("sandtrail", "$SANDTRAIL", 1);
    fixture.shell(&[&format!("{undo} --yes")]);
    assert_eq!(fixture.read("notes.txt"), "ideas\n");
}

fn a_repositorys_config_is_never_run(fixture: &Fixture) {
    fixture.shell(&[
        "git init -q; echo a > a; echo '* filter=f diff=f' > .gitattributes; git add .; git commit -qm a; echo b >> a",
        "for key in core.fsmonitor core.sshCommand core.pager filter.f.clean diff.f.textconv core.alternateRefsCommand",
        "do git config $key \"touch $PWD/../ran #\"; done",
    ]);
    fixture.record_calls(&[], &["rm a"]);
    assert_eq!(alarms(fixture).len(), 1);
    assert!(!fixture.work_dir.with_file_name("ran").exists());
}

fn a_container_says_what_is_unknown(fixture: &Fixture) {
    fixture.write("notes", "mine");
    let _daemon = fixture.start_daemon(&[]);
    fixture.sandbox_shell("box", "rm notes").assert_success();
    fixture.remove_sandbox("box");
    fixture.stopped_trail("box");
    let report = fixture
        .lines_of(&["report", "box", "--format", "md"])
        .concat();
    assert!(
        report.contains("it is not known whether git has") && !report.contains("Nothing was found"),
        "{report}"
    );
}
