//! How paths are resolved: through links, descriptors, mounts and chroots.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use libc::*;

use super::file::{CWD, mark_end_of_setup, open};
use crate::harness::{Fixture, RunExt, action, field_text, linux, stdout, wait_until};

tests! {
    an_open_gives_the_path_of_the_file_really_opened,
    changes_are_resolved_through_links_and_descriptors,
    a_link_made_afterwards_does_not_rewrite_the_past,
    overlayfs_gives_one_event_for_each_operation,
    paths_are_as_the_process_sees_them,
    a_deep_path_is_complete_or_marked_truncated,
    a_name_that_cannot_be_read_is_a_gap,
}

fn an_open_gives_the_path_of_the_file_really_opened(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::create_dir_all("real/deep").unwrap();
        symlink("real/deep", "link").unwrap();
        mark_end_of_setup();
        let file = open("link/..//./a", O_WRONLY | O_CREAT);
        open(&format!("/proc/self/fd/{file}"), O_RDONLY);
        sys!(SYS_openat, open("link", O_PATH), "../a", O_RDONLY);
        try_sys!(
            SYS_openat2,
            open("real", O_PATH),
            "/absent",
            [0, 0, RESOLVE_IN_ROOT].as_ptr(),
            24
        );
        sys!(SYS_setuid, 4242);
        open("link/../a", O_WRONLY);
    });
    let expected = [
        "open real/a write created",
        "open real/a read",
        "open real/a read",
        "open real/absent read ENOENT",
        "open real/a write EACCES",
    ];
    assert_eq!(trail.file_summaries(), expected);
}

fn changes_are_resolved_through_links_and_descriptors(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::create_dir_all("real/deep").unwrap();
        symlink(fs::canonicalize("real/deep").unwrap(), "link").unwrap();
        fs::write("real/a.tmp", "").unwrap();
        symlink("real/a", "last").unwrap();
        let folder = open("real", O_PATH);
        mark_end_of_setup();
        fs::rename(
            format!("/proc/self/fd/{folder}/a.tmp"),
            format!("/dev/fd/{folder}/a"),
        )
        .unwrap();
        let file = open("real/a", O_PATH);
        for own in [
            "self".into(),
            "thread-self".into(),
            std::process::id().to_string(),
        ] {
            sys!(SYS_fchmodat, CWD, &*format!("/proc/{own}/fd/{file}"), 0o600);
        }
        sys!(SYS_truncate, "last", 0);
        sys!(SYS_fchownat, CWD, "last", 1, 1, AT_SYMLINK_NOFOLLOW);
        fs::create_dir("/proc/self/cwd/link/sub").unwrap();
        sys!(SYS_dup3, file, 0, 0);
        sys!(SYS_fchmodat, CWD, "/dev/stdin", 0o640);
        fs::remove_file("link/../a").unwrap();
        fs::remove_file("link").unwrap();
    });
    let expected = [
        "rename real/a.tmp real/a",
        "chmod real/a 0600",
        "chmod real/a 0600",
        "chmod real/a 0600",
        "truncate real/a",
        "chown last 1 1",
        "mkdir real/deep/sub 0777",
        "chmod real/a 0640",
        "delete real/a",
        "delete link",
    ];
    assert_eq!(trail.file_summaries(), expected);
}

fn a_link_made_afterwards_does_not_rewrite_the_past(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let collector = own.trim_end().rsplit('-').nth(1).unwrap().parse().unwrap();
        fs::create_dir("d").unwrap();
        fs::write("d/passwd", "").unwrap();
        mark_end_of_setup();
        crate::harness::send_signal(collector, SIGSTOP);
        fs::remove_file("d/passwd").unwrap();
        fs::remove_dir("d").unwrap();
        // Files are dated by the kernel's tick.
        std::thread::sleep(std::time::Duration::from_millis(30));
        symlink("go", "d").unwrap();
        // Backdating the link must not help.
        sys!(
            SYS_utimensat,
            CWD,
            "d",
            [1_i64, 0, 1, 0].as_ptr(),
            AT_SYMLINK_NOFOLLOW
        );
        crate::harness::send_signal(collector, SIGCONT);
    });
    assert_eq!(
        trail.file_summaries(),
        ["delete d/passwd", "delete d", "link go d symbolic"]
    );
}

