//! Tests that write a trail and read it back.

use std::sync::Arc;

use super::*;
use crate::event::{
    Access, Cause, Certainty, Entry, Event, File, Kind, Process, ProcessId, Reason, Source, Time,
    Tool, Update,
};

fn writer(folder: &tempfile::TempDir) -> TrailWriter {
    TrailWriter::create(
        folder.path(),
        &TrailHeader::new("test".into(), None, Time(1000)),
        None,
    )
    .unwrap()
}

fn read_all(path: &std::path::Path) -> Vec<Entry> {
    let mut entries = Vec::new();
    let collect = |entry| {
        entries.push(entry);
        Ok(())
    };
    TrailReader::open(path).unwrap().for_each(collect).unwrap();
    entries
}

fn open(time: i64, pid: u32) -> Event {
    Event {
        process: Some(Arc::new(Process {
            id: ProcessId {
                pid,
                start_ticks: 1,
            },
            pid,
            ..Process::default()
        })),
        file: Some(File {
            path: format!("/file-{}", time % 7).into(),
            access: Some(Access::Read),
            ..File::default()
        }),
        cause: Some(Arc::new(Cause::none(Reason::Unexplained))),
        ..Event::new(Time(time), Kind::FileOpen, Source::Kernel)
    }
}

#[test]
fn events_come_back_as_they_went_in() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder);
    // Stretches of packed events and of events with a detail, long and short.
    let event = |time: i64| match time {
        ..3000 if time % 11 != 0 => open(time, time as u32 % 3),
        6000.. => open(time, 1),
        _ => Event::health(Time(time), "part", None),
    };
    let events: Vec<Event> = (0..12_000).map(event).collect();
    let (first, rest) = events.split_at(7000);
    for batch in first.chunks(70).chain([rest]) {
        writer.append(batch).unwrap();
    }
    let path = writer.path().to_owned();
    assert!(TrailReader::open(&path).unwrap().is_live());
    writer.seal().unwrap();

    assert!(!TrailReader::open(&path).unwrap().is_live());
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    let entries = read_all(&path);
    assert!(entries.iter().map(|entry| entry.seq).eq(1..=12_000));
    assert!(entries.iter().map(|entry| &entry.event).eq(&events));
    let mut reader = TrailReader::open(&path).unwrap();
    for seq in (0..12_002_u64).step_by(37).chain([1, 12_000, 12_001]) {
        let expected = seq.checked_sub(1).and_then(|it| events.get(it as usize));
        let found = reader.entry_at(seq).unwrap().map(|entry| entry.event);
        assert_eq!(found.as_ref(), expected);
    }
}

#[test]
fn readers_see_the_latest_cause() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder);
    let revise = |update: Update, call: &str| {
        let cause = Some(Arc::new(Cause {
            call: Some(call.into()),
            certainty: Certainty::Exact,
            ..Cause::default()
        }));
        Event {
            cause,
            ..Event::new(Time(9), Kind::CauseUpdate, Source::Sandtrail)
        }
        .with(|detail| detail.update = Some(update))
    };
    let end = Event::new(Time(2), Kind::ToolEnd, Source::Mcp).with(|detail| {
        detail.tool = Some(Tool {
            call: "a".into(),
            ..Tool::default()
        })
    });
    let of_process = Update {
        process: Some(ProcessId {
            pid: 7,
            start_ticks: 1,
        }),
        events: Vec::new(),
    };
    let of_event = Update {
        process: None,
        events: vec![2],
    };
    let events = [
        open(1, 7),
        open(1, 7),
        open(3, 7),
        open(3, 8),
        end,
        revise(of_process, "a"),
        revise(of_event, "b"),
        open(9, 7),
    ];
    writer.append(&events).unwrap();

    let opens = read_all(writer.path())
        .into_iter()
        .filter(|entry| entry.event.kind == Kind::FileOpen);
    let causes: Vec<_> = opens.map(|entry| entry.event.cause.unwrap()).collect();
    let found: Vec<_> = causes
        .iter()
        .map(|cause| (cause.call.as_deref(), cause.after_return))
        .collect();
    assert_eq!(
        found,
        [
            (Some("a"), false),
            (Some("b"), false),
            (Some("a"), true),
            (None, false),
            (None, false)
        ]
    );
}

/// A call, two opens that are assigned to it after the fact, and the call's end.
fn revised_call(number: u32) -> [Event; 6] {
    let call: Arc<str> = number.to_string().into();
    let tool = |kind| {
        let tool = Tool {
            call: call.clone(),
            ..Tool::default()
        };
        Event::new(Time(2), kind, Source::Mcp).with(|detail| detail.tool = Some(tool))
    };
    let by_process = open(3, number);
    let process = by_process.process.as_ref().map(|process| process.id);
    let second_open = u64::from(number) * 6 + 3;
    [
        tool(Kind::ToolStart),
        by_process,
        open(3, u32::MAX),
        cause_update(&call, process, Vec::new()),
        cause_update(&call, None, vec![second_open]),
        tool(Kind::ToolEnd),
    ]
}

