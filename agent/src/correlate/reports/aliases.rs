//! Finds the call that another source has reported under another id: one with the same tool and
//! arguments, at the same time. Only calls to MCP servers can have such ids.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::bounded_cache::BoundedCache;
use crate::event::{Source, Time, Tool};

/// How many of the latest calls are compared. An older one would be stored as a second call.
const CALLS_MAX: usize = 256;
const ALIASES_MAX: usize = 1024;
/// How far two sources' times for one moment may be apart.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
/// How long a call may wait for approval before its server gets it.
const APPROVAL_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub struct Reporter {
    pub source: Source,
    /// Set if it stands beside the server, and numbers calls in a way of its own.
    pub id_scheme: Option<u8>,
}

struct ServerCall {
    id: Arc<str>,
    tool: Arc<str>,
    arguments_digest: Option<u64>,
    start: Time,
    end: Time,
    reporters: Vec<Reporter>,
}

pub struct AliasFinder {
    calls: VecDeque<ServerCall>,
    first_ids: BoundedCache<Arc<str>, Arc<str>>,
}

impl AliasFinder {
    pub fn new() -> AliasFinder {
        AliasFinder {
            calls: VecDeque::new(),
            first_ids: BoundedCache::new(ALIASES_MAX),
        }
    }

    pub fn insert(&mut self, alias: Arc<str>, first_id: Arc<str>) {
        self.first_ids.insert(alias, first_id);
    }

    pub fn first_id(&self, id: &Arc<str>) -> Arc<str> {
        self.first_ids.get(id).unwrap_or(id).clone()
    }

    /// If the call is known under another id, gives the report that id, and its own as the alias.
    pub fn apply_first_id(
        &mut self,
        tool: &mut Tool,
        arguments_digest: Option<u64>,
        start: Time,
        reporter: Reporter,
    ) {
        let known = self.first_ids.get(&tool.call).cloned();
        let Some(first_id) =
            known.or_else(|| self.find_or_add(tool, arguments_digest, start, reporter))
        else {
            return;
        };
        let own_id = std::mem::replace(&mut tool.call, first_id.clone());
        if own_id != first_id {
            tool.alias.get_or_insert(own_id.clone());
        }
        self.insert(own_id, first_id);
    }

    pub fn end(&mut self, id: &str, time: Time) {
        if let Some(call) = self.calls.iter_mut().rfind(|call| *call.id == *id) {
            call.end = call.end.min(time);
        }
    }

    fn find_or_add(
        &mut self,
        tool: &Tool,
        arguments_digest: Option<u64>,
        start: Time,
        reporter: Reporter,
    ) -> Option<Arc<str>> {
        // Transcripts put a server's name before its tool's. A model may be given the bare name.
        let may_be_to_a_server = tool.server.is_some()
            || reporter.id_scheme.is_some()
            || tool.name.contains('_')
            || reporter.source == Source::Proxy;
        if !may_be_to_a_server {
            return None;
        }
        let fits = |call: &&mut ServerCall| {
            !call.reporters.contains(&reporter)
                && call.is_at(start, reporter)
                && is_same_tool(&call.tool, &tool.name)
                && call
                    .arguments_digest
                    .zip(arguments_digest)
                    .is_none_or(|(a, b)| a == b)
        };
        let found = match self.calls.iter().rposition(|call| call.id == tool.call) {
            Some(position) => self.calls.get_mut(position),
            None => self
                .calls
                .iter_mut()
                .filter(fits)
                .min_by_key(|call| call.start.0.abs_diff(start.0)),
        };
        if let Some(call) = found {
            call.reporters.push(reporter);
            return Some(call.id.clone());
        }
        if self.calls.len() >= CALLS_MAX {
            self.calls.pop_front();
        }
        self.calls.push_back(ServerCall {
            id: tool.call.clone(),
            tool: tool.name.clone(),
            arguments_digest,
            start,
            end: Time::MAX,
            reporters: vec![reporter],
        });
        None
    }
}

impl ServerCall {
    /// Whether this reporter could have seen it start at `start`.
    fn is_at(&self, start: Time, reporter: Reporter) -> bool {
        let was_seen_at_server = self.reporters.iter().all(|known| known.id_scheme.is_some());
        let earliest = self.start - CLOCK_TOLERANCE;
        match (reporter.id_scheme.is_some(), was_seen_at_server) {
            (true, true) => (earliest..=self.start + CLOCK_TOLERANCE).contains(&start),
            (true, false) => (earliest..=self.end + CLOCK_TOLERANCE).contains(&start),
            (false, true) => (start - CLOCK_TOLERANCE..=start + APPROVAL_MAX).contains(&self.start),
            // Two reporters on the agent's side would have used the same id.
            (false, false) => false,
        }
    }
}

/// Agents put a server's name before that of its tool, each in its own way.
fn is_same_tool(a: &str, b: &str) -> bool {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    long.strip_suffix(short)
        .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with(['_', '-']))
}
