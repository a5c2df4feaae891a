//! One call is one call, however many sources see it and however often a log is read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Source, Status, Time, Tool, Trust, milliseconds};
use crate::hash::{fingerprint, hash_json};
use crate::source::{Claim, Executor, RecordId};

const OPEN_MAX: usize = 1024;
/// How many calls to servers are kept, to be matched with those of a source that has other ids.
const SERVED_MAX: usize = 256;
/// How far two sources' times for one moment may be apart.
const SLACK: Duration = Duration::from_millis(100);
/// How long a call may wait for approval before its server gets it.
const APPROVAL_MAX: Duration = Duration::from_secs(600);

/// The facts that have been entered.
pub trait Memory: Send {
    fn has(&self, fact: &str) -> bool;
    /// Returns whether it is new.
    fn add(&mut self, fact: &str) -> bool;
}

impl Memory for BoundedCache<u64, ()> {
    fn has(&self, fact: &str) -> bool {
        self.get(&fingerprint(&[fact.as_bytes()])).is_some()
    }

    fn add(&mut self, fact: &str) -> bool {
        let is_new = !self.has(fact);
        self.insert(fingerprint(&[fact.as_bytes()]), ());
        is_new
    }
}

struct Open {
    start: Time,
    source: Source,
    /// Without its arguments.
    tool: Tool,
    arguments: Option<u64>,
}

/// A call to an MCP server.
struct Served {
    call: Arc<str>,
    name: Arc<str>,
    arguments: Option<u64>,
    start: Time,
    end: Time,
    /// Who has seen it, and by which numbering if its id for it is its own.
    witnesses: Vec<(Source, Option<u8>)>,
}

pub struct Ledger {
    memory: Box<dyn Memory>,
    open: HashMap<Arc<str>, Open>,
    served: VecDeque<Served>,
    aliases: BoundedCache<Arc<str>, Arc<str>>,
    /// The call that started each subagent; `None` if two could have.
    starters: BoundedCache<u64, Option<Arc<str>>>,
    /// Calls of subagents whose starters have yet to come, since each has a log of its own.
    orphans: VecDeque<([Option<u64>; 2], Event)>,
    /// For those whose starters have now come: `tool.seen` events that say so.
    pub adoptions: Vec<Event>,
    /// Which of the two forms of OpenShell's records have come.
    has_forms: [bool; 2],
}

impl Default for Ledger {
    fn default() -> Ledger {
        Ledger::new(Box::new(BoundedCache::<u64, ()>::new(32 * 1024)))
    }
}

impl Ledger {
    pub fn new(memory: Box<dyn Memory>) -> Ledger {
        let (open, served, orphans, adoptions) = Default::default();
        Ledger {
            memory,
            open,
            served,
            orphans,
            adoptions,
            aliases: BoundedCache::new(1024),
            starters: BoundedCache::new(1024),
            has_forms: [false; 2],
        }
    }

    /// Returns what there is to store of a claim. `learn` gets each start and end that is news, under its call's id.
    pub fn enter(&mut self, claim: Claim, learn: impl FnOnce(&Event, Executor)) -> Option<Event> {
        let detail = claim.event.detail();
        let fact = match (claim.event.kind, &detail.log, &detail.inference) {
            (_, Some(log), _) if claim.event.source == Source::Openshell => {
                let is_new = self.memory.add(&log.id) && !self.is_known_in_other_form(&log.id);
                return is_new.then_some(claim.event);
            }
            (Kind::InferenceStart, _, Some(inference)) => format!("{} asked", inference.id),
            (Kind::InferenceEnd, _, Some(inference)) => {
                // A transcript knows a reply by the server's id, and comes later than a proxy.
                if let Some(id) = &inference.response_id {
                    self.memory.add(&format!("{id} answered"));
                }
                format!("{} answered", inference.id)
            }
            (_, Some(log), _) => log.id.clone(),
            (Kind::ToolStart, ..) => return self.start(claim, learn),
            (Kind::ToolEnd, ..) => return self.end(claim, learn),
            _ => return Some(self.under_its_first_id(claim.event)),
        };
        self.memory
            .add(&fact)
            .then(|| self.under_its_first_id(claim.event))
    }

