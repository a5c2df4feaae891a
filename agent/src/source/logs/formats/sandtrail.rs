//! sandtrail's own JSON lines: what `--json` and `--output` write, and the log of `hook`.

use serde::{Deserialize, Serialize};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Event, Kind, Log, Source, Trust, VERSION};
use crate::source::json::{LazyObject, has_too_many_values};
use crate::source::{Claim, ClaimAddress};

#[derive(Default, Serialize, Deserialize)]
pub struct SandtrailParser {}

impl LogParser for SandtrailParser {
    fn recognises(line: &str) -> bool {
        LazyObject::parse(line).is_some_and(|entry| {
            ["v", "time", "type", "source"]
                .iter()
                .all(|key| entry.raw(key).is_some())
        })
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let Some(entry) = LazyObject::parse(line) else {
            return NOT_JSON;
        };
        if entry
            .get::<u32>("v")
            .is_some_and(|version| version > VERSION)
        {
            return ParsedLine::Broken("it is from a newer release; upgrade sandtrail");
        }
        if entry.get::<Kind>("type").is_none() {
            return ParsedLine::Unknown(entry.text("type").unwrap_or_default());
        }
        if has_too_many_values(line) {
            return ParsedLine::Broken("it has too many values");
        }
        let Ok(mut event) = serde_json::from_str::<Event>(line) else {
            return ParsedLine::Broken("it is not a whole event");
        };
        let sandbox = entry.object("sandbox");
        let id = match sandbox.text("id").zip(entry.get::<u64>("seq")) {
            Some((sandbox, seq)) => format!("{sandbox}-{seq}"),
            None => out.id(Some(event.time), &[line]),
        };
        out.time = event.time;
        if out.is_live {
            // Otherwise whoever can write the log could forge kernel events, or revise them.
            if matches!(
                event.kind,
                Kind::CauseUpdate | Kind::Finding | Kind::SandboxStart | Kind::SandboxStop
            ) {
                return ParsedLine::Record;
            }
            if matches!(event.source, Source::Kernel | Source::Sandtrail) {
                event.source = Source::Log;
            }
            event.cause = None;
            let trust = out.trust;
            event = event.with(|detail| {
                detail.update = None;
                detail.coverage = None;
                detail.finding = None;
                if trust == Trust::Sandbox
                    && let Some(tool) = &mut detail.tool
                {
                    tool.trust = trust;
                }
            });
        }
        // A tap restarts its numbering in each sandbox, so its ids are not unique across sandboxes.
        let has_own_id = match event.kind {
            Kind::ToolStart | Kind::ToolEnd => event
                .detail()
                .tool
                .as_ref()
                .is_some_and(|tool| !tool.call.starts_with("mcp-")),
            Kind::InferenceStart | Kind::InferenceEnd => event.detail().inference.is_some(),
            _ => event.detail().log.is_some(),
        };
        if !has_own_id {
            event = event.with(|detail| {
                detail.log = Some(Log {
                    id,
                    ..Log::default()
                })
            });
        }
        let address = ClaimAddress {
            sandbox_id: sandbox.text("id").map(Into::into),
            ..ClaimAddress::for_sandbox(sandbox.text("name"))
        };
        out.claims.push(Claim {
            address,
            ..Claim::new(event)
        });
        ParsedLine::Record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Time;

    #[test]
    fn a_followed_log_cannot_forge_kernel_events() {
        let line = r#"{"v":1,"time":"2026-01-01T00:00:00Z","type":"file.open","source":"kernel","file":{"path":"/a"},"cause":{"certainty":"exact"}}"#;
        let mut out = ParseOutput::new(Trust::Sandbox, true, Time(0));
        SandtrailParser {}.parse(line, &mut out);
        SandtrailParser {}.parse(&line.replace("file.open", "cause.update"), &mut out);
        let found: Vec<_> = out
            .claims
            .iter()
            .map(|claim| (claim.event.source, claim.event.cause.is_some()))
            .collect();
        assert_eq!(found, [(Source::Log, false)]);
    }
}
