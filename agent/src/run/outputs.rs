//! What `run` produces from the trail: live lines, files, exports and the summary.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::data_dir::trail_id;
use crate::event::{Health, Severity};
use crate::export::{
    Delivery, ExportCursors, ExportDestination, ExportTarget, FinishTimeout, SETTLE_DELAY,
};
use crate::sandbox::process::SurvivingProcess;
use crate::supervise::{CommandExit, INTERNAL_FAILURE};
use crate::trail::{FileBodies, TrailFollower, TrailReader, ensure_not_a_trail};
use crate::view::findings::TrailFindings;
use crate::view::{Printer, RunSummary};

pub struct OutputOptions {
    pub follow: bool,
    /// Whether to print and export routine events too.
    pub include_routine: bool,
    pub file_bodies: FileBodies,
    pub json: bool,
    pub json_lines_path: Option<PathBuf>,
    pub trail_copy_path: Option<PathBuf>,
    pub exports: Vec<ExportTarget>,
    pub fail_on: Option<Severity>,
    /// How to name the data folder in advice, if it is not a default one.
    pub data_folder: Option<PathBuf>,
}

/// Outputs that are open, so that a wrong path or endpoint fails before the command starts.
pub struct OpenedOutputs {
    options: OutputOptions,
    lines: Option<File>,
    destinations: Vec<ExportDestination>,
}

pub struct RunningOutputs {
    options: OutputOptions,
    trail: PathBuf,
    is_complete: Arc<AtomicBool>,
    follow_printer: Option<JoinHandle<Result<()>>>,
    file_printer: Option<JoinHandle<Result<()>>>,
    deliveries: Vec<Delivery>,
}

impl OutputOptions {
    pub fn open(self) -> Result<OpenedOutputs> {
        let create = |path: &PathBuf| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let otlp = ExportDestination::from_environment()
            .inspect_err(|error| log::warn!("events will not be exported: {error:#}"));
        let named = self
            .exports
            .iter()
            .map(ExportDestination::open)
            .collect::<Result<Vec<_>>>()?;
        let mut destinations: Vec<_> = named.into_iter().chain(otlp).flatten().collect();
        ExportDestination::link_all(&mut destinations);
        for destination in &mut destinations {
            destination.with_routine |= self.include_routine;
            destination.file_bodies = self.file_bodies;
        }
        if let Some(path) = &self.json_lines_path {
            ensure_not_a_trail(path)?;
        }
        if let Some(path) = &self.trail_copy_path {
            create(path)?;
        }
        Ok(OpenedOutputs {
            lines: self.json_lines_path.as_ref().map(create).transpose()?,
            destinations,
            options: self,
        })
    }
}

impl OpenedOutputs {
    pub fn announce(&self) {
        for destination in &self.destinations {
            if destination.is_first {
                log::info!("sending events to {}", destination.name);
            }
        }
    }

    /// `report_health` puts a change in a destination's health in the trail.
    pub fn start(
        self,
        trail: &Path,
        report_health: impl Fn(Health) + Clone + Send + Sync + 'static,
    ) -> RunningOutputs {
        let OpenedOutputs {
            options,
            lines,
            destinations,
        } = self;
        let is_complete = Arc::new(AtomicBool::new(false));
        let follower = |settle: Duration| {
            let mut reader = TrailReader::open(trail)
                .inspect_err(|error| log::warn!("{error:#}"))
                .ok()?;
            reader.with_routine = options.include_routine;
            Some(TrailFollower::new(reader, settle, is_complete.clone()))
        };

        let json = options.json;
        let mut follow_printer = None;
        if options.follow
            && let Some(follower) = follower(Duration::ZERO)
        {
            follow_printer = Some(thread::spawn(move || {
                print(follower, Printer::to_stderr(json))
            }));
        }
        let file_printer = lines.map(|file| {
            let follower = follower(SETTLE_DELAY);
            thread::spawn(move || {
                let follower = follower.context("the trail cannot be read")?;
                print(follower, Printer::json_to(Box::new(file)))
            })
        });
        let deliver = |destination: ExportDestination| {
            destination.status.on_health_change(report_health.clone());
            let cursors = ExportCursors::of_user(&destination.key, options.data_folder.as_deref());
            Some(Delivery::start_for_trail(
                destination,
                follower(SETTLE_DELAY)?,
                cursors,
                drop,
            ))
        };
        let deliveries = destinations.into_iter().filter_map(deliver).collect();
        RunningOutputs {
            options,
            trail: trail.to_owned(),
            is_complete,
            follow_printer,
            file_printer,
            deliveries,
        }
    }
}

impl RunningOutputs {
    /// Waits for each output to reach the end of the trail, and prints the summary. `outcome` is
    /// `None` if the command never started. Returns the exit status for a command that succeeded.
    pub fn finish(
        self,
        outcome: Option<(CommandExit, Duration)>,
        survivors: &[SurvivingProcess],
    ) -> u8 {
        let warn = |result: Result<()>| result.unwrap_or_else(|error| log::warn!("{error:#}"));
        self.is_complete.store(true, Ordering::Release);
        if let Some(Ok(result)) = self.follow_printer.map(JoinHandle::join) {
            warn(result);
        }
        let mut failures = Vec::new();
        if let Some(Ok(Err(error))) = self.file_printer.map(JoinHandle::join) {
            failures.push(error.context("cannot write the --output file"));
        }
        let id = trail_id(&self.trail);
        for result in Delivery::finish_all(self.deliveries, FinishTimeout::Short, &id) {
            warn(result);
        }
        if let Some(copy) = &self.options.trail_copy_path {
            failures.extend(copy_trail(&self.trail, copy).err());
        }
        let Some((exit, elapsed)) = outcome else {
            return 0;
        };
        let conclude = || -> Result<TrailFindings> {
            let mut reader = TrailReader::open(&self.trail)?;
            let trail_findings = TrailFindings::stored(&mut reader)?;
            RunSummary::read(&mut reader, |_| {})?.print(
                exit,
                elapsed,
                survivors,
                &trail_findings,
                self.options.data_folder.as_deref(),
            );
            Ok(trail_findings)
        };
        let trail_findings = conclude().unwrap_or_else(|error| {
            log::warn!("{error:#}");
            TrailFindings {
                entries: Vec::new(),
                coverage_problems: vec!["the trail cannot be read".into()],
            }
        });
        for error in &failures {
            log::error!("{error:#}; the trail itself is at {}", self.trail.display());
        }
        match self.options.fail_on {
            _ if !failures.is_empty() => INTERNAL_FAILURE,
            Some(level) if exit.code() == 0 => trail_findings.exit_status(level),
            _ => 0,
        }
    }
}

fn copy_trail(trail: &Path, copy: &Path) -> Result<()> {
    let copied = TrailReader::open(trail).and_then(|reader| reader.copy_to(copy));
    if copied.is_err() && copy.symlink_metadata().is_ok_and(|it| it.is_file()) {
        let _ = std::fs::remove_file(copy);
    }
    copied.with_context(|| format!("cannot copy the trail to {}", copy.display()))
}

fn print(mut follower: TrailFollower, mut printer: Printer) -> Result<()> {
    while let Some(mut entries) = follower.next_batch()? {
        entries.retain(|entry| printer.json || !crate::view::is_hidden_by_default(&entry.event));
        printer.print(&entries)?;
    }
    Ok(())
}
