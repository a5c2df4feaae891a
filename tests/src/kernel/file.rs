//! Each system call that opens or changes a file gives one event.

use std::fs;

use libc::*;

use crate::harness::{Fixture, field_text, linux, syscall};

tests! {
    opens_record_their_access_and_result,
    every_call_that_changes_a_file,
    #[cfg(target_arch = "x86_64")]
    legacy_x86_calls_are_recorded,
    a_folder_is_known_as_one_through_its_descriptor,
    refused_changes_have_their_errno,
}

pub const CWD: i32 = AT_FDCWD;
const SYS_FCHMODAT2: i64 = 452;

/// `Trail::file_summaries` leaves out everything before this.
pub fn mark_end_of_setup() {
    fs::create_dir("go").unwrap();
}

pub fn open(name: &str, flags: i32) -> i64 {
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

fn a_folder_is_known_as_one_through_its_descriptor(fixture: &Fixture) {
    let trail = fixture.record(|| {
        sys!(SYS_mkdirat, CWD, "d", 0o750);
        for descriptor in [open("d", O_RDONLY), open("a", O_WRONLY | O_CREAT)] {
            sys!(SYS_fchmod, descriptor, 0o700);
            sys!(SYS_fchown, descriptor, 1, -1);
        }
        // The collector cannot look it up afterwards.
        sys!(SYS_unlinkat, CWD, "d", AT_REMOVEDIR);
    });
    let mut events = trail.work_dir_events();
    events.retain(|event| event["type"] == "file.chmod" || event["type"] == "file.chown");
    let are_folders = Vec::from_iter(events.iter().map(|event| event["file"]["folder"] == true));
    assert_eq!(are_folders, [true, true, false, false]);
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
        // Kernels before 6.6 answer ENOSYS without touching the name, so it is on the heap: a
        // literal may not be paged in.
        // SAFETY: the call takes a descriptor, a name and two numbers.
        unsafe {
            syscall(
                SYS_FCHMODAT2,
                folder,
                syscall::SyscallArgument::word(""),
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
        linux::seccomp(SYS_openat, SECCOMP_RET_ERRNO | EPERM as u32, 0);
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
