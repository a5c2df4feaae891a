//! OpenShell's events: in shorthand, from its files, its CLI or its gateway, as OCSF JSON, and in
//! the plain lines of its early releases, on which DarkShell is built.

mod ocsf;
mod plain;
mod shorthand;

use std::collections::VecDeque;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use self::plain::is_supervisors_line;
use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Action, Event, Inference, Kind, Net, Policy, Severity, Source, Time};
use crate::source::json::LazyObject;
use crate::source::{Claim, ClaimAddress};

const CLASSES: [(u32, &str); 9] = [
    (0, "EVENT"),
    (1007, "PROC"),
    (2004, "FINDING"),
    (4001, "NET"),
    (4002, "HTTP"),
    (4007, "SSH"),
    (5019, "CONFIG"),
    (6002, "LIFECYCLE"),
    (6003, "API"),
];
const NAMES_MAX: usize = 256;
const DNS_NAME_MAX: usize = 253;

#[derive(Default, Serialize, Deserialize)]
pub struct OpenShellParser {
    /// The synthetic addresses that its DNS gave to names, newest last.
    names: VecDeque<(IpAddr, String)>,
}

/// An event, parsed from either the shorthand or the JSON form.
#[derive(Default)]
struct OpenShellRecord {
    time: Option<Time>,
    is_json: bool,
    class: String,
    activity: Option<String>,
    message: String,
    severity: Option<Severity>,
    sandbox: Option<String>,
    policy: Option<Policy>,
    net: Option<Net>,
    inference: Option<Inference>,
}

impl LogParser for OpenShellParser {
    fn recognises(line: &str) -> bool {
        let is_its_tracing = || {
            !line.starts_with('{') && (line.contains(" openshell_") || line.contains("[openshell_"))
        };
        OpenShellRecord::parse(line).is_ok() || is_its_tracing()
    }

    /// A truncated decision could seem to be about another host.
    fn looks_complete(line: &str) -> bool {
        if is_supervisors_line(line) {
            return plain::looks_complete(line);
        }
        line.ends_with([']', '}']) || !(line.contains("] ALLOWED") || line.contains("] DENIED"))
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let OpenShellRecord {
            time: logged_time,
            is_json,
            class,
            activity,
            message,
            severity,
            sandbox,
            policy,
            mut net,
            inference,
        } = match OpenShellRecord::parse(line) {
            Ok(record) => record,
            Err(line) => return line,
        };
        let time = out.advance_time(logged_time);
        let class = activity.map_or(class.clone(), |activity| {
            format!("{class}:{}", activity.to_ascii_uppercase())
        });
        if class.starts_with("CONFIG") {
            net = self.record_dns_name(&message);
        }
        let about = match (&policy, &net) {
            _ if logged_time.is_none() => line.to_owned(),
            (Some(policy), Some(net)) => decision_key(policy, net),
            _ => String::new(),
        };
        out.is_second_form = is_json;
        let mut log = out.record(logged_time, class, &[&about]);
        let is_audited = policy.as_ref().is_some_and(|policy| policy.audited);
        log.severity = severity.max(is_audited.then_some(Severity::Medium));
        if let Some(net) = &mut net {
            self.resolve_synthetic_address(net);
        }
        let inference = inference.map(|inference| Inference {
            id: format!("openshell-{}", log.id),
            ..inference
        });
        let kind = match (&policy, &inference) {
            (Some(_), _) => Kind::PolicyDecision,
            (_, Some(_)) => Kind::InferenceEnd,
            _ => Kind::LogEntry,
        };
        if !message.is_empty() && (kind == Kind::LogEntry || net.is_none()) {
            log.message = Some(message);
        }
        let event = Event::new(time, kind, Source::Openshell).with(|detail| {
            detail.log = Some(log);
            detail.policy = policy;
            detail.net = net;
            detail.inference = inference;
        });
        out.claims.push(Claim {
            address: ClaimAddress::for_sandbox(sandbox),
            ..Claim::new(event)
        });
        ParsedLine::Record
    }
}

/// What both forms of a decision agree on, from which its id is derived. Ids are stored, so this
/// text must not change.
fn decision_key(policy: &Policy, net: &Net) -> String {
    let is_allowed = policy.action == Action::Allow;
    let address = net.address.map(|address| address.to_string());
    let host = net.host.clone().or(address).unwrap_or_default();
    let port = net.port.unwrap_or(0);
    if let Some(url) = &policy.url {
        let path_and_query = url.splitn(4, '/').nth(3).unwrap_or_default();
        let path = path_and_query.split('?').next().unwrap_or_default();
        return format!("{is_allowed} {host} {port} {path}");
    }
    let program = policy.program.as_deref().unwrap_or_default();
    let pid = policy.pid.unwrap_or(0);
    format!("{is_allowed} {host} {port} {program} {pid}")
}