    /// Takes note of an event that is in the trail already.
    pub fn recall(&mut self, event: Event) {
        let Some(tool) = event
            .tool_of(Kind::ToolSeen)
            .filter(|_| event.detail().log.is_none())
        else {
            let is_numbered =
                |tool: &Tool| event.source == Source::Darkshell || tool.call.starts_with("mcp-");
            let numbered = event
                .detail()
                .tool
                .as_ref()
                .filter(|tool| is_numbered(tool));
            let numbering = numbered.map(|tool| tool.call.starts_with("watch-").into());
            return drop(self.enter(
                Claim {
                    id_scheme: numbering,
                    ..Claim::new(event)
                },
                |_, _| {},
            ));
        };
        let own = tool.alias.as_ref().unwrap_or(&tool.call);
        match tool.status {
            Some(status) => _ = self.memory.add(&format!("{} {status:?}", tool.call)),
            None => _ = self.sight(own, event.source, true),
        }
        self.aliases.insert(own.clone(), tool.call.clone());
    }

    /// Ends the calls that are open, of one source or of all.
    pub fn abandon(&mut self, of: Option<Source>, now: Time) -> Vec<Event> {
        let mut open: Vec<_> = self
            .open
            .extract_if(|_, open| of.is_none_or(|source| source == open.source))
            .collect();
        open.sort_by_key(|(_, open)| open.start);
        let end = |(_, Open { source, tool, .. })| {
            Event::new(now, Kind::ToolEnd, source).with(|detail| {
                detail.tool = Some(Tool {
                    status: Some(Status::Lost),
                    ..tool
                })
            })
        };
        open.into_iter().map(end).collect()
    }

    /// For an event that is only about a call.
    fn under_its_first_id(&self, mut event: Event) -> Event {
        if let Some(tool) = event
            .detail
            .as_mut()
            .and_then(|detail| detail.tool.as_mut())
        {
            tool.call = self.aliases.get(&tool.call).unwrap_or(&tool.call).clone();
        }
        event
    }

    fn is_known_in_other_form(&mut self, id: &str) -> bool {
        let Some(id) = RecordId::parse(id) else {
            return false;
        };
        self.has_forms[usize::from(id.is_second_form)] = true;
        let mut others = id
            .ids_in_other_form()
            .into_iter()
            .filter(|_| self.has_forms == [true; 2]);
        others.any(|other| {
            self.memory.has(&other.to_string()) && self.memory.add(&format!("{other} paired"))
        })
    }

    /// Returns whether this source says anything of the call that it had not said.
    fn sight(&mut self, id: &str, source: Source, has_arguments: bool) -> bool {
        let (in_full, in_part) = (
            format!("{id} by {source:?}"),
            format!("{id} by {source:?} in part"),
        );
        if has_arguments {
            self.memory.add(&in_full)
        } else {
            !self.memory.has(&in_full) && self.memory.add(&in_part)
        }
    }

    fn start(&mut self, claim: Claim, learn: impl FnOnce(&Event, Executor)) -> Option<Event> {
        let Claim {
            mut event,
            executor: seat,
            id_scheme: numbering,
            starts_subagent: starts,
            made_by_subagent: made_by,
            ..
        } = claim;
        let (time, source) = (event.time, event.source);
        let tool = event.detail.as_mut()?.tool.as_mut()?;
        let (own, arguments) = (
            tool.call.clone(),
            tool.arguments
                .as_ref()
                .filter(|_| !tool.truncated)
                .map(hash_json),
        );
        if !self.sight(&own, source, tool.arguments.is_some()) {
            return None;
        }
        if let Some(call) = self
            .aliases
            .get(&own)
            .cloned()
            .or_else(|| self.twin(tool, arguments, time, (source, numbering)))
        {
            self.aliases.insert(own.clone(), call.clone());
            (tool.alias, tool.call) = ((call != own).then_some(own), call);
        }
        let starter = made_by
            .iter()
            .flatten()
            .find_map(|subagent| self.starters.get(subagent)?.clone());
        tool.parent = tool.parent.take().or(starter);
        if let Some(subagent) = starts {
            self.note_starter(subagent, &tool.call);
        }
        if tool.parent.is_none() && made_by != [None; 2] {
            let tool = Tool {
                call: tool.call.clone(),
                name: tool.name.clone(),
                ..Tool::default()
            };
            let seen = Event {
                routine: true,
                ..Event::new(time, Kind::ToolSeen, source)
            }
            .with(|detail| detail.tool = Some(tool));
            self.orphans
                .drain(..self.orphans.len().saturating_sub(SERVED_MAX));
            self.orphans.push_back((made_by, seen));
        }

        let (call, is_first) = (
            tool.call.clone(),
            self.memory.add(&format!("{} started", tool.call)),
        );
        if is_first && !self.memory.has(&format!("{call} ended")) {
            if self.open.len() >= OPEN_MAX {
                let oldest = self.open.values().map(|open| open.start).min();
                self.open.retain(|_, open| Some(open.start) != oldest);
            }
            let tool = Tool {
                call: call.clone(),
                name: tool.name.clone(),
                server: tool.server.clone(),
                trust: tool.trust,
                ..Tool::default()
            };
            self.open.insert(
                call.clone(),
                Open {
                    start: time,
                    source,
                    tool,
                    arguments,
                },
            );
        }
        learn(&event, seat);
        if !is_first {
            let tool = event.detail.as_mut()?.tool.as_mut()?;
            // The host's word is always kept, so that the sandbox cannot hide it by claiming the id first.
            let is_known = arguments.is_some()
                && self
                    .open
                    .get(&call)
                    .is_some_and(|open| open.arguments == arguments);
            tool.arguments
                .take_if(|_| is_known && tool.trust == Trust::Sandbox);
            (event.kind, event.routine) = (Kind::ToolSeen, true);
        }
        Some(event)
    }

