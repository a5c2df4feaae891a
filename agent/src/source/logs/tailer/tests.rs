//! Tests that the tailer's limits leave gaps.

use std::path::Path;

use super::attach::{LOGS_MAX, OPEN_MAX};
use super::*;
use crate::event::Process;
use crate::sandbox::process;
use crate::waker::Waker;

/// The reasons of the gaps that a tailer records in this scenario.
fn gaps_in(scenario: fn(&mut Tailer, &Path)) -> Vec<GapReason> {
    let (finished, has_finished) = mpsc::channel();
    let mut feed = SourceFeed::start(Waker::new().unwrap().handle, move |feed_sender| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap();
        scenario(&mut Tailer::new(TailTask::default(), feed_sender), &path);
        finished.send(()).unwrap();
        Ok(())
    });
    let mut reasons = Vec::new();
    while !feed.has_ended {
        for claim in feed.try_recv().unwrap_or_default().claims {
            reasons.extend(claim.event.detail().gap.as_ref().map(|gap| gap.reason));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    has_finished.recv().expect("the scenario panicked");
    reasons
}

/// Creates a log, and gives it to the tailer as one that this process writes.
fn discover(tailer: &mut Tailer, folder: &Path, number: usize) -> File {
    let path = folder.join(number.to_string());
    let file = File::create(&path).unwrap();
    let writer = Process {
        id: process::id(std::process::id()).unwrap(),
        uid: Some(User::current().uid),
        ..Process::default()
    };
    let found = DiscoveredLog::from_checkpoint(&path, LogFormat::named("codex").unwrap(), &writer);
    assert!(tailer.open_found(&found).is_ok());
    file
}

#[test]
fn a_discovered_log_that_does_not_fit_is_a_gap() {
    let gaps = gaps_in(|tailer, folder| {
        let checkpoint = Checkpoint {
            inode: Some((0, 0)),
            ..Checkpoint::default()
        };
        let format = LogFormat::named("codex").unwrap();
        tailer.logs.resize_with(LOGS_MAX, || {
            FollowedLog::new(checkpoint.clone(), format, Trust::Sandbox)
        });
        discover(tailer, folder, 0);
    });
    assert_eq!(gaps, [GapReason::LogUnread]);
}

#[test]
fn closing_a_log_that_its_writer_holds_open_is_a_gap() {
    let gaps = gaps_in(|tailer, folder| {
        let _held: Vec<File> = (0..=OPEN_MAX)
            .map(|number| discover(tailer, folder, number))
            .collect();
    });
    assert_eq!(gaps, [GapReason::TableFull]);
}

#[test]
fn closing_a_log_that_its_writer_has_closed_is_no_gap() {
    let gaps = gaps_in(|tailer, folder| {
        for number in 0..=OPEN_MAX {
            discover(tailer, folder, number);
        }
    });
    assert_eq!(gaps, []);
}

#[test]
fn a_rotated_log_is_found_behind_many_newer_files() {
    let gaps = gaps_in(|tailer, folder| {
        let path = folder.join("agent.log");
        let spec = format!("codex:{}", path.display());
        tailer.task.specs.push(spec.parse().unwrap());
        std::fs::write(&path, "{\"type\":\"turn_context\",\"payload\":{}}\n").unwrap();
        assert!(tailer.poll().is_ok());
        assert!(tailer.logs[0].checkpoint.progress.offset > 0);

        let rotated = tailer.logs[0].file.take().unwrap();
        rotated.set_modified(std::time::UNIX_EPOCH).unwrap();
        std::fs::rename(&path, folder.join("agent.log.old")).unwrap();
        File::create(&path).unwrap();
        for number in 0..100 {
            File::create(folder.join(format!("agent.log.{number}"))).unwrap();
        }
        assert!(tailer.find_rotated_file(0).is_ok());
        assert!(tailer.logs[0].file.is_some());
    });
    assert_eq!(gaps, []);
}
