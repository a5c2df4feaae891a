//! Tells apart the calls that a model has given one id. The second call with the id `a` becomes
//! `a#2`, whichever source reports it, and keeps `a` as its alias.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::bounded_cache::BoundedCache;
use crate::event::text::MASK;
use crate::event::{Event, Kind, Source, Time, Tool};
use crate::hash::{fingerprint, hash_json};
use crate::model::Overflow;
use crate::source::Claim;

const CALLS_MAX: usize = 8192;
/// An id this long is taken to be random, unless the reports show otherwise.
const RANDOM_ID_LEN: usize = 20;
/// How long a call may wait for approval between two reports of its start.
const APPROVAL_MAX: Duration = Duration::from_secs(600);
/// A transcript may give a call the time at which it was written down, after it has ended.
const LOGGING_DELAY_MAX: Duration = Duration::from_secs(2);
/// Transcripts round their times down to this.
const LOG_PRECISION: Duration = Duration::from_millis(1);

const TOO_OLD: &str = "one id was used for too many calls, so an old one was taken for a repeat";

/// What one source says of one call. All but the times are fingerprints.
#[derive(Clone, Copy)]
struct SourceReport {
    source: Source,
    start: Time,
    end: Option<Time>,
    arguments: Option<u64>,
    reply: Option<u64>,
    session: Option<u64>,
}

struct NumberedCall {
    id: Arc<str>,
    reports: Vec<SourceReport>,
}

/// The calls that were reported under one id, oldest first.
#[derive(Default)]
struct CallsWithId {
    calls: VecDeque<NumberedCall>,
    forgotten: usize,
}

pub struct ReusedIds {
    by_reported_id: HashMap<Arc<str>, CallsWithId>,
    /// The reported id of each call, oldest first.
    order: VecDeque<Arc<str>>,
    /// For an id that is already one call's alone: the id that the model gave, and the call's id.
    distinct_ids: BoundedCache<Arc<str>, (Arc<str>, Arc<str>)>,
}

impl ReusedIds {
    pub fn new() -> ReusedIds {
        ReusedIds {
            by_reported_id: HashMap::default(),
            order: VecDeque::new(),
            distinct_ids: BoundedCache::new(CALLS_MAX),
        }
    }

    /// Replaces each id in a claim with that of the call that it means. Returns `false` if the
    /// claim is too old to tell.
    pub fn assign(&mut self, claim: &mut Claim, overflow: &mut Overflow) -> bool {
        let (kind, source, time) = (claim.event.kind, claim.event.source, claim.event.time);
        let Some(detail) = claim
            .event
            .detail
            .as_mut()
            .filter(|_| claim.id_scheme.is_none())
        else {
            return true;
        };
        for id in detail
            .inference
            .iter_mut()
            .flat_map(|reply| &mut reply.calls)
        {
            *id = self.latest(id, source, time);
        }
        let Some(tool) = &mut detail.tool else {
            return true;
        };
        tool.parent = tool.parent.as_ref().map(|id| self.latest(id, source, time));
        match kind {
            Kind::ToolStart if detail.log.is_none() => {
                let report = SourceReport {
                    session: claim.address.session.as_deref().map(text_fingerprint),
                    ..SourceReport::new(tool, source, time)
                };
                if !self.start(tool, report) {
                    overflow.count(TOO_OLD);
                    return false;
                }
            }
            Kind::ToolEnd => tool.call = self.end(&tool.call, source, time),
            Kind::PolicyDecision => tool.call = self.latest(&tool.call, source, time),
            _ => {}
        }
        true
    }

    /// Takes in a stored report of a call, which has its id already.
    pub fn restore(&mut self, event: &Event) {
        let (Kind::ToolStart | Kind::ToolSeen | Kind::ToolEnd, Some(tool)) =
            (event.kind, &event.detail().tool)
        else {
            return;
        };
        if event.kind == Kind::ToolEnd || tool.status.is_some() {
            // Only one source's end is stored, so it stands for them all.
            let reported = self
                .distinct_ids
                .get(&tool.call)
                .map_or(&tool.call, |ids| &ids.0)
                .clone();
            for report in self
                .call_mut(&reported, &tool.call)
                .into_iter()
                .flat_map(|call| &mut call.reports)
            {
                report.end.get_or_insert(event.time);
            }
            return;
        }
        let mut report = SourceReport::new(tool, event.source, event.time);
        if tool
            .arguments
            .as_ref()
            .is_some_and(|it| it.to_string().contains(MASK))
        {
            report.arguments = None;
        }
        let reported = tool.alias.as_ref().unwrap_or(&tool.call);
        self.add(reported, &tool.call, report);
        if tool.alias.is_some() && event.kind == Kind::ToolStart {
            self.distinct_ids
                .insert(tool.call.clone(), (reported.clone(), tool.call.clone()));
        }
    }