fn overlayfs_gives_one_event_for_each_operation(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_mounts();
        fs::create_dir("layers").unwrap();
        linux::mount("tmpfs", "layers", "");
        for name in ["layers/lower", "layers/upper", "layers/work", "merged"] {
            fs::create_dir(name).unwrap();
        }
        fs::write("layers/lower/old", "").unwrap();
        linux::mount(
            "overlay",
            "merged",
            "lowerdir=layers/lower,upperdir=layers/upper,workdir=layers/work",
        );
        mark_end_of_setup();
        fs::write("merged/new", "").unwrap();
        fs::read("merged/old").unwrap();
        fs::write("merged/old", "").unwrap();
        fs::remove_file("merged/old").unwrap();
    });
    assert_eq!(
        trail.file_summaries(),
        [
            "open merged/new write created",
            "open merged/old read",
            "open merged/old write",
            "delete merged/old"
        ]
    );
}

fn paths_are_as_the_process_sees_them(fixture: &Fixture) {
    let jailed = action::argv(|| {
        linux::unshare_mounts();
        fs::create_dir_all("jail/mounted").unwrap();
        fs::create_dir_all("source/real").unwrap();
        symlink("/mounted/real", "jail/link").unwrap();
        linux::bind_mount("source", "jail/mounted");
        sys!(SYS_chroot, "jail");
        sys!(SYS_chdir, "/mounted");
        fs::write("real/a", "").unwrap();
        fs::remove_file("../link/a").unwrap();
        // The collector follows links through this process's root, so it must still be there.
        std::io::read_to_string(std::io::stdin()).unwrap();
    });
    let mut run = fixture
        .sandtrail(&["run", "--require-kernel", "--"])
        .args(jailed)
        .stdin(Stdio::piped())
        .spawn_piped();
    wait_until("the deletion", || {
        stdout(
            &fixture
                .sandtrail(&["events", "--all", "--json"])
                .output()
                .unwrap(),
        )
        .contains("file.delete")
    });
    assert!(run.wait().unwrap().success());
    let found = fixture
        .latest_trail()
        .summaries("file.", &["type", "file.path"]);
    assert_eq!(
        found[found.len() - 2..],
        ["file.open /mounted/real/a", "file.delete /mounted/real/a"]
    );
}

fn a_deep_path_is_complete_or_marked_truncated(fixture: &Fixture) {
    const FOLDER: &str = "nineteen-characters";
    let trail = fixture.record(|| {
        for depth in 1..=400 {
            fs::create_dir(FOLDER).unwrap();
            std::env::set_current_dir(FOLDER).unwrap();
            if depth % 200 == 0 {
                fs::write("leaf", "").unwrap();
                fs::remove_file("leaf").unwrap();
            }
        }
    });
    let leaves: Vec<_> = trail
        .of_type("file.")
        .into_iter()
        .filter(|event| field_text(event, "file.path").ends_with("/leaf"))
        .collect();
    let whole = fixture.path(&format!("{}leaf", format!("{FOLDER}/").repeat(200)));
    assert!(
        whole.len() > 4000
            && leaves[..2]
                .iter()
                .all(|event| field_text(event, "file.path") == whole
                    && event["file"]["truncated"].is_null())
    );
    let is_marked = |event: &&serde_json::Value| {
        field_text(event, "file.path").starts_with(&format!("/…/{FOLDER}/"))
            && event["file"]["truncated"] == true
    };
    assert!(leaves.len() == 4 && leaves[2..].iter().all(is_marked));
}

fn a_name_that_cannot_be_read_is_a_gap(fixture: &Fixture) {
    let trail = fixture.record(|| {
        // Refused before the kernel has touched the page, which a probe cannot bring in.
        let untouched = sys!(
            SYS_mmap,
            0,
            4096,
            PROT_READ,
            MAP_PRIVATE | MAP_ANONYMOUS,
            -1,
            0
        );
        linux::seccomp(SYS_unlinkat, SECCOMP_RET_ERRNO | EPERM as u32, 0);
        try_sys!(SYS_unlinkat, CWD, untouched, 0);
    });
    let pid = field_text(trail.of_type("process.exec")[0], "process.pid");
    assert_eq!(
        trail.summaries("gap", &["gap.reason", "gap.count", "process.pid"]),
        [format!("unreadable 1 {pid}")]
    );
}
