//! Forks, execs and exits.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::harness::{Fixture, RunExt, Trail, action, env_path, field_text, linux, syscall};

tests! {
    a_process_has_one_fork_one_exec_and_one_exit,
    threads_are_not_processes,
    exec_from_another_thread_keeps_the_pid,
    exec_by_descriptor_from_memory_and_of_a_script,
    argv_is_complete_up_to_its_limit,
    refused_execs_have_their_errno,
    exec_carries_its_confinement,
    a_pid_namespace_gives_both_pids,
    the_recorder_can_itself_be_in_a_pid_namespace,
}

/// A program that does nothing.
pub fn noop_command() -> Command {
    let argv = action::argv(|| {});
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]);
    command
}

fn execs(trail: &Trail) -> Vec<&serde_json::Value> {
    trail
        .of_type("process.exec")
        .into_iter()
        .skip(1)
        .map(|exec| &exec["process"])
        .collect()
}

fn own_path() -> String {
    std::env::current_exe().unwrap().display().to_string()
}

fn a_process_has_one_fork_one_exec_and_one_exit(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::create_dir("folder").unwrap();
        noop_command()
            .args(["", "two words", "é"])
            .current_dir("folder")
            .status()
            .unwrap();
        let killed = linux::fork(|| std::thread::sleep(std::time::Duration::from_secs(600)));
        std::thread::sleep(std::time::Duration::from_millis(50));
        sys!(SYS_kill, killed, libc::SIGKILL);
        sys!(SYS_wait4, killed, 0, 0, 0);
        sys!(SYS_wait4, linux::fork(|| std::process::exit(3)), 0, 0, 0);
    });
    let lifecycle = trail
        .summaries("process.", &["type", "exit.code", "exit.signal"])
        .join(", ")
        .replace("process.", "");
    assert_eq!(
        lifecycle,
        "fork, exec, fork, exec, exit 0, fork, exit SIGKILL, fork, exit 3, exit 0"
    );
    let root = &trail.of_type("process.exec")[0]["process"];
    let child = execs(&trail)[0];
    assert_eq!(
        (
            &child["parent"],
            field_text(child, "cwd"),
            field_text(child, "exe")
        ),
        (&root["id"], fixture.path("folder"), own_path())
    );
    assert_eq!(
        child["argv"].as_array().unwrap()[3..],
        ["", "two words", "é"]
    );
    assert!(
        trail.of_type("process.exit")[1]["exit"]["duration_ms"]
            .as_f64()
            .unwrap()
            >= 50.0
    );
}

fn threads_are_not_processes(fixture: &Fixture) {
    let trail = fixture.record(|| {
        // The main thread ends first, and the process lives on in the other.
        std::thread::spawn(|| {
            while !fs::read_to_string("/proc/self/stat")
                .unwrap()
                .contains(") Z")
            {}
            fs::write("late", "").unwrap();
            for _ in 0..8 {
                drop(std::thread::spawn(|| try_sys!(SYS_exit_group, 0)));
            }
            std::thread::park();
        });
        sys!(SYS_exit, 0);
    });
    assert_eq!(
        trail.summaries("process.", &["type", "exit.code"]),
        ["process.fork", "process.exec", "process.exit 0"]
    );
    assert_eq!(
        trail.work_dir_events()[0]["process"]["id"],
        trail.of_type("process.exec")[0]["process"]["id"]
    );
}

fn exec_from_another_thread_keeps_the_pid(fixture: &Fixture) {
    fn exec_again() {
        let left: u32 = std::env::args().nth(3).unwrap().parse().unwrap();
        if left > 0 {
            let argv = action::argv(exec_again);
            std::thread::spawn(move || {
                Command::new(&argv[0])
                    .args(&argv[1..])
                    .arg((left - 1).to_string())
                    .exec()
            })
            .join()
            .unwrap();
        }
    }
    // More than the largest table holds, except under emulation.
    let count = if std::env::var_os("E2E_SLOW_MACHINE").is_some() {
        50
    } else {
        33_000
    };
    fixture
        .sandtrail(&["run", "--"])
        .args(action::argv(exec_again))
        .arg(count.to_string())
        .assert_success();
    let events = fixture.query(&["events", "--type", "process,gap"]);
    assert_eq!(events.len(), count + 2);
    assert!(
        events
            .iter()
            .all(|event| event["process"]["id"] == events[0]["process"]["id"])
    );
    assert!(
        events
            .iter()
            .take(count + 1)
            .all(|event| event["type"] == "process.exec")
    );
}

fn exec_by_descriptor_from_memory_and_of_a_script(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let memory = sys!(SYS_memfd_create, "payload", 0);
        fs::write(
            format!("/proc/self/fd/{memory}"),
            fs::read("/proc/self/exe").unwrap(),
        )
        .unwrap();
        for descriptor in [
            sys!(SYS_openat, libc::AT_FDCWD, "/proc/self/exe", libc::O_PATH),
            memory,
        ] {
            let words = action::argv(|| {});
            let argv: Vec<usize> = words
                .iter()
                .map(|word| syscall::SyscallArgument::word(word.to_str().unwrap()))
                .chain([0])
                .collect();
            linux::wait(linux::fork(|| {
                sys!(
                    SYS_execveat,
                    descriptor,
                    "",
                    argv.as_ptr(),
                    0,
                    libc::AT_EMPTY_PATH
                );
            }));
        }
        fs::write("script", "#!/bin/sh\n").unwrap();
        fs::set_permissions("script", fs::Permissions::from_mode(0o755)).unwrap();
        std::os::unix::fs::symlink("script", "alias").unwrap();
        Command::new("./alias").status().unwrap();
    });
    let shell = fs::canonicalize("/bin/sh").unwrap().display().to_string();
    let found: Vec<_> = execs(&trail)
        .into_iter()
        .map(|exec| trail.summarize(exec, &["exe", "in_memory", "script"]))
        .collect();
    assert_eq!(
        found,
        [
            own_path(),
            "/memfd:payload in_memory".into(),
            format!("{shell} script")
        ]
    );
}

