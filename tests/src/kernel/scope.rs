//! What belongs to a sandbox, and what does not.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Fixture, RunExt, action, field_text, linux};

tests! {
    child_cgroups_are_recorded_from_their_first_event,
    a_process_that_leaves_is_reported_and_no_longer_recorded,
    a_process_moved_in_is_picked_up,
    concurrent_runs_record_only_their_own_events,
}

/// In an action: the test's cgroup, and the run's beneath it.
fn cgroups() -> (PathBuf, PathBuf) {
    let outside = PathBuf::from(std::env::var_os("CGROUP").unwrap());
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    (
        outside.clone(),
        outside.join(own.trim_end().rsplit('/').next().unwrap()),
    )
}

/// Forks straight into a cgroup, and writes a file from there.
fn write_from(cgroup: &std::path::Path, name: &str) {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let folder = sys!(
        SYS_openat,
        libc::AT_FDCWD,
        cgroup.to_str().unwrap(),
        libc::O_RDONLY
    ) as u64;
    let arguments: [u64; 11] = [
        CLONE_INTO_CGROUP,
        0,
        0,
        0,
        libc::SIGCHLD as u64,
        0,
        0,
        0,
        0,
        0,
        folder,
    ];
    match sys!(SYS_clone3, arguments.as_ptr(), 88) {
        0 => {
            let _ = fs::write(name, "");
            try_sys!(SYS_exit_group, 0);
        }
        child => linux::wait(child as i32),
    }
}

fn child_cgroups_are_recorded_from_their_first_event(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let (_, own) = cgroups();
        fs::create_dir_all(own.join("a/b")).unwrap();
        fs::write(own.join("a/b/cgroup.procs"), "0").unwrap();
        fs::write("moved", "").unwrap();
        fs::create_dir(own.join("c")).unwrap();
        write_from(&own.join("c"), "cloned");
    });
    assert_eq!(
        trail.file_summaries(),
        ["open moved write created", "open cloned write created"]
    );
    assert!(
        trail.of_type("process.leave").is_empty()
            && trail.of_type("process.join").is_empty()
            && fixture.run_cgroups().is_empty()
    );
}

fn a_process_that_leaves_is_reported_and_no_longer_recorded(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let (outside, _) = cgroups();
        linux::wait(linux::fork(|| {
            fs::write("before", "").unwrap();
            fs::write(outside.join("cgroup.procs"), "0").unwrap();
            fs::write("after", "").unwrap();
        }));
        write_from(&outside, "cloned");
    });
    assert_eq!(trail.file_summaries(), ["open before write created"]);
    let left: Vec<_> = trail.of_type("process.fork")[1..]
        .iter()
        .map(|fork| format!("{} kernel", field_text(fork, "process.id")))
        .collect();
    assert_eq!(
        (
            left.len(),
            trail.summaries("process.leave", &["process.id", "source"])
        ),
        (2, left)
    );
    assert_eq!(trail.of_type("process.exit").len(), 1);
}

fn a_process_moved_in_is_picked_up(fixture: &Fixture) {
    let mut run = fixture
        .run_script(&[], "echo > ready; read line")
        .stdin(std::process::Stdio::piped())
        .spawn_piped();
    fixture.wait_for_file("ready");
    let enter = || {
        let cgroup = PathBuf::from(std::env::args_os().nth(3).unwrap());
        write_from(&cgroup, "cloned");
        fs::write("before", "").unwrap();
        fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
        fs::write("after", "").unwrap();
    };
    fixture
        .command(action::argv(enter))
        .args(fixture.run_cgroups())
        .assert_success();
    run.wait().unwrap();
    let trail = fixture.latest_trail();
    assert_eq!(
        trail.file_summaries(),
        [
            "open ready write created",
            "open cloned write created",
            "open after write created"
        ]
    );
    let exe = std::env::current_exe().unwrap().display().to_string();
    assert_eq!(
        trail.summaries("process.join", &["process.exe"]),
        [exe.clone(), exe]
    );
    assert_eq!(
        trail.work_dir_events()[2]["process"],
        trail.of_type("process.join")[1]["process"]
    );
}

fn concurrent_runs_record_only_their_own_events(fixture: &Fixture) {
    let start = |name: &str, other: &str| {
        fixture
            .run_script(
                &["--name", name],
                &format!("echo > {name}; until test -e {other}; do sleep 0.1; done; echo > {name}"),
            )
            .spawn_piped()
    };
    for mut run in [start("one", "two"), start("two", "one")] {
        assert!(run.wait().unwrap().success());
    }
    for name in ["one", "two"] {
        let written = fixture.query(&["events", name, "--path", "*/work/*"]);
        assert_eq!(
            written
                .iter()
                .map(|event| field_text(event, "file.path"))
                .collect::<Vec<_>>(),
            vec![fixture.path(name); 2]
        );
    }
}
