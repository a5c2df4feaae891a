//! One tool call, merged from all that its sources have reported of it.

use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use serde_json::Value;
use serde_with::skip_serializing_none;

use crate::event::{Event, Kind, Source, Status, Time, Tool, Trust};

/// Its serialised form is the first part of a row of `calls --json`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize)]
pub struct Call {
    /// The id under which it was first reported.
    #[serde(rename = "call")]
    pub id: Arc<str>,
    /// Its ids in other sources.
    pub aliases: Vec<Arc<str>>,
    pub sources: Vec<Source>,
    pub parent: Option<Arc<str>>,
    pub tool: Arc<str>,
    /// The `inference.id` of the reply that asked for it.
    pub inference: Option<String>,
    /// The `turn.number` of the turn in which the model asked for it.
    pub turn: Option<u32>,
    /// What the model wrote just before. Only a [`CallTable`] fills this in.
    pub preamble: Option<String>,
    pub server: Option<String>,
    /// `Host` if any report came from the host.
    pub trust: Trust,
    /// The provider ran it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hosted: bool,
    /// The time of its earliest report.
    pub time: Time,
    /// Only a [`CallTable`] fills these in, because they can be large.
    pub arguments: Option<Value>,
    /// Absent while the call is open.
    pub status: Option<Status>,
    pub duration_ms: Option<f64>,
    /// A log can hold the end of a call without its start.
    #[serde(skip)]
    pub has_start: bool,
    /// The tool's name as its MCP server knows it. Agents put the server's name in front of that.
    #[serde(skip)]
    pub server_tool: Option<Arc<str>>,
    #[serde(skip)]
    pub traceparent: Option<String>,
    /// The process that its result says it ran in, as the agent numbers it.
    #[serde(skip)]
    pub pid: Option<u32>,
    /// The terminal that its result says it has left open.
    #[serde(skip)]
    pub terminal: Option<u32>,
    /// Where the arguments that count were seen, once any have been.
    #[serde(skip)]
    arguments_trust: Option<Trust>,
}

impl Call {
    pub fn new(id: Arc<str>) -> Call {
        Call {
            id,
            time: Time::MAX,
            ..Call::default()
        }
    }

    /// Adds what one report says. Returns whether its arguments are now the ones that count.
    ///
    /// The first report of a field stands, with two exceptions. Arguments that the host saw replace
    /// those that the sandbox could have forged, and a failure replaces a success.
    pub fn merge(&mut self, report: &Tool, source: Source, time: Time) -> bool {
        self.time = self.time.min(time);
        self.has_start |= report.status.is_none();
        self.hosted |= report.hosted;
        if report.trust == Trust::Host {
            self.trust = Trust::Host;
        }
        if self.tool.is_empty() {
            self.tool = report.name.clone();
        }
        if source == Source::Mcp && !report.name.is_empty() {
            self.server_tool = Some(report.name.clone());
        }
        let has_failed = !matches!(self.status, None | Some(Status::Ok | Status::Lost));
        if report.status.is_some() && !has_failed {
            self.status = report.status;
        }
        // A call can be reported before its turn is, and then has the turn before.
        self.turn = self.turn.max(report.turn);
        keep_first(&mut self.parent, &report.parent);
        keep_first(&mut self.inference, &report.inference);
        keep_first(&mut self.server, &report.server);
        keep_first(&mut self.duration_ms, &report.duration_ms);
        keep_first(&mut self.traceparent, &report.traceparent);
        keep_first(&mut self.pid, &report.pid);
        keep_first(&mut self.terminal, &report.terminal);
        if let Some(alias) = &report.alias
            && !self.aliases.contains(alias)
        {
            self.aliases.push(alias.clone());
        }
        if !self.sources.contains(&source) {
            self.sources.push(source);
        }
        self.merge_arguments(report)
    }

    fn merge_arguments(&mut self, report: &Tool) -> bool {
        let outranks = match self.arguments_trust {
            None => true,
            Some(known) => known == Trust::Sandbox && report.trust == Trust::Host,
        };
        if report.arguments.is_none() || !outranks {
            return false;
        }
        self.arguments_trust = Some(report.trust);
        true
    }

    pub fn was_refused(&self) -> bool {
        self.status == Some(Status::Denied)
    }
}

fn keep_first<T: Clone>(known: &mut Option<T>, reported: &Option<T>) {
    if known.is_none() {
        known.clone_from(reported);
    }
}

/// Calls with their arguments, in the order in which they were first reported.
#[derive(Default)]
pub struct CallTable {
    calls: Vec<Call>,
    positions: HashMap<Arc<str>, usize>,
}

