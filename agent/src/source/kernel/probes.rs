//! Loading the probes, and the maps through which the collector talks to them.

use std::error::Error;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use aya::maps::{MapData, RingBuf};
use aya::programs::cgroup_skb::CgroupSkbLink;
use aya::programs::{
    CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, Program, ProgramError, RawTracePoint,
};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use foldhash::HashMap;
use serde::Serialize;
use serde_with::skip_serializing_none;
use zerocopy::IntoBytes;

use super::chunk::RecordChunk;
use super::programs::{AttachPoint, PROGRAMS};
use super::scope::ScopeMaps;
use super::settings::{KernelDescription, RingConfig};
use super::{direct_loads, variables};
use crate::event::MissingCoverage;
use crate::sandbox::{capabilities, host};

static OBJECT: &[u8] = include_bytes!("probes.o");

/// Names a probe to leave out, so that its loss can be tested.
const SKIP_VARIABLE: &str = "SANDTRAIL_SKIP_PROBE";

/// The result of loading one program.
#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct ProbeLoadResult {
    pub probe: &'static str,
    pub loaded: bool,
    /// Whether it loads the kernel's memory directly, which is faster.
    pub direct_loads: bool,
    /// How many instructions the verifier processed, if the kernel reports that.
    pub verified_instructions: Option<u32>,
    pub duration_ms: f64,
    #[serde(rename = "lack")]
    pub missing_coverage: Option<MissingCoverage>,
    pub verifier_log: Option<String>,
}

pub struct PacketLinks {
    _links: Vec<CgroupSkbLink>,
}

pub struct Probes {
    ebpf: Ebpf,
    ring: RingBuf<MapData>,
    chunk: RecordChunk,
    pub scope: ScopeMaps,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    pub load_results: Vec<ProbeLoadResult>,
}

impl Probes {
    /// Loads and attaches every program that the kernel accepts. Nothing is recorded until a cgroup
    /// is enrolled.
    pub fn load(mut ring: RingConfig) -> Result<Probes> {
        ring.bytes = ring.bytes.max(procfs::page_size() as u32);
        let probes = Probes::load_with(ring, true)?;
        // A kernel can have the function for direct loads and still refuse it, as it does when it
        // has no JIT compiler.
        let mut with_direct_loads = probes.load_results.iter().filter(|it| it.direct_loads);
        if let Some(log) = with_direct_loads.find_map(|it| it.verifier_log.as_ref()) {
            let reason = log.lines().rev().nth(1).unwrap_or_default();
            log::debug!("the kernel refused direct loads ({reason}); trying without them");
            drop(probes);
            return Probes::load_with(ring, false);
        }
        Ok(probes)
    }

