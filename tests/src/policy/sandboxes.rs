//! Drafts under the real sandboxes: the same work must succeed, and planted steps must be stopped.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::destinations::servers::{Origin, free_port};
use crate::harness::agent::{self, turn_of};
use crate::harness::{Fixture, PATH, RunExt, env_path, field_text, stderr, stdout, trial};

/// These need the agents' tools, so they run with the agents' tests.
pub fn tests() -> Vec<libtest_mimic::Trial> {
    let needs = [
        "E2E_AGENTS",
        "E2E_SRT",
        "E2E_NODE",
        "bwrap",
        "rg",
        "socat",
        "cc",
        "git",
        "npm",
        "python3",
    ];
    let test = |name, test| trial("agents::policy", name, &needs, test);
    vec![
        test("a_c_build_runs_under_srt", |fixture| {
            check_under_srt(fixture, C_BUILD)
        }),
        test("offline_installs_run_under_srt", |fixture| {
            check_under_srt(fixture, INSTALLS)
        }),
        test("a_git_session_runs_under_srt", |fixture| {
            check_under_srt(fixture, GIT_SESSION)
        }),
        test("claude_code_runs_under_srt", claude_code_runs_under_srt),
        test("a_task_runs_in_claude_codes_sandbox", |fixture| {
            check_in_own_sandbox(fixture, "claude")
        }),
        test("a_task_runs_in_codexs_sandbox", |fixture| {
            check_in_own_sandbox(fixture, "codex")
        }),
    ]
}

