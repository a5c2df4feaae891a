//! What `run` produces from the trail: live lines, files, exports and the summary.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::event::{Health, Severity};
use crate::export::{Cursors, Delivery, Destination, Patience, SETTLE, Target};
use crate::folder::id_of;
use crate::sandbox::process::Survivor;
use crate::supervise::Ending;
use crate::trail::{Follower, Reader, ensure_no_trail};
use crate::view::findings::Verdict;
use crate::view::{Printer, Summary};

pub struct Outputs {
    pub follow: bool,
    /// Whether to print and export routine events too.
    pub all: bool,
    pub json: bool,
    pub lines: Option<PathBuf>,
    pub copy: Option<PathBuf>,
    pub exports: Vec<Target>,
    pub fail_on: Option<Severity>,
    /// How to name the data folder in advice, if it is not a default one.
    pub data_folder: Option<PathBuf>,
}

/// Outputs that are open, so that a wrong path or endpoint fails before the command starts.
pub struct OpenedOutputs {
    options: Outputs,
    lines: Option<File>,
    destinations: Vec<Destination>,
}

pub struct RunningOutputs {
    options: Outputs,
    trail: PathBuf,
    is_complete: Arc<AtomicBool>,
    printers: Vec<JoinHandle<Result<()>>>,
    deliveries: Vec<Delivery>,
}

impl Outputs {
    pub fn open(self) -> Result<OpenedOutputs> {
        let create = |path: &PathBuf| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let otlp = Destination::from_environment()
            .inspect_err(|error| log::warn!("events will not be exported: {error:#}"));
        let named = self
            .exports
            .iter()
            .map(Destination::open)
            .collect::<Result<Vec<_>>>()?;
        let mut destinations: Vec<_> = named.into_iter().chain(otlp).flatten().collect();
        Destination::introduce(&mut destinations);
        for destination in &mut destinations {
            destination.with_routine |= self.all;
        }
        if let Some(path) = &self.lines {
            ensure_no_trail(path)?;
        }
        if let Some(path) = &self.copy {
            create(path)?;
        }
        Ok(OpenedOutputs {
            lines: self.lines.as_ref().map(create).transpose()?,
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
            let mut reader = Reader::open(trail)
                .inspect_err(|error| log::warn!("{error:#}"))
                .ok()?;
            reader.with_routine = options.all;
            Some(Follower::new(reader, settle, is_complete.clone()))
        };

        let mut printers = Vec::new();
        if options.follow
            && let Some(follower) = follower(Duration::ZERO)
        {
            let json = options.json;
            printers.push(thread::spawn(move || {
                print(follower, Printer::to_stderr(json))
            }));
        }
        if let Some(file) = lines
            && let Some(follower) = follower(SETTLE)
        {
            let to_file = || Printer::json_to(Box::new(file));
            printers.push(thread::spawn(|| {
                print(follower, to_file()).context("cannot write the --output file")
            }));
        }
        let deliver = |destination: Destination| {
            destination.standing.report_to(report_health.clone());
            let cursors = Cursors::of_user(&destination.key, options.data_folder.as_deref());
            Some(Delivery::of_trail(
                destination,
                follower(SETTLE)?,
                cursors,
                drop,
            ))
        };
        let deliveries = destinations.into_iter().filter_map(deliver).collect();
        RunningOutputs {
            options,
            trail: trail.to_owned(),
            is_complete,
            printers,
            deliveries,
        }
    }
}

impl RunningOutputs {
    /// Waits for each output to reach the end of the trail, and prints the summary. `outcome` is
    /// `None` if the command never started. Returns the exit status that `--fail-on` asks for.
    pub fn finish(self, outcome: Option<(Ending, Duration)>, survivors: &[Survivor]) -> u8 {
        let warn = |result: Result<()>| result.unwrap_or_else(|error| log::warn!("{error:#}"));
        self.is_complete.store(true, Ordering::Release);
        for result in self.printers.into_iter().flat_map(JoinHandle::join) {
            warn(result);
        }
        let id = id_of(&self.trail);
        for result in Delivery::finish_all(self.deliveries, Patience::Short, &id) {
            warn(result);
        }
        if let Some(copy) = &self.options.copy {
            let copied = Reader::open(&self.trail).and_then(|reader| reader.copy_to(copy));
            warn(copied.with_context(|| format!("cannot copy the trail to {}", copy.display())));
        }
        let Some((ending, elapsed)) = outcome else {
            return 0;
        };
        let conclude = || -> Result<Verdict> {
            let mut reader = Reader::open(&self.trail)?;
            let verdict = Verdict::stored(&mut reader)?;
            Summary::of(&mut reader, |_| {})?.print(
                ending,
                elapsed,
                survivors,
                &verdict,
                self.options.data_folder.as_deref(),
            );
            Ok(verdict)
        };
        let verdict = conclude().unwrap_or_else(|error| {
            log::warn!("{error:#}");
            Verdict {
                entries: Vec::new(),
                doubts: vec!["the trail cannot be read".into()],
            }
        });
        match self.options.fail_on {
            Some(level) if ending.code() == 0 => verdict.gate(level),
            _ => 0,
        }
    }
}

fn print(mut follower: Follower, mut printer: Printer) -> Result<()> {
    while let Some(mut entries) = follower.next_batch()? {
        entries.retain(|entry| printer.json || !crate::view::is_folded(&entry.event));
        printer.print(&entries)?;
    }
    Ok(())
}
