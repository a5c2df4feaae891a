//! The daemon's status. Any user may ask for it, so it names no sandbox.

use super::Daemon;
use crate::collector::control::{DaemonStatus, DiskUsage};
use crate::event::Health;

/// With less free than this, the next writes may fail.
const FREE_MIN: u64 = 16 << 20;

impl Daemon {
    pub(super) fn status(&mut self) -> DaemonStatus {
        let used_bytes = self.retention.used_bytes();
        let recordings = || self.collector.recordings.values();
        let free_bytes = self.retention.free_bytes();
        let disk = if recordings().any(|recording| recording.unwritten > 0) {
            Some("trails cannot be written".into())
        } else if free_bytes.is_none_or(|free| free < FREE_MIN) {
            Some("the data folder is full or gone".into())
        } else {
            self.registry.error.clone()
        };
        let mut parts = self.discovery.health();
        // Without probes, the hooks' log is a source by itself.
        let has_no_runtime = parts.is_empty()
            && self.config.daemon.logs.is_empty()
            && self.collector.kernel.is_some();
        parts.push(Health::new("disk".into(), disk));
        // The remaining parts can fail while every event is stored, so they do not affect `ready`.
        let ready = parts.iter().all(|part| part.reason.is_none());
        if has_no_runtime {
            let note = "neither Docker nor Podman is running, so only runs are recorded for now";
            parts.push(Health::new("runtime".into(), Some(note.into())));
        }
        parts.extend(self.discovery.optional_health());
        parts.extend(self.logs.health());
        parts.push(Health::new("config".into(), self.config_error.clone()));
        parts.extend(self.exports.health());
        DaemonStatus {
            ready,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs(),
            sandboxes: recordings().count() as u64,
            events: self.collector.closed_stored
                + recordings().map(|recording| recording.stored).sum::<u64>(),
            lost: recordings().fold(self.collector.closed_lost, |lost, recording| {
                lost.saturating_add(recording.lost)
            }),
            parts,
            missing: self
                .collector
                .kernel
                .iter()
                .flat_map(|kernel| kernel.missing_coverage())
                .chain(self.registry.no_probes.clone())
                .collect(),
            exporter_lag: self
                .exports
                .backlogs
                .iter()
                .map(|backlog| backlog.status.lag())
                .max(),
            disk: DiskUsage {
                used_bytes,
                limit_bytes: self.retention.limits.max_total_size,
                free_bytes,
            },
        }
    }
}
