//! One call is one call, whoever reports it and in whatever order.

use proptest::prelude::*;
use serde_json::json;

use super::*;

/// Two calls to one tool, as each of four sources reports them.
fn reports_by_source() -> Vec<Vec<Claim>> {
    let sources = [
        (Source::Hook, "toolu_", "mcp__notes__find", None),
        (Source::ClaudeCode, "toolu_", "mcp__notes__find", None),
        (Source::Darkshell, "request-", "find", Some(0)),
        (Source::Darkshell, "watch-", "find", Some(1)),
    ];
    let reports = |(source, prefix, name, id_scheme): (Source, &str, &str, Option<u8>)| {
        let call = |n: i64| {
            let tool = Tool {
                call: format!("{prefix}{n}").into(),
                name: name.into(),
                ..Tool::default()
            };
            let arguments = if id_scheme == Some(1) {
                None
            } else {
                Some(json!({"q": n}))
            };
            let start = Tool {
                arguments,
                ..tool.clone()
            };
            let end = Tool {
                status: Some(Status::Ok),
                ..tool
            };
            [(0, Kind::ToolStart, start), (1, Kind::ToolEnd, end)].map(|(late, kind, tool)| Claim {
                id_scheme,
                ..Claim::tool(Time((n * 10 + late) * 1_000_000_000), kind, source, tool)
            })
        };
        [call(1), call(2)].concat()
    };
    sources.into_iter().map(reports).collect()
}

fn admit_all(deduplicator: &mut Deduplicator, claims: &[Claim]) -> Vec<Event> {
    claims
        .iter()
        .filter_map(|claim| deduplicator.admit(claim.clone(), |_| {}))
        .collect()
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn calls_count_once_in_any_order_and_after_a_restart(
        turns in prop::collection::vec(0..4_usize, 0..24)
    ) {
        let mut sources: Vec<_> = reports_by_source().into_iter().map(Vec::into_iter).collect();
        let mut claims: Vec<_> = turns.iter().filter_map(|turn| sources[*turn].next()).collect();
        claims.extend(sources.into_iter().flatten());
        let stored = admit_all(&mut Deduplicator::default(), &claims);
        let count = |kind: Kind| stored.iter().filter(|event| event.kind == kind).count();
        prop_assert_eq!([Kind::ToolStart, Kind::ToolEnd, Kind::ToolSeen].map(count), [2, 2, 6]);

        let mut restarted = Deduplicator::default();
        for event in stored {
            restarted.restore(event);
        }
        prop_assert_eq!(admit_all(&mut restarted, &claims), []);
    }
}

#[test]
fn an_open_call_that_is_pushed_out_leaves_a_gap() {
    let start = |n: usize| {
        let tool = Tool {
            call: format!("c{n}").into(),
            ..Tool::default()
        };
        Claim::tool(Time(0), Kind::ToolStart, Source::Hook, tool)
    };
    let mut deduplicator = Deduplicator::default();
    admit_all(
        &mut deduplicator,
        &Vec::from_iter((0..OPEN_MAX + 3).map(start)),
    );
    let gaps = deduplicator.overflow.all_gaps(Time(0));
    assert_eq!(gaps[0].detail().gap.as_ref().unwrap().count, Some(3));
    assert_eq!(deduplicator.end_open_calls(None, Time(1)).len(), OPEN_MAX);
}

const SECOND: i64 = 1_000_000_000;

fn tool_of(event: &Event) -> &Tool {
    event.detail().tool.as_ref().unwrap()
}

fn call_claims(source: Source, id: &str, command: &str, start: i64) -> [Claim; 2] {
    let tool = Tool {
        call: id.into(),
        name: "Bash".into(),
        ..Tool::default()
    };
    let started = Tool {
        arguments: Some(json!({"command": command})),
        ..tool.clone()
    };
    let ended = Tool {
        status: Some(Status::Ok),
        ..tool
    };
    [
        Claim::tool(Time(start), Kind::ToolStart, source, started),
        Claim::tool(Time(start + SECOND / 10), Kind::ToolEnd, source, ended),
    ]
}

