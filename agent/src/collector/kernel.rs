//! The probes as a source of events: routes each of their records to its sandbox's recording.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use sandtrail_common::kernel::{Loss, LossCounters};

use super::{CollectorNotice, KernelBatch, RecordingKey};
use crate::clock::Clock;
use crate::event::{Event, GapReason, Kind, MissingCoverage, Source, Time};
use crate::sandbox::cgroups;
pub use crate::source::kernel::PacketLinks;
use crate::source::kernel::{
    Probes, RecordRouting, RecordTranslator, RingConfig, ScopeMaps, routing,
};

const SKIP_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const BATCH_RECORDS_MAX: usize = 2048;
/// How many bytes of records are buffered for one cgroup that is not yet known to be wanted.
const BUFFERED_PER_CGROUP_MAX: usize = 4 << 20;
/// The same, for all such cgroups together.
const BUFFERED_TOTAL_MAX: usize = 48 << 20;

pub struct KernelSource {
    probes: Probes,
    clock: Clock,
    /// Where each enrolled cgroup's records go, by its token.
    routes: HashMap<u32, CgroupRoute>,
    sandboxes: HashMap<RecordingKey, TracedSandbox>,
    buffered_total: usize,
    lost_total: u64,
    /// How often the kernel had skipped a probe at the last check.
    skip_count: u64,
    skips_checked: Time,
    /// Events that the next batch will return.
    ready: HashMap<RecordingKey, Vec<Event>>,
}

#[derive(Default)]
struct CgroupRoute {
    /// `None` while the records are buffered.
    sandbox: Option<RecordingKey>,
    folder: PathBuf,
    buffered: Vec<Box<[u8]>>,
    buffered_bytes: usize,
    /// Records that there was no room to hold, and cgroups and processes that there was no room to
    /// enrol.
    dropped: u64,
    /// The kernel's counts of losses that gaps have been made for.
    reported: LossCounters,
    /// Processes that were there before the cgroup was enrolled, and when that was.
    existing_processes: Option<(Time, Vec<u32>)>,
}

struct TracedSandbox {
    translator: RecordTranslator,
    /// From this time on, processes leave because the run has ended, not by their own act.
    released: Time,
    packets: Vec<PacketLinks>,
}

impl KernelSource {
    /// Until a cgroup is enrolled, nothing is recorded.
    pub fn start(ring_bytes: u32, is_shared: bool, clock: Clock) -> Result<KernelSource> {
        let probes = Probes::load(RingConfig {
            bytes: ring_bytes,
            is_shared,
        })?;
        for load_result in probes
            .load_results
            .iter()
            .filter(|load_result| load_result.loaded)
        {
            log::debug!(
                "the probe {} loaded in {} ms",
                load_result.probe,
                load_result.duration_ms
            );
        }
        // Loading takes more memory than recording does.
        crate::allocator::trim();
        raise_priority();
        Ok(KernelSource {
            probes,
            clock,
            routes: HashMap::default(),
            sandboxes: HashMap::default(),
            buffered_total: 0,
            lost_total: 0,
            skip_count: 0,
            skips_checked: clock.now(),
            ready: HashMap::default(),
        })
    }

    /// Loads the probes without recording anything, and returns what they would not see.
    pub fn dry_run() -> Result<Vec<MissingCoverage>> {
        Ok(Probes::load(RingConfig::SMALLEST)?.missing_coverage())
    }

    pub fn missing_coverage(&self) -> Vec<MissingCoverage> {
        self.probes.missing_coverage()
    }

    pub fn scope(&mut self) -> &mut ScopeMaps {
        &mut self.probes.scope
    }

    pub fn watch_packets(&mut self, folder: &Path) -> Result<PacketLinks, MissingCoverage> {
        self.probes.attach_packet_probes(folder)
    }

    /// Starts recording an existing cgroup, and returns its token. Its records are buffered until
    /// it is assigned or discarded.
    pub fn enrol(&mut self, folder: &Path) -> Result<u32> {
        let now = self.clock.now();
        let (token, mut dropped) = self.probes.scope.enrol(folder)?;
        let pids = cgroups::members(folder);
        for pid in &pids {
            if !self.probes.scope.add_member(*pid, token) {
                dropped += 1;
            }
        }
        self.routes.insert(
            token,
            CgroupRoute {
                folder: folder.to_owned(),
                dropped,
                existing_processes: Some((now, pids)),
                ..CgroupRoute::default()
            },
        );
        Ok(token)
    }

