//! A destination: a sink, the filter for its events, and the key of its cursors.

use anyhow::{Context, Result};

use super::{ExportRecord, ExportTarget, OtlpSignal, Sink, SinkStatus, otlp, severity};
use crate::event::Severity;
use crate::hash::fingerprint;
use crate::trail::FileBodies;

pub struct ExportDestination {
    pub name: String,
    /// Its kind, as `--to` has it.
    pub kind: &'static str,
    /// The name of the folder for its cursors. Changing a filter or a secret does not change it.
    pub key: String,
    pub with_routine: bool,
    pub file_bodies: FileBodies,
    /// Whether it is the first of its target, so that messages name each target only once.
    pub is_first: bool,
    pub status: SinkStatus,
    types: Vec<&'static str>,
    severity: Option<Severity>,
    pub(super) sink: Box<dyn Sink>,
}

impl ExportDestination {
    pub fn open(target: &ExportTarget) -> Result<Vec<ExportDestination>> {
        let sinks =
            (target.open)(target).with_context(|| format!("cannot export to {}", target.kind))?;
        let open = |(index, sink): (usize, Box<dyn Sink>)| {
            let name = target.name() + &signal_suffix(&*sink, " ");
            let plain = ExportDestination::new(
                name,
                target.kind,
                target.address.trim_end_matches('/'),
                index,
                sink,
            );
            let with_routine = plain.with_routine || target.all;
            ExportDestination {
                with_routine,
                types: target.types.clone(),
                severity: target.severity,
                ..plain
            }
        };
        Ok(sinks.into_iter().enumerate().map(open).collect())
    }

    /// The destinations that the standard `OTEL_*` variables name, if any.
    pub fn from_environment() -> Result<Vec<ExportDestination>> {
        let open = |(index, (name, sink)): (usize, (String, Box<dyn Sink>))| {
            let base = OtlpSignal::base_of(&name).to_owned();
            let is_apart = base == name;
            let name = if is_apart {
                name + &signal_suffix(&*sink, " ")
            } else {
                name
            };
            ExportDestination::new(name, "otlp", &base, index, sink)
        };
        Ok(otlp::from_environment()?
            .into_iter()
            .enumerate()
            .map(open)
            .collect())
    }

    fn new(
        name: String,
        kind: &'static str,
        place: &str,
        index: usize,
        sink: Box<dyn Sink>,
    ) -> ExportDestination {
        ExportDestination {
            key: format!(
                "{kind}-{:016x}{}",
                fingerprint(&[place.as_bytes()]),
                signal_suffix(&*sink, "-")
            ),
            status: SinkStatus::new(name.clone()),
            with_routine: sink.signal() == Some(OtlpSignal::Metrics),
            file_bodies: FileBodies::default(),
            is_first: index == 0,
            types: Vec::new(),
            severity: None,
            name,
            kind,
            sink,
        }
    }

    /// Keys the cursors by kind alone, so that correcting the address sends the unsent events.
    pub fn keyed_by_kind(self) -> ExportDestination {
        ExportDestination {
            key: format!("{}{}", self.kind, signal_suffix(&*self.sink, "-")),
            ..self
        }
    }

    /// Makes duplicate names unique, and lets the metrics sinks report on the other destinations.
    pub fn link_all(all: &mut [ExportDestination]) {
        let mut name_counts = foldhash::HashMap::<String, u32>::default();
        for destination in all.iter_mut() {
            let count = name_counts.entry(destination.name.clone()).or_default();
            *count += 1;
            if *count > 1 {
                destination.name += &format!(" ({count})");
                destination.status = SinkStatus::new(destination.name.clone());
            }
        }
        let others = all.iter().filter(|destination| !destination.is_metrics());
        let statuses: Vec<_> = others
            .map(|destination| destination.status.clone())
            .collect();
        for destination in all {
            destination.sink.observe(&statuses);
        }
    }

    pub fn is_metrics(&self) -> bool {
        self.sink.signal() == Some(OtlpSignal::Metrics)
    }

    pub(super) fn needs_traces(&self) -> bool {
        matches!(
            self.sink.signal(),
            Some(OtlpSignal::Logs | OtlpSignal::Traces)
        )
    }

    pub(super) fn accepts(&self, record: &ExportRecord) -> bool {
        match self.sink.signal() {
            Some(OtlpSignal::Traces) => !record.spans.is_empty(),
            Some(OtlpSignal::Metrics) => true,
            _ => {
                record.event.kind.is_one_of(&self.types)
                    && severity::of(&record.event) >= self.severity
            }
        }
    }
}

/// The suffix that sets a target's traces and metrics apart from its logs.
fn signal_suffix(sink: &dyn Sink, separator: &str) -> String {
    let signal = sink.signal().filter(|signal| *signal != OtlpSignal::Logs);
    signal
        .map(|signal| format!("{separator}{}", signal.name()))
        .unwrap_or_default()
}
