//! What belongs to a sandbox, and what does not.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Scene, SpawnExt, act, text};

tests! {
    cgroups_below_belong_from_their_first_event,
    a_process_that_leaves_is_reported_and_no_longer_recorded,
    a_process_moved_in_is_picked_up,
    two_runs_see_only_their_own,
}

/// In an act: the test's cgroup, and the run's beneath it.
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
        child => act::wait(child as i32),
    }
}

fn cgroups_below_belong_from_their_first_event(scene: &Scene) {
    let trail = scene.record(|| {
        let (_, own) = cgroups();
        fs::create_dir_all(own.join("a/b")).unwrap();
        fs::write(own.join("a/b/cgroup.procs"), "0").unwrap();
        fs::write("moved", "").unwrap();
        fs::create_dir(own.join("c")).unwrap();
        write_from(&own.join("c"), "cloned");
    });
    assert_eq!(
        trail.files(),
        ["open moved write created", "open cloned write created"]
    );
    assert!(
        trail.of("process.leave").is_empty()
            && trail.of("process.join").is_empty()
            && scene.run_cgroups().is_empty()
    );
}

fn a_process_that_leaves_is_reported_and_no_longer_recorded(scene: &Scene) {
    let trail = scene.record(|| {
        let (outside, _) = cgroups();
        act::wait(act::fork(|| {
            fs::write("before", "").unwrap();
            fs::write(outside.join("cgroup.procs"), "0").unwrap();
            fs::write("after", "").unwrap();
        }));
        write_from(&outside, "cloned");
    });
    assert_eq!(trail.files(), ["open before write created"]);
    let left: Vec<_> = trail.of("process.fork")[1..]
        .iter()
        .map(|fork| format!("{} kernel", text(fork, "process.id")))
        .collect();
    assert_eq!(
        (
            left.len(),
            trail.list("process.leave", &["process.id", "source"])
        ),
        (2, left)
    );
    assert_eq!(trail.of("process.exit").len(), 1);
}

fn a_process_moved_in_is_picked_up(scene: &Scene) {
    let mut run = scene
        .run(&[], "echo > ready; read line")
        .stdin(std::process::Stdio::piped())
        .start();
    scene.await_file("ready");
    let enter = || {
        let cgroup = PathBuf::from(std::env::args_os().nth(3).unwrap());
        write_from(&cgroup, "cloned");
        fs::write("before", "").unwrap();
        fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
        fs::write("after", "").unwrap();
    };
    scene
        .command(act::argv(enter))
        .args(scene.run_cgroups())
        .succeed();
    run.wait().unwrap();
    let trail = scene.trail();
    assert_eq!(
        trail.files(),
        [
            "open ready write created",
            "open cloned write created",
            "open after write created"
        ]
    );
    let exe = std::env::current_exe().unwrap().display().to_string();
    assert_eq!(
        trail.list("process.join", &["process.exe"]),
        [exe.clone(), exe]
    );
    assert_eq!(
        trail.in_work()[2]["process"],
        trail.of("process.join")[1]["process"]
    );
}

fn two_runs_see_only_their_own(scene: &Scene) {
    let start = |name: &str, other: &str| {
        scene
            .run(
                &["--name", name],
                &format!("echo > {name}; until test -e {other}; do sleep 0.1; done; echo > {name}"),
            )
            .start()
    };
    for mut run in [start("one", "two"), start("two", "one")] {
        assert!(run.wait().unwrap().success());
    }
    for name in ["one", "two"] {
        let written = scene.json(&["events", name, "--path", "*/work/*"]);
        assert_eq!(
            written
                .iter()
                .map(|event| text(event, "file.path"))
                .collect::<Vec<_>>(),
            vec![scene.path(name); 2]
        );
    }
}
