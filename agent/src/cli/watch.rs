//! `sandtrail watch`: prints events as they are stored.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use nix::sys::signal::{SigSet, Signal};

use super::GlobalArgs;
use crate::event::{Kind, Time};
use crate::trail::{Catalog, POLL_INTERVAL, TrailReader};
use crate::view::{EventFilter, Printer};

/// How often the data folder is looked at for new trails.
const RESCAN_INTERVAL: Duration = Duration::from_millis(100);
/// For `--wait`, a sandbox that started this shortly before the watch still counts as new.
const START_TOLERANCE: Duration = Duration::from_millis(500);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
pub struct WatchArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: all
    /// sandboxes]
    sandbox: Option<String>,
    /// Wait for a sandbox with this name to start, and show its events from the beginning
    #[arg(long, requires = "sandbox")]
    wait: bool,
    #[command(flatten)]
    filter: EventFilter,
}

/// The result of reading a trail once.
enum WatchProgress {
    More,
    CaughtUp,
    Stopped,
    CutShort,
}

impl WatchArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        exit_on_signal()?;
        // Each live trail takes three descriptors.
        crate::sandbox::host::raise_descriptor_limit();
        let catalog = global.catalog();
        let mut printer = global.printer();
        match &self.sandbox {
            Some(name) if self.wait => match self.await_sandbox(&catalog, name) {
                Some(reader) => self.watch_one(reader, &mut printer),
                None => Ok(()),
            },
            Some(name) => {
                let mut reader = catalog.find(Some(name))?;
                self.skip_to_end(&mut reader)?;
                if reader.cursor > 0 && !reader.is_unfinished() {
                    log::info!(
                        "{name} has ended; `sandtrail events` shows what it did, \
                         and --wait waits for its next run"
                    );
                }
                self.watch_one(reader, &mut printer)
            }
            None => self.watch_all(&catalog, &mut printer),
        }
    }

    fn await_sandbox(&self, catalog: &Catalog, name: &str) -> Option<TrailReader> {
        let since = self
            .filter
            .since
            .unwrap_or(Time::MAX)
            .min(Time::now() - START_TOLERANCE);
        let mut known = Vec::new();
        loop {
            let trails = catalog.trails();
            if trails != known
                && let Ok(reader) = catalog.find(Some(name))
                && (reader.is_live() || Time(reader.header.started) >= since)
            {
                return Some(reader);
            }
            known = trails;
            if !pause(RESCAN_INTERVAL) {
                return None;
            }
        }
    }

    fn watch_one(&self, mut reader: TrailReader, printer: &mut Printer) -> Result<()> {
        loop {
            match self.advance(&mut reader, printer)? {
                WatchProgress::More if pause(Duration::ZERO) => {}
                WatchProgress::CaughtUp if pause(POLL_INTERVAL) && !self.is_past_until() => {}
                WatchProgress::CutShort => bail!("{}", cut_short(&reader)),
                _ => return Ok(()),
            }
        }
    }

    fn watch_all(&self, catalog: &Catalog, printer: &mut Printer) -> Result<()> {
        printer.with_sandbox = true;
        let mut known = HashSet::<PathBuf>::new();
        let mut readers = Vec::new();
        let mut scanned: Option<Instant> = None;
        loop {
            if scanned.is_none_or(|scanned| scanned.elapsed() >= RESCAN_INTERVAL) {
                for path in catalog.trails().into_iter().rev() {
                    if !known.insert(path.clone()) {
                        continue;
                    }
                    let opened = if self.filter.since.is_some() {
                        TrailReader::open_verified(&path)
                    } else {
                        TrailReader::open(&path)
                    };
                    match opened {
                        Ok(reader) if scanned.is_some() => readers.push(reader),
                        Ok(reader) => readers.extend(self.start_existing(reader, printer)?),
                        Err(error) => log::warn!("{error:#}"),
                    }
                }
                if scanned.is_none() && readers.is_empty() && std::io::stdout().is_terminal() {
                    log::info!("no sandbox is running; waiting for one");
                }
                scanned = Some(Instant::now());
            }
            let mut wait = POLL_INTERVAL;
            for mut reader in std::mem::take(&mut readers) {
                match self.advance(&mut reader, printer)? {
                    WatchProgress::More => wait = Duration::ZERO,
                    WatchProgress::CaughtUp => {}
                    WatchProgress::Stopped => continue,
                    WatchProgress::CutShort => {
                        log::warn!("{}", cut_short(&reader));
                        continue;
                    }
                }
                readers.push(reader);
            }
            if !pause(wait) || (!wait.is_zero() && self.is_past_until()) {
                return Ok(());
            }
        }
    }

    /// Prepares a trail that existed before the watch. Returns it if it is worth following.
    fn start_existing(
        &self,
        mut reader: TrailReader,
        printer: &mut Printer,
    ) -> Result<Option<TrailReader>> {
        if !reader.is_unfinished() {
            if self.filter.since.is_some() {
                // Replay finished trails one at a time, so that a long history needs few
                // descriptors.
                while matches!(self.advance(&mut reader, printer)?, WatchProgress::More)
                    && pause(Duration::ZERO)
                {}
            }
            return Ok(None);
        }
        let can_grow = reader.is_live() || reader.header.identity.is_some();
        if !can_grow && self.filter.since.is_none() {
            return Ok(None);
        }
        self.skip_to_end(&mut reader)?;
        Ok(Some(reader))
    }

    /// Leaves the last event to be read if it is the stop, so that the watch sees it.
    fn skip_to_end(&self, reader: &mut TrailReader) -> Result<()> {
        if self.filter.since.is_none() {
            let before_last = reader.last_seq()?.saturating_sub(1);
            let has_stopped = reader
                .landmarks_page(before_last, 1)?
                .first()
                .is_some_and(|entry| entry.event.kind == Kind::SandboxStop);
            reader.cursor = if has_stopped {
                before_last
            } else {
                before_last + 1
            };
        }
        Ok(())
    }

    fn advance(&self, reader: &mut TrailReader, printer: &mut Printer) -> Result<WatchProgress> {
        reader.with_routine = self.filter.all;
        let was_live = reader.is_live();
        let Some(mut entries) = reader.read_up_to(u64::MAX)? else {
            // The daemon goes on with its trails when it comes back.
            let will_resume = reader.header.identity.is_some() && reader.is_unfinished();
            return Ok(if was_live || will_resume {
                WatchProgress::CaughtUp
            } else {
                WatchProgress::CutShort
            });
        };
        let has_stopped = entries
            .last()
            .is_some_and(|entry| entry.event.kind == Kind::SandboxStop);
        let filter = self.filter.for_trail(reader);
        entries.retain(|entry| filter.matches(&entry.event, !printer.json));
        printer.print(&entries)?;
        Ok(if has_stopped {
            WatchProgress::Stopped
        } else {
            WatchProgress::More
        })
    }

    /// Allows a moment for events that have not been stored yet.
    fn is_past_until(&self) -> bool {
        self.filter
            .until
            .is_some_and(|until| Time::now() > until + RESCAN_INTERVAL)
    }
}

fn cut_short(reader: &TrailReader) -> String {
    format!(
        "the trail of {} is cut short: its collector ended before the sandbox did",
        reader.header.sandbox.name
    )
}

/// Sleeps, and returns whether to go on: not after Ctrl-C, nor when nobody reads the output any
/// more.
fn pause(duration: Duration) -> bool {
    !super::is_stdout_closed(duration) && !IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// Lets the line being written finish, unless the reader has stopped reading.
fn exit_on_signal() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    std::thread::spawn(move || {
        let _ = signals.wait();
        IS_INTERRUPTED.store(true, Ordering::Relaxed);
        std::thread::sleep(Duration::from_secs(1));
        std::process::exit(0);
    });
    Ok(())
}
