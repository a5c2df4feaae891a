//! One sandbox's recording: takes events from its sources, and stores them in order with causes.
//!
//! This file starts and ends a recording. `intake` accepts events, and `store` writes them.

mod intake;
mod store;

use std::collections::VecDeque;

use std::time::Duration;

use super::RecordingSettings;
use super::logs::SandboxLogs;
use crate::agents::Labeler;
use crate::correlate::{CallIdAssigner, Correlator, Deduplicator, VerdictJoiner};
use crate::event::{Coverage, Event, GapReason, Kind, Source, Time, Workspace};
use crate::findings::RuleEngine;
use crate::model::Overflow;
use crate::source::ingest::Ingest;
use crate::source::logs::Checkpoint;
use crate::trail::{TrailGrowth, TrailReader, TrailWriter};
use crate::waker::WakerHandle;

/// How long busy taps and unfinished logs can delay the end of a recording.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// How many of the latest events are read back after a restart, to recognise duplicates of them.
const REPLAYED_EVENTS: u64 = 4096;
const FINAL_RETRIES: usize = 4;

/// `run` compares its folder with the trail before that stops.
#[derive(Clone, Copy, PartialEq)]
pub enum Conclusion {
    None,
    Wanted,
    /// This many parts have come so far.
    Awaited(usize),
}

pub struct Recording {
    pub writer: TrailWriter,
    pub ingest: Ingest,
    pub logs: SandboxLogs,
    pub coverage: Coverage,
    pub last_written: Time,
    pub stored: u64,
    /// How many events the gaps so far stand for.
    pub lost: u64,
    /// When the sandbox ended.
    pub(super) closing: Option<Time>,
    pub conclusion: Conclusion,
    /// Servers on the host that wait to be recorded: the bridge's pid, then the server's.
    pub(super) servers: Vec<(u32, u32)>,
    labeler: Labeler,
    workspace: Option<Workspace>,
    lacks_built_in_profiles: bool,
    call_ids: CallIdAssigner,
    deduplicator: Deduplicator,
    correlator: Correlator,
    verdicts: VerdictJoiner,
    /// What the limits of those four have dropped.
    overflow: Overflow,
    pub rules: RuleEngine,
    /// Events that are not yet due to be stored.
    pending: Vec<Event>,
    /// Batches from logs. Each is stored whole, with its checkpoint.
    log_batches: VecDeque<(Vec<Event>, Option<Checkpoint>)>,
    /// Events that already have their causes, and wait for a reader to unlock the trail.
    blocked: Vec<Event>,
    /// Positions in logs, to be stored with the next batch.
    checkpoints: Vec<Checkpoint>,
    /// How many events could not be written, and are not yet covered by a gap.
    pub unwritten: u64,
    /// Why they could not.
    write_error: String,
    size_limit: Option<u64>,
    growth: TrailGrowth,
    /// When the trail was last checked for damage. `None` if a write has shown that it is damaged.
    last_checked: Option<Time>,
}

impl Recording {
    fn new(
        mut writer: TrailWriter,
        ingest: Ingest,
        logs: SandboxLogs,
        coverage: Coverage,
        settings: RecordingSettings,
    ) -> Recording {
        writer.clock_offset = ingest.clock.shift();
        writer.file_bodies = settings.file_bodies;
        let mut deduplicator = Deduplicator::default();
        deduplicator.keeps_prompts = settings.keeps_prompts;

        Recording {
            writer,
            logs,
            coverage: Coverage {
                inference: settings.has_proxy,
                ..coverage
            },
            last_written: Time::default(),
            stored: 0,
            lost: 0,
            closing: None,
            conclusion: Conclusion::None,
            correlator: Correlator::new(settings.profiles.clone())
                .with_proxy_ports(settings.proxy_ports),
            labeler: Labeler::new(settings.profiles),
            workspace: settings.workspace,
            lacks_built_in_profiles: settings.lacks_built_in_profiles,
            overflow: Overflow::default(),
            servers: Vec::new(),
            call_ids: CallIdAssigner::default(),
            deduplicator,
            verdicts: VerdictJoiner::new(),
            rules: RuleEngine::new(settings.policy),
            pending: Vec::new(),
            log_batches: VecDeque::new(),
            blocked: Vec::new(),
            checkpoints: Vec::new(),
            unwritten: 0,
            write_error: String::new(),
            size_limit: settings.size_limit,
            growth: TrailGrowth::default(),
            last_checked: Some(ingest.clock.now()),
            ingest,
        }
    }

    pub fn start(
        writer: TrailWriter,
        ingest: Ingest,
        coverage: Coverage,
        settings: RecordingSettings,
        waker: WakerHandle,
    ) -> Recording {
        let started = writer.started();
        let mut recording = Recording::new(
            writer,
            ingest,
            SandboxLogs::new(waker, started, Vec::new(), settings.profiles.clone()),
            coverage,
            settings,
        );
        recording.store_mark(
            Kind::SandboxStart,
            Time(started.0.saturating_sub(recording.writer.clock_offset)),
        );
        recording
    }

