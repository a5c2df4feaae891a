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
