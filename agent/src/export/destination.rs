//! Where events go, and which of them.

use anyhow::{Context, Result};

use super::severity::Severity;
use super::{Sink, Target, otlp};
use crate::event::Event;
use crate::source::fingerprint;

pub struct Destination {
    pub name: String,
    /// Its kind, as `--to` has it.
    pub kind: &'static str,
    /// What its cursors are kept under. A change of filter or secret leaves it the same.
    pub key: String,
    pub with_routine: bool,
    types: Vec<&'static str>,
    severity: Severity,
    pub(super) sink: Box<dyn Sink>,
}

impl Destination {
    pub fn open(target: &Target) -> Result<Destination> {
        let sink = (target.open)(target).with_context(|| format!("cannot export to {}", target.kind))?;
        let Target { kind, types, severity, all, .. } = target.clone();
        let key = key(kind, target.place.trim_end_matches('/'));
        Ok(Destination { name: target.name(), kind, key, with_routine: all, types, severity, sink })
    }

    /// `None` unless the standard variables name an endpoint.
    pub fn from_environment() -> Result<Option<Destination>> {
        Ok(otlp::from_environment()?.map(|(name, sink)| {
            let key = key("otlp", name.trim_end_matches("/v1/logs"));
            let (with_routine, types, severity) = Default::default();
            Destination { name, kind: "otlp", key, with_routine, types, severity, sink }
        }))
    }

    /// With cursors that are kept by its kind alone, so that correcting its address sends what was held.
    pub fn wherever_it_moves(self) -> Destination {
        Destination { key: self.kind.into(), ..self }
    }

    pub(super) fn takes(&self, event: &Event) -> bool {
        let is_of_type = |wanted: &&str| [event.kind.name(), event.kind.family()].contains(wanted);
        (self.types.is_empty() || self.types.iter().any(is_of_type)) && Severity::of(event) >= self.severity
    }
}

fn key(kind: &str, place: &str) -> String {
    format!("{kind}-{:016x}", fingerprint(&[place.as_bytes()]))
}