    /// Sends a cgroup's events, those buffered so far included, to a sandbox.
    pub fn assign(&mut self, token: u32, key: RecordingKey, packets: Option<PacketLinks>) {
        let Some(route) = self.routes.get_mut(&token) else {
            return;
        };
        let new = || TracedSandbox {
            translator: RecordTranslator::new(self.clock),
            released: Time::MAX,
            packets: Vec::new(),
        };
        let sandbox = self.sandboxes.entry(key).or_insert_with(new);
        let out = self.ready.entry(key).or_default();
        sandbox.packets.extend(packets);
        if let Some((time, pids)) = route.existing_processes.take() {
            sandbox.translator.adopt(&pids, time, out);
        }
        for record in &std::mem::take(&mut route.buffered) {
            sandbox.translator.translate(record, out);
        }
        if route.dropped > 0 {
            out.push(Event::gap(
                self.clock.now(),
                Source::Kernel,
                GapReason::TableFull,
                Some(route.dropped),
            ));
        }
        self.buffered_total -= std::mem::take(&mut route.buffered_bytes);
        route.sandbox = Some(key);
        self.report_losses(token);
    }

    /// Stops recording a cgroup, and drops its buffered records.
    pub fn discard(&mut self, token: u32) {
        self.report_losses(token);
        let route = self.routes.remove(&token).unwrap_or_default();
        self.buffered_total -= route.buffered_bytes;
        self.probes.scope.remove(
            token,
            Some(&*route.folder).filter(|folder| folder.is_absolute()),
        );
    }

    /// Sets the folder of a cgroup that the probes enrolled by themselves.
    pub fn set_folder(&mut self, token: u32, folder: &Path) {
        self.routes.entry(token).or_default().folder = folder.to_owned();
    }

    pub fn has_token(&self, token: u32) -> bool {
        self.routes.contains_key(&token)
    }

    /// Marks `pid` as a new process, although it enters the cgroup by being moved there.
    pub fn expect_command(&mut self, key: RecordingKey, pid: u32) {
        if let Some(sandbox) = self.sandboxes.get_mut(&key) {
            sandbox.translator.expected_command_pid = Some(pid);
        }
    }

    /// Marks the run as over: from here on, it is sandtrail that moves processes out of the cgroup.
    pub fn expect_release(&mut self, key: RecordingKey) {
        if let Some(sandbox) = self.sandboxes.get_mut(&key) {
            sandbox.released = self.clock.now();
        }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.probes.as_fd()
    }

    /// Reads a batch of records, and returns their events with a gap for each loss.
    pub(super) fn drain(&mut self, now: Time) -> KernelBatch {
        let mut notices = Vec::new();
        let stopped_at = self.read_ring(&mut notices);
        // An outcome that seems overdue may still be in the ring, so use the last record's time.
        let until = stopped_at.unwrap_or(now);
        for (key, sandbox) in &mut self.sandboxes {
            if sandbox.translator.has_pending() {
                sandbox
                    .translator
                    .expire(until, self.ready.entry(*key).or_default());
            }
        }
        let lost_total = self.probes.scope.total_losses();
        if lost_total != self.lost_total {
            self.lost_total = lost_total;
            for token in self.routes.keys().copied().collect::<Vec<_>>() {
                self.report_losses(token);
            }
            notices.push(CollectorNotice::RecordsLost);
        }
        if now > self.skips_checked + SKIP_CHECK_INTERVAL {
            self.report_skips(now);
        }
        KernelBatch {
            events: std::mem::take(&mut self.ready),
            notices,
            stopped_at,
        }
    }

