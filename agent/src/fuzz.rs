//! The fuzz target: runs one parser, and passes its events through the rest of the pipeline.

use std::sync::Arc;

use crate::agents::{Labeler, Profiles};
use crate::correlate::{Correlator, Deduplicator};
use crate::event::{Event, Kind, Source, Time, Tool};
use crate::findings::RuleEngine;
use crate::source::{self, Claim};
use crate::{trail, view};

/// From any bytes to claims.
type FuzzParser = fn(&[u8]) -> Vec<Claim>;

const PARSERS: &[(&str, FuzzParser)] = &[
    #[cfg(probes)]
    ("kernel", source::kernel::fuzz::records),
    #[cfg(probes)]
    ("dns", source::kernel::fuzz::dns),
    #[cfg(probes)]
    ("handshake", source::kernel::fuzz::handshake),
    ("json-rpc", |bytes| {
        source::ingest::parse_claims(&source::mcp::fuzz::conversation(bytes))
    }),
    #[cfg(feature = "inference")]
    ("streams", source::inference::fuzz::exchange),
    ("claude-code", |bytes| {
        source::logs::fuzz::log("claude-code", bytes)
    }),
    ("codex", |bytes| source::logs::fuzz::log("codex", bytes)),
    ("gemini", |bytes| source::logs::fuzz::log("gemini", bytes)),
    ("qwen", |bytes| source::logs::fuzz::log("qwen", bytes)),
    ("pi", |bytes| source::logs::fuzz::log("pi", bytes)),
    ("copilot", |bytes| source::logs::fuzz::log("copilot", bytes)),
    ("opencode", source::logs::fuzz::database),
    ("openhands", |bytes| {
        source::logs::fuzz::log("openhands", bytes)
    }),
    ("openshell", |bytes| {
        source::logs::fuzz::log("openshell", bytes)
    }),
    ("darkshell", |bytes| {
        source::logs::fuzz::log("darkshell", bytes)
    }),
    ("sandtrail", |bytes| {
        source::logs::fuzz::log("sandtrail", bytes)
    }),
    ("masking", |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let arguments =
            serde_json::json!({"command": text, "argv": Vec::from_iter(text.split(' '))});
        let tool = Tool {
            call: "call".into(),
            arguments: Some(arguments),
            ..Tool::default()
        };
        let claim = Claim::tool(Time(0), Kind::ToolStart, Source::Hook, tool);
        trail::omit_file_bodies(&mut claim.event.clone());
        vec![claim]
    }),
    ("ingest", |bytes| {
        source::ingest::parse_claims(bytes)
            .into_iter()
            .chain(source::hook::read(bytes))
            .collect()
    }),
];

/// Panics if it finds a fault.
pub fn parse(parser: &str, bytes: &[u8]) {
    let (_, parse) = PARSERS
        .iter()
        .find(|(name, _)| *name == parser)
        .expect("there is no such parser");
    let mut deduplicator = Deduplicator::default();
    let mut labeler = Labeler::new(Profiles::default());
    let mut correlator = Correlator::new(Profiles::default());
    let mut rules = RuleEngine::new(Arc::default());
    let check = |event: Event| {
        let event = trail::redacted(event);
        assert!(!view::describe_line(&event).contains(char::is_control));
        // What is stored must be readable.
        serde_json::from_str::<Event>(&serde_json::to_string(&event).unwrap()).unwrap();
    };
    for (claim, seq) in parse(bytes).into_iter().zip(1..) {
        let Some(mut event) = deduplicator.admit(claim, |call| correlator.learn_call(call)) else {
            continue;
        };
        labeler.label(&mut event);
        correlator.learn(&event);
        correlator.explain(seq, &mut event);
        rules.observe(seq, &event);
        check(event);
    }
    correlator
        .revise(Time::MAX)
        .into_iter()
        .chain(rules.flush(Time::MAX))
        .for_each(check);
}

/// The seeds, and each input that has ever found a fault.
#[test]
fn every_saved_input_parses() {
    let corpus = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs");
    for (parser, claims_in) in PARSERS {
        let inputs = std::fs::read_dir(corpus.join(parser))
            .unwrap()
            .flatten()
            .map(|input| std::fs::read(input.path()).unwrap());
        let claims: usize = inputs
            .inspect(|input| parse(parser, input))
            .map(|input| claims_in(&input).len())
            .sum();
        assert!(claims > 0, "the seeds of {parser} reach nothing");
    }
}
