//! `why`: finds the events about a path, a host or a pid, and the calls that caused them.

mod explanation;
mod query;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashSet;
use serde::Serialize;

pub use self::query::WhyQuery;
use super::call_sources::CallSources;
use super::calls;
use super::text::clip;
use super::turns::TurnTable;
use crate::changes::events_of_files;
use crate::event::{Entry, Event, Inference, Kind, Mode, Mount, ProcessId, Source};
use crate::model::programs::argv_without_wrapper;
use crate::model::{Call, CallTable, Operation, ProcessLimits, ProcessTable};
use crate::trail::TrailReader;

/// How many of the latest matching events are kept from one trail.
pub const MATCHES_MAX: usize = 10_000;
/// How much of a command line is kept.
const WORDS_MAX: usize = 32;
const WORD_WIDTH_MAX: usize = 256;

/// One process in the chain from the sandbox's first process to the one that acted.
#[derive(Clone, PartialEq, Serialize)]
pub struct Ancestor {
    id: ProcessId,
    pid: u32,
    argv: Vec<String>,
    #[serde(skip)]
    is_agent: bool,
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
    pub is_cut_short: bool,
    calls: CallTable,
    replies: Vec<Inference>,
    turns: TurnTable,
    call_sources: CallSources,
}

/// For each process, its latest program that was not a wrapper.
struct ProgramChains(ProcessTable<Option<Arc<Ancestor>>>);

impl ProgramChains {
    fn add(&mut self, event: &Event) {
        let starts_process = match event.kind {
            Kind::ProcessFork | Kind::ProcessExec => event.source == Source::Kernel,
            kind => kind == Kind::ProcessJoin,
        };
        let Some(process) = &event.process else {
            return;
        };
        if !starts_process || event.error.is_some() || !self.0.insert(process, event.time, None) {
            return;
        }
        let Some(unwrapped) = argv_without_wrapper(process) else {
            return;
        };
        // Only an agent's own child has a wrapper script to be taken off.
        let is_agents_child = || {
            self.programs(process.id)
                .next()
                .is_some_and(|it| it.is_agent)
        };
        let argv = match &process.argv {
            Some(whole) if process.command.is_some() && !is_agents_child() => whole,
            _ => &*unwrapped,
        };
        let program = Ancestor {
            id: process.id,
            pid: process.pid,
            argv: argv
                .iter()
                .take(WORDS_MAX)
                .map(|word| clip(word, WORD_WIDTH_MAX))
                .collect(),
            is_agent: process.agent.is_some(),
        };
        if let Some(row) = self.0.get_mut(process.id) {
            row.data = Some(Arc::new(program));
        }
    }

    /// The program of a process, and then those of its ancestors.
    fn programs(&self, id: ProcessId) -> impl Iterator<Item = &Arc<Ancestor>> {
        self.0.lineage(id).filter_map(|row| row.data.as_ref())
    }

    /// From the sandbox's first program to the one that performed the event.
    fn chain(&self, event: &Event) -> Vec<Arc<Ancestor>> {
        let programs = event
            .process
            .iter()
            .flat_map(|process| self.programs(process.id));
        let mut chain: Vec<_> = programs.cloned().collect();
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

fn mounts_of(reader: &mut TrailReader) -> Result<Vec<Mount>> {
    // Only the daemon records containers.
    if reader.header.identity.is_none() {
        return Ok(Vec::new());
    }
    let starts = reader.landmarks_of(&[Kind::ContainerStart])?.into_iter();
    let containers = starts.filter_map(|entry| entry.event.detail?.container);
    Ok(containers.flat_map(|container| container.mounts).collect())
}

pub fn is_change(event: &Event) -> bool {
    event.error.is_none() && Operation::of(event).changed_path().is_some()
}

impl WhyResult {
    /// Routine events and relays' connections count only if there are no others.
    pub fn find(reader: &mut TrailReader, wanted: &WhyQuery) -> Result<WhyResult> {
        let wanted = &wanted.seen_through(&mounts_of(reader)?);
        let mut chains = ProgramChains(ProcessTable::new(ProcessLimits::NONE));
        let mut replies = Vec::new();
        let mut gaps = 0;
        let mut turns = TurnTable::default();
        let mut call_sources = CallSources::default();
        let mut notable = LatestMatches::default();
        let mut changes = LatestMatches::default();
        let mut routine = LatestMatches::default();
        let is_wanted_path = |path: &str| wanted.is_path(Path::new(path));
        let mut under_other_names = HashSet::default();
        if wanted.may_be_path() && reader.has_renames()? {
            under_other_names = events_of_files(reader, |path| wanted.is_path(path))?;
        }
        reader.for_each_on_paths(
            is_wanted_path,
            &under_other_names,
            MATCHES_MAX as u64 + 1,
            |entry| {
                let event = &entry.event;
                chains.add(event);
                turns.add(event);
                call_sources.add(event);
                if event.kind == Kind::Gap {
                    gaps += 1;
                }
                if let Some(reply) = &event.detail().inference
                    && !reply.calls.is_empty()
                {
                    replies.push(reply.clone());
                }
                if wanted.matches(event) || under_other_names.contains(&entry.seq) {
                    let chain = chains.chain(event);
                    let is_relayed = event.detail().net.as_ref().is_some_and(|net| net.relayed);
                    let list = if event.routine || is_relayed {
                        &mut routine
                    } else if is_change(event) {
                        &mut changes
                    } else {
                        &mut notable
                    };
                    list.push(WhyMatch { entry, chain });
                }
            },
        )?;
        notable.dropped += changes.dropped;
        notable.matches.extend(changes.matches);
        notable
            .matches
            .make_contiguous()
            .sort_by_key(|found| found.entry.seq);
        let LatestMatches { matches, dropped } = if notable.matches.is_empty() {
            routine
        } else {
            notable
        };
        // The calls are most of what a long trail would hold in memory.
        let calls = if matches.is_empty() {
            CallTable::default()
        } else {
            calls::read(reader)?
        };
        Ok(WhyResult {
            matches,
            dropped,
            mode: reader.mode(),
            is_cut_short: reader.is_cut_short()?,
            gaps,
            calls,
            replies,
            turns,
            call_sources,
        })
    }

    pub fn json(&self, found: &WhyMatch) -> serde_json::Value {
        let call = self.call_of(&found.entry.event);
        let mut json = serde_json::json!({
            "event": found.entry,
            "chain": found.chain,
            "call": call,
        });
        if let Some(reply) = call.and_then(|call| self.requesting_reply(call)) {
            json["inference"] = serde_json::json!(reply);
        }
        if let Some(turn) = call.and_then(|call| self.turns.get(call.turn?)) {
            json["turn"] = serde_json::json!(turn);
        }
        json
    }

    fn call_of(&self, event: &Event) -> Option<&Call> {
        self.calls.get(event.cause.as_ref()?.call.as_ref()?)
    }

    /// The model reply that asked for a call. For a command in a script, that is the reply that
    /// asked for the script.
    fn requesting_reply(&self, call: &Call) -> Option<&Inference> {
        let asking = |id: &Arc<str>| self.replies.iter().rfind(|reply| reply.calls.contains(id));
        let named = || {
            self.replies
                .iter()
                .rfind(|reply| Some(&reply.id) == call.inference.as_ref())
        };
        named()
            .or_else(|| asking(&call.id))
            .or_else(|| asking(call.parent.as_ref()?))
    }
}
