//! Gives each call one id, however many sources report it and however often a log is read.
//!
//! The first report of a call is stored as `tool.start`, and other sources' as `tool.seen`. What
//! they say is merged by [`Call`]. The user's turns are merged and numbered here too.

mod aliases;
mod call_ids;
mod replies;
mod reused_ids;
mod subagents;
#[cfg(test)]
mod tests;
mod turn_text;
mod turns;

use std::sync::Arc;

use foldhash::HashMap;

use self::aliases::{AliasFinder, Reporter};
pub use self::call_ids::CallIdAssigner;
use self::replies::UnpairedReplies;
use self::reused_ids::ReusedIds;
use self::subagents::SubagentLinks;
use self::turns::TurnCounter;
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Source, Status, Time, Tool, Trust, milliseconds};
use crate::hash::{fingerprint, hash_json};
use crate::model::{Call, Overflow};
use crate::source::{Claim, RecordId};

const OPEN_MAX: usize = 1024;
const FACTS_MAX: usize = 32 * 1024;

const TOO_MANY_OPEN: &str = "too many calls were open at once, so the oldest may have no end";

/// What has been reported so far, as short phrases such as `call-7 started`.
pub trait FactStore: Send {
    fn has(&self, fact: &str) -> bool;
    /// Returns whether it is new.
    fn add(&mut self, fact: &str) -> bool;
}

impl FactStore for BoundedCache<u64, ()> {
    fn has(&self, fact: &str) -> bool {
        self.get(&fingerprint(&[fact.as_bytes()])).is_some()
    }

    fn add(&mut self, fact: &str) -> bool {
        let is_new = !self.has(fact);
        self.insert(fingerprint(&[fact.as_bytes()]), ());
        is_new
    }
}

struct UnfinishedCall {
    /// As its first report has it.
    call: Call,
    source: Source,
    arguments_digest: Option<u64>,
}

pub struct Deduplicator {
    facts: Box<dyn FactStore>,
    open: HashMap<Arc<str>, UnfinishedCall>,
    aliases: AliasFinder,
    subagents: SubagentLinks,
    reused_ids: ReusedIds,
    replies: UnpairedReplies,
    turns: TurnCounter,
    /// Whether prompts and preambles are stored, whatever their source was told.
    pub keeps_prompts: bool,
    /// Which of the two forms of OpenShell's records have come.
    has_forms: [bool; 2],
    pub overflow: Overflow,
}

impl Default for Deduplicator {
    fn default() -> Deduplicator {
        Deduplicator::new(Box::new(BoundedCache::<u64, ()>::new(FACTS_MAX)))
    }
}

impl Deduplicator {
    pub fn new(facts: Box<dyn FactStore>) -> Deduplicator {
        Deduplicator {
            facts,
            open: HashMap::default(),
            aliases: AliasFinder::new(),
            subagents: SubagentLinks::new(),
            reused_ids: ReusedIds::new(),
            replies: UnpairedReplies::default(),
            turns: TurnCounter::default(),
            keeps_prompts: false,
            has_forms: [false; 2],
            overflow: Overflow::default(),
        }
    }

    /// Returns what there is to store of a claim, which is nothing if it is a repeat. `learn_call`
    /// gets each start and end that says something new, under its call's first id.
    pub fn admit(&mut self, mut claim: Claim, learn_call: impl FnOnce(&Claim)) -> Option<Event> {
        if !self.reused_ids.assign(&mut claim, &mut self.overflow)
            || !self.turns.admit(&mut claim, &mut *self.facts)
        {
            return None;
        }
        if !self.keeps_prompts && !claim.keeps_prompts {
            turn_text::remove(&mut claim.event);
        }
        let mut event = self.admit_if_new(claim, learn_call)?;
        turn_text::truncate(&mut event);
        Some(event)
    }

    fn admit_if_new(&mut self, claim: Claim, learn_call: impl FnOnce(&Claim)) -> Option<Event> {
        let detail = claim.event.detail();
        let is_new = match (claim.event.kind, &detail.log, &detail.inference) {
            (_, Some(log), _) if claim.event.source == Source::Openshell => {
                self.facts.add(&log.id) && !self.is_known_in_other_form(&log.id)
            }
            (Kind::TurnStart, ..) => true,
            (Kind::InferenceStart, _, Some(request)) => {
                self.facts.add(&format!("{} asked", request.id))
            }
            (Kind::InferenceEnd, _, Some(reply)) => {
                // A transcript knows a reply by the server's id, and comes later than a proxy.
                if let Some(id) = &reply.response_id {
                    self.facts.add(&format!("{id} answered"));
                }
                let is_new_id = self.facts.add(&format!("{} answered", reply.id));
                let is_repeat =
                    self.replies
                        .is_repeat(reply, claim.event.source, claim.event.time, is_new_id);
                is_new_id && !is_repeat
            }
            (_, Some(log), _) => self.facts.add(&log.id),
            (Kind::ToolStart, ..) => return self.admit_start(claim, learn_call),
            (Kind::ToolEnd, ..) => return self.admit_end(claim, learn_call),
            _ => true,
        };
        if !is_new {
            return None;
        }
        let mut event = claim.event;
        if let Some(tool) = tool_mut(&mut event) {
            tool.call = self.aliases.first_id(&tool.call);
        }
        Some(event)
    }

