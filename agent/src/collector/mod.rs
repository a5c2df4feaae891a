//! The collector: the one loop in which sandboxes' sources are read and their trails are written. `run` has one for its
//! sandbox, and the daemon one for all of its.

pub mod control;
#[cfg_attr(not(probes), path = "no_kernel.rs")]
pub mod kernel;
mod logs;
pub mod reach;
mod recording;
mod serve;
mod servers;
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
pub use self::recording::Recording;
pub use self::serve::serve;
pub use self::standalone::standalone;
use crate::bell::{Bell, Rope};
use crate::clock::Clock;
use crate::event::text::head;
use crate::event::{Event, Health, Kind, Time, Trust};
use crate::trail::Writer;

/// The pause between batches. Waking for each record would cost the sandbox more than all the rest.
const TICK: Duration = Duration::from_millis(10);
/// The pause when there is nothing to do but to wait for findings to settle.
const FINDINGS_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How far behind events are stored, so that they go in by time and a fork can be seen with its exec.
const STORE_DELAY: Duration = Duration::from_millis(8);

/// Which of a collector's sandboxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordingKey(u64);

/// What a turn of the loop has to tell its owner. A token stands for one cgroup and all beneath it.
pub enum CollectorNotice {
    /// The probes have enrolled a new cgroup, whose events are held until it is kept or discarded.
    CgroupCreated(u32, PathBuf, Time),
    CgroupRemoved(u32),
    /// Records were lost, and news of cgroups may have been among them.
    RecordsLost,
    /// A bridge on the host, by its pid, has a child that waits to be recorded as its server.
    ServerWaiting(RecordingKey, u32, u32),
    /// A TCP connection was made, from this port to that.
    Connected(RecordingKey, u16, u16),
    /// The sandbox's last event is stored. The trail is yet to be sealed.
    Closed(RecordingKey, Box<Writer>),
}

/// What the kernel has told of since the last turn.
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
    /// All that the kernel saw up to this time has been taken.
    pub drained_up_to: Time,
    /// How many events the closed recordings stored.
    pub closed_stored: u64,
    /// How many events the closed recordings lost.
    pub closed_lost: u64,
    /// How long a recording goes on after its sandbox, for the host's logs to catch up.
    pub linger: Duration,
    waker: Bell,
    servers: Vec<servers::HostServer>,
    last_key: u64,
    /// `None` when nothing is under way, and the loop can sleep until something happens.
    pause: Option<Duration>,
}

impl Collector {
    pub fn new(clock: Clock, kernel: Option<KernelSource>) -> io::Result<Collector> {
        let (recordings, drained_up_to) = (BTreeMap::new(), clock.now());
        Ok(Collector {
            clock,
            kernel,
            recordings,
            open_trails_max: usize::MAX,
            drained_up_to,
            closed_stored: 0,
            closed_lost: 0,
            linger: Duration::ZERO,
            waker: Bell::new()?,
            servers: Vec::new(),
            last_key: 0,
            pause: Some(TICK),
        })
    }

    /// For a thread that has something for the loop.
    pub fn waker_handle(&self) -> Rope {
        self.waker.rope.clone()
    }

