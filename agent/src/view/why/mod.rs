//! From a path, a host or a pid back to the calls that touched it.

mod explanation;
mod query;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;

pub use self::query::Wanted;
use super::calls::{self, CallDetails};
use super::text::clip;
use crate::correlate::profiles;
use crate::event::{Entry, Event, Inference, Kind, Mode, ProcessId, Source};
use crate::trail::Reader;

/// How many of the latest matching events are kept from one trail.
pub const MATCHES_MAX: usize = 10_000;
/// How much of a command line is kept, and how many ancestors are shown.
const WORDS_MAX: usize = 32;
const WORD_WIDTH_MAX: usize = 256;
const CHAIN_MAX: usize = 64;

/// One process on the way from the sandbox's first to the one that acted.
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

/// What one trail has to say.
pub struct Answer {
    pub matches: VecDeque<WhyMatch>,
    /// At least this many earlier ones are left out.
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

impl Answer {
    /// Routine events count only if there are no others.
    pub fn find(reader: &mut Reader, wanted: &Wanted) -> Result<Answer> {
        let (mut family, mut replies, mut gaps) = (Family::default(), Vec::new(), 0);
        let mut found: [(VecDeque<WhyMatch>, u64); 2] = Default::default();
        reader.for_each_near(
            |path| wanted.is_path(Path::new(path)),
            MATCHES_MAX as u64 + 1,
            |entry| {
                let event = &entry.event;
                family.learn(event);
                gaps += u64::from(event.kind == Kind::Gap);
                replies.extend(
                    event
                        .detail()
                        .inference
                        .iter()
                        .filter(|reply| !reply.calls.is_empty())
                        .cloned(),
                );
                if wanted.matches(event) {
                    let (matches, dropped) = &mut found[usize::from(event.routine)];
                    *dropped +=
                        u64::from(matches.len() >= MATCHES_MAX && matches.pop_front().is_some());
                    matches.push_back(WhyMatch {
                        chain: family.chain(event.process.as_ref().map(|it| it.id)),
                        entry,
                    });
                }
            },
        )?;
        let (matches, dropped) = found
            .into_iter()
            .find(|(matches, _)| !matches.is_empty())
            .unwrap_or_default();
        let calls = calls::list(reader)?
            .into_iter()
            .map(|call| (call.call.clone(), call))
            .collect();
        Ok(Answer {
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
        let mut json = serde_json::json!({"event": found.entry, "chain": found.chain, "call": call.map(CallDetails::json_without_effects)});
        if let Some(reply) = call.and_then(|call| self.requesting_reply(call)) {
            json["inference"] = serde_json::json!(reply);
        }
        json
    }

    fn call_of(&self, event: &Event) -> Option<&CallDetails> {
        self.calls.get(event.cause.as_ref()?.call.as_ref()?)
    }

    /// The model never sees the commands of a script, so theirs is the script's.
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