    /// Routes records from the ring. If it stops at the limit, returns the time of the last one.
    fn read_ring(&mut self, notices: &mut Vec<CollectorNotice>) -> Option<Time> {
        let KernelSource {
            probes,
            routes,
            sandboxes,
            buffered_total,
            ready,
            clock,
            ..
        } = self;
        let mut latest = 0;
        let count = probes.drain(BATCH_RECORDS_MAX, |record| {
            let Some((token, time, routing)) = routing(record) else {
                return;
            };
            latest = time;
            match (routing, routes.get_mut(&token)) {
                (RecordRouting::CgroupCreated(path), None) => {
                    routes.insert(token, CgroupRoute::default());
                    notices.push(CollectorNotice::CgroupCreated(
                        token,
                        path,
                        clock.to_wall_time(time),
                    ));
                }
                (RecordRouting::CgroupRemoved, Some(_)) => {
                    notices.push(CollectorNotice::CgroupRemoved(token))
                }
                (RecordRouting::Events, Some(route)) => {
                    if let Some(key) = route.sandbox
                        && let Some(sandbox) = sandboxes.get_mut(&key)
                    {
                        sandbox.translate(record, ready.entry(key).or_default());
                    } else {
                        route.buffer(record, buffered_total);
                    }
                }
                // The cgroup has been discarded, or a scan enrolled it before this record was read.
                _ => {}
            }
        });
        (count == BATCH_RECORDS_MAX).then(|| self.clock.to_wall_time(latest))
    }

    /// Whether an event still waits for its outcome.
    pub(super) fn is_waiting(&self) -> bool {
        self.sandboxes
            .values()
            .any(|sandbox| sandbox.translator.has_pending())
    }

    /// Stops recording a sandbox, and gives up on the outcomes that are still unknown.
    pub(super) fn finish(&mut self, key: RecordingKey) -> Vec<Event> {
        let tokens = self
            .routes
            .iter()
            .filter(|(_, route)| route.sandbox == Some(key))
            .map(|(token, _)| *token);
        for token in tokens.collect::<Vec<_>>() {
            self.discard(token);
        }
        // A short run may end before the first look.
        if self.sandboxes.len() == 1 {
            self.report_skips(self.clock.now());
        }
        let mut events = self.ready.remove(&key).unwrap_or_default();
        if let Some(mut sandbox) = self.sandboxes.remove(&key) {
            sandbox.translator.expire(Time::MAX, &mut events);
        }
        events
    }

    /// Makes a gap in every trail if the kernel has skipped a probe since the last check.
    fn report_skips(&mut self, now: Time) {
        let skip_count = self.probes.times_skipped();
        if skip_count > self.skip_count {
            for key in self.sandboxes.keys() {
                let gap = Event::gap(now, Source::Kernel, GapReason::ProbeSkipped, None);
                self.ready.entry(*key).or_default().push(gap);
            }
        }
        self.skip_count = skip_count;
        self.skips_checked = now;
    }

    /// Makes gaps for the records of a cgroup that the kernel has lost since the last call.
    fn report_losses(&mut self, token: u32) {
        let Some(CgroupRoute {
            sandbox: Some(key),
            reported,
            ..
        }) = self.routes.get_mut(&token)
        else {
            return;
        };
        let Some(losses) = self.probes.scope.losses(token) else {
            return;
        };
        for (loss, reason) in [
            (Loss::RingFull, GapReason::RingFull),
            (Loss::TableFull, GapReason::TableFull),
        ] {
            let count = losses[loss as usize].saturating_sub(reported[loss as usize]);
            if count > 0 {
                self.ready.entry(*key).or_default().push(Event::gap(
                    self.clock.now(),
                    Source::Kernel,
                    reason,
                    Some(count),
                ));
            }
        }
        *reported = losses;
    }
}

impl CgroupRoute {
    /// Keeps a record until the cgroup is assigned, or counts it as dropped if there is no room.
    fn buffer(&mut self, record: &[u8], buffered_total: &mut usize) {
        if self.buffered_bytes < BUFFERED_PER_CGROUP_MAX && *buffered_total < BUFFERED_TOTAL_MAX {
            self.buffered.push(record.into());
            self.buffered_bytes += record.len();
            *buffered_total += record.len();
        } else {
            self.dropped += 1;
        }
    }
}

impl TracedSandbox {
    fn translate(&mut self, record: &[u8], out: &mut Vec<Event>) {
        self.translator.translate(record, out);
        if let Some(event) = out.last_mut()
            && event.kind == Kind::ProcessLeave
            && event.time >= self.released
        {
            event.source = Source::Sandtrail;
        }
    }
}

/// A busy sandbox must not starve its own recorder. Without CAP_SYS_NICE, this does nothing.
fn raise_priority() {
    const NICE: i32 = -15;
    let _ = rustix::process::nice(NICE);
    // Many kernels first share the time between sessions, each of which has a priority of its own.
    // That of a session which another program leads is not ours to change.
    if rustix::process::getsid(None) == Ok(rustix::process::getpid()) {
        let _ = std::fs::write("/proc/self/autogroup", NICE.to_string());
    }
}