impl CallTable {
    /// Merges an event into its call. An event that reports no call is ignored.
    pub fn add(&mut self, event: Event) {
        let Some(report) = event.detail.and_then(|detail| detail.tool) else {
            return;
        };
        if matches!(event.kind, Kind::Finding | Kind::ToolDefine) {
            return;
        }
        let next = self.calls.len();
        let position = *self.positions.entry(report.call.clone()).or_insert(next);
        if position == next {
            self.calls.push(Call::new(report.call.clone()));
        }
        let call = &mut self.calls[position];
        keep_first(&mut call.preamble, &report.preamble);
        if call.merge(&report, event.source, event.time) {
            call.arguments = report.arguments;
        }
    }

    pub fn get(&self, id: &str) -> Option<&Call> {
        self.calls.get(*self.positions.get(id)?)
    }

    pub fn as_slice(&self) -> &[Call] {
        &self.calls
    }

    pub fn into_vec(self) -> Vec<Call> {
        self.calls
    }

    /// For a trail that has ended: the end of a call that is still open will never be seen.
    pub fn mark_open_as_lost(&mut self) {
        for call in &mut self.calls {
            call.status.get_or_insert(Status::Lost);
        }
    }

    /// Once there are three times `count` calls, forgets all but the latest `count`, and as many of
    /// the latest open ones before those.
    pub fn keep_latest(&mut self, count: usize) {
        if self.calls.len() <= 3 * count {
            return;
        }
        let latest = self.calls.split_off(self.calls.len() - count);
        self.calls.retain(|call| call.status.is_none());
        self.calls.drain(..self.calls.len().saturating_sub(count));
        self.calls.extend(latest);
        self.index();
    }

    /// Puts the calls in the order in which they began, since a transcript can report a later call
    /// first. A part stays behind its whole, although another clock may have timed it.
    pub fn sort_by_start(&mut self) {
        let mut starts = HashMap::<Arc<str>, Time>::default();
        for call in &self.calls {
            let whole = call.parent.as_ref().and_then(|it| starts.get(it));
            starts.insert(
                call.id.clone(),
                whole.map_or(call.time, |it| call.time.max(*it)),
            );
        }
        self.calls
            .sort_by_cached_key(|call| starts.get(&call.id).copied());
        self.index();
    }

    fn index(&mut self) {
        let ids = self.calls.iter().map(|call| call.id.clone());
        self.positions = ids.zip(0..).collect();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn merged(reports: &[(Trust, Option<&str>, Option<Status>)]) -> Call {
        let mut table = CallTable::default();
        for &(trust, command, status) in reports {
            let arguments = command.map(|command| json!(command));
            let tool = Tool {
                call: "a".into(),
                trust,
                arguments,
                status,
                ..Tool::default()
            };
            let event = Event::new(Time(0), Kind::ToolSeen, Source::Hook);
            table.add(event.with(|detail| detail.tool = Some(tool)));
        }
        table.into_vec().remove(0)
    }

    #[test]
    fn the_arguments_that_the_host_saw_count_in_any_order() {
        let forged = (Trust::Sandbox, Some("forged"), None);
        let real = (Trust::Host, Some("real"), None);
        let without = (Trust::Host, None, None);
        for reports in [
            [forged, real, without],
            [real, forged, without],
            [forged, without, real],
        ] {
            let call = merged(&reports);
            assert_eq!(
                (call.arguments, call.trust),
                (Some(json!("real")), Trust::Host)
            );
        }
    }

    #[test]
    fn calls_that_never_end_are_forgotten_too() {
        let mut table = CallTable::default();
        for number in 0..100 {
            let tool = Tool {
                call: number.to_string().into(),
                ..Tool::default()
            };
            let event = Event::new(Time(0), Kind::ToolStart, Source::Hook);
            table.add(event.with(|detail| detail.tool = Some(tool)));
            table.keep_latest(5);
            assert!(table.as_slice().len() <= 15);
        }
        assert!(table.get("90").is_some() && table.get("0").is_none());
    }

    #[test]
    fn calls_are_sorted_by_their_start_and_parts_follow_their_whole() {
        let mut table = CallTable::default();
        for (id, time, parent) in [
            ("late", 9, None),
            ("whole", 5, None),
            ("part", 4, Some("whole")),
            ("early", 1, None),
        ] {
            let tool = Tool {
                call: id.into(),
                parent: parent.map(Arc::from),
                ..Tool::default()
            };
            let event = Event::new(Time(time), Kind::ToolStart, Source::Hook);
            table.add(event.with(|detail| detail.tool = Some(tool)));
        }
        table.sort_by_start();
        let ids: Vec<&str> = table.as_slice().iter().map(|it| &*it.id).collect();
        assert_eq!(ids, ["early", "whole", "part", "late"]);
        assert_eq!(table.get("late").unwrap().time, Time(9));
    }

    #[test]
    fn a_failure_outranks_a_success_in_any_order() {
        let failed = (Trust::Sandbox, None, Some(Status::Error));
        let succeeded = (Trust::Sandbox, None, Some(Status::Ok));
        for reports in [[failed, succeeded], [succeeded, failed]] {
            assert_eq!(merged(&reports).status, Some(Status::Error));
        }
    }
}
