//! The built-in profiles, a user's, and the labels that they give.

use super::*;
use crate::event::{Access, Event, File, Kind, Process, Source, Time};

const FORMATS: &[&str] = &["codex"];

fn argv(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

fn with_user_profile(text: &str) -> Result<Profiles> {
    let profiles = vec![Profile::parse(text).map_err(|reason| anyhow!(reason))?];
    Profiles::built_in().extended(&profiles, FORMATS)
}

fn exec(labeler: &mut Labeler, argv: Vec<String>) -> Arc<Process> {
    let mut event = Event::new(Time(0), Kind::ProcessExec, Source::Kernel);
    event.process = Some(Arc::new(Process {
        argv: Some(argv),
        ..Process::default()
    }));
    labeler.label(&mut event);
    event.process.unwrap()
}

fn open(labeler: &mut Labeler, path: &str, access: Access, is_routine: bool) -> Event {
    let mut event = Event::new(Time(0), Kind::FileOpen, Source::Kernel);
    event.process = Some(Arc::new(Process {
        exe: Some("/bin/bash".into()),
        ..Process::default()
    }));
    event.file = Some(File {
        path: path.into(),
        access: Some(access),
        ..File::default()
    });
    event.routine = is_routine;
    labeler.label(&mut event);
    event
}

#[test]
fn an_agent_is_known_by_its_program_and_not_by_an_argument() {
    let name = |line: &str| Some(Profiles::built_in().recognise(&argv(line))?.name.as_str());
    assert_eq!(
        name("/usr/bin/node --max-old-space-size=1 /a/.bin/gemini -p x"),
        Some("gemini")
    );
    assert_eq!(
        name("/a/bin/python3.13 /a/bin/mini --yolo"),
        Some("mini-swe-agent")
    );
    assert_eq!(name("claude"), Some("claude-code"));
    assert_eq!(
        [name("cat claude"), name("node a.js codex"), name("minimal")],
        [None; 3]
    );
}

#[test]
fn a_users_profile_comes_first_and_replaces_one_of_its_name() {
    let profiles = with_user_profile("\u{feff}name = 'codex'\r\n\r\nprogram = '^claude'").unwrap();
    assert_eq!(profiles.recognise(&argv("claude")).unwrap().name, "codex");
    assert!(profiles.recognise(&argv("codex")).is_none());
}

#[test]
fn a_bad_profile_gets_an_error_that_names_the_key_or_the_line() {
    let cases = [
        ("name = 'a'", "missing field `program`"),
        (
            "name = 'a'\nprogram = 'a'\nhelper = []",
            "line 3: unknown field `helper`, expected one of",
        ),
        (
            "name = 'a'\nprogram = 7",
            "line 2: give a pattern in quotes",
        ),
        ("name = 'a b'\nprogram = 'a'", "name: give 1 to 64 letters"),
        ("name = 'a'\nprogram = []", "program: give a pattern"),
        (
            "name = 'a'\nprogram = '(a'",
            "program: '(a' is not a valid regular expression: unclosed",
        ),
        (
            "name = 'a'\nprogram = 'a'\nfiles.own = ['a|']",
            "files.own: 'a|' matches the empty text",
        ),
        (
            "name = 'a'\nprogram = '(a{999}){999}'",
            "exceeds size limit",
        ),
        (
            "name = 'a'\nprogram = 'a'\ntranscript = { format = 'x', path = 'a' }",
            "one of codex",
        ),
        (
            "name = 'a'\nprogram = 'a'\n[protocol]",
            "only a built-in profile",
        ),
    ];
    for (text, expected) in cases {
        let error = with_user_profile(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn an_agents_files_are_labeled_once_it_has_run() {
    let mut labeler = Labeler::new(Profiles::default());
    let path = "/tmp/claude-1a-cwd";
    let before = open(&mut labeler, path, Access::Write, false).file.unwrap();
    assert!(!before.wrapper && before.agent.is_none());
    assert_eq!(
        exec(&mut labeler, argv("claude -p hi")).agent.as_deref(),
        Some("claude-code")
    );
    let after = open(&mut labeler, path, Access::Write, false).file.unwrap();
    assert!(after.wrapper && after.agent.as_deref() == Some("claude-code"));
    assert!(exec(&mut labeler, argv("bwrap --as-pid-1 sh")).wrapper);
}

#[test]
fn logins_and_settings_are_labeled_whoever_touches_them() {
    let mut labeler = Labeler::new(Profiles::default());
    let login = open(
        &mut labeler,
        "/opt/home/.codex/auth.json",
        Access::Read,
        true,
    );
    assert!(!login.routine && login.file.unwrap().agent_login);
    let hook = open(
        &mut labeler,
        "/p/.claude/hooks/start.sh",
        Access::Write,
        false,
    );
    assert!(hook.file.unwrap().agent_settings);
    assert!(open(&mut labeler, "/opt/my.codex/auth.json", Access::Read, true).routine);
}

#[test]
fn lists_that_could_not_be_one_pattern_still_match() {
    let same_names = ["(?<a>.x)/config$".to_owned(), "(?<a>.x)/lock$".to_owned()];
    let large = ["a", "b"].map(|start| format!("/config$|{start}[a-z]{{2000}}"));
    for [settings, markers] in [same_names, large] {
        let text = format!(
            "name = 'x'\nprogram = '^x'\n[files]\nsettings = '{settings}'\nmarkers = '{markers}'"
        );
        let profiles = with_user_profile(&text).unwrap();
        let event = open(
            &mut Labeler::new(profiles),
            "/.x/config",
            Access::Write,
            false,
        );
        assert!(event.file.unwrap().agent_settings);
    }
}

proptest::proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn any_command_comes_out_of_its_wrapper(
        command in "([a-z '\"\n$\\\\()]|&& eval '| && pwd -P >\\| x|\n\\)\n__code=)*"
    ) {
        let quoted = command.replace('\'', r#"'"'"'"#);
        let claude = format!(
            "source s && eval 'x' && eval '{quoted}' < /dev/null && pwd -P >| /tmp/claude-1-cwd"
        );
        let gemini =
            format!("shopt -u a; f=b\n(\n  trap 'c' EXIT\n{command}\n)\n__code=$?\nexit $__code");
        for script in [claude, gemini] {
            let argv = vec!["bash".into(), "-c".into(), script];
            let process = exec(&mut Labeler::new(Profiles::default()), argv);
            assert_eq!(process.command.as_ref(), Some(&command));
        }
    }
}
