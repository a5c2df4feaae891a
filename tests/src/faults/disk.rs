//! Full and read-only disks, and the limit on a trail's size.

use std::fs;

use super::start_pausing_run;
use crate::harness::{Fixture, RunExt, action, field_text, linux, stderr, stdout};

tests! {
    a_file_that_cannot_be_written_fails_the_run,
    the_gate_names_a_full_disk,
    doctor_finds_a_read_only_data_folder,
    a_lone_run_keeps_within_its_size,
}

/// Runs `test` with a file system of its own at `folder`.
fn with_small_disk(folder: &str, test: impl FnOnce()) {
    fs::create_dir_all(folder).unwrap();
    linux::mount("tmpfs", folder, "size=2m,mode=755");
    test();
    sys!(SYS_umount2, folder, libc::MNT_DETACH);
}

fn fill(folder: &str) {
    fs::write(format!("{folder}/filler"), vec![1; 4 << 20]).unwrap_err();
}

fn a_file_that_cannot_be_written_fails_the_run(fixture: &Fixture) {
    with_small_disk(&fixture.path("small"), || {
        fill(&fixture.path("small"));
        for option in ["--output", "--trail"] {
            let mut run = fixture.run_script(&[option, "small/copy"], "true");
            assert!(stderr(&run.assert_exit_code(125)).contains("the trail itself is at"));
        }
        assert!(!fs::exists(fixture.path("small/copy")).unwrap());
    });
}

fn the_gate_names_a_full_disk(fixture: &Fixture) {
    let folder = fixture.data_dir.display().to_string();
    with_small_disk(&folder, || {
        let mut run = start_pausing_run(fixture, &["--fail-on", "high"], "true", "echo > late");
        fill(&folder);
        drop(run.stdin.take());
        let later = || {
            fixture
                .sandtrail(&["findings", "--fail-on", "high"])
                .output()
                .unwrap()
        };
        for output in [run.wait_with_output().unwrap(), later()] {
            assert!(
                output.status.code() == Some(4) && stderr(&output).contains("disk is full"),
                "{output:?}"
            );
        }
    });
}

fn doctor_finds_a_read_only_data_folder(fixture: &Fixture) {
    let folder = fixture.data_dir.display().to_string();
    with_small_disk(&folder, || {
        sys!(
            SYS_mount,
            0,
            &*folder,
            0,
            libc::MS_REMOUNT | libc::MS_RDONLY,
            0
        );
        let text = stdout(&fixture.sandtrail(&["doctor"]).output().unwrap());
        assert!(
            text.contains("MISSING the data folder") && text.contains("will fail"),
            "{text}"
        );
    });
}

fn a_lone_run_keeps_within_its_size(fixture: &Fixture) {
    fixture.write(
        "small.toml",
        "version = 1\n[retention]\nmax_sandbox_size = '1M'",
    );
    let options = ["--config", "small.toml", "--fail-on", "high"];
    let work = action::script(crate::benchmark::export::make_events);
    let output = fixture
        .run_script(&options, &work)
        .env("EVENTS", "100000")
        .assert_exit_code(4);
    let trail = field_text(&fixture.query(&["sandboxes"])[0], "trail");
    assert!(stderr(&output).contains("retention") && fs::metadata(trail).unwrap().len() < 2 << 20);
}
