//! The calls that are open, or were until lately, and the time in which each can have had effects.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::arguments::CallReport;
use super::keys::MatchKey;
use super::targets::Targets;
use crate::bounded_cache::BoundedCache;
use crate::event::{Status, Time, Tool};
use crate::model::{Call, Overflow};
use crate::source::{BridgePort, Claim, Executor, ServerId};

/// How many open calls, and paths that they name, an event may have to be compared with.
const OPEN_WEIGHT_MAX: usize = 4096;
const ENDED_MAX: usize = 8192;
/// How many of the latest scripts can have a command that is yet to be reported.
const SCRIPTS_MAX: usize = 64;
/// A server need not heed a cancellation, so the call stays a candidate for this long.
const GRACE_AFTER_CANCELLING: Duration = Duration::from_secs(5);

const TOO_MANY_OPEN: &str =
    "too many calls were open at once, so the oldest explain no more events";
const TOO_MANY_TARGETS: &str = "a call named too many paths or hosts for all of them to be matched";

/// A call as one executor runs it. A call to an MCP server has two windows: the agent's and the
/// server's. Its end is kept in [`CallWindows`], so that bindings need not change when it ends.
#[derive(Clone, Debug)]
pub struct CallWindow {
    pub call: Call,
    pub executor: Executor,
    pub start: Time,
    pub targets: Targets,
    /// Where its bridge listens, if it came through one.
    pub bridge_port: Option<BridgePort>,
    /// It runs a script that calls other tools.
    pub is_script: bool,
    serial: u64,
}

impl CallWindow {
    pub fn id(&self) -> &Arc<str> {
        &self.call.id
    }

    fn weight(&self) -> usize {
        1 + self.targets.path_count()
    }

    /// `None` for a call that the agent, or somebody else's bridge, runs.
    pub fn server(&self) -> Option<ServerId> {
        match self.executor {
            Executor::McpServer(server) => Some(server),
            Executor::Agent | Executor::Bridge => None,
        }
    }
}

/// A window, with what changes about it.
pub struct TrackedCall {
    pub window: Arc<CallWindow>,
    /// [`Time::MAX`] while it is open.
    pub end: Time,
    pub keys: BTreeSet<MatchKey>,
}

impl TrackedCall {
    pub fn interval(&self) -> RangeInclusive<Time> {
        self.window.start..=self.end
    }

    /// Whether `server`, or with none the agent, was running it at `time`.
    pub fn is_open_at(&self, server: Option<ServerId>, time: Time) -> bool {
        self.window.server() == server && self.interval().contains(&time)
    }
}

pub struct CallWindows {
    by_serial: HashMap<u64, TrackedCall>,
    by_id: HashMap<Arc<str>, Vec<u64>>,
    by_end: BTreeSet<(Time, u64)>,
    by_key: BTreeSet<(MatchKey, u64)>,
    scripts: VecDeque<u64>,
    /// When each server first ended a call.
    first_answers: BoundedCache<ServerId, Time>,
    open_count: usize,
    /// The sum of the open calls' weights.
    open_weight: usize,
    next_serial: u64,
    /// The latest end of a call that has been forgotten.
    pub forgotten_until: Time,
    /// How many calls have been looked at, which counts towards a revision's budget.
    pub visits: Cell<u64>,
}