    fn end(&mut self, claim: Claim, learn: impl FnOnce(&Event, Executor)) -> Option<Event> {
        let Claim {
            mut event,
            executor: seat,
            starts_subagent: starts,
            ..
        } = claim;
        let (time, source) = (event.time, event.source);
        let tool = event.detail.as_mut()?.tool.as_mut()?;
        let call = self.aliases.get(&tool.call).unwrap_or(&tool.call).clone();
        let was_sighted = || {
            ["", " in part"]
                .iter()
                .any(|how| self.memory.has(&format!("{call} by {source:?}{how}")))
        };
        let is_a_forgotten_alias = || was_sighted() && !self.memory.has(&format!("{call} started"));
        if !self.open.contains_key(&call) && is_a_forgotten_alias() {
            return None;
        }
        tool.call = call.clone();
        if let Some(subagent) = starts {
            self.note_starter(subagent, &call);
        }
        if let Some(open) = self.open.remove(&call) {
            (tool.name, tool.server) = (open.tool.name, open.tool.server);
            tool.duration_ms
                .get_or_insert(milliseconds(time.since(open.start)));
        }
        if let Some(served) = self.served.iter_mut().rfind(|served| served.call == call) {
            served.end = served.end.min(time);
        }
        let status = tool.status.unwrap_or(Status::Lost);
        let (is_first, is_another_outcome) = (
            self.memory.add(&format!("{call} ended")),
            self.memory.add(&format!("{call} {status:?}")),
        );
        learn(&event, seat);
        if !is_first {
            (event.kind, event.routine) = (Kind::ToolSeen, true);
        }
        (is_first || (is_another_outcome && status != Status::Lost)).then_some(event)
    }

    fn note_starter(&mut self, subagent: u64, call: &Arc<str>) {
        let is_contested = |other: &Arc<str>| other != call && self.open.contains_key(other);
        let is_clear = self
            .starters
            .get(&subagent)
            .is_none_or(|other| !other.as_ref().is_some_and(is_contested));
        self.starters
            .insert(subagent, is_clear.then(|| call.clone()));
        let is_its = |(made_by, _): &([Option<u64>; 2], Event)| {
            is_clear && made_by.contains(&Some(subagent))
        };
        let (its, others): (VecDeque<_>, _) = std::mem::take(&mut self.orphans)
            .into_iter()
            .partition(is_its);
        self.orphans = others;
        let adopt = |(_, seen): (_, Event)| {
            seen.with(|it| {
                it.tool
                    .iter_mut()
                    .for_each(|tool| tool.parent = Some(call.clone()))
            })
        };
        self.adoptions.extend(its.into_iter().map(adopt));
    }

