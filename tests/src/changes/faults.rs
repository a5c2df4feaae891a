//! Kills and full disks, during a snapshot and during an undo.

use std::process::Stdio;
use std::time::Duration;

use super::tree::Tree;
use crate::harness::{Fixture, RunExt, linux, stderr, stdout, wait_until};

tests! {
    a_kill_during_a_snapshot_spoils_no_later_one,
    a_run_that_was_killed_can_be_undone,
    an_undo_that_was_killed_can_be_run_again,
    a_full_store_stops_the_run_or_the_undo_before_any_change,
    a_full_working_folder_loses_nothing,
    a_damaged_copy_is_never_restored,
}

const MANY: &str =
    "for d in 1 2 3 4 5 6; do mkdir $d; head -c 3000000 /dev/urandom | split -b 10000 - $d/; done";
const HAVOC: &str = "rm -r 1 2; mv 3 moved; echo file > 3; for f in 4/*; do echo >> $f; done";

fn a_kill_during_a_snapshot_spoils_no_later_one(fixture: &Fixture) {
    fixture.shell(&[MANY]);
    let before = Tree::of(&fixture.work_dir);
    for delay in [5, 15, 30, 50, 80] {
        let mut run = fixture
            .run_script(&["--snapshot", "--probes", "off"], "true")
            .spawn_piped();
        std::thread::sleep(Duration::from_millis(delay));
        run.kill().unwrap();
        run.wait().unwrap();
    }
    fixture
        .run_script(&["--snapshot", "--name", "last"], HAVOC)
        .assert_success();
    fixture
        .sandtrail(&["undo", "last", "--yes"])
        .assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "after the undo");
}

fn a_run_that_was_killed_can_be_undone(fixture: &Fixture) {
    fixture.shell(&[MANY]);
    let before = Tree::of(&fixture.work_dir);
    let script = format!("rm 5/aa; kill -9 $PPID; {HAVOC}");
    fixture
        .run_script(&["--snapshot"], &script)
        .output()
        .unwrap();
    wait_until("the trail to stop", || {
        fixture.query(&["sandboxes"])[0]["state"] == "stopped"
    });
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "after the undo");
}

fn an_undo_that_was_killed_can_be_run_again(fixture: &Fixture) {
    fixture.shell(&[MANY]);
    let before = Tree::of(&fixture.work_dir);
    fixture.run_script(&["--snapshot"], HAVOC).assert_success();
    let after = Tree::of(&fixture.work_dir);
    // Each of these appears at another stage of the undo.
    for sign in ["1", "1/aa", "2/ba", "3/ca"] {
        let mut undo = fixture
            .sandtrail(&["undo", "--yes"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while !fixture.work_dir.join(sign).exists() && undo.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        undo.kill().unwrap();
        undo.wait().unwrap();
    }
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "after the undo");
    fixture
        .sandtrail(&["undo", "--redo", "--yes"])
        .assert_success();
    Tree::of(&fixture.work_dir).assert_same(&after, "after the redo");
}

/// A small file system, in the suite's own mount namespace.
struct SmallDisk(String);

impl SmallDisk {
    fn at(fixture: &Fixture, folder: &str) -> SmallDisk {
        let path = fixture.path(folder);
        std::fs::create_dir_all(&path).unwrap();
        linux::mount("tmpfs", &path, "size=4m,mode=755");
        SmallDisk(path)
    }

    fn fill(&self) {
        std::fs::write(format!("{}/filler", self.0), vec![1; 5 << 20]).unwrap_err();
    }

    fn make_room(&self) {
        std::fs::remove_file(format!("{}/filler", self.0)).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let path = std::ffi::CString::new(&*self.0).unwrap();
        sys!(SYS_umount2, path.as_ptr(), libc::MNT_DETACH);
    }
}

fn a_full_store_stops_the_run_or_the_undo_before_any_change(fixture: &Fixture) {
    let disk = SmallDisk::at(fixture, "../data/snapshots");
    fixture.shell(&["echo mine > notes; head -c 5000000 /dev/urandom > large"]);
    let said = stderr(
        &fixture
            .run_script(&["--snapshot"], "rm notes")
            .assert_exit_code(125),
    );
    assert!(
        said.contains("No space left") && said.contains("--data-dir"),
        "{said}"
    );
    fixture.shell(&["rm large"]);

    let script = "head -c 9000000 /dev/urandom > ../data/snapshots/filler; head -c 99999 /dev/urandom >> notes";
    let said = stderr(&fixture.run_script(&["--snapshot"], script).assert_success());
    assert!(
        said.contains("the snapshot lacks some of what the run wrote"),
        "{said}"
    );
    let after = Tree::of(&fixture.work_dir);
    fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1);
    Tree::of(&fixture.work_dir).assert_same(&after, "with a full store");
    disk.make_room();
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    assert_eq!(fixture.read("notes"), "mine\n");
}

fn a_full_working_folder_loses_nothing(fixture: &Fixture) {
    let disk = SmallDisk::at(fixture, ".");
    fixture.shell(&["head -c 1000000 /dev/urandom > notes"]);
    let before = Tree::of(&fixture.work_dir);
    fixture
        .run_script(&["--snapshot"], "echo short > notes")
        .assert_success();
    disk.fill();
    let said = stderr(&fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1));
    assert!(said.contains("running this again will finish it"), "{said}");
    assert_eq!(fixture.read("notes"), "short\n");
    disk.make_room();
    fixture.sandtrail(&["undo", "--yes"]).assert_success();
    Tree::of(&fixture.work_dir).assert_same(&before, "with room again");
}

fn a_damaged_copy_is_never_restored(fixture: &Fixture) {
    fixture.write("notes", "mine\n");
    fixture
        .run_script(&["--snapshot"], "echo new > notes")
        .assert_success();
    fixture.shell(&["echo MINE > $(grep -rlx mine ../data/snapshots/0/objects)"]);
    let output = fixture.sandtrail(&["undo", "--yes"]).assert_exit_code(1);
    assert!(
        stderr(&output).contains("is damaged; nothing was changed"),
        "{}",
        stdout(&output)
    );
    assert_eq!(fixture.read("notes"), "new\n");
}