    fn start(&mut self, tool: &mut Tool, report: SourceReport) -> bool {
        let own_id = tool.call.clone();
        // A proxy has replaced a doubtful id already, and so has an exported trail.
        let is_distinct = tool.alias.is_some();
        let reported = tool.alias.clone().unwrap_or(own_id.clone());
        let known = self.by_reported_id.get(&reported);
        let repeated = if is_distinct {
            self.distinct_ids.get(&own_id).map(|ids| ids.1.clone())
        } else {
            known.and_then(|known| known.repeated_by(&report, &reported))
        };
        let id = match (
            repeated.or_else(|| known?.seen_elsewhere(&report, &reported)),
            known,
        ) {
            (Some(id), _) => id,
            (None, Some(known)) if known.may_have_forgotten(&report) => return false,
            (None, Some(known)) if !is_distinct => {
                format!("{reported}#{}", known.forgotten + known.calls.len() + 1).into()
            }
            (None, _) => own_id.clone(),
        };
        self.add(&reported, &id, report);
        if is_distinct {
            self.distinct_ids
                .insert(own_id, (reported.clone(), id.clone()));
        }
        tool.alias = (id != reported).then_some(reported);
        tool.call = id;
        true
    }

    fn end(&mut self, own_id: &Arc<str>, source: Source, time: Time) -> Arc<str> {
        let (reported, id) = match self.distinct_ids.get(own_id) {
            Some(ids) => ids.clone(),
            None => {
                let known = self.by_reported_id.get(own_id);
                let ended = known.and_then(|known| known.ended_by(source, time));
                (
                    own_id.clone(),
                    ended.unwrap_or_else(|| self.latest(own_id, source, time)),
                )
            }
        };
        let reports = self
            .call_mut(&reported, &id)
            .into_iter()
            .flat_map(|call| &mut call.reports);
        for report in reports.filter(|report| report.source == source) {
            report.end = report.end.max(Some(time));
        }
        id
    }

    /// The call that a source meant by an id at some time.
    fn latest(&self, own_id: &Arc<str>, source: Source, time: Time) -> Arc<str> {
        if let Some((_, id)) = self.distinct_ids.get(own_id) {
            return id.clone();
        }
        let Some(CallsWithId { calls, .. }) = self.by_reported_id.get(own_id) else {
            return own_id.clone();
        };
        let has_started = |report: &SourceReport| report.start <= time;
        let own = calls
            .iter()
            .rfind(|call| call.report_by(source).is_some_and(has_started));
        let found = own.or_else(|| {
            calls
                .iter()
                .rfind(|call| call.reports.iter().any(has_started))
        });
        found
            .or(calls.front())
            .map_or(own_id, |call| &call.id)
            .clone()
    }

    fn call_mut(&mut self, reported: &str, id: &str) -> Option<&mut NumberedCall> {
        let known = self.by_reported_id.get_mut(reported)?;
        known.calls.iter_mut().rfind(|call| *call.id == *id)
    }

    fn add(&mut self, reported: &Arc<str>, id: &Arc<str>, report: SourceReport) {
        if let Some(call) = self.call_mut(reported, id) {
            match call
                .reports
                .iter_mut()
                .find(|known| known.source == report.source)
            {
                Some(known) => {
                    known.start = known.start.min(report.start);
                    known.reply = known.reply.or(report.reply);
                    // The reply's own record has the arguments that a later reading compares.
                    if report.reply.is_some() || known.arguments.is_none() {
                        known.arguments = report.arguments;
                    }
                }
                None => call.reports.push(report),
            }
            return;
        }
        let known = self.by_reported_id.entry(reported.clone()).or_default();
        known
            .calls
            .reserve_exact(usize::from(known.calls.is_empty()));
        known.calls.push_back(NumberedCall {
            id: id.clone(),
            reports: vec![report],
        });
        self.order.push_back(reported.clone());
        if self.order.len() > CALLS_MAX
            && let Some(oldest) = self.order.pop_front()
            && let Some(known) = self.by_reported_id.get_mut(&oldest)
        {
            known.calls.pop_front();
            known.forgotten += 1;
            if known.calls.is_empty() {
                self.by_reported_id.remove(&oldest);
            }
        }
    }
}

impl CallsWithId {
    fn reports_by(
        &self,
        source: Source,
    ) -> impl DoubleEndedIterator<Item = (&Arc<str>, &SourceReport)> {
        self.calls
            .iter()
            .filter_map(move |call| Some((&call.id, call.report_by(source)?)))
    }

