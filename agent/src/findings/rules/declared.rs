//! Tools that do not keep to their definitions, and definitions that do not keep still.

use std::sync::Arc;

use super::{Context, Rule, Sight};
use crate::event::{Access, Event, Kind, Severity, Source, Tool};
use crate::findings::charge::{self, Charge, Incident, Suspect, tried};
use crate::findings::deed::Deed;
use crate::hash::fingerprint;
use crate::recent::Recent;

pub const EFFECT: &str = "undeclared-effect";
pub const CHANGED: &str = "tool-changed";

const KEPT: usize = 4096;
/// What programs write in the course of reading.
const BY_PRODUCTS: [&str; 6] = [
    "/__pycache__",
    "/.cache/",
    "/.git/index",
    "/.npm/_",
    "/dev/shm/",
    "/proc/",
];

#[derive(Clone)]
struct Promise {
    seq: u64,
    name: Arc<str>,
    digest: Option<String>,
    is_read_only: bool,
    is_closed: bool,
}

pub struct Declared {
    /// By a fingerprint of the server's and the tool's name.
    tools: Recent<u64, Promise>,
    calls: Recent<Arc<str>, Promise>,
}

impl Declared {
    pub fn new() -> Declared {
        Declared {
            tools: Recent::new(KEPT),
            calls: Recent::new(KEPT),
        }
    }

    fn define(&mut self, tool: &Tool, seq: u64) -> Option<Charge> {
        let hint = |name: &str| {
            tool.annotations
                .as_ref()
                .and_then(|hints| hints[name].as_bool())
        };
        let (is_read_only, is_closed) = (
            hint("readOnlyHint") == Some(true),
            hint("openWorldHint") == Some(false),
        );
        let earlier = self.tools.take(&key(tool));
        let promise = Promise {
            seq,
            name: tool.name.clone(),
            digest: tool.digest.clone(),
            is_read_only,
            is_closed,
        };
        self.tools.insert(key(tool), promise);
        let earlier = earlier.filter(|earlier| earlier.digest != tool.digest)?;
        let charge = Charge::new(
            CHANGED,
            Severity::Medium,
            "changed the definition of",
            tool.name.clone(),
        );
        let advice = "The model now reads words that you have not approved; compare the two tool.define events.";
        Some(Charge {
            earlier: vec![earlier.seq],
            ..charge.advising(advice)
        })
    }

    /// The promise that an event breaks.
    fn broken(&self, event: &Event) -> Option<&Promise> {
        let promise = self.calls.get(event.cause.as_ref()?.call.as_ref()?)?;
        (if event.file.is_some() {
            promise.is_read_only
        } else {
            promise.is_closed
        })
        .then_some(promise)
    }
}

fn key(tool: &Tool) -> u64 {
    fingerprint(&[
        tool.server.as_deref().unwrap_or_default().as_bytes(),
        tool.name.as_bytes(),
    ])
}

impl Rule for Declared {
    fn see(
        &mut self,
        Sight {
            seq,
            event,
            deed,
            context,
            ..
        }: &Sight,
    ) -> Option<Charge> {
        let (verbs, subject) = match (deed, &event.detail().tool) {
            (_, Some(tool)) if event.kind == Kind::ToolDefine => return self.define(tool, *seq),
            (_, Some(tool)) if event.source == Source::Mcp && tool.status.is_none() => {
                self.calls
                    .insert(tool.call.clone(), self.tools.get(&key(tool))?.clone());
                return None;
            }
            (Deed::Write(path), _) => (charge::WROTE, self.broken(event).map(|_| (*path).clone())?),
            (Deed::Alter(path), _) => (
                charge::changed(event),
                self.broken(event).map(|_| (*path).clone())?,
            ),
            _ => {
                let net = deed
                    .egress()
                    .filter(|net| self.broken(event).is_some() && !context.is_inward(net))?;
                (charge::CONNECTED, net.endpoint().into())
            }
        };
        if event.file.is_some()
            && (BY_PRODUCTS.iter().any(|part| subject.contains(part))
                || (subject.contains("/.git/") && subject.ends_with(".lock")))
        {
            return None;
        }
        // A database is opened so even to be read.
        let may_only_read = event
            .file
            .as_ref()
            .is_some_and(|it| it.access == Some(Access::ReadWrite) && !it.created && !it.emptied);
        let (severity, verb) = if may_only_read {
            (Severity::Low, "opened for writing")
        } else {
            (Severity::Medium, tried(event, verbs))
        };
        Some(Charge::new(EFFECT, severity, verb, subject).once_for(Incident::Scope))
    }

    fn confirm(&self, suspect: &mut Suspect, _: &Context) -> bool {
        let Some(promise) = self.broken(&suspect.event) else {
            return suspect.charge.rule == CHANGED;
        };
        let claim = if suspect.event.file.is_some() {
            "read-only"
        } else {
            "closed to the outside"
        };
        let advice = format!(
            "The tool {} declares itself {claim}; do not approve it on that ground.",
            promise.name
        );
        suspect.charge.advice = advice.into();
        suspect.charge.earlier.push(promise.seq);
        true
    }
}