    /// Stores a batch of a log that is not the sandbox's own, if that can be done at once.
    pub fn store_log_batch(&mut self, key: RecordingKey, batch: crate::source::logs::Batch) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.accept_log_batch(batch, self.clock.now());
            recording.store(self.drained_up_to - STORE_DELAY, self.clock.now());
            self.limit_open_trails(key);
        }
        self.pause = Some(Duration::ZERO);
    }

    pub fn open(&mut self, recording: Recording) -> RecordingKey {
        self.last_key += 1;
        self.recordings
            .insert(RecordingKey(self.last_key), recording);
        self.limit_open_trails(RecordingKey(self.last_key));
        self.pause = Some(Duration::ZERO);
        RecordingKey(self.last_key)
    }

    /// Ends a recording once all that has happened in it until now is stored. [`CollectorNotice::Closed`] follows.
    pub fn close(&mut self, key: RecordingKey) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording
                .closing
                .get_or_insert(self.clock.now() + self.linger);
            self.pause = Some(Duration::ZERO);
        }
    }

    pub fn add_tap(&mut self, key: RecordingKey, stream: UnixStream, pid: u32, trust: Trust) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            let mut reports = Vec::new();
            recording.ingest.admit(stream, pid, trust, &mut reports);
            recording.accept(reports, Vec::new());
        }
    }

    /// Adds an event of the collector's own to a trail.
    pub fn add_event(&mut self, key: RecordingKey, event: Event) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.accept(Vec::new(), vec![event]);
            self.pause = Some(Duration::ZERO);
        }
    }

    /// The same for what a run says of one of its exporters.
    pub fn add_exporter_health(&mut self, key: RecordingKey, Health { part, reason, .. }: Health) {
        const TEXT_MAX: usize = 1024;
        let part = format!(
            "export {}",
            head(part.trim_start_matches("export "), TEXT_MAX)
        );
        self.add_event(
            key,
            Event::health(
                self.clock.now(),
                &part,
                reason.map(|reason| head(&reason, TEXT_MAX).into()),
            ),
        );
    }

    /// Waits until a source or one of `others` is readable, for at most `limit`. Returns whether one of `others` is.
    pub fn wait(&self, others: &[BorrowedFd], limit: Option<Duration>) -> bool {
        let ring = self
            .kernel
            .as_ref()
            .filter(|_| self.pause.is_none())
            .map(KernelSource::descriptor);
        let taps = self
            .recordings
            .values()
            .flat_map(|recording| recording.ingest.descriptors());
        let descriptors = others
            .iter()
            .copied()
            .chain(taps)
            .chain(ring)
            .chain([self.waker.as_fd()]);
        let mut watched: Vec<_> = descriptors
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        let is_weighing = self.pause.is_none()
            && self
                .recordings
                .values()
                .any(|recording| recording.rules.is_waiting());
        let timeout = self
            .pause
            .into_iter()
            .chain(limit)
            .chain(is_weighing.then_some(FINDINGS_POLL_INTERVAL))
            .min()
            .and_then(|timeout| timeout.try_into().ok());
        let _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
        watched[..others.len()]
            .iter()
            .any(|other| other.any() == Some(true))
    }

    /// Takes a batch from every source, and stores what is due.
    pub fn collect(&mut self) -> Vec<CollectorNotice> {
        let now = self.clock.now();
        // The ring first: a tap reports a call before the server gets it, so every call behind these is then waiting.
        let KernelBatch {
            mut events,
            mut notices,
            stopped_at,
        } = self
            .kernel
            .as_mut()
            .map(|kernel| kernel.drain(now))
            .unwrap_or_default();
        self.drained_up_to = stopped_at.unwrap_or(now);
        self.waker.silence();
        let mut has_more = stopped_at.is_some();
        let mut is_active =
            !events.is_empty() || self.kernel.as_ref().is_some_and(KernelSource::is_waiting);

        for key in self.recordings.keys().copied().collect::<Vec<_>>() {
            let Some(recording) = self.recordings.get_mut(&key) else {
                continue;
            };
            let mut reports = Vec::new();
            recording.ingest.read(&mut reports);
            let (was_open, has_reports) = (recording.writer.is_open(), !reports.is_empty());
            let observed = events.remove(&key).unwrap_or_default();
            let connections = observed
                .iter()
                .filter(|it| it.kind == Kind::NetConnect)
                .filter_map(|it| it.detail().net.as_ref());
            notices.extend(connections.filter_map(|net| {
                Some(CollectorNotice::Connected(key, net.local_port?, net.port?))
            }));
            recording.accept(reports, observed);
            notices.extend(
                recording
                    .servers
                    .drain(..)
                    .map(|(bridge, pid)| CollectorNotice::ServerWaiting(key, bridge, pid)),
            );
            has_more |= recording.read_logs(self.clock.now());
            if recording.is_finished(self.drained_up_to, has_reports) {
                notices.extend(
                    self.finish(key, Recording::stop)
                        .map(|writer| CollectorNotice::Closed(key, Box::new(writer))),
                );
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
        } else {
            is_active.then_some(TICK)
        };
        notices
    }

    /// Closes the only recording, and waits until that is done.
    pub fn stop(&mut self, key: RecordingKey) -> Option<Writer> {
        self.close(key);
        while self.recordings.contains_key(&key) {
            self.wait(&[], None);
            if let Some(CollectorNotice::Closed(_, writer)) = self.collect().pop() {
                return Some(*writer);
            }
        }
        None
    }

    /// Takes a recording away, and has `end` store what is left of it.
    pub fn finish(
        &mut self,
        key: RecordingKey,
        end: impl FnOnce(Recording, Time) -> Writer,
    ) -> Option<Writer> {
        let mut recording = self.recordings.remove(&key)?;
        let (mut reports, observed) = (
            Vec::new(),
            self.kernel.as_mut().map(|kernel| kernel.finish(key)),
        );
        recording.ingest.close(&mut reports);
        recording.accept(reports, observed.unwrap_or_default());
        let (stored, first) = (recording.stored, recording.writer.next_seq());
        self.closed_lost = self.closed_lost.saturating_add(recording.lost);
        let mut writer = end(recording, self.clock.now());
        self.closed_stored += stored + writer.next_seq() - first;
        writer.park();
        Some(writer)
    }

    /// Closes the files of the trail that has been quiet for longest, if too many are open.
    pub fn limit_open_trails(&mut self, except: RecordingKey) {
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
            quietest.writer.park();
        }
    }
}
