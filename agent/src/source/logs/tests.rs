//! Tests of reading logs, and of following them through rotations.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::formats::FORMATS;
use super::reader::LINE_MAX;
use super::tailer::{self, TailTask};
use super::*;
use crate::event::{Time, Trust};
use crate::source::Claim;
use crate::waker::Waker;

fn line(number: usize) -> String {
    format!("2026-01-01T00:00:{number:02}Z OCSF EVENT [INFO] {number}\n")
}

fn summarise(claim: &Claim) -> String {
    match (&claim.event.detail().gap, &claim.event.detail().log) {
        (Some(gap), _) => format!("gap@{}", gap.offset.unwrap_or_default()),
        (_, Some(log)) => log.message.clone().unwrap_or_default(),
        _ => claim.event.kind.name().into(),
    }
}

fn read_whole(bytes: &[u8], buffer: usize) -> Vec<String> {
    let mut text = BufReader::with_capacity(buffer, content::text(bytes).unwrap());
    let mut reader = LogReader::new("log".into(), None, Trust::Host, false, Time(0));
    while reader.read_line(&mut text, true).unwrap() {}
    reader.take_claims().iter().map(summarise).collect()
}

#[test]
fn encodings_banners_and_compression_do_not_change_the_records() {
    let clean = line(1) + &line(2);
    let wide: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&wide).unwrap();
    let variants = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")).into_bytes(),
        format!("Exported on Monday\n====\n{}", clean.trim_end()).into_bytes(),
        format!("{clean}{{\"class_uid\":40").into_bytes(),
        zstd::encode_all(clean.as_bytes(), 1).unwrap(),
        gzip.finish().unwrap(),
        wide,
    ];
    for variant in variants {
        assert_eq!(
            read_whole(&variant, 7),
            ["1", "2"],
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

#[test]
fn a_line_that_cannot_be_read_is_a_gap_at_its_offset() {
    let parts = [
        line(1).into_bytes(),
        b"{broken\n".into(),
        [vec![b'x'; LINE_MAX + 9], b"\n".into()].concat(),
        b"caf\xe9\n".into(),
    ];
    let offset = |part: usize| format!("gap@{}", parts[..part].concat().len());
    let found = read_whole(&[parts.concat(), line(2).into()].concat(), 4096);
    assert_eq!(
        found,
        ["1".into(), offset(1), offset(2), offset(3), "2".into()]
    );
}

/// A folder of logs, and a tailer that can be stopped and started again.
struct Fixture {
    folder: tempfile::TempDir,
    glob: &'static str,
    feed: Option<SourceFeed>,
    checkpoints: Vec<Checkpoint>,
    seen: Vec<String>,
    written: usize,
    leaves_no_copy: bool,
}

impl Fixture {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write_to(&mut self, mut file: &File) {
        self.written += 1;
        file.write_all(line(self.written).as_bytes()).unwrap();
    }

    fn write(&mut self, name: &str) {
        self.write_to(
            &File::options()
                .create(true)
                .append(true)
                .open(self.path(name))
                .unwrap(),
        );
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn start(&mut self) {
        let specs = vec![
            format!("openshell:{}", self.path(self.glob).display())
                .parse()
                .unwrap(),
        ];
        let task = TailTask {
            specs,
            checkpoints: self.checkpoints.clone(),
            ..TailTask::default()
        };
        self.feed = Some(tailer::start(task, Waker::new().unwrap().handle));
    }

    fn take_until(&mut self, is_done: impl Fn(&Fixture) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "only {:?} came", self.seen);
            let Some(ClaimBatch { claims, checkpoint }) = self.feed.as_mut().unwrap().try_recv()
            else {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            };
            self.seen.extend(claims.iter().map(summarise));
            self.checkpoints
                .retain(|earlier| Some(&earlier.key) != checkpoint.as_ref().map(|new| &new.key));
            self.checkpoints.extend(checkpoint);
        }
    }
}

/// Every line must come once, whether the tailer is running during the rotation or is started after
/// it.
#[track_caller]
fn check(globs: &[&'static str], rotate: fn(&mut Fixture)) {
    for (glob, is_running) in globs
        .iter()
        .flat_map(|glob| [(*glob, true), (*glob, false)])
    {
        let folder = tempfile::tempdir().unwrap();
        let mut fixture = Fixture {
            folder,
            glob,
            feed: None,
            checkpoints: Vec::new(),
            seen: Vec::new(),
            written: 0,
            leaves_no_copy: false,
        };
        fixture.write("a.log");
        fixture.start();
        fixture.take_until(|fixture| fixture.seen.len() == 1);
        if !is_running {
            fixture.feed = None;
        }
        rotate(&mut fixture);
        if !is_running {
            fixture.start();
        }
        fixture.feed.as_mut().unwrap().finish();
        fixture.take_until(|fixture| fixture.feed.as_ref().unwrap().has_ended);
        let has_gap = fixture
            .seen
            .extract_if(.., |seen| seen.starts_with("gap"))
            .count()
            > 0;
        assert_eq!(has_gap, fixture.leaves_no_copy);
        fixture.seen.sort();
        let expected: Vec<_> = (1..=fixture.written)
            .map(|number| number.to_string())
            .collect();
        assert_eq!(fixture.seen, expected, "{glob}, running: {is_running}");
    }
}

const NARROW_AND_WIDE: &[&str] = &["a.log", "*"];

#[test]
fn rotation_by_renaming() {
    check(NARROW_AND_WIDE, |fixture| {
        let writer = File::options()
            .append(true)
            .open(fixture.path("a.log"))
            .unwrap();
        fixture.rename("a.log", "a.log.1");
        fixture.write("a.log");
        fixture.write_to(&writer);
    });
}

#[test]
fn rotation_by_copying_and_emptying() {
    check(NARROW_AND_WIDE, |fixture| {
        let mut writer = File::options()
            .write(true)
            .open(fixture.path("a.log"))
            .unwrap();
        std::io::Seek::seek(&mut writer, std::io::SeekFrom::End(0)).unwrap();
        fixture.write_to(&writer);
        fs::copy(fixture.path("a.log"), fixture.path("a.log.1")).unwrap();
        writer.set_len(0).unwrap();
        // This writer keeps its place, and so leaves a hole.
        fixture.write_to(&writer);
        fixture.write("a.log");
    });
}

#[test]
fn rotation_by_emptying_and_growing_past_the_old_end() {
    check(&["a.log"], |fixture| {
        File::create(fixture.path("a.log")).unwrap();
        fixture.leaves_no_copy = true;
        for _ in 0..3 {
            fixture.write("a.log");
        }
    });
}

#[test]
fn rotation_by_compressing() {
    check(NARROW_AND_WIDE, |fixture| {
        fixture.write("a.log");
        fs::write(
            fixture.path("a.log.zst"),
            zstd::encode_all(File::open(fixture.path("a.log")).unwrap(), 1).unwrap(),
        )
        .unwrap();
        fs::remove_file(fixture.path("a.log")).unwrap();
        fixture.write("a.log");
    });
}

#[test]
fn rotation_by_compressing_slowly() {
    check(NARROW_AND_WIDE, |fixture| {
        let pause = || std::thread::sleep(Duration::from_millis(120));
        fixture.write("a.log");
        let copy = File::create(fixture.path("a.log.zst")).unwrap();
        pause();
        zstd::stream::copy_encode(File::open(fixture.path("a.log")).unwrap(), copy, 1).unwrap();
        pause();
        fs::remove_file(fixture.path("a.log")).unwrap();
        fixture.write("a.log");
    });
}

#[test]
fn rotation_by_replacing_with_a_longer_copy() {
    check(&["a.log"], |fixture| {
        fs::copy(fixture.path("a.log"), fixture.path("new")).unwrap();
        fixture.write("new");
        fixture.rename("new", "a.log");
    });
}

#[test]
fn rotation_by_moving_a_link() {
    check(&["a.log"], |fixture| {
        fixture.write("a.log");
        fixture.rename("a.log", "a.monday");
        fixture.write("tuesday");
        std::os::unix::fs::symlink("tuesday", fixture.path("a.log")).unwrap();
    });
}

#[test]
fn files_that_appear_later_and_a_line_written_in_halves() {
    check(&["**/*.log"], |fixture| {
        fs::create_dir(fixture.path("deep")).unwrap();
        fixture.write("deep/b.log");
        fixture.written += 1;
        let (line, mut file) = (
            line(fixture.written),
            File::options()
                .append(true)
                .open(fixture.path("a.log"))
                .unwrap(),
        );
        for half in [&line[..line.len() - 2], &line[line.len() - 2..]] {
            file.write_all(half.as_bytes()).unwrap();
            std::thread::sleep(Duration::from_millis(120));
        }
    });
}

/// One record of each sort, to be damaged.
const RECORDS: &[&str] = &[
    r#"{"type":"assistant","sessionId":"s","agentId":"a","timestamp":"2026-01-01T00:00:00Z","message":{"id":"m","content":[{"type":"tool_use","id":"t","name":"Agent","input":{"prompt":"é"}}],"usage":{"input_tokens":18446744073709551615,"cache_read_input_tokens":9}}}"#,
    r#"{"type":"response_item","payload":{"type":"function_call_output","call_id":"c","output":"Exit code: 1\nOutput:é"}}"#,
    r#"{"request_id":"r","server_name":"s","tool_name":"t","arguments":"{\"é\":1}","duration_ms":1e300,"timestamp":"9999-01-01T00:00:00Z"}"#,
    r#"2026-01-01T00:00:00Z WARN x: MCP tool call failed tool=é error_message=Some("a \" b") duration_ms=1"#,
    r"[1e99] [sandbox] [OCSF ] [ocsf] HTTP:GET [MED] DENIED /bin/é(1) -> GET http://u@[::1]:80/é [policy:p engine:e] [reason:é] [msg:m]",
    r"OCSF CONFIG:PUBLISHED [INFO] Policy DNS mapped é.example resolved=1.1.1.1 synthetic=198.18.0.1",
    r#"{"v":1,"seq":1,"sandbox":{"id":"i","name":"é"},"time":"2026-01-01T00:00:00Z","type":"tool.start","source":"hook","tool":{"call":"c","name":"n","trust":"host"}}"#,
];

proptest! {
    #![proptest_config(crate::seeded(600))]

    #[test]
    fn a_damaged_line_does_not_affect_the_next(record in prop::sample::select(RECORDS), at: usize, cut in 0..12_usize, put in "[\\]\\[{}\":() é\\\\-]{0,3}", buffer in 1..64_usize) {
        let mut chars: Vec<char> = record.chars().collect();
        let at = at % chars.len();
        chars.splice(at..chars.len().min(at + cut), put.chars());
        let log = format!("{}\n{record}\n", String::from_iter(chars));
        for format in FORMATS {
            let mut reader = LogReader::new("log".into(), Some(*format), Trust::Host, true, Time(0));
            let mut text = BufReader::with_capacity(buffer, log.as_bytes());
            while reader.read_line(&mut text, false).unwrap() {}
            prop_assert_eq!((reader.progress.offset, reader.progress.counts.lines), (log.len() as u64, 2));
            prop_assert!(!(format.recognises)(record) || reader.progress.counts.records > 0);
        }
    }
}

#[test]
fn rotation_twice_between_two_polls() {
    check(NARROW_AND_WIDE, |fixture| {
        for older in ["a.log.2", "a.log.1"] {
            fixture.write("a.log");
            fixture.rename("a.log", older);
            // Files are dated by the kernel's tick.
            std::thread::sleep(Duration::from_millis(12));
        }
        fixture.write("a.log");
    });
}

#[test]
fn a_verdict_that_is_cut_short_is_left_for_later() {
    let cut = line(1) + "OCSF NET:OPEN [INFO] ALLOWED /bin/git(7) -> code.example";
    assert_eq!(read_whole(cut.as_bytes(), 64), ["1"]);
    assert_eq!(
        read_whole((cut + ".evil:443 [policy:p]").as_bytes(), 64).len(),
        2
    );
}

#[test]
fn json_with_too_many_values_is_kept_as_text() {
    use crate::source::json::{LazyObject, value_or_text};
    let crowd = format!("[{}0]", r#"{"a":0},"#.repeat(100_000));
    assert!(value_or_text(&crowd).is_string() && value_or_text(&format!("[{crowd:?}]")).is_array());
    assert!(
        LazyObject::parse(&format!(r#"{{"x":{crowd}}}"#))
            .unwrap()
            .objects("x")
            .len()
            < 10_000
    );
}

#[test]
fn only_a_command_that_starts_an_agent_has_a_transcript() {
    let is_an_agents = |command: &str| {
        let argv: Vec<_> = shlex::split(command)
            .unwrap()
            .into_iter()
            .map(Into::into)
            .collect();
        TranscriptSearch::for_command(&argv, Some("/home".into()), &Default::default()).is_some()
    };
    let agents = [
        "claude",
        "env -i HOME=/h /opt/codex exec",
        "npx -y @openai/codex@1",
        "timeout 5 claude",
        "sh -c 'cd x && claude'",
    ];
    assert!(agents.into_iter().all(is_an_agents));
    assert!(
        !["sh -c 'echo claude'", "make codex", "grep -r claude ."]
            .into_iter()
            .any(is_an_agents)
    );
}
