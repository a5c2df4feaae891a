//! Tests of the format in which snapshots are stored.

use proptest::prelude::*;

use super::journal::{JournalReader, JournalRecord, JournalWriter, RecordRole};
use crate::changes::state::FileState;
use crate::event::{FileKind, Time};

fn records() -> Vec<JournalRecord> {
    let state = FileState {
        kind: FileKind::Link,
        is_linked: true,
        mode: 0o644,
        uid: 1,
        gid: 2,
        size: 3,
        inode: 4,
        modified: Time(5),
        changed: Some(Time(6)),
        content: Some([b'h'; 32]),
    };
    let mut look =
        JournalRecord::of_state(b"a\xff", Some(&state)).with_target(Some(&FileState::default()));
    (look.began, look.ended, look.is_settled) = (7, 8, true);
    vec![
        JournalRecord::mark(RecordRole::Root, b"/w"),
        look,
        JournalRecord::mark(RecordRole::End, b""),
    ]
}

/// Snapshot format 1, as it was released.
const RELEASED: &[u8] = b"sandtrail snapshot 1\n\x06\0\0\0\x08\x01\x12\x02/w\
    \x5f\0\0\0\x12\x02a\xff\x1a\x43\x08\x01\x10\x01\x18\xa4\x03\x20\x01\x28\x02\x30\x03\x38\x04\
    \x41\x05\0\0\0\0\0\0\0\x49\x06\0\0\0\0\0\0\0\x52\x20hhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhh\
    \x22\0\x29\x07\0\0\0\0\0\0\0\x31\x08\0\0\0\0\0\0\0\x38\x01\x02\0\0\0\x08\x02";

#[test]
fn a_released_journal_is_read_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, RELEASED).unwrap();
    assert_eq!(JournalReader::read_all(file.path()).unwrap(), records());
    std::fs::write(&file, "sandtrail snapshot 2\n").unwrap();
    assert!(JournalReader::read_all(file.path()).is_err());
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn a_cut_journal_goes_on_after_its_last_whole_record(len in 0..RELEASED.len()) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &RELEASED[..len]).unwrap();
        let whole = JournalReader::read_all(file.path()).unwrap().len();
        let mut writer = JournalWriter::append_to(file.path()).unwrap();
        for record in &records()[whole..] {
            writer.add(record).unwrap();
        }
        writer.flush().unwrap();
        prop_assert_eq!(JournalReader::read_all(file.path()).unwrap(), records());
    }
}
