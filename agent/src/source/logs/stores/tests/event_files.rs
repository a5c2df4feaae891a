//! OpenHands' folders of event files.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use super::*;

/// Writes an event of `second` seconds after 1970, in a zone that is 5:30 ahead.
fn put_event(folder: &Path, number: u32, second: u64, mut event: Value) -> PathBuf {
    let local = jiff::Timestamp::from_second(second as i64 + 19_800).unwrap();
    event["timestamp"] = format!("{local:.6}").trim_end_matches('Z').into();
    fs::create_dir_all(folder).unwrap();
    let path = folder.join(format!("event-{number:05}-0123abcd.json"));
    fs::write(&path, format!("\u{feff}{event:#}").replace('\n', "\r\n")).unwrap();
    set_written(&path, second);
    path
}

fn set_written(path: &Path, second: u64) {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
    File::open(path).unwrap().set_modified(time).unwrap();
}

fn message(source: &str, words: &str) -> Value {
    json!({"kind": "MessageEvent", "source": source, "llm_message": {"content": [{"text": words}]}})
}

fn action(id: &str, tool: &str, arguments: Value) -> Value {
    json!({
        "kind": "ActionEvent", "source": "agent", "tool_name": tool, "tool_call_id": id,
        "tool_call": {"arguments": arguments.to_string()}, "llm_response_id": "r1",
        "thought": [{"text": "Looking."}],
    })
}

#[test]
fn a_conversation_is_read_in_the_zone_that_its_files_reveal() {
    let folder = tempfile::tempdir().unwrap();
    let events = folder.path().join("events");
    put_event(&events, 0, 1, message("user", "List"));
    put_event(
        &events,
        1,
        2,
        action("a", "terminal", json!({"command": "ls"})),
    );
    let mut reader = StoreReader::new("openhands", &events, StoreScope::default());
    assert_eq!(
        reader.read(false),
        ["1000 turn.start List", "2000 tool.start a ls Looking."]
    );

    let usage = json!({"response_id": "r1", "prompt_tokens": 7, "completion_tokens": 3});
    let state = json!({"stats": {"usage_to_metrics": {"default": {"token_usages": [usage]}}}});
    fs::write(folder.path().join("base_state.json"), state.to_string()).unwrap();
    let result =
        json!({"kind": "ObservationEvent", "tool_call_id": "a", "observation": {"exit_code": 1}});
    // It was written late, by just the difference between two zones.
    set_written(&put_event(&events, 2, 3, result), 903);
    put_event(&events, 3, 904, message("environment", "Not typed"));
    put_event(
        &events,
        4,
        905,
        json!({"kind": "UserRejectObservation", "tool_call_id": "b"}),
    );
    let expected = [
        r#"2000 inference.end 7 3 ["a"]"#,
        "3000 tool.end a error",
        "905000 tool.end b denied",
    ];
    assert_eq!(reader.read(false), expected);
}

#[test]
fn a_zone_that_cannot_be_known_leaves_a_gap() {
    let folder = tempfile::tempdir().unwrap();
    let events = folder.path().join("events");
    set_written(&put_event(&events, 0, 1, message("user", "One")), 500);
    set_written(&put_event(&events, 1, 500, message("user", "Two")), 500);
    let expected = [
        "19801000 gap bad_line",
        "19801000 turn.start One",
        "20300000 turn.start Two",
    ];
    assert_eq!(
        StoreReader::new("openhands", &events, StoreScope::default()).read(true),
        expected
    );
}

#[test]
fn a_half_written_event_is_waited_for_until_a_later_one_comes() {
    let folder = tempfile::tempdir().unwrap();
    let events = folder.path().join("events");
    let mut reader = StoreReader::new("openhands", &events, StoreScope::default());
    let put_half =
        |number| fs::write(put_event(&events, number, 1, json!({})), "{\"id\":").unwrap();
    put_half(0);
    assert!(reader.read(false).is_empty());
    put_event(&events, 0, 1, message("user", "One"));
    put_half(1);
    assert_eq!(reader.read(false), ["1000 turn.start One"]);
    put_event(&events, 2, 2, message("user", "Two"));
    assert_eq!(
        reader.read(false),
        ["1000 gap bad_line", "2000 turn.start Two"]
    );
}

#[test]
fn a_subagents_conversation_is_linked_by_its_task() {
    let folder = tempfile::tempdir().unwrap();
    let (outer, inner) = (
        folder.path().join("events"),
        folder.path().join("subagents/1/events"),
    );
    put_event(
        &outer,
        0,
        1,
        action("a", "task", json!({"prompt": "Count"})),
    );
    put_event(&inner, 0, 2, message("user", "Count"));
    put_event(&inner, 1, 3, action("b", "terminal", json!({})));
    let claims = |path: &Path| {
        StoreReader::new("openhands", path, StoreScope::default())
            .claims(true)
            .unwrap()
    };
    let (outer, inner) = (claims(&outer), claims(&inner));
    assert!(inner.len() == 1 && outer[0].starts_subagent.is_some());
    assert_eq!(outer[0].starts_subagent, inner[0].made_by_subagent[1]);
}