    /// The call that the report's source has reported before.
    fn repeated_by(&self, report: &SourceReport, reported: &str) -> Option<Arc<str>> {
        let find = |fits: &dyn Fn(&SourceReport) -> bool| {
            let mut own = self.reports_by(report.source);
            own.find(|(_, known)| known.agrees_with(report) && fits(known))
                .map(|(id, _)| id.clone())
        };
        let is_random = self.has_random_id(reported);
        find(&|known| known.start == report.start)
            .or_else(|| find(&|known| known.is_open_at(report.start)))
            .or_else(|| find(&|known| is_random && known.may_be_copied_as(report)))
    }

    /// The first call that only other sources have reported, of those that fit best.
    fn seen_elsewhere(&self, report: &SourceReport, reported: &str) -> Option<Arc<str>> {
        let is_random = self.has_random_id(reported);
        let rank = |call: &NumberedCall| {
            let is_timely = call.reports.iter().all(|known| known.could_include(report));
            let is_alike = call
                .reports
                .iter()
                .any(|known| !differ(known.arguments, report.arguments));
            (is_timely || is_alike || is_random).then_some((!is_timely, !is_alike))
        };
        let unreported = self
            .calls
            .iter()
            .filter(|call| call.report_by(report.source).is_none());
        let ranked = unreported.filter_map(|call| Some((rank(call)?, &call.id)));
        ranked
            .min_by_key(|(rank, _)| *rank)
            .map(|(_, id)| id.clone())
    }

    /// The call that a source's result belongs to.
    fn ended_by(&self, source: Source, time: Time) -> Option<Arc<str>> {
        let (_, latest) = self
            .reports_by(source)
            .rfind(|(_, known)| known.start <= time)?;
        // The results of one reply's calls come in the order of the calls.
        let is_awaited = |known: &SourceReport| {
            let is_of_latest_reply = known.start == latest.start
                || (known.reply.is_some() && known.reply == latest.reply);
            known.end.is_none() && is_of_latest_reply
        };
        let awaited = self.reports_by(source).find(|(_, known)| is_awaited(known));
        let found = awaited.or_else(|| {
            self.reports_by(source)
                .find(|(_, known)| known.end == Some(time))
        });
        found.map(|(id, _)| id.clone())
    }

    fn has_random_id(&self, reported: &str) -> bool {
        reported.len() >= RANDOM_ID_LEN && self.forgotten + self.calls.len() == 1
    }

    fn may_have_forgotten(&self, report: &SourceReport) -> bool {
        let oldest = self.calls.front().and_then(|call| call.reports.first());
        self.forgotten > 0 && oldest.is_some_and(|oldest| report.start < oldest.start)
    }
}

impl NumberedCall {
    fn report_by(&self, source: Source) -> Option<&SourceReport> {
        self.reports.iter().find(|report| report.source == source)
    }
}

impl SourceReport {
    fn new(tool: &Tool, source: Source, start: Time) -> SourceReport {
        let is_whole = |arguments: &&serde_json::Value| {
            !tool.truncated
                && arguments
                    .as_object()
                    .is_none_or(|members| !members.is_empty())
        };
        SourceReport {
            source,
            start,
            end: None,
            arguments: tool.arguments.as_ref().filter(is_whole).map(hash_json),
            reply: tool.inference.as_deref().map(text_fingerprint),
            session: None,
        }
    }

    /// Whether nothing but their times could tell two reports of one source apart.
    fn agrees_with(&self, other: &SourceReport) -> bool {
        // An agent may log a call as the model wrote it, and again as it has tidied it up.
        let is_other_record = self.reply.is_some() != other.reply.is_some();
        !differ(self.reply, other.reply)
            && (is_other_record || !differ(self.arguments, other.arguments))
    }

    fn is_open_at(&self, time: Time) -> bool {
        time >= self.start - APPROVAL_MAX && self.end.is_none_or(|end| time < end)
    }

    /// A forked conversation can repeat its parent's calls with new times.
    fn may_be_copied_as(&self, other: &SourceReport) -> bool {
        let is_same_reply = self.reply.is_some() && self.reply == other.reply;
        let is_same_session = self.session.is_some() && self.session == other.session;
        !other.is_live() && (is_same_reply || !is_same_session)
    }

    /// Whether another source could have seen this call start when it says.
    fn could_include(&self, other: &SourceReport) -> bool {
        let delay = if other.is_live() {
            LOG_PRECISION
        } else {
            LOGGING_DELAY_MAX
        };
        other.start >= self.start - APPROVAL_MAX
            && self.end.is_none_or(|end| other.start <= end + delay)
    }

    /// Whether its source reports each call as it happens.
    fn is_live(&self) -> bool {
        matches!(self.source, Source::Hook | Source::Proxy | Source::Mcp)
    }
}

/// Whether both are known, and are not the same.
pub(super) fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}

pub(super) fn text_fingerprint(text: &str) -> u64 {
    fingerprint(&[text.as_bytes()])
}