    /// The call that another source has seen under another id: the same tool and arguments, at the same time.
    fn twin(
        &mut self,
        tool: &Tool,
        arguments: Option<u64>,
        start: Time,
        witness: (Source, Option<u8>),
    ) -> Option<Arc<str>> {
        // Transcripts put a server's name before its tool's. A model may be given the bare one.
        if tool.server.is_none()
            && witness.1.is_none()
            && !tool.name.contains('_')
            && witness.0 != Source::Proxy
        {
            return None;
        }
        let fits = |served: &&mut Served| {
            let is_numbered = served
                .witnesses
                .iter()
                .all(|(_, numbering)| numbering.is_some());
            let is_timely = match (witness.1.is_some(), is_numbered) {
                (true, true) => start.since(served.start).max(served.start.since(start)) <= SLACK,
                (true, false) => (served.start - SLACK..=served.end + SLACK).contains(&start),
                (false, true) => (start - SLACK..=start + APPROVAL_MAX).contains(&served.start),
                (false, false) => false,
            };
            let is_alike = || {
                is_one_tool(&served.name, &tool.name)
                    && served.arguments.zip(arguments).is_none_or(|(a, b)| a == b)
            };
            is_timely && !served.witnesses.contains(&witness) && is_alike()
        };
        let found = match self
            .served
            .iter()
            .rposition(|served| served.call == tool.call)
        {
            Some(index) => self.served.get_mut(index),
            None => self
                .served
                .iter_mut()
                .filter(fits)
                .min_by_key(|served| served.start.0.abs_diff(start.0)),
        };
        if let Some(served) = found {
            served.witnesses.push(witness);
            return Some(served.call.clone());
        }
        if self.served.len() >= SERVED_MAX {
            self.served.pop_front();
        }
        let (call, name) = (tool.call.clone(), tool.name.clone());
        self.served.push_back(Served {
            call,
            name,
            arguments,
            start,
            end: Time::MAX,
            witnesses: vec![witness],
        });
        None
    }
}

/// Agents put a server's name before that of its tool, each in its own way.
fn is_one_tool(a: &str, b: &str) -> bool {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    long.strip_suffix(short)
        .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('_'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// Two calls to one tool, as each of four sources tells of them.
    fn sightings() -> Vec<Vec<Claim>> {
        let sources = [
            (Source::Hook, "toolu_", "mcp__notes__find", None),
            (Source::ClaudeCode, "toolu_", "mcp__notes__find", None),
            (Source::Darkshell, "request-", "find", Some(0)),
            (Source::Darkshell, "watch-", "find", Some(1)),
        ];
        let told = |(source, prefix, name, numbering): (Source, &str, &str, Option<u8>)| {
            let call = |n: i64| {
                let tool = Tool {
                    call: format!("{prefix}{n}").into(),
                    name: name.into(),
                    ..Tool::default()
                };
                let start = Tool {
                    arguments: (numbering != Some(1)).then(|| json!({"q": n})),
                    ..tool.clone()
                };
                let end = Tool {
                    status: Some(Status::Ok),
                    ..tool
                };
                [(0, Kind::ToolStart, start), (1, Kind::ToolEnd, end)].map(|(late, kind, tool)| {
                    Claim {
                        id_scheme: numbering,
                        ..Claim::tool(Time((n * 10 + late) * 1_000_000_000), kind, source, tool)
                    }
                })
            };
            [call(1), call(2)].concat()
        };
        sources.into_iter().map(told).collect()
    }

    proptest! {
           #![proptest_config(crate::seeded(500))]

           #[test]
           fn calls_count_once_in_any_order_and_after_a_restart(turns in prop::collection::vec(0..4_usize, 0..24)) {
               let mut sources: Vec<_> = sightings().into_iter().map(Vec::into_iter).collect();
               let mut claims: Vec<_> = turns.iter().filter_map(|turn| sources[*turn].next()).collect();
               claims.extend(sources.into_iter().flatten());
               let mut ledger = Ledger::default();
               let stored: Vec<_> = claims.iter().filter_map(|claim| ledger.enter(claim.clone(), |_, _| {})).collect();
               let count = |kind: Kind| stored.iter().filter(|event| event.kind == kind).count();
               prop_assert_eq!([Kind::ToolStart, Kind::ToolEnd, Kind::ToolSeen].map(count), [2, 2, 6]);

               let mut restarted = Ledger::default();
               for event in stored { restarted.recall(event); }
               let again: Vec<_> = claims.into_iter().filter_map(|claim| restarted.enter(claim, |_, _| {})).collect();
    prop_assert_eq!(again, []);
           }
       }
}