    /// The event of a model's reply, with the ids that its calls are stored under.
    pub fn with_call_ids(&mut self, mut reply: Claim) -> Event {
        self.reused_ids.assign(&mut reply, &mut self.overflow);
        reply.event
    }

    /// The `tool.seen` events that give a subagent's calls a parent which has only now come.
    pub fn take_parent_links(&mut self) -> Vec<Event> {
        self.subagents.take_links()
    }

    /// Takes in an event that an earlier collector or import has stored.
    pub fn restore(&mut self, event: Event) {
        self.reused_ids.restore(&event);
        self.turns.restore(&event, &mut *self.facts);
        let detail = event.detail();
        if let (Kind::ToolSeen, Some(tool), None) = (event.kind, &detail.tool, &detail.log) {
            let own_id = match &tool.alias {
                Some(alias) if !replaces_reused_id(&tool.call, alias) => alias,
                _ => &tool.call,
            };
            self.add_preamble(tool);
            match tool.status {
                Some(status) => self.facts.add(&format!("{} {status:?}", tool.call)),
                None => {
                    self.add_report(&tool.call, event.source, true);
                    self.add_report(own_id, event.source, true)
                }
            };
            self.aliases.insert(own_id.clone(), tool.call.clone());
            return;
        }
        let id_scheme = detail
            .tool
            .as_ref()
            .and_then(|tool| stored_id_scheme(event.source, tool));
        self.admit_if_new(
            Claim {
                id_scheme,
                ..Claim::new(event)
            },
            |_| {},
        );
    }

    /// Ends as lost the calls that are open: those of one source, or with `None` all of them.
    pub fn end_open_calls(&mut self, source: Option<Source>, now: Time) -> Vec<Event> {
        let ending = self
            .open
            .extract_if(|_, open| source.is_none_or(|source| source == open.source));
        let mut ending: Vec<_> = ending.map(|(_, open)| open).collect();
        ending.sort_by_key(|open| open.call.time);
        let end_event = |UnfinishedCall { call, source, .. }| {
            let tool = Tool {
                call: call.id,
                name: call.tool,
                server: call.server,
                trust: call.trust,
                status: Some(Status::Lost),
                ..Tool::default()
            };
            Event::new(now, Kind::ToolEnd, source).with(|detail| detail.tool = Some(tool))
        };
        ending.into_iter().map(end_event).collect()
    }

    /// OpenShell writes each record twice: in its shorthand, and as JSON.
    fn is_known_in_other_form(&mut self, id: &str) -> bool {
        let Some(id) = RecordId::parse(id) else {
            return false;
        };
        self.has_forms[usize::from(id.is_second_form)] = true;
        if self.has_forms != [true; 2] {
            return false;
        }
        id.ids_in_other_form().into_iter().any(|other| {
            self.facts.has(&other.to_string()) && self.facts.add(&format!("{other} paired"))
        })
    }

    /// Returns whether this source says anything of the call that it had not said.
    fn add_report(&mut self, id: &str, source: Source, has_arguments: bool) -> bool {
        let [in_full, in_part] = report_facts(id, source);
        if has_arguments {
            return self.facts.add(&in_full);
        }
        !self.facts.has(&in_full) && self.facts.add(&in_part)
    }

    /// Returns whether the report has the first preamble of its call.
    fn add_preamble(&mut self, tool: &Tool) -> bool {
        tool.preamble.is_some() && self.facts.add(&format!("{} introduced", tool.call))
    }

