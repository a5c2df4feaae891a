//! The probes, as one sandbox's source.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;

use crate::clock::Clock;
use crate::event::{Event, Kind, Lack, Source, Time};
use crate::sandbox::Cgroup;
use crate::source::kernel::{Probes, SMALLEST_RING, Translator};

/// A run has one sandbox.
const TOKEN: u32 = 1;
const RECORDS_AT_ONCE: usize = 4096;

pub struct Kernel {
    probes: Probes,
    translator: Translator,
    /// From this time on, processes leave because the run has ended, not by their own act.
    released: Time,
}

impl Kernel {
    /// Starts recording `cgroup`, and says what will not be seen of it.
    pub fn start(cgroup: &Cgroup, ring_bytes: u32, clock: Clock) -> Result<(Kernel, Vec<Lack>)> {
        let mut probes = Probes::load(ring_bytes)?;
        for verdict in probes.verdicts.iter().filter(|verdict| verdict.loaded) {
            log::debug!("the probe {} loaded in {} ms", verdict.probe, verdict.duration_ms);
        }
        let lacks = probes.enrol(cgroup, TOKEN)?;
        Ok((Kernel { probes, translator: Translator::new(clock), released: Time::MAX }, lacks))
    }

    /// Loads the probes without recording anything, and says what they would not see.
    pub fn rehearse() -> Result<Vec<Lack>> {
        Ok(Probes::load(SMALLEST_RING)?.verdicts.into_iter().filter_map(|verdict| verdict.lack).collect())
    }

    pub fn expect_command(&mut self, pid: u32) {
        self.translator.newborn = Some(pid);
    }

    pub fn expect_release(&mut self, now: Time) {
        self.released = now;
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.probes.as_fd()
    }

    /// Takes a batch of events. Returns whether more are waiting.
    pub fn drain(&mut self, now: Time, out: &mut Vec<Event>) -> bool {
        let count = self.probes.drain(RECORDS_AT_ONCE, |record| self.translator.translate(record, out));
        for event in out.iter_mut().filter(|event| event.kind == Kind::ProcessLeave && event.time >= self.released) {
            event.source = Source::Sandtrail;
        }
        let is_behind = count == RECORDS_AT_ONCE;
        // An outcome that seems overdue may be waiting in the ring.
        if !is_behind {
            self.translator.expire(now, out);
        }
        if let Some(losses) = self.probes.losses(TOKEN) {
            self.translator.report_losses(losses, out);
        }
        is_behind
    }

    pub fn is_waiting(&self) -> bool {
        self.translator.is_waiting()
    }

    /// Gives up on the outcomes that are still unknown.
    pub fn finish(&mut self, out: &mut Vec<Event>) {
        self.translator.expire(Time::MAX, out);
    }
}