impl CallWindows {
    pub fn new() -> CallWindows {
        CallWindows {
            by_serial: HashMap::default(),
            by_id: HashMap::default(),
            by_end: BTreeSet::new(),
            by_key: BTreeSet::new(),
            scripts: VecDeque::new(),
            first_answers: BoundedCache::new(1024),
            open_count: 0,
            open_weight: 0,
            next_serial: 0,
            forgotten_until: Time(i64::MIN),
            visits: Cell::new(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_serial.is_empty()
    }

    pub fn is_forgotten(&self, call: &CallWindow) -> bool {
        !self.by_serial.contains_key(&call.serial)
    }

    pub fn has_answered(&self, server: ServerId, by: Time) -> bool {
        self.first_answers
            .get(&server)
            .is_some_and(|first| *first <= by)
    }

    /// The calls that had not ended by `time`, whether or not they had started.
    pub fn not_ended_by(&self, time: Time) -> impl Iterator<Item = &TrackedCall> {
        self.by_end
            .range((time, 0)..)
            .filter_map(|(_, serial)| self.visit(*serial))
    }

    /// The calls that `server`, or with none the agent, was running at `time`, oldest first.
    pub fn open_at(&self, server: Option<ServerId>, time: Time) -> Vec<Arc<CallWindow>> {
        in_order(
            self.not_ended_by(time)
                .filter(|call| call.is_open_at(server, time)),
        )
    }

    pub fn has_key(&self, call: &CallWindow, key: MatchKey) -> bool {
        self.by_key.contains(&(key, call.serial))
    }

    pub fn with_key(&self, key: MatchKey) -> impl Iterator<Item = &TrackedCall> {
        let serials = self.by_key.range((key, 0)..=(key, u64::MAX));
        serials.filter_map(|(_, serial)| self.visit(*serial))
    }

    /// Every source's start is before the real one, so the earliest is taken.
    pub fn start(
        &mut self,
        claim: &Claim,
        CallReport {
            tool: report,
            targets,
            ..
        }: &CallReport,
        is_script: bool,
        overflow: &mut Overflow,
    ) -> Arc<CallWindow> {
        let start = self.earliest_start(claim, is_script);
        let mut own: Option<CallWindow> = None;
        let mut other: Option<(Arc<str>, Time)> = None;
        for known in self
            .with_id(&report.call)
            .filter(|known| known.end >= start)
        {
            if known.window.executor == claim.executor {
                own = Some(CallWindow::clone(&known.window));
            } else {
                other = Some((known.window.call.tool.clone(), known.end));
            }
        }
        let is_new = own.is_none();
        let mut window = own.unwrap_or_else(|| self.new_window(claim, report, is_script));
        if is_new && let Some((tool, _)) = &other {
            // A cause names its tool as the call's first report did.
            window.call.tool = tool.clone();
        }
        window.start = window.start.min(start);
        window
            .call
            .merge(report, claim.event.source, claim.event.time);
        window.targets.merge(targets);
        if targets.is_truncated {
            overflow.count(TOO_MANY_TARGETS);
        }
        let window = self.store(window, overflow);
        // The agent's report can come after its server has answered.
        if let (Some((_, end)), true, Executor::Agent) = (other, is_new, claim.executor) {
            self.set_end(window.serial, end);
        }
        window
    }

    pub fn add_keys(&mut self, call: &CallWindow, keys: Vec<MatchKey>) {
        let Some(tracked) = self.by_serial.get_mut(&call.serial) else {
            return;
        };
        self.by_key
            .extend(keys.iter().map(|key| (*key, call.serial)));
        tracked.keys.extend(keys);
    }

    /// Every source's end is after the real one, so the earliest is taken. When its server has
    /// answered, a call is over for the agent too. Returns the time from which the call may have
    /// other effects than was thought.
    pub fn end(&mut self, claim: &Claim, report: &Tool) -> Time {
        let time = claim.event.time;
        let end = match report.status {
            Some(Status::Cancelled) => time + GRACE_AFTER_CANCELLING,
            _ => time + claim.event.source.clock_resolution(),
        };
        let tells_of_processes = report.status == Some(Status::Denied)
            || report.pid.is_some()
            || report.terminal.is_some();
        let mut changed_since = time;
        for serial in self.by_id.get(&report.call).cloned().unwrap_or_default() {
            let Some(TrackedCall { window, .. }) = self.by_serial.get_mut(&serial) else {
                continue;
            };
            if tells_of_processes {
                Arc::make_mut(window)
                    .call
                    .merge(report, claim.event.source, time);
                changed_since = changed_since.min(window.start);
            }
            if window.executor == claim.executor || window.executor == Executor::Agent {
                self.set_end(serial, end);
            }
        }
        changed_since
    }

    pub fn with_id(&self, id: &str) -> impl Iterator<Item = &TrackedCall> {
        let serials = self.by_id.get(id).into_iter().flatten();
        serials.filter_map(|serial| self.visit(*serial))
    }

    /// Forgets the calls that ended before `before`, and more if there are too many.
    pub fn forget(&mut self, before: Time) {
        while let Some(&(end, serial)) = self.by_end.first()
            && (end < before || self.by_serial.len() - self.open_count > ENDED_MAX)
        {
            self.forgotten_until = self.forgotten_until.max(end);
            self.remove(serial);
        }
    }

    pub fn count_visits(&self, count: usize) {
        self.visits.set(self.visits.get() + count as u64);
    }

    fn visit(&self, serial: u64) -> Option<&TrackedCall> {
        self.count_visits(1);
        self.by_serial.get(&serial)
    }

    fn earliest_start(&self, claim: &Claim, is_script: bool) -> Time {
        let time = claim.event.time;
        match claim.executor {
            // A bridge's log gives the end and the duration, and each is rounded.
            Executor::Bridge => time - claim.event.source.clock_resolution(),
            // It may be a command of an open script, and no source knows when such a one began.
            Executor::Agent if !is_script => {
                let scripts = self
                    .scripts
                    .iter()
                    .filter_map(|serial| self.by_serial.get(serial));
                let open = scripts.filter(|script| script.end >= time);
                open.map(|script| script.window.start).fold(time, Time::min)
            }
            Executor::Agent | Executor::McpServer(_) => time,
        }
    }

    fn new_window(&mut self, claim: &Claim, report: &Tool, is_script: bool) -> CallWindow {
        self.next_serial += 1;
        CallWindow {
            call: Call::new(report.call.clone()),
            executor: claim.executor,
            start: Time::MAX,
            targets: Targets::default(),
            bridge_port: claim.bridge_port,
            is_script,
            serial: self.next_serial,
        }
    }

    fn store(&mut self, window: CallWindow, overflow: &mut Overflow) -> Arc<CallWindow> {
        let (serial, window) = (window.serial, Arc::new(window));
        if let Some(known) = self.by_serial.get_mut(&serial) {
            if known.end == Time::MAX {
                self.open_weight = self.open_weight + window.weight() - known.window.weight();
            }
            known.window = window.clone();
            return window;
        }
        while self.open_weight + window.weight() > OPEN_WEIGHT_MAX
            && let Some(&(_, oldest)) = self.by_end.range((Time::MAX, 0)..).next()
        {
            self.remove(oldest);
            overflow.count(TOO_MANY_OPEN);
        }
        if window.is_script {
            self.scripts.push_front(serial);
            self.scripts.truncate(SCRIPTS_MAX);
        }
        self.by_id
            .entry(window.id().clone())
            .or_default()
            .push(serial);
        self.by_end.insert((Time::MAX, serial));
        self.open_count += 1;
        self.open_weight += window.weight();
        let tracked = TrackedCall {
            window: window.clone(),
            end: Time::MAX,
            keys: BTreeSet::new(),
        };
        self.by_serial.insert(serial, tracked);
        window
    }

    fn set_end(&mut self, serial: u64, end: Time) {
        let Some(call) = self
            .by_serial
            .get_mut(&serial)
            .filter(|call| end < call.end)
        else {
            return;
        };
        if call.end == Time::MAX {
            self.open_count -= 1;
            self.open_weight -= call.window.weight();
        }
        self.by_end.remove(&(call.end, serial));
        self.by_end.insert((end, serial));
        call.end = end;
        if let Some(server) = call.window.server()
            && !self.has_answered(server, end)
        {
            self.first_answers.insert(server, end);
        }
    }

    fn remove(&mut self, serial: u64) {
        let Some(call) = self.by_serial.remove(&serial) else {
            return;
        };
        if call.end == Time::MAX {
            self.open_count -= 1;
            self.open_weight -= call.window.weight();
        }
        self.by_end.remove(&(call.end, serial));
        for key in call.keys {
            self.by_key.remove(&(key, serial));
        }
        if let Some(serials) = self.by_id.get_mut(call.window.id()) {
            serials.retain(|other| *other != serial);
            if serials.is_empty() {
                self.by_id.remove(call.window.id());
            }
        }
    }
}

/// Oldest first. A call that has two windows stands once, with the one that is not the agent's.
pub fn in_order<'a>(calls: impl IntoIterator<Item = &'a TrackedCall>) -> Vec<Arc<CallWindow>> {
    let mut calls: Vec<_> = calls.into_iter().map(|call| call.window.clone()).collect();
    calls.sort_by_key(|call| (call.id().clone(), call.executor == Executor::Agent));
    calls.dedup_by(|a, b| a.id() == b.id());
    calls.sort_by_key(|call| call.start);
    calls
}

/// Keeps only the items that fit, unless none does.
pub fn prefer<T>(items: &mut Vec<T>, fits: impl Fn(&T) -> bool) {
    if items.iter().any(&fits) {
        items.retain(fits);
    }
}