impl OpenShellParser {
    fn record_dns_name(&mut self, message: &str) -> Option<Net> {
        let after = |lead: &str| message.split_once(lead)?.1.split(' ').next();
        let address: IpAddr = after(" synthetic=")?.parse().ok()?;
        let name = after("Policy DNS mapped ").or(after(" name "))?;
        if name.len() > DNS_NAME_MAX {
            return None;
        }
        let name = Net::from_host(name, None).host?;
        self.names.retain(|(known, _)| *known != address);
        if self.names.len() >= NAMES_MAX {
            self.names.pop_front();
        }
        self.names.push_back((address, name.clone()));
        Some(Net {
            address: Some(address),
            host: Some(name),
            ..Net::default()
        })
    }

    /// Fills in the name of a synthetic address, or the synthetic address of a name.
    fn resolve_synthetic_address(&self, net: &mut Net) {
        let matches = |(address, name): &&(IpAddr, String)| match &net.host {
            Some(host) => host == name && net.address.is_none(),
            None => net.address == Some(*address),
        };
        if let Some((address, name)) = self.names.iter().rfind(matches) {
            net.address = Some(*address);
            net.host = Some(name.clone());
        }
    }
}

impl OpenShellRecord {
    fn parse(line: &str) -> Result<OpenShellRecord, ParsedLine> {
        if line.starts_with('{') {
            return OpenShellRecord::from_json(line, None);
        }
        if let Some((time, rest)) = line
            .strip_prefix('[')
            .and_then(|rest| rest.split_once("] "))
        {
            // The CLI's form: `[seconds] [origin] [level] [target] text`.
            let parts: Vec<&str> = rest.splitn(4, "] ").collect();
            let time = time
                .parse()
                .ok()
                .map(|seconds: f64| from_unix_millis(seconds * 1000.0));
            return match parts[..] {
                [_, "[OCSF" | "[OCSF ", _, text] => shorthand::parse(text, time),
                [_, _, target, text] if plain::is_target(target.trim_start_matches('[')) => {
                    plain::parse_sorted(text, time)
                }
                _ => Err(ParsedLine::Ignored),
            };
        }
        let (first, rest) = line.split_once(' ').unwrap_or_default();
        let time = first.parse::<jiff::Timestamp>().ok().map(Time::from);
        let tag_and_text = if time.is_some() {
            rest.trim_start().split_once(' ').unwrap_or_default()
        } else {
            (first, rest)
        };
        match tag_and_text {
            ("OCSF", text) => shorthand::parse(text.trim_start(), time),
            ("OCSF-JSON", json) => OpenShellRecord::from_json(json, time),
            ("INFO" | "WARN", text) => match text.split_once(": ") {
                Some((target, text)) if plain::is_target(target) => plain::parse(text, time),
                _ => Err(ParsedLine::Ignored),
            },
            _ => Err(ParsedLine::Ignored),
        }
    }

    fn from_json(json: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
        let event = LazyObject::parse(json).ok_or(NOT_JSON)?;
        let time = ["time", "timestamp_ms"]
            .iter()
            .find_map(|key| event.get(key))
            .map(from_unix_millis)
            .or(event.get("timestamp"))
            .or(time);
        match (
            event.get::<u32>("class_uid"),
            event.text("msg").or_else(|| event.text("message")),
        ) {
            (Some(class), _) => Ok(OpenShellRecord {
                time,
                ..ocsf::parse(&event, class)?
            }),
            // The gateway's stream.
            (_, Some(text)) if event.has_string("level", "OCSF") => shorthand::parse(&text, time),
            (_, Some(_)) => Err(ParsedLine::Ignored),
            _ => Err(ParsedLine::Unknown(String::new())),
        }
    }
}

/// Reads the note on an inspected request, which is `L7_REQUEST audit GET …` or
/// `JSONRPC_L7_REQUEST decision=audit rule_methods=tools/call tools=NAME …`.
fn read_request_note(note: &str, policy: &mut Policy) {
    // What follows is free text.
    let (fields, reason) = note.split_once(" reason=").unwrap_or((note, ""));
    let mut words = fields.split(' ');
    if !words.next().is_some_and(|kind| kind.contains("L7_REQUEST")) {
        return;
    }
    if policy.action == Action::Allow && matches!(words.next(), Some("audit" | "decision=audit")) {
        policy.audited = true;
        if policy.reason.is_none() && !reason.is_empty() {
            policy.reason = Some(reason.to_owned());
        }
    }
    let tool = words.find_map(|word| word.strip_prefix("tools="));
    policy.tool = tool.filter(|tool| *tool != "-").map(str::to_owned);
}

fn from_unix_millis(since_1970: f64) -> Time {
    Time((since_1970.round() as i64).saturating_mul(1_000_000))
}

#[cfg(test)]
mod tests;
