//! The collector: the loop that reads sandboxes' sources and writes their trails.
//!
//! `run` has a collector for its one sandbox. The daemon has one for all of its sandboxes.

pub mod control;
#[cfg_attr(not(probes), path = "no_kernel.rs")]
pub mod kernel;
mod logs;
mod recording;
pub mod running_sandbox;
mod serve;
mod servers;
mod settings;
pub mod shutdown;
mod standalone;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::kernel::KernelSource;
pub use self::recording::{Conclusion, Recording};
pub use self::serve::serve;
pub use self::settings::RecordingSettings;
pub use self::standalone::standalone;
use crate::clock::Clock;
use crate::event::text::head;
use crate::event::{Event, GapReason, Health, Kind, Source, Time, Trust, Workspace};
use crate::trail::TrailWriter;
use crate::waker::{Waker, WakerHandle};

/// The pause between batches. Waking for each record would slow the sandbox more than all the other
/// work does.
const TICK: Duration = Duration::from_millis(10);
/// How often the loop wakes when its only work is to wait for pending findings.
const FINDINGS_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long events wait before they are stored, so that they can be sorted by time and a fork is
/// seen together with its exec.
const STORE_DELAY: Duration = Duration::from_millis(8);

/// Identifies one of a collector's recordings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordingKey(u64);

/// Something that the collector's owner must act on. A token is the probes' id for a cgroup and its
/// descendants.
pub enum CollectorNotice {
    /// The probes have enrolled a new cgroup: its token, path and time of creation. Its records are
    /// buffered until it is assigned to a recording or discarded.
    CgroupCreated(u32, PathBuf, Time),
    /// The cgroup with this token has been removed.
    CgroupRemoved(u32),
    /// The kernel lost records, which may include the creation or removal of cgroups.
    RecordsLost,
    /// A bridge on the host (first pid) has started a server (second pid) that waits to be
    /// recorded.
    ServerWaiting(RecordingKey, u32, u32),
    /// The sandbox made a TCP connection: the local port, then the remote port.
    Connected(RecordingKey, u16, u16),
    /// A run's events are stored, and its trail waits for [`Collector::conclude`].
    Ending(RecordingKey),
    /// The sandbox's last event is stored. The owner must seal the trail.
    Closed(RecordingKey, Box<TrailWriter>),
}

/// What the probes have reported since the last batch.
#[derive(Default)]
struct KernelBatch {
    events: foldhash::HashMap<RecordingKey, Vec<Event>>,
    notices: Vec<CollectorNotice>,
    /// If more is waiting, the time of the last record taken.
    stopped_at: Option<Time>,
}

pub struct Collector {
    pub clock: Clock,
    pub kernel: Option<KernelSource>,
    pub recordings: BTreeMap<RecordingKey, Recording>,
    /// How many trails may have their files open at once.
    pub open_trails_max: usize,
    /// Every kernel record up to this time has been read.
    pub drained_up_to: Time,
    /// How many events the closed recordings stored.
    pub closed_stored: u64,
    /// How many events the closed recordings lost.
    pub closed_lost: u64,
    /// How long a recording goes on after its sandbox, for the host's logs to catch up.
    pub linger: Duration,
    waker: Waker,
    servers: Vec<servers::HostServer>,
    last_key: u64,
    /// How long until the next batch. `None` if the loop can sleep until a source is readable.
    pause: Option<Duration>,
}

impl Collector {
    pub fn new(clock: Clock, kernel: Option<KernelSource>) -> io::Result<Collector> {
        Ok(Collector {
            clock,
            kernel,
            recordings: BTreeMap::new(),
            open_trails_max: usize::MAX,
            drained_up_to: clock.now(),
            closed_stored: 0,
            closed_lost: 0,
            linger: Duration::ZERO,
            waker: Waker::new()?,
            servers: Vec::new(),
            last_key: 0,
            pause: Some(TICK),
        })
    }

    /// Lets another thread wake the loop.
    pub fn waker_handle(&self) -> WakerHandle {
        self.waker.handle.clone()
    }

