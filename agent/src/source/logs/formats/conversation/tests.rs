//! Tests of what holds for all four formats.

use proptest::prelude::*;
use serde_json::Value;

use super::super::testing::read;
use super::super::{FORMATS, LogFormat, copilot, gemini, pi, qwen};
use super::*;
use crate::agents::Profiles;
use crate::event::Trust;
use crate::source::logs::locations::format_of;

const LOGS: [(&str, &str); 4] = [
    ("gemini", gemini::tests::LOG),
    ("qwen", qwen::tests::LOG),
    ("pi", pi::tests::LOG),
    ("copilot", copilot::tests::LOG),
];

/// Shortens each time in the first ten seconds of 2026 to its second.
pub fn seconds(events: Vec<String>) -> Vec<String> {
    let time = regex::Regex::new(r"2026-01-01T00:00:0(\d)\S*").unwrap();
    let shorten = |event: &String| time.replace(event, "$1").into_owned();
    events.iter().map(shorten).collect()
}

fn lines(log: &str) -> impl Iterator<Item = &str> {
    log.lines().map(str::trim).filter(|line| !line.is_empty())
}

/// The claims of a log, and its parser's state after each line.
fn claims_and_states(format: &str, log: &str) -> (Vec<Claim>, String) {
    let mut parser = (LogFormat::named(format).unwrap().parser)(Value::Null);
    let mut out = ParseOutput::new(Trust::Sandbox, false, Time(0));
    let mut states = String::new();
    for line in lines(log) {
        parser.parse(line, &mut out);
        states += &parser.saved_state().to_string();
    }
    parser.flush(true, &mut out);
    (out.claims, states)
}

#[test]
fn no_line_is_taken_for_another_format() {
    let detect = |line| {
        FORMATS
            .iter()
            .find(|it| (it.recognises)(line))
            .map(|it| it.name)
    };
    for (format, log) in LOGS {
        assert_eq!(lines(log).next().and_then(detect), Some(format));
        assert!(lines(log).filter_map(detect).all(|found| found == format));
    }
    let claude = r#"{"uuid":"1","sessionId":"s","type":"user","message":{"content":"Hi"}}"#;
    assert_eq!(detect(claude), Some("claude-code"));
}

#[test]
fn each_transcript_is_known_by_its_path() {
    let cases = [
        (
            "/h/.gemini/tmp/app/chats/session-2026-01-02T03-04-0123.jsonl",
            "gemini",
        ),
        ("/h/.gemini/tmp/app/chats/ID/ID.jsonl", "gemini"),
        ("/h/.qwen/projects/-w/chats/ID.jsonl", "qwen"),
        ("/tmp/q/projects/-w/subagents/ID/agent-a.jsonl", "qwen"),
        (
            "/h/.pi/agent/sessions/--w--/2026-01-02T03-04-05-678Z_ID.jsonl",
            "pi",
        ),
        ("/h/.copilot/session-state/ID/events.jsonl", "copilot"),
        (
            "/h/.claude/projects/-w/ID/subagents/agent-a.jsonl",
            "claude-code",
        ),
        ("/h/.qwen/usage_record.jsonl", ""),
        ("/h/app/events.jsonl", ""),
    ];
    for (path, format) in cases {
        let path = path.replace("ID", "01234567-89ab-cdef-0123-456789abcdef");
        let found = format_of(&path, Profiles::built_in());
        assert_eq!(found.map_or("", |it| it.name), format, "{path}");
    }
}

#[test]
fn claims_name_their_session_and_checkpoints_hold_no_text() {
    for (format, log) in LOGS {
        let (claims, states) = claims_and_states(format, log);
        assert!(
            claims
                .iter()
                .all(|it| it.address.session.as_deref() == Some("s1"))
        );
        assert!(
            ["Fix it", "Testing", "make"]
                .iter()
                .all(|text| !states.contains(text))
        );
    }
}