    /// Continues an existing trail. The calls that taps had open are closed as abandoned.
    pub fn resume(
        writer: TrailWriter,
        ingest: Ingest,
        coverage: Coverage,
        settings: RecordingSettings,
        waker: WakerHandle,
        mut past: TrailReader,
        now: Time,
    ) -> anyhow::Result<Recording> {
        let logs = SandboxLogs::new(
            waker,
            writer.started(),
            past.checkpoints()?,
            settings.profiles.clone(),
        );
        let mut recording = Recording::new(writer, ingest, logs, coverage, settings);
        past.cursor = past.last_seq()?.saturating_sub(REPLAYED_EVENTS);
        past.for_each_landmark(|entry| {
            recording.ingest.reserve_call_id(&entry.event);
            recording.deduplicator.restore(entry.event);
        })?;
        past.with_routine = false;
        past.for_each(|entry| {
            recording.deduplicator.restore(entry.event);
            Ok(())
        })?;
        // What overflowed while the past was replayed was reported by the earlier collector.
        recording.deduplicator.overflow = Overflow::default();
        recording.pending = recording
            .deduplicator
            .end_open_calls(Some(Source::Mcp), now);
        Ok(recording)
    }

    /// Stores all that is left, and the `sandbox.stop`.
    pub fn stop(mut self, now: Time) -> TrailWriter {
        self.check_trail(now);
        if !self.logs.finish() {
            self.pending.push(Event::gap(
                now,
                Source::Sandtrail,
                GapReason::LogUnread,
                None,
            ));
        }
        self.pending
            .extend(self.deduplicator.end_open_calls(None, now));
        self.store_all(now);
        self.store(Time::MAX, now);
        self.writer.release_reserve();
        self.store_mark(Kind::SandboxStop, now);
        self.into_writer(now)
    }

    /// Stores all that is left, without ending the trail, so that a later daemon can resume it.
    /// That daemon's gap will start at `drained_up_to`.
    pub fn interrupt(mut self, drained_up_to: Time, now: Time) -> TrailWriter {
        if self.closing.is_some() {
            return self.stop(now);
        }
        self.store_all(now);
        self.pending.push(Event::health(
            drained_up_to,
            "daemon",
            Some("it has stopped".into()),
        ));
        self.store(Time::MAX, now);
        self.into_writer(now)
    }

    /// Whether every log batch that it was given has been stored.
    pub fn has_stored_logs(&self) -> bool {
        self.log_batches.is_empty() && self.checkpoints.is_empty()
    }

    /// Retries the blocked events a few times, and then gives up the writer.
    fn into_writer(mut self, now: Time) -> TrailWriter {
        for _ in 0..FINAL_RETRIES {
            if !self.blocked.is_empty() {
                std::thread::sleep(Duration::from_millis(5));
                self.store(Time::MAX, now);
            }
        }
        if !self.blocked.is_empty() {
            log::warn!(
                "a reader has {} locked, so its last {} events are lost",
                self.writer.path().display(),
                self.blocked.len()
            );
        }
        self.writer
    }

    /// Closes the trail's files. If the sandbox is quiet, also frees spare memory.
    pub fn release_resources(&mut self, is_quiet: bool) {
        self.writer.close_connection();
        if is_quiet {
            self.writer.clear_caches();
            self.correlator.shrink();
            self.pending.shrink_to_fit();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending.is_empty()
            || !self.blocked.is_empty()
            || !self.has_stored_logs()
            || self.closing.is_some()
            || self.correlator.is_revising()
            || !self.overflow.is_empty()
            || self.ingest.is_throttled()
    }

    /// Whether the sandbox has ended, and its sources have nothing more.
    pub(super) fn is_finished(&mut self, drained_up_to: Time, has_reports: bool) -> bool {
        let Some(ended) = self.closing.filter(|ended| drained_up_to >= *ended) else {
            return false;
        };
        let is_tap_busy = has_reports
            || self.ingest.expected.missing() > 0
            || self.ingest.is_throttled()
            || self.ingest.is_readable();
        (self.logs.finish()
            && self.blocked.is_empty()
            && !is_tap_busy
            && !self.correlator.is_revising())
            || drained_up_to >= ended + CLOSE_TIMEOUT
    }

    /// Whether the trail can stop. If `run` is to conclude it first, that is asked for once.
    pub(super) fn is_concluded(&mut self, now: Time, ask: impl FnOnce()) -> bool {
        if self.conclusion == Conclusion::Wanted {
            self.store_all(now);
            self.conclusion = Conclusion::Awaited(0);
            ask();
        }
        self.conclusion == Conclusion::None
    }

    pub(super) fn add_workspace(&mut self, workspace: Workspace, now: Time) {
        let Conclusion::Awaited(parts @ ..Workspace::PARTS_MAX) = self.conclusion else {
            return;
        };
        self.conclusion = Conclusion::Awaited(parts + 1);
        let event = Event {
            routine: true,
            ..Event::new(now, Kind::WorkspaceState, Source::Sandtrail)
        };
        self.pending
            .push(event.with(|detail| detail.workspace = Some(workspace)));
        self.store(Time::MAX, now);
    }

    fn store_mark(&mut self, kind: Kind, time: Time) {
        let workspace = self
            .workspace
            .clone()
            .filter(|_| kind == Kind::SandboxStart);
        let mark = Event::lifecycle(time, kind, &self.coverage);
        self.pending
            .push(mark.with(|detail| detail.workspace = workspace));
        self.store(Time::MAX, time);
    }
}
