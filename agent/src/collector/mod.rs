//! The collector: the one loop in which sandboxes' sources are read and their trails are written. `run` has one for its
//! sandbox, and the daemon one for all of its.

pub mod control;
pub mod finish;
#[cfg_attr(not(probes), path = "no_kernel.rs")]
pub mod kernel;
mod logs;
pub mod reach;
mod recording;
mod serve;
mod servers;
mod standalone;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::kernel::Kernel;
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
const WEIGHING_PAUSE: Duration = Duration::from_millis(200);
/// How far behind events are stored, so that they go in by time and a fork can be seen with its exec.
const LAG: Duration = Duration::from_millis(8);

/// Which of a collector's sandboxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

/// What a turn of the loop has to tell its owner. A token stands for one cgroup and all beneath it.
pub enum Notice {
    /// The probes have enrolled a new cgroup, whose events are held until it is kept or discarded.
    Appeared(u32, PathBuf, Time),
    Removed(u32),
    /// Records were lost, and news of cgroups may have been among them.
    Lost,
    /// A bridge on the host, by its pid, has a child that waits to be recorded as its server.
    Server(Key, u32, u32),
    /// A TCP connection was made, from this port to that.
    Connected(Key, u16, u16),
    /// The sandbox's last event is stored. The trail is yet to be sealed.
    Closed(Key, Box<Writer>),
}

/// What the kernel has told of since the last turn.
#[derive(Default)]
struct Batch {
    events: foldhash::HashMap<Key, Vec<Event>>,
    notices: Vec<Notice>,
    /// If more is waiting, the time of the last record taken.
    stopped_at: Option<Time>,
}

pub struct Collector {
    pub clock: Clock,
    pub kernel: Option<Kernel>,
    pub recordings: BTreeMap<Key, Recording>,
    /// How many trails may have their files open at once.
    pub open_max: usize,
    /// All that the kernel saw up to this time has been taken.
    pub seen_up_to: Time,
    /// How many events the recordings that have ended stored, and lost.
    pub closed: (u64, u64),
    /// How long a recording goes on after its sandbox, for the host's logs to catch up.
    pub linger: Duration,
    bell: Bell,
    servers: Vec<servers::Server>,
    opened: u64,
    /// `None` when nothing is under way, and the loop can sleep until something happens.
    pause: Option<Duration>,
}

impl Collector {
    pub fn new(clock: Clock, kernel: Option<Kernel>) -> io::Result<Collector> {
        let (recordings, seen_up_to) = (BTreeMap::new(), clock.now());
        Ok(Collector {
            clock,
            kernel,
            recordings,
            open_max: usize::MAX,
            seen_up_to,
            closed: (0, 0),
            linger: Duration::ZERO,
            bell: Bell::new()?,
            servers: Vec::new(),
            opened: 0,
            pause: Some(TICK),
        })
    }

    /// For a thread that has something for the loop.
    pub fn rope(&self) -> Rope {
        self.bell.rope.clone()
    }

