//! `why`: finds the events about a path, a host or a pid, and the calls that caused them.

mod explanation;
mod query;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;

pub use self::query::WhyQuery;
use super::calls::{self, CallDetails};
use super::text::clip;
use crate::correlate::profiles;
use crate::event::{Entry, Event, Inference, Kind, Mode, ProcessId, Source};
use crate::trail::TrailReader;

/// How many of the latest matching events are kept from one trail.
pub const MATCHES_MAX: usize = 10_000;
/// How much of a command line is kept, and how many ancestors are shown.
const WORDS_MAX: usize = 32;
const WORD_WIDTH_MAX: usize = 256;
const CHAIN_MAX: usize = 64;

/// One process in the chain from the sandbox's first process to the one that acted.
#[derive(Clone, PartialEq, Serialize)]
pub struct Ancestor {
    id: ProcessId,
    pid: u32,
    argv: Vec<String>,
}

pub struct WhyMatch {
    pub entry: Entry,
    pub chain: Vec<Arc<Ancestor>>,
}

/// The matching events of one trail.
pub struct WhyResult {
    pub matches: VecDeque<WhyMatch>,
    /// At least this many earlier matches were left out.
    pub dropped: u64,
    pub mode: Option<Mode>,
    pub gaps: u64,
    calls: HashMap<Arc<str>, CallDetails>,
    replies: Vec<Inference>,
}

/// Each process's parent, and its latest program that was no wrapper.
#[derive(Default)]
struct Family(HashMap<ProcessId, (Option<ProcessId>, Option<Arc<Ancestor>>)>);

impl Family {
    fn learn(&mut self, event: &Event) {
        let Some(process) = event
            .process
            .as_ref()
            .filter(|_| event.source == Source::Kernel || event.kind == Kind::ProcessJoin)
        else {
            return;
        };
        if matches!(
            event.kind,
            Kind::ProcessFork | Kind::ProcessJoin | Kind::ProcessExec
        ) && event.error.is_none()
        {
            self.0.entry(process.id).or_insert((process.parent, None));
            if let Some(argv) = process.argv.as_deref().and_then(profiles::without_wrapper) {
                // Only an agent's own child has a wrapper to be taken off.
                let is_agents = || {
                    self.chain(Some(process.id))
                        .last()
                        .is_some_and(|link| profiles::Profile::of(&link.argv).is_some())
                };
                let argv = process
                    .argv
                    .as_ref()
                    .filter(|whole| **whole != argv && !is_agents())
                    .unwrap_or(&argv);
                let argv = argv
                    .iter()
                    .take(WORDS_MAX)
                    .map(|word| clip(word, WORD_WIDTH_MAX))
                    .collect();
                self.0.entry(process.id).or_default().1 = Some(Arc::new(Ancestor {
                    id: process.id,
                    pid: process.pid,
                    argv,
                }));
            }
        }
    }

    fn chain(&self, id: Option<ProcessId>) -> Vec<Arc<Ancestor>> {
        let line = std::iter::successors(id.and_then(|id| self.0.get(&id)), |(parent, _)| {
            self.0.get(parent.as_ref()?)
        });
        let mut chain: Vec<_> = line
            .take(CHAIN_MAX)
            .filter_map(|(_, link)| link.clone())
            .collect();
        chain.reverse();
        chain
    }
}

/// The latest matches, up to [`MATCHES_MAX`].
#[derive(Default)]
struct LatestMatches {
    matches: VecDeque<WhyMatch>,
    dropped: u64,
}

impl LatestMatches {
    fn push(&mut self, found: WhyMatch) {
        if self.matches.len() >= MATCHES_MAX {
            self.matches.pop_front();
            self.dropped += 1;
        }
        self.matches.push_back(found);
    }
}

impl WhyResult {
    /// Routine events count only if there are no others.
    pub fn find(reader: &mut TrailReader, wanted: &WhyQuery) -> Result<WhyResult> {
        let mut family = Family::default();
        let mut replies = Vec::new();
        let mut gaps = 0;
        let mut notable = LatestMatches::default();
        let mut routine = LatestMatches::default();
        let is_wanted_path = |path: &str| wanted.is_path(Path::new(path));
        reader.for_each_on_paths(is_wanted_path, MATCHES_MAX as u64 + 1, |entry| {
            let event = &entry.event;
            family.learn(event);
            if event.kind == Kind::Gap {
                gaps += 1;
            }
            if let Some(reply) = &event.detail().inference
                && !reply.calls.is_empty()
            {
                replies.push(reply.clone());
            }
            if wanted.matches(event) {
                let chain = family.chain(event.process.as_ref().map(|process| process.id));
                let list = if event.routine {
                    &mut routine
                } else {
                    &mut notable
                };
                list.push(WhyMatch { entry, chain });
            }
        })?;
        let LatestMatches { matches, dropped } = if notable.matches.is_empty() {
            routine
        } else {
            notable
        };
        let calls = calls::by_id(reader)?;
        Ok(WhyResult {
            matches,
            dropped,
            mode: reader.mode(),
            gaps,
            calls,
            replies,
        })
    }

    pub fn json(&self, found: &WhyMatch) -> serde_json::Value {
        let call = self.call_of(&found.entry.event);
        let mut json = serde_json::json!({
            "event": found.entry,
            "chain": found.chain,
            "call": call.map(CallDetails::json_without_effects),
        });
        if let Some(reply) = call.and_then(|call| self.requesting_reply(call)) {
            json["inference"] = serde_json::json!(reply);
        }
        json
    }

    fn call_of(&self, event: &Event) -> Option<&CallDetails> {
        self.calls.get(event.cause.as_ref()?.call.as_ref()?)
    }

    /// The model reply that asked for a call. For a command in a script, that is the reply that
    /// asked for the script.
    fn requesting_reply(&self, call: &CallDetails) -> Option<&Inference> {
        let asking = |id: &Arc<str>| self.replies.iter().rfind(|reply| reply.calls.contains(id));
        let named = || {
            self.replies
                .iter()
                .rfind(|reply| Some(&reply.id) == call.inference.as_ref())
        };
        named()
            .or_else(|| asking(&call.call))
            .or_else(|| asking(call.parent.as_ref()?))
    }
}