    fn load_with(ring: RingConfig, wants_direct_loads: bool) -> Result<Probes> {
        // Making a loader parses all of the kernel's types, although they are not needed.
        let (mut loader, kernel) = thread::scope(|scope| {
            let describe = || KernelDescription::read(ring, wants_direct_loads);
            let describing = thread::Builder::new().spawn_scoped(scope, describe);
            let loader = EbpfLoader::new();
            let described = describing.ok().and_then(|thread| thread.join().ok());
            (loader, described.unwrap_or_else(describe))
        });
        let KernelDescription {
            settings,
            syscalls,
            direct_loads,
            has_io_uring,
            follows_io_uring,
        } = kernel?;
        let call_variables = variables::encode_names(variables::call_variable_names())?;
        let verbose = log::log_enabled!(log::Level::Debug);

        let mut ebpf = loader
            .btf(None)
            .override_global("SETTINGS", settings.as_bytes(), true)
            .override_global("SYSCALLS", syscalls.as_bytes(), true)
            .override_global("CALL_VARIABLES", call_variables.as_bytes(), true)
            .override_global("AYA_LOG_LEVEL", if verbose { &u8::MAX } else { &0 }, true)
            .map_max_entries("RECORDS", ring.bytes)
            .load(direct_loads::link(OBJECT, direct_loads).as_bytes())
            .map_err(|error| {
                anyhow!(
                    "the kernel refused the probes' maps: {}",
                    root_cause(&error)
                )
            })?;

        let obstacle = |name: &str, attach_point: AttachPoint| {
            if std::env::var_os(SKIP_VARIABLE).is_some_and(|skipped| skipped == name) {
                Some(anyhow!("{SKIP_VARIABLE} names it"))
            } else if name.starts_with("io_uring") && !follows_io_uring {
                Some(anyhow!("it needs Linux 6.0"))
            } else if matches!(attach_point, AttachPoint::Packets(_))
                && !capabilities::may_watch_packets()
            {
                // It would load, but then fail to attach to a cgroup.
                Some(anyhow!("it needs CAP_NET_ADMIN"))
            } else {
                None
            }
        };
        let mut programs: HashMap<&str, &mut Program> = ebpf.programs_mut().collect();
        let wanted = PROGRAMS
            .iter()
            .filter(|(name, ..)| has_io_uring || !name.starts_with("io_uring"));
        let jobs: Vec<_> = wanted
            .map(|entry| (entry, programs.remove(entry.0)))
            .collect();
        let verdicts = on_two_threads(jobs, |(&(name, attach_point, coverage), program)| {
            let started = Instant::now();
            let outcome = match (obstacle(name, attach_point), program) {
                (Some(error), _) => Err(error),
                (None, Some(program)) => load_and_attach(program, attach_point),
                (None, None) => Err(anyhow!("the probe object lacks it")),
            };
            ProbeLoadResult {
                direct_loads: direct_loads.is_some(),
                ..load_result(name, attach_point, coverage, outcome, started.elapsed())
            }
        });
        if let [
            ProbeLoadResult {
                missing_coverage: Some(missing),
                ..
            },
            ..,
        ] = &verdicts[..]
            && verdicts.iter().all(|load_result| !load_result.loaded)
        {
            return Err(anyhow!("{}", missing.reason));
        }

        let logger = if verbose {
            Some(EbpfLogger::init(&mut ebpf)?)
        } else {
            None
        };
        let ring = ebpf
            .take_map("RECORDS")
            .context("the probes have no ring")?
            .try_into()?;
        let scope = ScopeMaps::take_from(&mut ebpf, settings.pid_namespace == 0)?;
        Ok(Probes {
            ebpf,
            ring,
            chunk: RecordChunk::default(),
            scope,
            logger,
            load_results: verdicts,
        })
    }

    /// What the probes that did not load would have seen.
    pub fn missing_coverage(&self) -> Vec<MissingCoverage> {
        self.load_results
            .iter()
            .filter_map(|load_result| load_result.missing_coverage.clone())
            .collect()
    }

    /// How often the kernel skipped a probe because it was already running on that CPU, which can
    /// happen on a preemptible kernel. The sandbox is unknown. The TCP probe is not counted:
    /// interrupts skip it on any busy host, and a connect that it misses is reported by its system
    /// call.
    pub fn times_skipped(&self) -> u64 {
        self.ebpf
            .programs()
            .filter(|(name, _)| *name != "inet_sock_set_state")
            .filter_map(|(_, program)| recursion_misses(program))
            .sum()
    }

    /// Attaches the packet programs to a cgroup, for the sandboxes in it or beneath it, until the
    /// links are dropped.
    pub fn attach_packet_probes(&mut self, cgroup: &Path) -> Result<PacketLinks, MissingCoverage> {
        let mut links = Vec::new();
        for &(name, attach_point, coverage) in PROGRAMS {
            let is_loaded = self
                .load_results
                .iter()
                .any(|load_result| load_result.probe == name && load_result.loaded);
            if is_loaded && let AttachPoint::Packets(direction) = attach_point {
                links.push(
                    self.attach(name, direction, cgroup)
                        .map_err(|error| describe_failure(name, attach_point, coverage, &error))?,
                );
            }
        }
        Ok(PacketLinks { _links: links })
    }

    fn attach(
        &mut self,
        name: &str,
        direction: CgroupSkbAttachType,
        cgroup: &Path,
    ) -> Result<CgroupSkbLink> {
        let program: &mut CgroupSkb = self
            .ebpf
            .program_mut(name)
            .context("no such program")?
            .try_into()?;
        // A link always lets other programs attach beside it, and the kernel refuses the flag that
        // says so.
        let link = program.attach(
            std::fs::File::open(cgroup)?,
            direction,
            CgroupAttachMode::Single,
        )?;
        Ok(program.take_link(link)?)
    }