    fn admit_start(&mut self, mut claim: Claim, learn_call: impl FnOnce(&Claim)) -> Option<Event> {
        let (time, source) = (claim.event.time, claim.event.source);
        let tool = tool_mut(&mut claim.event)?;
        if !self.add_report(&tool.call, source, tool.arguments.is_some()) {
            // A transcript can have a call before the reply that asked for it.
            tool.call = self.aliases.first_id(&tool.call);
            tool.arguments = None;
            return self
                .add_preamble(tool)
                .then(|| as_further_report(claim.event));
        }
        let arguments_digest = if tool.truncated {
            None
        } else {
            tool.arguments.as_ref().map(hash_json)
        };
        let reporter = Reporter {
            source,
            id_scheme: claim.id_scheme,
        };
        self.aliases
            .apply_first_id(tool, arguments_digest, time, reporter);
        self.subagents.find_parent(
            tool,
            claim.made_by_subagent,
            time,
            source,
            &mut self.overflow,
        );
        if !self.add_preamble(tool) {
            tool.preamble = None;
        }
        let id = tool.call.clone();
        if let Some(subagent) = claim.starts_subagent {
            self.subagents
                .add_starter(subagent, &id, |other| self.open.contains_key(other));
        }

        let is_first = self.facts.add(&format!("{id} started"));
        if is_first && !self.facts.has(&format!("{id} ended")) {
            let mut call = Call::new(id.clone());
            call.merge(tool, source, time);
            self.add_open(UnfinishedCall {
                call,
                source,
                arguments_digest,
            });
        }
        learn_call(&claim);
        if is_first {
            return Some(claim.event);
        }
        let known_digest = self.open.get(&id).and_then(|open| open.arguments_digest);
        let tool = tool_mut(&mut claim.event)?;
        // What the host saw is always stored, so the sandbox cannot hide it by reporting first.
        if arguments_digest.is_some()
            && arguments_digest == known_digest
            && tool.trust == Trust::Sandbox
        {
            tool.arguments = None;
        }
        Some(as_further_report(claim.event))
    }

    fn admit_end(&mut self, mut claim: Claim, learn_call: impl FnOnce(&Claim)) -> Option<Event> {
        let (time, source) = (claim.event.time, claim.event.source);
        let tool = tool_mut(&mut claim.event)?;
        let id = self.aliases.first_id(&tool.call);
        if !self.open.contains_key(&id) && self.is_forgotten_alias(&id, source) {
            return None;
        }
        tool.call = id.clone();
        if let Some(subagent) = claim.starts_subagent {
            self.subagents
                .add_starter(subagent, &id, |other| self.open.contains_key(other));
        }
        if let Some(UnfinishedCall { call, .. }) = self.open.remove(&id) {
            tool.name = call.tool;
            tool.server = call.server;
            tool.duration_ms
                .get_or_insert(milliseconds(time.since(call.time)));
        }
        self.aliases.end(&id, time);

        let status = tool.status.unwrap_or(Status::Lost);
        let is_first = self.facts.add(&format!("{id} ended"));
        let is_new_status = self.facts.add(&format!("{id} {status:?}"));
        learn_call(&claim);
        if is_first {
            Some(claim.event)
        } else if is_new_status && status != Status::Lost {
            Some(as_further_report(claim.event))
        } else {
            None
        }
    }

    /// Whether the start under this id was stored as another call's.
    fn is_forgotten_alias(&self, id: &str, source: Source) -> bool {
        let was_reported = report_facts(id, source)
            .iter()
            .any(|fact| self.facts.has(fact));
        was_reported && !self.facts.has(&format!("{id} started"))
    }

    fn add_open(&mut self, open: UnfinishedCall) {
        if self.open.len() >= OPEN_MAX
            && let Some(oldest) = self.open.values().min_by_key(|open| open.call.time)
        {
            let id = oldest.call.id.clone();
            self.open.remove(&id);
            self.overflow.count(TOO_MANY_OPEN);
        }
        self.open.insert(open.call.id.clone(), open);
    }
}

/// That a source has reported a call with its arguments, and without them.
fn report_facts(id: &str, source: Source) -> [String; 2] {
    [
        format!("{id} by {source:?}"),
        format!("{id} by {source:?} in part"),
    ]
}

/// Whether `id` was made up because `alias` may stand for several calls.
fn replaces_reused_id(id: &str, alias: &str) -> bool {
    id.starts_with("req-")
        || id
            .strip_prefix(alias)
            .is_some_and(|rest| rest.starts_with('#'))
}

/// The [`Claim::id_scheme`] that a stored call had, which its id shows.
fn stored_id_scheme(source: Source, tool: &Tool) -> Option<u8> {
    if source != Source::Darkshell && !tool.call.starts_with("mcp-") {
        return None;
    }
    Some(tool.call.starts_with("watch-").into())
}

fn as_further_report(event: Event) -> Event {
    Event {
        kind: Kind::ToolSeen,
        routine: true,
        ..event
    }
}

fn tool_mut(event: &mut Event) -> Option<&mut Tool> {
    event.detail.as_mut()?.tool.as_mut()
}
