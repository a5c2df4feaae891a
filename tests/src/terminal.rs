//! What a person sees, in a real terminal.

use crate::harness::{Fixture, RunExt, stdout, wait_until};

tests! {
    an_interrupt_ends_the_list_that_run_is_in ["tmux", "bash"],
    top_ends_with_its_terminal ["tmux", "bash"],
    a_job_stops_continues_and_is_interrupted ["tmux", "bash"],
    lines_are_coloured_and_fit_the_terminal ["tmux", "bash"],
    top_goes_from_a_sandbox_to_its_call_and_its_finding ["tmux", "bash"],
}

pub struct Terminal<'a>(&'a Fixture);

impl<'a> Terminal<'a> {
    pub fn open(fixture: &'a Fixture) -> Terminal<'a> {
        let terminal = Terminal(fixture);
        terminal.tmux(&[
            "-f",
            "/dev/null",
            "new-session",
            "-d",
            "-x",
            "130",
            "-y",
            "60",
            "bash",
            "--norc",
        ]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        stdout(
            &self
                .0
                .command(["tmux", "-u", "-S", "tmux.sock"])
                .args(arguments)
                .assert_success(),
        )
    }

    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        wait_until(text, || {
            self.tmux(&["capture-pane", "-p", "-J"]).contains(text)
        });
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.tmux(&["capture-pane", "-p"]));
        }
    }
}

/// Types at a command that echoes in capitals, stops it, continues it, and interrupts it.
pub fn check_job_control(terminal: &Terminal) {
    terminal.wait_for_text("READY");
    terminal.enter("first");
    terminal.wait_for_text("FIRST");
    terminal.press("C-z");
    terminal.wait_for_text("Stopped");
    terminal.enter("fg");
    terminal.enter("second");
    terminal.wait_for_text("SECOND");
    terminal.press("C-c");
    terminal.wait_for_text("killed by signal 2");
    terminal.enter("echo status=$?");
    terminal.wait_for_text("status=130");
}

pub const JOB: &str = "sh -c 'test -t 0 && test -t 1 && echo ready | tr a-z A-Z; exec tr a-z A-Z'";

fn a_job_stops_continues_and_is_interrupted(fixture: &Fixture) {
    let terminal = Terminal::open(fixture);
    terminal.enter(&format!("$SANDTRAIL run -- {JOB}"));
    check_job_control(&terminal);
}

fn lines_are_coloured_and_fit_the_terminal(fixture: &Fixture) {
    fixture
        .run_script(&[], &format!("/bin/true {}", "long ".repeat(100)))
        .assert_success();
    let terminal = Terminal::open(fixture);
    let is_green = |environment: &str| {
        terminal.enter(&format!(
            "clear; {environment} $SANDTRAIL events --type process.exec; echo end=$?{environment}"
        ));
        terminal.wait_for_text(&format!("end=0{environment}"));
        let screen = terminal.tmux(&["capture-pane", "-p"]);
        let (events, hint) = screen.split_once("sandtrail: that is 2 of ").unwrap();
        assert_eq!(
            events
                .lines()
                .map(|line| line.ends_with('…'))
                .collect::<Vec<_>>(),
            [true; 2]
        );
        assert!(hint.contains("--all adds the routine ones"), "{screen}");
        terminal
            .tmux(&["capture-pane", "-p", "-e"])
            .contains("\x1b[32mexec")
    };
    assert!(is_green("") && !is_green("NO_COLOR=1"));
}

fn top_goes_from_a_sandbox_to_its_call_and_its_finding(fixture: &Fixture) {
    let terminal = Terminal::open(fixture);
    terminal.enter("$SANDTRAIL top; echo ended $?");
    terminal.wait_for_text("there are no trails");
    let mut run = fixture
        .mcp_session(
            &["--name", "busy"],
            &serde_json::json!(["echo > .bashrc; until [ -e end ]; do sleep 0.1; done #\x1b[2J"]),
        )
        .spawn_piped();
    for text in ["1 running", "1 open call", "1 medium", r"done #\x1b[2J"] {
        terminal.wait_for_text(text);
    }
    let row = &fixture.query(&["top"])[0];
    assert!(
        row["findings"]["medium"] == 1
            && row["open_calls"][0]["call"] == "mcp-1"
            && row["events_per_second"] != 0,
        "{row}"
    );
    let steps = [
        ("Enter", "tab next list"),
        ("Enter", "seen by"),
        ("Left", "tab next list"),
        ("Tab", "persistence-write"),
        ("Enter", "evidence"),
    ];
    for (key, text) in steps.into_iter().chain([
        ("Left", "tab next list"),
        ("Tab", "exec sleep 0.1"),
        ("q", "ended 0"),
    ]) {
        terminal.press(key);
        terminal.wait_for_text(text);
    }
    fixture.write("end", "");
    run.wait().unwrap();
}

fn top_ends_with_its_terminal(fixture: &Fixture) {
    fixture
        .run_script(&["--name", "listed"], "true")
        .assert_success();
    let terminal = Terminal::open(fixture);
    terminal.enter("echo $$ > pid; exec $SANDTRAIL top");
    terminal.wait_for_text("listed");
    terminal.tmux(&["kill-server"]);
    let stat = format!("/proc/{}/stat", fixture.read("pid").trim());
    wait_until("its end", || {
        std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z"))
    });
}

fn an_interrupt_ends_the_list_that_run_is_in(fixture: &Fixture) {
    let terminal = Terminal::open(fixture);
    terminal.enter(&format!("$SANDTRAIL run -- {JOB}; echo > next"));
    terminal.wait_for_text("READY");
    terminal.press("C-c");
    terminal.wait_for_text("killed by signal 2");
    terminal.enter("echo status=$?");
    terminal.wait_for_text("status=130");
    assert_eq!(fixture.read("next"), "");
}