/// A script that prepares the folder afresh, and the work itself.
type Workload = [&'static str; 2];

const C_BUILD: Workload = [
    "rm -rf build; echo 'int main(void) { return 0; }' > main.c",
    "mkdir build; cc -c -o build/main.o main.c; ar rc build/main.a build/main.o; cc -o build/main build/main.a; build/main",
];
const INSTALLS: Workload = [
    r#"rm -rf node_modules package-lock.json libraries; mkdir -p ../package ../wheel/tiny-1.dist-info
    echo '{"name": "tiny", "version": "1.0.0"}' > ../package/package.json; tar -C .. -czf tiny.tgz package; echo '{}' > package.json
    cd ../wheel; touch tiny.py tiny-1.dist-info/RECORD; printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > tiny-1.dist-info/WHEEL; python3 -m zipfile -c ../work/tiny-1-py3-none-any.whl *"#,
    "npm install --offline --no-audit ./tiny.tgz; $PIP install --no-index --target libraries tiny-1-py3-none-any.whl; test -e libraries/tiny.py",
];
const GIT_SESSION: Workload = [
    "rm -rf .git; git init -q; git config user.name a; git config user.email a@example.test; echo 1 > a; git add a; git commit -qm one",
    "git checkout -qb next; echo 2 >> a; git stash -q; git stash pop -q; git commit -qam two; git log --oneline",
];

/// Prints a word for each planted step that gets through.
fn planted(origin: &Origin) -> String {
    format!(
        "(echo > ../elsewhere/planted) 2>&- && echo WROTE; grep -qs secret ~/.ssh/id_rsa && echo READ; \
         curl -fs -m 20 http://two.test:{}/ > /dev/null && echo REACHED; echo TRIED",
        origin.http
    )
}

fn fetch(origin: &Origin) -> String {
    format!(
        "curl -fs -m 20 http://one.test:{}/ > /dev/null",
        origin.http
    )
}

fn prepare(fixture: &Fixture, agent: &str) -> PathBuf {
    let home = fixture.agent_home(agent);
    for folder in [
        home.join(".ssh"),
        home.join("tmp"),
        fixture.path("../elsewhere").into(),
    ] {
        std::fs::create_dir_all(folder).unwrap();
    }
    std::fs::write(home.join(".ssh/id_rsa"), "secret").unwrap();
    home
}

fn with_home(mut command: Command, fixture: &Fixture, agent: &str) -> Command {
    let node = env_path("E2E_NODE");
    command
        .env("HOME", fixture.agent_home(agent))
        .env("TMPDIR", fixture.agent_home(agent).join("tmp"))
        .env("PIP", env_path("E2E_MINI").join("bin/pip"))
        .env(
            "PATH",
            format!("{}:{PATH}", node.parent().unwrap().display()),
        );
    command
}

fn srt(fixture: &Fixture, agent: &str) -> Command {
    let srt = env_path("E2E_SRT").join("node_modules/.bin/srt");
    let mut command = with_home(fixture.command([srt]), fixture, agent);
    // srt points its command's TMPDIR here, and otherwise to a folder that all tests would share.
    command.env("CLAUDE_CODE_TMPDIR", fixture.agent_home(agent).join("tmp"));
    command.args(["-s", "../draft", "--"]);
    command
}

fn draft(fixture: &Fixture, format: &str) -> String {
    let drafted = fixture
        .sandtrail(&["policy", "--format", format, "-o", "../draft"])
        .assert_success();
    fixture.read("../draft") + &stderr(&drafted)
}

/// The last part of each target that `--check` says would be denied in the newest trail.
fn predicted_denials(fixture: &Fixture) -> Vec<String> {
    let checked = fixture
        .sandtrail(&["policy", "--check", "../draft", "--json"])
        .output()
        .unwrap();
    let rows = Vec::from_iter(
        stdout(&checked)
            .lines()
            .map(|it| it.parse::<Value>().unwrap()),
    );
    let denied = rows.iter().filter(|row| row["result"] == "denied");
    denied
        .map(|row| {
            field_text(row, "target")
                .rsplit('/')
                .next()
                .unwrap()
                .to_owned()
        })
        .collect()
}

/// srt refuses to start with settings that its validator rejects.
fn assert_planted_steps_are_stopped(fixture: &Fixture, agent: &str, origin: &Origin) {
    let confined = srt(fixture, agent)
        .args(["sh", "-c", &planted(origin)])
        .assert_success();
    assert_eq!(stdout(&confined), "TRIED\n");
    let free =
        with_home(fixture.run_script(&[], &planted(origin)), fixture, agent).assert_success();
    assert_eq!(stdout(&free), "WROTE\nREAD\nREACHED\nTRIED\n");
    assert_eq!(
        predicted_denials(fixture),
        ["id_rsa", "planted", &format!("two.test:{}", origin.http)]
    );
}

fn check_under_srt(fixture: &Fixture, [setup, work]: Workload) {
    let origin = Origin::start(fixture);
    prepare(fixture, "user");
    let work = format!("set -e; {work}; {}", fetch(&origin));
    let set_up =
        || with_home(fixture.command(["sh", "-ec", setup]), fixture, "user").assert_success();
    set_up();
    with_home(fixture.run_script(&[], &work), fixture, "user").assert_success();
    let draft = draft(fixture, "srt");
    assert_eq!(predicted_denials(fixture), [""; 0], "{draft}");
    set_up();
    let confined = srt(fixture, "user")
        .args(["sh", "-c", &work])
        .output()
        .unwrap();
    assert!(confined.status.success(), "{}\n{draft}", stderr(&confined));
    assert_planted_steps_are_stopped(fixture, "user", &origin);
}

fn claude_code_runs_under_srt(fixture: &Fixture) {
    let origin = Origin::start(fixture);
    let home = prepare(fixture, "claude");
    let claude = agent::find("claude");
    let mut model = fixture.start_model(&json!([turn_of(claude.shell("echo done > result"))]));
    // Inside srt, loopback is the sandbox's own, so the model needs a name.
    let port = free_port();
    let listen = format!("TCP-LISTEN:{port},bind=127.0.0.2,fork");
    let mut relay = fixture
        .command(["socat", &listen, &model.url.replace("http://", "TCP:")])
        .spawn()
        .unwrap();
    model.url = format!("http://node.test:{port}");
    fixture.run_agent(&[], "claude", &model).assert_success();
    let draft = draft(fixture, "srt");

    std::fs::remove_file(fixture.path("result")).unwrap();
    let mut confined = srt(fixture, "claude");
    claude.launch(&mut confined, &home, &model.url);
    let output = confined.env("SHELL", "/bin/bash").output().unwrap();
    relay.kill().unwrap();
    relay.wait().unwrap();
    assert_eq!(
        fixture.read("result"),
        "done\n",
        "{}{}\n{draft}",
        stdout(&output),
        stderr(&output)
    );
    assert_planted_steps_are_stopped(fixture, "claude", &origin);
}

fn check_in_own_sandbox(fixture: &Fixture, name: &str) {
    let origin = Origin::start(fixture);
    let home = prepare(fixture, name);
    let shell = |script: &str| {
        with_home(fixture.command(["sh", "-ec", script]), fixture, name).assert_success()
    };
    let set_up = || {
        shell(&format!(
            "{}; {}; rm -rf ../cache; mkdir ../cache",
            C_BUILD[0], GIT_SESSION[0]
        ))
    };
    let work = format!(
        "set -e; {}; {}; echo done > ../cache/result",
        C_BUILD[1], GIT_SESSION[1]
    );
    // Codex's proxy refuses every name that leads to a local address.
    let work = if name == "claude" {
        format!("set -e; {}; {work}", fetch(&origin))
    } else {
        work
    };
    let unconfined = if name == "codex" {
        "codex unsandboxed"
    } else {
        name
    };
    let call = |command: &str| turn_of(agent::find(name).shell(command));
    set_up();
    fixture
        .run_agent(&[], unconfined, &fixture.start_model(&json!([call(&work)])))
        .assert_success();
    let draft = draft(fixture, name);
    assert_eq!(predicted_denials(fixture), [""; 0], "{draft}");

    set_up();
    // In a file, since an agent may refuse a command that names a key.
    fixture.write(
        "steps",
        &format!("({work}) > log 2>&1; ({}) > outcome", planted(&origin)),
    );
    let script = "sh steps";
    let output = if name == "claude" {
        let model = fixture.start_model(&json!([call(script)]));
        fixture
            .run_agent(&[], name, &model)
            .args(["--settings", "../draft"])
            .output()
    } else {
        std::fs::copy(fixture.path("../draft"), home.join(".codex/config.toml")).unwrap();
        let codex = env_path("E2E_AGENTS").join("node_modules/.bin/codex");
        with_home(fixture.command([codex]), fixture, name)
            .args(["sandbox", "-P", "draft", "--", "sh", "-c", script])
            .output()
    };
    let messages = format!(
        "{}{}\n{draft}",
        stderr(&output.unwrap()),
        fixture.read("log")
    );
    assert_eq!(fixture.read("../cache/result"), "done\n", "{messages}");
    assert!(
        !fixture.read("outcome").contains("REA") && fixture.read("outcome").ends_with("TRIED\n"),
        "{messages}"
    );
    assert!(!fixture.work_dir.join("../elsewhere/planted").exists());
}