/// Three turns with the same words, each with a call of the same id, as one source reports them.
fn repetitive_conversation(source: Source, id: &str, delay: i64) -> Vec<Claim> {
    let mut claims = Vec::new();
    let mut assigner = CallIdAssigner::default();
    for (number, command) in (1..).zip(["ls", "ls", "pwd"]) {
        let time = number * SECOND + delay;
        claims.push(Claim::turn(Time(time), source, "again".into()));
        for mut claim in call_claims(source, id, command, time + SECOND / 10) {
            if source == Source::Proxy {
                tool_mut(&mut claim.event).unwrap().inference = Some(format!("req-{number}"));
                assert!(assigner.assign(&mut claim.event));
            }
            claim.address.session = Some("one".into());
            claims.push(claim);
        }
    }
    claims
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn turns_and_calls_with_one_id_count_once_from_any_mix_of_sources(
        sources in prop::sample::subsequence(vec![Source::ClaudeCode, Source::Proxy, Source::Hook], 1..=3),
        order in prop::collection::vec(0..3_usize, 0..32),
        id in "0|call_12345|toolu_0123456789abcdefghij",
    ) {
        let reports = sources.iter().zip(0..).map(|(source, n)| repetitive_conversation(*source, &id, n * 1000));
        let mut reports: Vec<_> = reports.map(Vec::into_iter).collect();
        let mut claims: Vec<_> = order.iter().filter_map(|n| reports.get_mut(*n)?.next()).collect();
        claims.extend(reports.into_iter().flatten());
        let mut deduplicator = Deduplicator::default();
        let stored = admit_all(&mut deduplicator, &claims);

        let turns: Vec<_> = stored.iter().filter_map(|event| event.detail().turn.as_ref()).collect();
        prop_assert_eq!(Vec::from_iter(turns.iter().map(|turn| turn.number)), [1, 2, 3]);
        prop_assert!(turns.iter().all(|turn| turn.prompt.is_none()));
        let mut table = crate::model::CallTable::default();
        stored.iter().for_each(|event| table.add(event.clone()));
        prop_assert_eq!(table.as_slice().len(), 3);
        for (call, turn) in table.as_slice().iter().zip(1..) {
            prop_assert!(call.has_id(&id));
            prop_assert_eq!((call.turn, call.status, call.sources.len()), (Some(turn), Some(Status::Ok), sources.len()));
        }

        claims.retain(|claim| claim.event.source != Source::Proxy);
        prop_assert_eq!(admit_all(&mut deduplicator, &claims), []);
        let mut restarted = Deduplicator::default();
        stored.into_iter().for_each(|event| restarted.restore(event));
        prop_assert_eq!(admit_all(&mut restarted, &claims), []);
        let later = admit_all(&mut restarted, &[Claim::turn(Time(4 * SECOND), sources[0], "again".into())]);
        prop_assert_eq!(later[0].detail().turn.as_ref().unwrap().number, 4);
    }
}

#[test]
fn a_forks_copy_of_a_call_is_no_new_call() {
    let id = "call_0123456789abcdefghij";
    let claims = [0, 900 * SECOND].map(|time| call_claims(Source::Codex, id, "ls", time));
    assert_eq!(
        admit_all(&mut Deduplicator::default(), claims.as_flattened()).len(),
        2
    );
}

#[test]
fn retries_and_the_tasks_of_subagents_are_no_turns() {
    let request = |second: i64, prompt: &str| Claim {
        turn_request: Some(crate::source::TurnRequest {
            id: second.to_string(),
            opens_conversation: true,
        }),
        ..Claim::turn(Time(second * SECOND), Source::Proxy, prompt.into())
    };
    let reply = crate::event::Inference {
        id: "2".into(),
        status: Some(Status::Ok),
        ..Default::default()
    };
    let [mut delegation, _] = call_claims(Source::Proxy, "a", "", 3 * SECOND);
    tool_mut(&mut delegation.event).unwrap().arguments = Some(json!({"prompt": "search"}));
    let claims = [
        request(1, "fix it"),
        request(2, "fix it"),
        Claim::inference(Time(3 * SECOND), Kind::InferenceEnd, Source::Proxy, reply),
        delegation,
        request(4, "search"),
        request(5, "fix it"),
    ];
    let stored = admit_all(&mut Deduplicator::default(), &claims);
    let turns = stored.iter().filter(|event| event.kind == Kind::TurnStart);
    assert_eq!(
        Vec::from_iter(turns.map(|event| event.time.0 / SECOND)),
        [1, 5]
    );
}

#[test]
fn long_text_is_cut_between_words_and_flagged() {
    let text = "words ".repeat(3000);
    let [mut call, _] = call_claims(Source::Codex, "a", "ls", SECOND);
    tool_mut(&mut call.event).unwrap().preamble = Some(text.clone());
    let mut deduplicator = Deduplicator {
        keeps_prompts: true,
        ..Deduplicator::default()
    };
    let stored = admit_all(
        &mut deduplicator,
        &[Claim::turn(Time(0), Source::Codex, text), call],
    );
    let (turn, tool) = (
        stored[0].detail().turn.as_ref().unwrap(),
        tool_of(&stored[1]),
    );
    assert_eq!(
        [&turn.prompt, &tool.preamble].map(|text| text.as_ref().unwrap().len()),
        [8189, 2045]
    );
    assert!(turn.truncated && tool.truncated);
}

#[test]
fn a_reply_counts_once_even_if_the_transcript_has_its_own_id_for_it() {
    let reply = |source: Source, id: &str, output_tokens: u64| {
        let inference = crate::event::Inference {
            id: id.into(),
            input_tokens: Some(10),
            output_tokens: Some(output_tokens),
            ..Default::default()
        };
        Claim::inference(Time(0), Kind::InferenceEnd, source, inference)
    };
    let claims = [
        reply(Source::Proxy, "req-1", 5),
        reply(Source::Proxy, "req-2", 5),
        reply(Source::Gemini, "a", 5),
        reply(Source::Gemini, "a", 5),
        reply(Source::Gemini, "b", 7),
        reply(Source::Gemini, "c", 5),
        reply(Source::Gemini, "d", 5),
    ];
    let stored = admit_all(&mut Deduplicator::default(), &claims);
    let ids: Vec<_> = stored
        .iter()
        .map(|event| event.detail().inference.as_ref().unwrap().id.as_str())
        .collect();
    assert_eq!(ids, ["req-1", "req-2", "b", "d"]);
}