    /// Stores a batch of a log that is not the sandbox's own, if that can be done at once.
    pub fn deliver(&mut self, key: Key, batch: crate::source::logs::Batch) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.take_logged(batch, self.clock.now());
            recording.store(self.seen_up_to - LAG, self.clock.now());
            self.park_some(key);
        }
        self.pause = Some(Duration::ZERO);
    }

    pub fn open(&mut self, recording: Recording) -> Key {
        self.opened += 1;
        self.recordings.insert(Key(self.opened), recording);
        self.park_some(Key(self.opened));
        self.pause = Some(Duration::ZERO);
        Key(self.opened)
    }

    /// Ends a recording once all that has happened in it until now is stored. [`Notice::Closed`] follows.
    pub fn close(&mut self, key: Key) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording
                .closing
                .get_or_insert(self.clock.now() + self.linger);
            self.pause = Some(Duration::ZERO);
        }
    }

    pub fn admit_tap(&mut self, key: Key, stream: UnixStream, pid: u32, trust: Trust) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            let mut reports = Vec::new();
            recording.ingest.admit(stream, pid, trust, &mut reports);
            recording.learn(reports, Vec::new());
        }
    }

    /// Adds an event of the collector's own to a trail.
    pub fn note(&mut self, key: Key, event: Event) {
        if let Some(recording) = self.recordings.get_mut(&key) {
            recording.learn(Vec::new(), vec![event]);
            self.pause = Some(Duration::ZERO);
        }
    }

    /// The same for what a run says of one of its exporters.
    pub fn note_exporter(&mut self, key: Key, Health { part, reason, .. }: Health) {
        const TEXT_MAX: usize = 1024;
        let part = format!(
            "export {}",
            head(part.trim_start_matches("export "), TEXT_MAX)
        );
        self.note(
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
            .map(Kernel::descriptor);
        let taps = self
            .recordings
            .values()
            .flat_map(|recording| recording.ingest.descriptors());
        let descriptors = others
            .iter()
            .copied()
            .chain(taps)
            .chain(ring)
            .chain([self.bell.as_fd()]);
        let mut watched: Vec<_> = descriptors
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        let is_weighing = self.pause.is_none()
            && self
                .recordings
                .values()
                .any(|recording| recording.judge.is_waiting());
        let timeout = self
            .pause
            .into_iter()
            .chain(limit)
            .chain(is_weighing.then_some(WEIGHING_PAUSE))
            .min()
            .and_then(|timeout| timeout.try_into().ok());
        let _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
        watched[..others.len()]
            .iter()
            .any(|other| other.any() == Some(true))
    }

    /// Takes a batch from every source, and stores what is due.
    pub fn collect(&mut self) -> Vec<Notice> {
        let now = self.clock.now();
        // The ring first: a tap reports a call before the server gets it, so every call behind these is then waiting.
        let Batch {
            mut events,
            mut notices,
            stopped_at,
        } = self
            .kernel
            .as_mut()
            .map(|kernel| kernel.drain(now))
            .unwrap_or_default();
        self.seen_up_to = stopped_at.unwrap_or(now);
        self.bell.silence();
        let mut has_more = stopped_at.is_some();
        let mut is_active =
            !events.is_empty() || self.kernel.as_ref().is_some_and(Kernel::is_waiting);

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
            notices.extend(
                connections
                    .filter_map(|net| Some(Notice::Connected(key, net.local_port?, net.port?))),
            );
            recording.learn(reports, observed);
            notices.extend(
                recording
                    .servers
                    .drain(..)
                    .map(|(bridge, pid)| Notice::Server(key, bridge, pid)),
            );
            has_more |= recording.read_logs(self.clock.now());
            if recording.is_over(self.seen_up_to, has_reports) {
                notices.extend(
                    self.finish(key, Recording::stop)
                        .map(|writer| Notice::Closed(key, Box::new(writer))),
                );
                continue;
            }
            recording.store(self.seen_up_to - LAG, now);
            is_active |= recording.is_busy();
            if !was_open && recording.writer.is_open() {
                self.park_some(key);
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
    pub fn stop(&mut self, key: Key) -> Option<Writer> {
        self.close(key);
        while self.recordings.contains_key(&key) {
            self.wait(&[], None);
            if let Some(Notice::Closed(_, writer)) = self.collect().pop() {
                return Some(*writer);
            }
        }
        None
    }

    /// Takes a recording away, and has `end` store what is left of it.
    pub fn finish(
        &mut self,
        key: Key,
        end: impl FnOnce(Recording, Time) -> Writer,
    ) -> Option<Writer> {
        let mut recording = self.recordings.remove(&key)?;
        let (mut reports, observed) = (
            Vec::new(),
            self.kernel.as_mut().map(|kernel| kernel.finish(key)),
        );
        recording.ingest.close(&mut reports);
        recording.learn(reports, observed.unwrap_or_default());
        let (stored, first) = (recording.stored, recording.writer.next_seq());
        self.closed.1 = self.closed.1.saturating_add(recording.lost);
        let mut writer = end(recording, self.clock.now());
        self.closed.0 += stored + writer.next_seq() - first;
        writer.park();
        Some(writer)
    }

    /// Closes the files of the trail that has been quiet for longest, if too many are open.
    pub fn park_some(&mut self, except: Key) {
        let mut open: Vec<_> = self
            .recordings
            .iter_mut()
            .filter(|(key, other)| **key != except && other.writer.is_open())
            .collect();
        if open.len() >= self.open_max
            && let Some((_, quietest)) = open
                .iter_mut()
                .min_by_key(|(_, recording)| recording.last_written)
        {
            quietest.writer.park();
        }
    }
}
