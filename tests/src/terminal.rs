//! What a person sees, in a real terminal.

use crate::harness::{Scene, SpawnExt, eventually, stdout};

tests! {
    top_ends_with_its_terminal ["tmux", "bash"],
    a_job_stops_continues_and_is_interrupted ["tmux", "bash"],
    lines_are_coloured_and_fit_the_terminal ["tmux", "bash"],
    top_goes_from_a_sandbox_to_its_call_and_its_finding ["tmux", "bash"],
}

pub struct Terminal<'a>(&'a Scene);

impl<'a> Terminal<'a> {
    pub fn open(scene: &'a Scene) -> Terminal<'a> {
        let terminal = Terminal(scene);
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
                .succeed(),
        )
    }

    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        eventually(text, || {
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
pub fn control_a_job(terminal: &Terminal) {
    terminal.await_text("READY");
    terminal.enter("first");
    terminal.await_text("FIRST");
    terminal.press("C-z");
    terminal.await_text("Stopped");
    terminal.enter("fg; echo status=$?");
    terminal.enter("second");
    terminal.await_text("SECOND");
    terminal.press("C-c");
    terminal.await_text("killed by signal 2");
    terminal.await_text("status=130");
}

pub const JOB: &str = "sh -c 'test -t 0 && test -t 1 && echo ready | tr a-z A-Z; exec tr a-z A-Z'";

fn a_job_stops_continues_and_is_interrupted(scene: &Scene) {
    let terminal = Terminal::open(scene);
    terminal.enter(&format!("$SANDTRAIL run -- {JOB}"));
    control_a_job(&terminal);
}

fn lines_are_coloured_and_fit_the_terminal(scene: &Scene) {
    scene
        .run(&[], &format!("/bin/true {}", "long ".repeat(100)))
        .succeed();
    let terminal = Terminal::open(scene);
    let green = |environment: &str| {
        terminal.enter(&format!(
            "clear; {environment} $SANDTRAIL events --type process.exec; echo end=$?{environment}"
        ));
        terminal.await_text(&format!("end=0{environment}"));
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
    assert!(green("") && !green("NO_COLOR=1"));
}

fn top_goes_from_a_sandbox_to_its_call_and_its_finding(scene: &Scene) {
    let terminal = Terminal::open(scene);
    terminal.enter("$SANDTRAIL top; echo ended $?");
    terminal.await_text("there are no trails");
    let mut run = scene
        .session(
            &["--name", "busy"],
            &serde_json::json!(["echo > .bashrc; until [ -e end ]; do sleep 0.1; done #\x1b[2J"]),
        )
        .start();
    for text in ["1 running", "1 open call", "1 medium", r"done #\x1b[2J"] {
        terminal.await_text(text);
    }
    let row = &scene.json(&["top"])[0];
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
        terminal.await_text(text);
    }
    scene.write("end", "");
    run.wait().unwrap();
}

fn top_ends_with_its_terminal(scene: &Scene) {
    scene.run(&["--name", "listed"], "true").succeed();
    let terminal = Terminal::open(scene);
    terminal.enter("echo $$ > pid; exec $SANDTRAIL top");
    terminal.await_text("listed");
    terminal.tmux(&["kill-server"]);
    let stat = format!("/proc/{}/stat", scene.read("pid").trim());
    eventually("its end", || {
        std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z"))
    });
}