fn caused_by(call: &str, event: Event) -> Event {
    let cause = Cause {
        call: Some(call.into()),
        ..Cause::default()
    };
    Event {
        cause: Some(Arc::new(cause)),
        ..event
    }
}

fn cause_update(call: &str, process: Option<ProcessId>, events: Vec<u64>) -> Event {
    let event = Event::new(Time(9), Kind::CauseUpdate, Source::Sandtrail);
    caused_by(
        call,
        event.with(|detail| detail.update = Some(Update { process, events })),
    )
}

#[test]
fn a_following_reader_prunes_revisions_and_loses_none() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder);
    let mut reader = TrailReader::open(writer.path()).unwrap();
    let mut followed = Vec::new();
    for first in (0..5000).step_by(100) {
        writer
            .append(&Vec::from_iter((first..first + 100).flat_map(revised_call)))
            .unwrap();
        followed.extend(reader.read_up_to(u64::MAX).unwrap().unwrap());
        assert!(reader.revisions.entry_count() < 4000);
    }
    // The first call has been pruned, and one of its processes acts again.
    writer.append(&[caused_by("0", open(3, 0))]).unwrap();
    followed.extend(reader.read_up_to(u64::MAX).unwrap().unwrap());

    reader.cursor = 0;
    let mut rewound = Vec::new();
    while let Some(entries) = reader.read_up_to(u64::MAX).unwrap() {
        rewound.extend(entries);
    }
    let mut queried = Vec::new();
    reader
        .for_each_on_paths(
            |_| true,
            &Default::default(),
            u64::MAX,
            |entry| queried.push(entry),
        )
        .unwrap();

    let expected = Vec::from_iter((0..5000).flat_map(|call| [call, call]).chain([0]));
    for entries in [followed, rewound, queried] {
        let mut calls: Vec<u32> = Vec::new();
        for entry in entries.iter().filter(|it| it.event.kind == Kind::FileOpen) {
            let cause = entry.event.cause.as_ref().unwrap();
            assert!(cause.after_return, "seq {}", entry.seq);
            calls.push(cause.call.as_ref().unwrap().parse().unwrap());
        }
        assert_eq!(calls, expected);
    }
}

/// One for each format. None is ever made again: they stand for the trails that users already have.
const FIXTURES: [[&str; 2]; format::VERSION] = [
    [
        include_str!("fixtures/format-1.sql"),
        include_str!("fixtures/format-1.jsonl"),
    ],
    [
        include_str!("fixtures/format-2.sql"),
        include_str!("fixtures/format-2.jsonl"),
    ],
    [
        include_str!("fixtures/format-3.sql"),
        include_str!("fixtures/format-3.jsonl"),
    ],
];

#[test]
fn a_trail_of_each_format_opens_whole_and_can_be_resumed() {
    for [dump, lines] in FIXTURES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("old.db");
        rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch(dump)
            .unwrap();
        let expected = serde_json::Value::from_iter(
            lines
                .lines()
                .map(|line| line.parse::<serde_json::Value>().unwrap()),
        );
        let (mut reader, mut by_query) = (TrailReader::open(&path).unwrap(), Vec::new());
        reader
            .for_each_on_paths(
                |_| true,
                &Default::default(),
                u64::MAX,
                |entry| by_query.push(entry),
            )
            .unwrap();
        assert_eq!(serde_json::to_value(by_query).unwrap(), expected);
        assert_eq!(serde_json::to_value(read_all(&path)).unwrap(), expected);

        let version = format::version_of(&reader.connection).unwrap();
        let mut writer = TrailWriter::resume(&path, &reader.header, None).unwrap();
        writer.append(&[open(1, 1)]).unwrap();
        let mut resumed = read_all(&path);
        assert_eq!(resumed.pop().unwrap().event, open(1, 1));
        assert_eq!(serde_json::to_value(resumed).unwrap(), expected);

        // A reader that was following it, perhaps of the earlier release, must miss nothing.
        assert_eq!(format::version_of(&reader.connection).unwrap(), version);
        assert_eq!(reader.last().unwrap().unwrap().event, open(1, 1));

        writer.end_segment(Time(0)).unwrap();
        assert!(writer.trim(Time::MAX, Time(0)).unwrap());
        let [gap] = &read_all(&path)[..] else {
            panic!("more than the gap is left")
        };
        let lost = gap.event.detail().gap.as_ref().unwrap().count;
        assert_eq!(lost, Some(lines.lines().count() as u64 + 1));
    }
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let writer = writer(&folder);
    let path = writer.path().to_owned();
    writer.seal().unwrap();
    rusqlite::Connection::open(&path)
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    let before = std::fs::read(&path).unwrap();
    let error = format!("{:#}", TrailReader::open(&path).err().unwrap());
    assert!(
        error.contains("format 99") && error.contains("upgrade sandtrail"),
        "{error}"
    );
    assert!(
        std::fs::read(&path).unwrap() == before && std::fs::read_dir(&folder).unwrap().count() == 1
    );
}

