//! Starting, resuming and sealing the trails of the daemon's sandboxes.
//!
//! An *orphan* is a trail that an earlier daemon left unfinished.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;

use super::{FoundSandbox, LOG_IDENTITY_PREFIX, SandboxRegistry};
use crate::collector::{Collector, Recording, RecordingKey};
use crate::data_dir::DataDir;
use crate::event::text::head;
use crate::event::{Coverage, Event, GapReason, Kind, MissingCoverage, Mode, Source, Time};
use crate::sandbox::{User, host};
use crate::source::ingest::Ingest;
use crate::trail::{TrailHeader, TrailReader, TrailWriter, lock};

const NAME_MAX: usize = 253;

/// The orphans in a data folder, by the identities of their sandboxes.
pub(super) fn find_orphans(folder: &DataDir) -> HashMap<String, PathBuf> {
    let mut orphans = HashMap::default();
    for trail in folder.trails() {
        if !lock::exists(&trail) || lock::is_held(&trail) {
            continue;
        }
        let Ok(mut reader) = TrailReader::open(&trail) else {
            continue;
        };
        let has_stopped =
            matches!(reader.last(), Ok(Some(last)) if last.event.kind == Kind::SandboxStop);
        let Some(identity) = reader.header.identity else {
            continue;
        };
        // A trail that only lacks its seal must not be resumed, so no sandbox may match its key.
        let key = if has_stopped {
            reader.header.sandbox.id
        } else {
            identity
        };
        orphans.insert(key, trail);
    }
    orphans
}

impl SandboxRegistry {
    pub(super) fn start_trail(
        &mut self,
        found: &FoundSandbox,
        packets: Option<MissingCoverage>,
        since: Time,
        collector: &mut Collector,
    ) -> Result<RecordingKey> {
        let coverage = self.coverage(
            &found.identity,
            found.missing.iter().cloned().chain(packets).collect(),
            collector,
        );
        if let Some(trail) = self.orphans.remove(&found.identity) {
            match self.resume(&trail, coverage.clone(), since, collector) {
                Ok((recording, _)) => return Ok(collector.open(recording)),
                Err(error) => log::warn!("{error:#}; beginning a new trail"),
            }
        }
        let user = found.user.unwrap_or_else(User::current);
        let started = Time(since.0.saturating_add(collector.clock.shift()));
        let mut header = TrailHeader::new(
            head(&found.name, NAME_MAX).to_owned(),
            Some(user.name()),
            started,
        );
        header.sandbox.image = found.image.clone();
        header.sandbox.labels = found.labels.clone();
        header.identity = Some(found.identity.clone());
        let writer = TrailWriter::create(
            &self.folder.prepare_trails(&user, Some(self.readers))?,
            &header,
            Some(&self.lock),
        )?;
        log::debug!("recording {} as {}", header.sandbox.name, header.sandbox.id);
        let settings = found.settings.as_ref().unwrap_or(&self.settings).clone();
        Ok(collector.open(Recording::start(
            writer,
            Ingest::new(collector.clock, since),
            coverage,
            settings,
            collector.waker_handle(),
        )))
    }

    /// Reopens an earlier daemon's trail. Also returns whether it already has its `sandbox.stop`.
    fn resume(
        &self,
        trail: &Path,
        coverage: Coverage,
        now: Time,
        collector: &Collector,
    ) -> Result<(Recording, bool)> {
        let mut reader = TrailReader::open(trail)?;
        let last = reader.last()?.map(|last| last.event);
        // A log-only sandbox has missed nothing: its log still holds what was written meanwhile.
        let has_missed = !reader
            .header
            .identity
            .as_ref()
            .is_some_and(|identity| identity.starts_with(LOG_IDENTITY_PREFIX));
        let gap = Event::gap(now, Source::Sandtrail, GapReason::Restart, None).with(|detail| {
            if let Some(gap) = &mut detail.gap {
                gap.since = last.as_ref().map(|last| last.time);
            }
        });
        let writer = TrailWriter::resume(trail, &reader.header, Some(&self.lock))?;
        let ingest = Ingest::new(collector.clock, now);
        let mut recording = Recording::resume(
            writer,
            ingest,
            coverage,
            self.settings.clone(),
            collector.waker_handle(),
            reader,
            now,
        )?;
        let restarted = Event::health(now, "daemon", None);
        let events = if has_missed {
            vec![gap, restarted]
        } else {
            vec![restarted]
        };
        recording.accept(Vec::new(), events);
        Ok((
            recording,
            last.is_some_and(|last| last.kind == Kind::SandboxStop),
        ))
    }

    fn coverage(
        &self,
        identity: &str,
        missing_parts: Vec<MissingCoverage>,
        collector: &Collector,
    ) -> Coverage {
        if let Some(kernel) = &collector.kernel
            && !identity.starts_with(LOG_IDENTITY_PREFIX)
        {
            let mut missing = kernel.missing_coverage();
            missing.extend(missing_parts);
            return Coverage {
                mode: Mode::Kernel,
                inference: false,
                missing,
            };
        }
        let missing = self.no_probes.clone().unwrap_or_else(|| {
            let fix = "select its container or its cgroup too";
            host::missing_kernel_events(
                "this sandbox is known only from a log".into(),
                Some(fix.into()),
            )
        });
        Coverage {
            mode: Mode::Logs,
            inference: false,
            missing: vec![missing],
        }
    }

    /// Closes the trails of sandboxes that ended while no daemon was running. Returns each with its
    /// last `seq`.
    pub fn close_orphans(&mut self, collector: &Collector) -> Vec<(PathBuf, u64)> {
        let mut closed = Vec::new();
        for (identity, trail) in std::mem::take(&mut self.orphans) {
            match self.resume(
                &trail,
                self.coverage(&identity, Vec::new(), collector),
                collector.clock.now(),
                collector,
            ) {
                Ok((recording, has_stopped)) => {
                    let mut writer = if has_stopped {
                        recording.writer
                    } else {
                        recording.stop(collector.clock.now())
                    };
                    closed.push((trail, writer.next_seq() - 1));
                    writer.close_connection();
                    self.seal(writer, ());
                }
                Err(error) => log::warn!("{error:#}"),
            }
        }
        closed
    }

    /// Has the trail sealed on another thread, which then drops `kept`.
    pub fn seal(&self, writer: TrailWriter, kept: impl Send + 'static) {
        let _ = self.sealer.send(Box::new(move || {
            if let Err(error) = writer.seal() {
                log::warn!("cannot seal a trail: {error:#}");
            }
            drop(kept);
        }));
    }

    pub fn wait_for_sealing(&self, timeout: Duration) {
        let (done, sealed) = mpsc::channel::<()>();
        let _ = self.sealer.send(Box::new(move || drop(done)));
        let _ = sealed.recv_timeout(timeout);
    }
}