    /// Passes at most `limit` records to `take`, and returns how many.
    pub fn drain(&mut self, limit: usize, mut take: impl FnMut(&[u8])) -> usize {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        let mut count = 0;
        while count < limit {
            let copied = self.chunk.refill(&mut self.ring, limit - count);
            self.chunk.records().for_each(&mut take);
            count += copied;
            // Having caught up, it must not chase the probes record by record.
            if !self.chunk.is_full() {
                break;
            }
        }
        count
    }
}

/// Readable when the ring holds records.
impl AsFd for Probes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn recursion_misses(program: &Program) -> Option<u64> {
    let fd = program.fd().ok()?.as_fd().as_raw_fd();
    let fdinfo = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
    let count = fdinfo
        .lines()
        .find_map(|line| line.strip_prefix("recursion_misses:"))?;
    count.trim().parse().ok()
}

/// Most of a run's start is spent in the kernel's verifier, which can check two programs at once.
/// The last jobs are the longest, so they go first. The results are in the order of the jobs.
fn on_two_threads<Job: Send, Output: Send>(
    jobs: Vec<Job>,
    work: impl Fn(Job) -> Output + Sync,
) -> Vec<Output> {
    let waiting = Mutex::new(jobs.into_iter().enumerate());
    let next = || waiting.lock().ok()?.next_back();
    let worker = || Vec::from_iter(std::iter::from_fn(next).map(|(index, job)| (index, work(job))));
    let mut results = thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, worker);
        let mut results = worker();
        results.extend(
            helper
                .ok()
                .and_then(|it| it.join().ok())
                .into_iter()
                .flatten(),
        );
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, output)| output).collect()
}

/// Loads a program and, unless it waits for a cgroup, attaches it.
fn load_and_attach(program: &mut Program, attach_point: AttachPoint) -> Result<Option<u32>> {
    match attach_point {
        AttachPoint::Packets(_) => <&mut CgroupSkb>::try_from(&mut *program)?.load()?,
        AttachPoint::Tracepoint(names) => {
            let tracepoint = <&mut RawTracePoint>::try_from(&mut *program)?;
            tracepoint.load()?;
            let mut attempts = names.iter().map(|name| tracepoint.attach(name));
            if let Some(Err(error)) = attempts.next()
                && !attempts.any(|attempt| attempt.is_ok())
            {
                return Err(error.into());
            }
        }
    }
    Ok(program
        .info()
        .ok()
        .and_then(|info| info.verified_instruction_count()))
}

fn load_result(
    probe: &'static str,
    attach_point: AttachPoint,
    coverage: &str,
    outcome: Result<Option<u32>>,
    duration: Duration,
) -> ProbeLoadResult {
    let error = outcome.as_ref().err();
    let verifier_log = error.and_then(|error| match error.downcast_ref() {
        Some(ProgramError::LoadError { verifier_log, .. }) => Some(verifier_log.to_string()),
        _ => None,
    });
    ProbeLoadResult {
        probe,
        loaded: outcome.is_ok(),
        direct_loads: false,
        missing_coverage: error.map(|error| describe_failure(probe, attach_point, coverage, error)),
        verifier_log: verifier_log.filter(|log| !log.is_empty()),
        verified_instructions: outcome.ok().flatten(),
        duration_ms: crate::event::milliseconds(duration),
    }
}

fn describe_failure(
    probe: &str,
    attach_point: AttachPoint,
    coverage: &str,
    error: &anyhow::Error,
) -> MissingCoverage {
    if matches!(attach_point, AttachPoint::Packets(_)) && !capabilities::may_watch_packets() {
        return MissingCoverage {
            what: coverage.into(),
            reason: "CAP_NET_ADMIN is missing".into(),
            fix: Some(host::capability_fix()),
        };
    }
    let reason = format!("the probe {probe} did not start: {}", error.root_cause());
    MissingCoverage {
        what: coverage.into(),
        reason,
        fix: Some(format!(
            "{} shows the kernel's whole answer",
            host::with_sudo("load")
        )),
    }
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