    /// Adds a batch from one of the host's logs or proxies to a recording, and stores what is due.
    pub fn store_log_batch(&mut self, key: RecordingKey, batch: crate::source::logs::ClaimBatch) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.accept_log_batch(batch, self.clock.now());
            recording.store(self.drained_up_to - STORE_DELAY, self.clock.now());
            self.limit_open_trails(key);
        }
        self.pause = Some(Duration::ZERO);
    }

    /// Adds a recording to the loop.
    pub fn open(&mut self, recording: Recording) -> RecordingKey {
        self.last_key += 1;
        self.recordings
            .insert(RecordingKey(self.last_key), recording);
        self.limit_open_trails(RecordingKey(self.last_key));
        self.pause = Some(Duration::ZERO);
        RecordingKey(self.last_key)
    }

    /// Ends a recording once all that has happened in it until now is stored.
    /// [`CollectorNotice::Closed`] follows.
    pub fn close(&mut self, key: RecordingKey) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording
                .closing
                .get_or_insert(self.clock.now() + self.linger);
            self.pause = Some(Duration::ZERO);
        }
    }

    /// Hands a tap's connection to a recording.
    pub fn add_tap(
        &mut self,
        key: RecordingKey,
        stream: UnixStream,
        pid: u32,
        trust: Trust,
        bridge_port: Option<u16>,
    ) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            let mut reports = Vec::new();
            recording
                .ingest
                .try_add_connection(stream, pid, trust, bridge_port, &mut reports);
            recording.accept(reports, Vec::new());
        }
    }

    /// Adds an event that sandtrail itself made to a recording.
    pub fn add_event(&mut self, key: RecordingKey, event: Event) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.accept(Vec::new(), vec![event]);
            self.pause = Some(Duration::ZERO);
        }
    }

    /// Records a change in the health of one of a run's exporters. The text comes from an
    /// unprivileged process, so its length is limited.
    pub fn add_exporter_health(&mut self, key: RecordingKey, health: Health) {
        const TEXT_MAX: usize = 1024;
        let name = head(health.part.trim_start_matches("export "), TEXT_MAX);
        let reason = health.reason.map(|reason| head(&reason, TEXT_MAX).into());
        let event = Event::health(self.clock.now(), &format!("export {name}"), reason);
        self.add_event(key, event);
    }

    /// Adds a part of what `run` has seen of its folder. `None` means that no more will come.
    pub fn conclude(&mut self, key: RecordingKey, part: Option<Workspace>) {
        let Some(recording) = self.recordings.get_mut(&key) else {
            return;
        };
        match part {
            Some(workspace) => recording.add_workspace(workspace, self.clock.now()),
            None => recording.conclusion = Conclusion::None,
        }
        self.pause = Some(Duration::ZERO);
    }

    /// `run` has gone. If it had yet to conclude, nobody knows what was destroyed.
    pub fn abandon_conclusion(&mut self, key: RecordingKey) {
        if self
            .recordings
            .get(&key)
            .is_some_and(|it| it.conclusion != Conclusion::None)
        {
            let gap = Event::gap(
                self.clock.now(),
                Source::Sandtrail,
                GapReason::Unchecked,
                None,
            );
            self.add_event(
                key,
                gap.with_problem("run was killed before it could check for destroyed work".into()),
            );
        }
        self.conclude(key, None);
    }

    /// Waits until a source or one of `others` is readable, for at most `limit`.
    /// Returns whether one of `others` is.
    pub fn wait(&self, others: &[BorrowedFd], limit: Option<Duration>) -> bool {
        let readable = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
        let mut watched: Vec<_> = others.iter().copied().map(readable).collect();
        for recording in self.recordings.values() {
            watched.extend(recording.ingest.descriptors().map(readable));
        }
        // While the loop is active it reads the ring on a timer, so that records come in batches.
        if self.pause.is_none()
            && let Some(kernel) = &self.kernel
        {
            watched.push(readable(kernel.descriptor()));
        }
        watched.push(readable(self.waker.as_fd()));

        let timeout = [self.next_wakeup(), limit].into_iter().flatten().min();
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
        watched[..others.len()]
            .iter()
            .any(|other| other.any() == Some(true))
    }

    /// How soon the loop must run again even if no source is readable.
    fn next_wakeup(&self) -> Option<Duration> {
        if self.pause.is_none() && self.recordings.values().any(|it| it.rules.has_pending()) {
            return Some(FINDINGS_POLL_INTERVAL);
        }
        self.pause
    }

    /// Takes a batch from every source, and stores what is due.
    pub fn collect(&mut self) -> Vec<CollectorNotice> {
        let now = self.clock.now();
        // Read the ring before the taps. A tap reports a call before the server gets it, so the
        // call behind each of these events is then ready to be read.
        let KernelBatch {
            mut events,
            mut notices,
            stopped_at,
        } = match &mut self.kernel {
            Some(kernel) => kernel.drain(now),
            None => KernelBatch::default(),
        };
        self.drained_up_to = stopped_at.unwrap_or(now);
        self.waker.reset();
        let mut has_more = stopped_at.is_some();
        let mut is_active =
            !events.is_empty() || self.kernel.as_ref().is_some_and(KernelSource::is_waiting);

        for key in self.recordings.keys().copied().collect::<Vec<_>>() {
            let Some(recording) = self.recordings.get_mut(&key) else {
                continue;
            };
            let observed = events.remove(&key).unwrap_or_default();
            for event in &observed {
                recording.ingest.expected.observe(event);
            }
            let mut reports = Vec::new();
            recording.ingest.read(&mut reports);
            let was_open = recording.writer.is_open();
            let has_reports = !reports.is_empty();
            notices.extend(
                observed
                    .iter()
                    .filter_map(|event| connection_notice(key, event)),
            );
            recording.accept(reports, observed);
            for (bridge, pid) in recording.servers.drain(..) {
                notices.push(CollectorNotice::ServerWaiting(key, bridge, pid));
            }
            has_more |= recording.read_logs(self.clock.now());
            if recording.is_finished(self.drained_up_to, has_reports)
                && recording.is_concluded(now, || notices.push(CollectorNotice::Ending(key)))
            {
                if let Some(writer) = self.finish(key, Recording::stop) {
                    notices.push(CollectorNotice::Closed(key, Box::new(writer)));
                }
                continue;
            }
            recording.store(self.drained_up_to - STORE_DELAY, now);
            is_active |= recording.is_busy();
            if !was_open && recording.writer.is_open() {
                self.limit_open_trails(key);
            }
        }
        self.pause = if has_more {
            Some(Duration::ZERO)
        } else if is_active {
            Some(TICK)
        } else {
            None
        };
        notices
    }

    /// Closes the collector's only recording, and runs the loop until its last event is stored.
    /// `conclude` is called if the recording waits for that.
    pub fn stop(
        &mut self,
        key: RecordingKey,
        mut conclude: impl FnMut(&mut Collector),
    ) -> Option<TrailWriter> {
        self.close(key);
        while self.recordings.contains_key(&key) {
            self.wait(&[], None);
            match self.collect().pop() {
                Some(CollectorNotice::Closed(_, writer)) => return Some(*writer),
                Some(CollectorNotice::Ending(_)) => conclude(self),
                _ => {}
            }
        }
        None
    }

    /// Takes a recording away, and has `end` store what is left of it.
    pub fn finish(
        &mut self,
        key: RecordingKey,
        end: impl FnOnce(Recording, Time) -> TrailWriter,
    ) -> Option<TrailWriter> {
        let mut recording = self.recordings.remove(&key)?;
        let observed = self.kernel.as_mut().map(|kernel| kernel.finish(key));
        let mut reports = Vec::new();
        recording.ingest.close(&mut reports);
        recording.accept(reports, observed.unwrap_or_default());
        let stored = recording.stored;
        let first = recording.writer.next_seq();
        self.closed_lost = self.closed_lost.saturating_add(recording.lost);
        let mut writer = end(recording, self.clock.now());
        self.closed_stored += stored + writer.next_seq() - first;
        writer.close_connection();
        Some(writer)
    }

    /// Closes the files of the trail that has been quiet for longest, if too many are open.
    fn limit_open_trails(&mut self, except: RecordingKey) {
        let mut open: Vec<_> = self
            .recordings
            .iter_mut()
            .filter(|(key, other)| **key != except && other.writer.is_open())
            .collect();
        if open.len() >= self.open_trails_max
            && let Some((_, quietest)) = open
                .iter_mut()
                .min_by_key(|(_, recording)| recording.last_written)
        {
            quietest.writer.close_connection();
        }
    }
}

fn connection_notice(key: RecordingKey, event: &Event) -> Option<CollectorNotice> {
    if event.kind != Kind::NetConnect {
        return None;
    }
    let net = event.detail().net.as_ref()?;
    Some(CollectorNotice::Connected(key, net.local_port?, net.port?))
}