#[test]
fn a_subagents_call_names_the_call_that_gave_its_task() {
    let cases = [
        (
            "gemini",
            r#"{"id":"m","type":"gemini","toolCalls":[{"id":"a","name":"invoke_agent","args":{"prompt":"Look."}}]}"#,
            r#"{"sessionId":"h","projectHash":"ab","kind":"subagent"}
               {"id":"u","type":"user","content":[{"text":"Look."}]}
               {"id":"n","type":"gemini","toolCalls":[{"id":"b","name":"sh"}]}"#,
        ),
        (
            "qwen",
            r#"{"type":"assistant","message":{"parts":[{"functionCall":{"id":"a","name":"agent","args":{"prompt":"Look."}}}]}}"#,
            r#"{"agentId":"h","type":"user","message":{"parts":[{"text":"Look."}]}}
               {"agentId":"h","type":"assistant","message":{"parts":[{"functionCall":{"id":"b","name":"sh"}}]}}"#,
        ),
    ];
    for (format, parent, subagent) in cases {
        let task = claims_and_states(format, parent).0[0].starts_subagent;
        let (claims, _) = claims_and_states(format, subagent);
        assert!(task.is_some() && claims[0].made_by_subagent.contains(&task));
    }
}

#[test]
fn an_incomplete_call_and_an_unknown_record_are_reported() {
    let cases = [
        (
            "gemini",
            r#"{"id":"m","type":"gemini","toolCalls":[{"name":"sh"}]}"#,
        ),
        (
            "qwen",
            r#"{"type":"assistant","message":{"parts":[{"functionCall":{"name":"sh"}}]}}"#,
        ),
        (
            "pi",
            r#"{"type":"message","message":{"role":"toolResult"}}"#,
        ),
        (
            "copilot",
            r#"{"type":"tool.execution_start","data":{"toolCallId":"a","toolName":""}}"#,
        ),
    ];
    for (format, line) in cases {
        assert_eq!(read(format, line, &[]), [format!("{INCOMPLETE_CALL:?}")]);
        assert_eq!(
            read(format, r#"{"type":"tool.x"}"#, &[]),
            [r#"Unknown("tool.x")"#]
        );
    }
}

#[test]
fn an_id_that_the_agent_made_up_is_private() {
    for (id, scheme) in [("synth_s_1767225600000_0", Some(0)), ("call_7_0", None)] {
        let call = Tool {
            call: id.into(),
            ..Tool::default()
        };
        assert_eq!(start_claim(Time(0), Source::Gemini, call).id_scheme, scheme);
    }
}

#[test]
fn a_count_may_have_a_point_or_quotes() {
    let count =
        regex::Regex::new(r#"("(?:input|output|total|cache|cand|thou)\w*"):(\d+)"#).unwrap();
    let fields = ["inference.input_tokens", "inference.output_tokens"];
    for (format, log) in LOGS {
        for spelling in ["$1:$2.0", r#"$1:"$2""#] {
            let respelled = count.replace_all(log, spelling);
            assert_eq!(
                read(format, &respelled, &fields),
                read(format, log, &fields)
            );
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_restart_changes_nothing_however_the_lines_are_mixed(
        (format, log) in prop::sample::select(&LOGS[..]),
        picks in prop::collection::vec((any::<prop::sample::Index>(), 0..400_usize), 0..20),
    ) {
        let records: Vec<&str> = lines(log).collect();
        // A changed letter renames a member, or alters an id or a time.
        let damage = |(pick, at): &(prop::sample::Index, usize)| {
            let change = |(position, c): (usize, char)| {
                if position == *at && c.is_alphanumeric() { 'x' } else { c }
            };
            pick.get(&records).chars().enumerate().map(change).collect::<String>()
        };
        let log = picks.iter().map(damage).collect::<Vec<_>>().join("\n");
        let (claims, _) = claims_and_states(format, &log);
        let restarted = read(format, &log, &["time"]);
        let events = restarted.iter().take_while(|it| it.starts_with(char::is_lowercase));
        let brief = |claim: &Claim| {
            format!("{} {}", crate::event::name_of(&claim.event.kind), claim.event.time)
        };
        prop_assert!(events.cloned().eq(claims.iter().map(brief)));
    }
}
