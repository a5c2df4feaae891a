//! The daemon's destinations. One that cannot be opened is tried again, and stops nothing else.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use foldhash::HashSet;

use super::inbox::{InboxMessage, InboxSender};
use crate::config::Config;
use crate::data_dir::DataDir;
use crate::event::Health;
use crate::export::{ExportBacklog, ExportDestination, ExportTarget};
use crate::trail::FileBodies;

const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct DaemonExporters {
    pub backlogs: Vec<ExportBacklog>,
    unopened: Vec<UnopenedExport>,
    /// Those whose cursors cannot be kept.
    failed: Vec<Health>,
    folder: DataDir,
    file_bodies: FileBodies,
    sender: InboxSender,
    last_attempt: Instant,
}

struct UnopenedExport {
    /// `None` for the destination that the `OTEL_*` variables name.
    target: Option<ExportTarget>,
    health: Health,
}

impl DaemonExporters {
    pub fn check(config: &Config) -> Result<()> {
        let targets = &config.daemon.exports;
        let places: HashSet<_> = targets
            .iter()
            .map(|it| (it.kind, it.address.trim_end_matches('/')))
            .collect();
        ensure!(
            places.len() == targets.len(),
            "two exports have one target; join their filters with +"
        );
        Ok(())
    }

    pub fn start(config: &Config, folder: &DataDir, sender: InboxSender) -> DaemonExporters {
        let mut exports = DaemonExporters {
            backlogs: Vec::new(),
            unopened: Vec::new(),
            failed: Vec::new(),
            folder: folder.clone(),
            file_bodies: config.privacy.file_bodies,
            sender,
            last_attempt: Instant::now(),
        };
        let named = config.daemon.exports.iter().cloned().map(|mut target| {
            target.rotates = true;
            Some(target)
        });
        let mut destinations = Vec::new();
        for target in named.chain([None]) {
            match open(target.as_ref()) {
                Ok(opened) => destinations.extend(opened),
                Err(error) => {
                    log::warn!("{error:#}; recording goes on without that export");
                    let name = target.as_ref().map_or("otlp".into(), ExportTarget::name);
                    let health = Health::new(format!("export {name}"), Some(format!("{error:#}")));
                    exports.unopened.push(UnopenedExport { target, health });
                }
            }
        }
        // The cursors of one that could not be opened are not abandoned.
        if exports.unopened.is_empty() {
            ExportBacklog::warn_about_abandoned(&destinations, folder);
        }
        exports.add(destinations);
        exports
    }

    pub fn tick(&mut self) {
        if self.unopened.is_empty() || self.last_attempt.elapsed() < RETRY_INTERVAL {
            return;
        }
        self.last_attempt = Instant::now();
        for export in std::mem::take(&mut self.unopened) {
            match open(export.target.as_ref()) {
                Ok(destinations) => self.add(destinations),
                Err(_) => self.unopened.push(export),
            }
        }
    }

    pub fn health(&self) -> impl Iterator<Item = Health> {
        let opened = self.backlogs.iter().map(|backlog| backlog.status.health());
        let unopened = self.unopened.iter().map(|export| &export.health);
        opened.chain(unopened.chain(&self.failed).cloned())
    }

    fn add(&mut self, mut destinations: Vec<ExportDestination>) {
        ExportDestination::link_all(&mut destinations);
        for mut destination in destinations {
            destination.file_bodies = self.file_bodies;
            let sender = self.sender.clone();
            destination
                .status
                .on_health_change(move |health| _ = sender.send(InboxMessage::Exporter(health)));
            let part = format!("export {}", destination.name);
            match ExportBacklog::start(destination, &self.folder) {
                Ok(backlog) => self.backlogs.push(backlog),
                Err(error) => {
                    log::warn!("{part}: {error:#}; recording goes on without it");
                    self.failed
                        .push(Health::new(part, Some(format!("{error:#}"))));
                }
            }
        }
    }
}

fn open(target: Option<&ExportTarget>) -> Result<Vec<ExportDestination>> {
    match target {
        Some(target) => ExportDestination::open(target),
        None => Ok(ExportDestination::from_environment()?
            .into_iter()
            .map(ExportDestination::keyed_by_kind)
            .collect()),
    }
}
