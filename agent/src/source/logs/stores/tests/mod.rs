//! Stores, read together with their parsers. This file has what the tests of all stores share.

mod event_files;
mod opencode;

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::event::{Trust, name_of};
use crate::source::Claim;
use crate::source::logs::{LogFormat, LogReader, fuzz};

const FIELDS: [&str; 9] = [
    "turn.prompt",
    "tool.call",
    "tool.arguments.command",
    "tool.preamble",
    "tool.status",
    "inference.input_tokens",
    "inference.output_tokens",
    "inference.calls",
    "gap.reason",
];

struct StoreReader {
    store: Box<dyn Store>,
    reader: LogReader,
}

impl StoreReader {
    fn new(format: &str, path: &Path, scope: StoreScope) -> StoreReader {
        let format = LogFormat::named(format).unwrap();
        StoreReader {
            store: format
                .store
                .unwrap()
                .open(StoreFolder::holding(path), path, scope),
            reader: LogReader::new("store".into(), Some(format), Trust::Host, false, Time(0)),
        }
    }

    fn claims(&mut self, is_complete: bool) -> io::Result<Vec<Claim>> {
        loop {
            let batch = self.store.read(is_complete)?;
            let mut lines = &batch.lines[..];
            while self.reader.read_line(&mut lines, true)? {}
            if !batch.has_more {
                return Ok(self.reader.take_claims());
            }
        }
    }

    /// What is new, with each event's time in milliseconds.
    fn read(&mut self, is_complete: bool) -> Vec<String> {
        self.claims(is_complete)
            .unwrap()
            .iter()
            .map(brief)
            .collect()
    }
}

fn brief(claim: &Claim) -> String {
    let json = serde_json::to_value(&claim.event).unwrap();
    let mut words = vec![
        (claim.event.time.0 / 1_000_000).to_string(),
        name_of(&claim.event.kind),
    ];
    for field in FIELDS {
        match field.split('.').fold(&json, |value, name| &value[name]) {
            Value::Null => {}
            Value::String(text) => words.push(text.clone()),
            other => words.push(other.to_string()),
        }
    }
    words.join(" ")
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_stores_cause_no_panic(changes in prop::collection::vec(any::<(usize, u8)>(), 1..12)) {
        let damage = |seed: &[u8]| {
            let mut bytes = seed.to_vec();
            for (at, byte) in &changes {
                bytes[at % seed.len()] = *byte;
            }
            bytes
        };
        let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs");
        fuzz::database(&damage(&fs::read(inputs.join("opencode/seed")).unwrap()));
        fuzz::log("openhands", &damage(&fs::read(inputs.join("openhands/seed")).unwrap()));
    }
}