#[test]
fn a_pending_cause_is_awaited_until_the_sandbox_stops() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder);
    let pending = Event {
        cause: Some(Arc::new(Cause::none(Reason::Pending))),
        ..open(Time::now().0, 1)
    };
    writer.append(&[open(1, 1), pending]).unwrap();
    let mut reader = TrailReader::open(writer.path()).unwrap();
    reader.awaits_pending = true;
    assert_eq!(
        [(); 2].map(|()| reader.read_up_to(u64::MAX).unwrap().unwrap().len()),
        [1, 0]
    );

    writer
        .append(&[Event::new(
            Time::now(),
            Kind::SandboxStop,
            Source::Sandtrail,
        )])
        .unwrap();
    let rest = reader.read_up_to(u64::MAX).unwrap().unwrap();
    assert_eq!(
        rest[0].event.cause.as_ref().unwrap().reason,
        Some(Reason::Unexplained)
    );
}

proptest::proptest! {
    #![proptest_config(crate::seeded(8))]

    #[test]
    fn queries_agree_with_a_full_scan(batches in proptest::collection::vec((1..3000_i64, 0..4_u8), 1..12)) {
        let folder = tempfile::tempdir().unwrap();
        let (mut writer, mut time) = (writer(&folder), 0);
        for (len, then) in batches {
            writer.append(&Vec::from_iter((time..time + len).map(|time| open(time, time as u32 / 1000)))).unwrap();
            time += len;
            match then {
                0 => writer.end_segment(Time(0)).unwrap(),
                1 => _ = writer.trim(Time::MAX, Time(0)).unwrap(),
                _ => {}
            }
        }
        let (all, mut reader) = (read_all(writer.path()), TrailReader::open(writer.path()).unwrap());
        let mut near = Vec::new();
        reader.for_each_on_paths(|path| path == "/file-3", &Default::default(), u64::MAX, |entry| near.push(entry.seq)).unwrap();
        let is_near = |entry: &&Entry| entry.event.file.as_ref().is_none_or(|file| &*file.path == "/file-3");
        assert_eq!(near, Vec::from_iter(all.iter().filter(is_near).map(|entry| entry.seq)));

        let mut once = Vec::new();
        let repeats = reader.for_each_distinct(|entry| once.push(entry)).unwrap();
        let paths = |entries: &[Entry]| std::collections::BTreeSet::from_iter(entries.iter().map(|it| it.event.file.clone().map(|it| it.path)));
        assert!(once.len() < 100 && paths(&once) == paths(&all));
        assert_eq!(once.len() as u64 + repeats.iter().map(|(_, count)| count).sum::<u64>(), all.len() as u64);
    }
}

#[test]
fn only_a_trail_from_before_labels_gets_them_when_it_is_read() {
    for has_labels in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let header = TrailHeader {
            has_labels,
            ..TrailHeader::new("a".into(), None, Time(0))
        };
        let mut writer = TrailWriter::create(folder.path(), &header, None).unwrap();
        let script = "source s && eval 'make test' < /dev/null && pwd -P >| /tmp/claude-1-cwd";
        let argv = Some(vec!["bash".into(), "-c".into(), script.into()]);
        let mut exec = Event::new(Time(1), Kind::ProcessExec, Source::Kernel);
        exec.process = Some(Arc::new(Process {
            argv,
            ..Process::default()
        }));
        writer.append(&[exec]).unwrap();

        let process = read_all(writer.path()).remove(0).event.process.unwrap();
        let expected = if has_labels { None } else { Some("make test") };
        assert_eq!(process.command.as_deref(), expected);
    }
}

#[test]
fn a_copy_that_has_lost_a_block_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder);
    for time in 0..3 {
        writer.append(&[open(time, 1), open(time, 2)]).unwrap();
    }
    let path = writer.path().to_owned();
    writer.seal().unwrap();
    checksum::remove(&path).unwrap();
    assert!(TrailReader::open_verified(&path).is_ok());

    let connection = rusqlite::Connection::open(&path).unwrap();
    connection
        .execute_batch("DELETE FROM blocks WHERE seq = 4")
        .unwrap();
    let error = TrailReader::open_verified(&path).err().unwrap();
    assert!(error.to_string().contains("events are missing"), "{error}");
}
