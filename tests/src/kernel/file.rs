use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use libc::*;

use crate::harness::{Fixture, RunExt, action, field_text, stdout, wait_until};

tests! {
    opens_record_their_access_and_result,
    an_open_gives_the_path_of_the_file_really_opened,
    every_call_that_changes_a_file,
    #[cfg(target_arch = "x86_64")]
    legacy_x86_calls_are_recorded,
    changes_are_resolved_through_links_and_descriptors,
    a_link_made_afterwards_does_not_rewrite_the_past,
    refused_changes_have_their_errno,
    overlayfs_gives_one_event_for_each_operation,
    paths_are_as_the_process_sees_them,
    a_deep_path_is_complete_or_marked_truncated,
    a_name_that_cannot_be_read_is_a_gap,
}

const CWD: i32 = AT_FDCWD;
const SYS_FCHMODAT2: i64 = 452;

pub fn mark_end_of_setup() {
    fs::create_dir("go").unwrap();
}

fn open(name: &str, flags: i32) -> i64 {
    try_sys!(SYS_openat, CWD, name, flags, 0o644)
}

fn opens_record_their_access_and_result(fixture: &Fixture) {
    let trail = fixture.record(|| {
        for flags in [
            O_RDONLY,
            O_WRONLY | O_CREAT,
            O_WRONLY | O_CREAT,
            O_RDWR,
            O_RDONLY,
            O_PATH,
            O_RDONLY | O_TRUNC,
            O_CREAT | O_EXCL,
        ] {
            open("a", flags);
        }
        open("absent", O_PATH);
        open("b", O_RDONLY | O_CREAT);
        for name in ["a", "absent"] {
            try_sys!(SYS_openat2, CWD, name, [O_WRONLY as u64, 0, 0].as_ptr(), 24);
        }
        let mut handle = [128_u32; 34];
        let mut mount = 0;
        sys!(
            SYS_name_to_handle_at,
            CWD,
            "b",
            handle.as_mut_ptr(),
            &raw mut mount,
            0
        );
        sys!(SYS_open_by_handle_at, CWD, handle.as_ptr(), O_RDWR);
        sys!(SYS_setuid, 4242);
        open("a", O_WRONLY);
    });
    let expected = [
        "open a read ENOENT",
        "open a write created",
        "open a write",
        "open a read_write",
        "open a read",
        "open a read",
        "truncate a",
        "open a read EEXIST",
        "open b read created",
        "open a write",
        "open absent write ENOENT",
        "open b read_write",
        "open a write EACCES",
    ];
    assert_eq!(trail.file_summaries(), expected);
    assert_eq!(
        trail
            .work_dir_events()
            .iter()
            .map(|event| field_text(event, "routine"))
            .filter(|flag| flag == "true")
            .count(),
        1
    );
    assert_eq!(
        trail
            .work_dir_events()
            .iter()
            .map(|event| field_text(event, "file.emptied"))
            .collect::<Vec<_>>()
            .iter()
            .position(|flag| flag == "true"),
        Some(5)
    );
    assert_eq!(
        trail.work_dir_events().last().unwrap()["process"]["uid"],
        4242
    );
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

fn every_call_that_changes_a_file(fixture: &Fixture) {
    let trail = fixture.record(|| {
        sys!(SYS_mkdirat, CWD, "d", 0o750);
        let folder = open("d", O_PATH);
        let file = open("d/a", O_WRONLY | O_CREAT);
        sys!(SYS_ftruncate, file, 1);
        sys!(SYS_truncate, "d/a", 0);
        sys!(SYS_fchmod, file, 0o4755);
        sys!(SYS_fchmodat, folder, "a", 0o600);
        sys!(SYS_fchown, file, 1, -1);
        sys!(SYS_fchownat, folder, "a", -1, 2, 0);
        sys!(SYS_fchownat, file, "", 3, 4, AT_EMPTY_PATH);
        sys!(SYS_linkat, folder, "a", CWD, "hard", 0);
        sys!(SYS_linkat, file, "", folder, "by-descriptor", AT_EMPTY_PATH);
        sys!(SYS_symlinkat, "../hard", folder, "soft");
        sys!(SYS_renameat2, folder, "a", CWD, "b", 0);
        sys!(SYS_renameat2, CWD, "b", folder, "soft", RENAME_EXCHANGE);
        sys!(SYS_mknodat, folder, "fifo", S_IFIFO | 0o600, 0);
        sys!(SYS_unlinkat, folder, "fifo", 0);
        sys!(SYS_mkdirat, folder, "e/", 0o700);
        sys!(SYS_unlinkat, folder, "e", AT_REMOVEDIR);
        let owner_alone: [u32; 7] = [2, 7 << 16 | 1, !0, 4, !0, 32, !0];
        sys!(
            SYS_setxattr,
            "hard",
            "system.posix_acl_access",
            owner_alone.as_ptr(),
            28,
            0
        );
        try_sys!(SYS_setxattr, "hard", "user.note", "x", 1, 0);
        // Kernels before 6.6 answer ENOSYS without touching the name, so it is on the heap: a literal may not be paged in.
        // SAFETY: the call takes a descriptor, a name and two numbers.
        unsafe {
            syscall(
                SYS_FCHMODAT2,
                folder,
                action::SyscallArgument::word(""),
                0o755,
                AT_EMPTY_PATH,
            )
        };
    });
    let expected = [
        "mkdir d 0750",
        "open d/a write created",
        "truncate d/a",
        "truncate d/a",
        "chmod d/a 4755",
        "chmod d/a 0600",
        "chown d/a 1",
        "chown d/a 2",
        "chown d/a 3 4",
        "link d/a hard",
        "link d/a d/by-descriptor",
        "link hard d/soft symbolic",
        "rename d/a b",
        "rename b d/soft exchanged",
        "mknod d/fifo 0600",
        "delete d/fifo",
        "mkdir d/e 0700",
        "delete d/e",
        "chmod hard",
        "chmod d 0755",
    ];
    assert_eq!(
        trail
            .file_summaries()
            .iter()
            .map(|line| line.trim_end_matches(" ENOSYS"))
            .collect::<Vec<_>>(),
        expected
    );
}

#[cfg(target_arch = "x86_64")]
fn legacy_x86_calls_are_recorded(fixture: &Fixture) {
    let trail = fixture.record(|| {
        sys!(SYS_creat, "a", 0o644);
        sys!(SYS_open, "a", O_RDONLY);
        try_sys!(SYS_creat, "absent/a", 0o644);
        sys!(SYS_mkdir, "d", 0o700);
        sys!(SYS_rmdir, "d");
        sys!(SYS_link, "a", "b");
        sys!(SYS_symlink, "a", "s");
        sys!(SYS_chmod, "s", 0o600);
        sys!(SYS_chown, "s", 1, 2);
        sys!(SYS_lchown, "s", 3, 4);
        sys!(SYS_rename, "b", "c");
        sys!(SYS_renameat, CWD, "c", CWD, "e");
        sys!(SYS_mknod, "n", S_IFREG | 0o400, 0);
        sys!(SYS_unlink, "e");
    });
    let expected = [
        "open a write created",
        "open a read",
        "open absent/a write ENOENT",
        "mkdir d 0700",
        "delete d",
        "link a b",
        "link a s symbolic",
        "chmod a 0600",
        "chown a 1 2",
        "chown s 3 4",
        "rename b c",
        "rename c e",
        "mknod n 0400",
        "delete e",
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

fn refused_changes_have_their_errno(fixture: &Fixture) {
    let trail = fixture.record(|| {
        fs::create_dir("d").unwrap();
        fs::write("d/a", "").unwrap();
        mark_end_of_setup();
        sys!(SYS_setuid, 4242);
        let _ = fs::remove_file("d/a");
        let _ = fs::rename("d/a", "d/b");
        let _ = fs::create_dir("d/e");
        let _ = fs::create_dir("d");
        try_sys!(SYS_fchmodat, CWD, "d/a", 0o777);
        try_sys!(SYS_fchmod, 999, 0o777);
        try_sys!(SYS_unlinkat, CWD, 1, 0);
        action::seccomp(SYS_openat, SECCOMP_RET_ERRNO | EPERM as u32, 0);
        open("d/a", O_RDONLY);
    });
    let expected = [
        "delete d/a EACCES",
        "rename d/a d/b EACCES",
        "mkdir d/e 0777 EACCES",
        "mkdir d 0777 EEXIST",
        "chmod d/a 0777 EPERM",
        "open d/a read EPERM",
    ];
    assert_eq!(trail.file_summaries(), expected);
}

fn overlayfs_gives_one_event_for_each_operation(fixture: &Fixture) {
    let trail = fixture.record(|| {
        action::unshare_mounts();
        fs::create_dir("layers").unwrap();
        action::mount("tmpfs", "layers", "");
        for name in ["layers/lower", "layers/upper", "layers/work", "merged"] {
            fs::create_dir(name).unwrap();
        }
        fs::write("layers/lower/old", "").unwrap();
        action::mount(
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
        action::unshare_mounts();
        fs::create_dir_all("jail/mounted").unwrap();
        fs::create_dir_all("source/real").unwrap();
        symlink("/mounted/real", "jail/link").unwrap();
        action::bind_mount("source", "jail/mounted");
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
        action::seccomp(SYS_unlinkat, SECCOMP_RET_ERRNO | EPERM as u32, 0);
        try_sys!(SYS_unlinkat, CWD, untouched, 0);
    });
    let pid = field_text(trail.of_type("process.exec")[0], "process.pid");
    assert_eq!(
        trail.summaries("gap", &["gap.reason", "gap.count", "process.pid"]),
        [format!("unreadable 1 {pid}")]
    );
}
