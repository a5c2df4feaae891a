//! The collector: the one loop in which a sandbox's sources are read and its trail is written.

pub mod control;
#[cfg_attr(not(feature = "ebpf"), path = "no_kernel.rs")]
pub mod kernel;
mod recording;
mod serve;
mod standalone;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::kernel::Kernel;
use self::recording::Recording;
pub use self::serve::serve;
pub use self::standalone::standalone;
use crate::clock::Clock;
use crate::event::{Coverage, Event, Kind, Source, Time};
use crate::source::ingest::Ingest;
use crate::trail::Writer;

/// The pause between batches. Waking for each record would cost the sandbox more than all the rest.
const TICK: Duration = Duration::from_millis(10);
/// How far behind events are stored, so that they go in by time and a fork can be seen with its exec.
const LAG: Duration = Duration::from_millis(8);

struct Collector {
    clock: Clock,
    kernel: Option<Kernel>,
    ingest: Ingest,
    recording: Recording,
    coverage: Coverage,
    /// `None` when nothing is under way, and the loop can sleep until something happens.
    pause: Option<Duration>,
}

impl Collector {
    fn start(
        clock: Clock,
        writer: Writer,
        kernel: Option<Kernel>,
        ingest: Ingest,
        coverage: Coverage,
        started: Time,
    ) -> Collector {
        let mut collector =
            Collector { clock, kernel, ingest, recording: Recording::new(writer), coverage, pause: Some(TICK) };
        collector.mark(Kind::SandboxStart, started);
        collector
    }

    /// Waits for something to do, for at most `limit`, and does it. Returns whether `other` is readable.
    fn turn(&mut self, other: Option<BorrowedFd>, limit: Option<Duration>) -> bool {
        let ring = self.kernel.as_ref().filter(|_| self.pause.is_none()).map(Kernel::descriptor);
        let descriptors = other.into_iter().chain(self.ingest.descriptors()).chain(ring);
        let mut watched: Vec<_> = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
        let timeout = self.pause.into_iter().chain(limit).min().and_then(|timeout| timeout.try_into().ok());
        let _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
        let is_other_readable = other.is_some() && watched[0].any() == Some(true);
        self.collect();
        is_other_readable
    }

    fn collect(&mut self) {
        let now = self.clock.now();
        let (mut observed, mut reports) = (Vec::new(), Vec::new());
        // The ring first: a tap reports a call before the server gets it, so every call behind these is then waiting.
        let is_behind = self.kernel.as_mut().is_some_and(|kernel| kernel.drain(now, &mut observed));
        self.ingest.read(&mut reports);
        let is_active = !observed.is_empty() || self.kernel.as_ref().is_some_and(Kernel::is_waiting);
        let seen_up_to = observed.iter().map(|event| event.time).max().filter(|_| is_behind).unwrap_or(now);

        self.recording.learn(reports, observed);
        self.recording.store(seen_up_to - LAG, now);
        self.pause =
            if is_behind { Some(Duration::ZERO) } else { (is_active || self.recording.has_pending()).then_some(TICK) };
    }

    /// Stores all that is left, and the `sandbox.stop`. The trail stays open for its readers to finish.
    fn stop(mut self) -> Writer {
        self.catch_up();
        let (mut observed, mut reports) = (Vec::new(), Vec::new());
        if let Some(kernel) = &mut self.kernel {
            kernel.finish(&mut observed);
        }
        self.ingest.close(&mut reports);
        self.recording.learn(reports, observed);
        self.recording.store(Time::MAX, self.clock.now());
        self.mark(Kind::SandboxStop, self.clock.now());
        self.recording.into_writer()
    }

    /// Reads what is waiting now, though not for ever if more keeps coming.
    fn catch_up(&mut self) {
        let deadline = self.clock.now() + Duration::from_secs(5);
        loop {
            self.collect();
            let mut senders: Vec<_> =
                self.ingest.descriptors().map(|sender| PollFd::new(sender, PollFlags::POLLIN)).collect();
            let has_more = self.pause == Some(Duration::ZERO) || poll(&mut senders, PollTimeout::ZERO) != Ok(0);
            if !has_more || self.clock.now() > deadline {
                return;
            }
        }
    }

    fn mark(&mut self, kind: Kind, time: Time) {
        let event =
            Event::new(time, kind, Source::Sandtrail).with(|detail| detail.coverage = Some(self.coverage.clone()));
        self.recording.learn(Vec::new(), vec![event]);
        self.recording.store(Time::MAX, time);
    }
}