fn argv_is_complete_up_to_its_limit(fixture: &Fixture) {
    fn cases() -> [Vec<String>; 3] {
        let long = (0..25_000)
            .map(|n| format!("{:04}", n % 9973))
            .collect::<String>();
        [
            vec![long.clone()],
            (0..1000).map(|n| n.to_string()).collect(),
            vec![long.clone(), long],
        ]
    }
    let trail = fixture.record(|| {
        for arguments in cases() {
            drop(noop_command().args(arguments).status());
        }
    });
    let found = execs(&trail);
    let [one_long, many_short, too_long] = cases();
    let argv =
        |index: usize| serde_json::from_value::<Vec<String>>(found[index]["argv"].clone()).unwrap();
    assert!(argv(0)[3..] == one_long && argv(1)[3..] == many_short);
    assert_eq!(
        found
            .iter()
            .map(|exec| field_text(exec, "truncated"))
            .collect::<Vec<_>>(),
        ["", "", "true"]
    );
    assert!(
        argv(2).join(" ").len() == 128 * 1024
            && argv(2)[3] == too_long[0]
            && too_long[1].starts_with(&argv(2)[4])
    );
}

fn refused_execs_have_their_errno(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::write("plain", "").unwrap();
        drop(Command::new("./absent").exec());
        drop(Command::new("./plain").arg("x").exec());
        linux::seccomp(
            libc::SYS_execve,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        );
        drop(Command::new("../work/plain").exec());
    });
    let expected = [
        "absent ENOENT routine",
        r#"plain ["./plain","x"] EACCES"#,
        r#"plain ["../work/plain"] EPERM"#,
    ];
    assert_eq!(
        trail.summaries(
            "process.exec",
            &["process.exe", "process.argv", "error", "routine"]
        )[1..],
        expected
    );
    assert_eq!(
        trail.summaries("process.exit", &["process.exe"]),
        [own_path()]
    );
}

fn exec_carries_its_confinement(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::copy("/proc/self/exe", "copy").unwrap();
        sys!(SYS_setuid, 4242);
        linux::seccomp(libc::SYS_acct, libc::SECCOMP_RET_KILL, 0);
        panic!(
            "{}",
            Command::new("./copy")
                .args(noop_command().get_args())
                .exec()
        );
    });
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let own = status
        .lines()
        .find_map(|line| line.strip_prefix("CapEff:\t"))
        .unwrap();
    let confinement = |exec: &&serde_json::Value| {
        json!(
            ["uid", "capabilities", "no_new_privs", "seccomp"].map(|field| &exec["process"][field])
        )
    };
    let found: Vec<_> = trail
        .of_type("process.exec")
        .iter()
        .map(confinement)
        .collect();
    assert_eq!((&found[0][0], &found[0][1]), (&json!(0), &json!(own)));
    assert_eq!(found[0][2], status.contains("NoNewPrivs:\t1"));
    assert_eq!(found[0][3] == "disabled", status.contains("Seccomp:\t0"));
    assert_eq!(found[1], json!([4242, "0000000000000000", true, "filter"]));
}

fn a_pid_namespace_gives_both_pids(fixture: &Fixture) {
    let trail = fixture.record(|| {
        sys!(SYS_unshare, libc::CLONE_NEWPID);
        let pid = linux::fork(|| fs::write("inside", "").unwrap());
        linux::wait(pid);
        fs::write("pid", pid.to_string()).unwrap();
    });
    assert_eq!(
        trail.summarize(
            trail.work_dir_events()[0],
            &["process.pid", "process.inner_pid"]
        ),
        format!("{} 1", fixture.read("pid"))
    );
}

fn the_recorder_can_itself_be_in_a_pid_namespace(fixture: &Fixture) {
    let enter = || {
        linux::unshare_mounts();
        sys!(SYS_unshare, libc::CLONE_NEWPID);
        linux::wait(linux::fork(|| {
            linux::mount("proc", "/proc", "");
            action::exec_remaining_args();
        }));
    };
    let agent = || drop(crate::harness::mcp::McpClient::start().call("echo $$ > pid"));
    fixture
        .command(action::argv(enter))
        .arg(env_path("E2E_SANDTRAIL"))
        .args(["run", "--require-kernel", "--"])
        .args(action::argv(agent))
        .assert_success();
    let trail = fixture.latest_trail();
    let found = trail.summarize(
        trail.work_dir_events()[0],
        &[
            "process.pid",
            "process.inner_pid",
            "cause.call",
            "cause.certainty",
        ],
    );
    assert_eq!(
        found,
        format!("{} mcp-1 exact", fixture.wait_for_file("pid"))
    );
}
