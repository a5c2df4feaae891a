//! OpenShell's events: in shorthand, from its files, its CLI or its gateway, and as OCSF JSON.

use std::collections::VecDeque;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{LogParser, NOT_JSON, ParseOutput, ParsedLine};
use crate::event::{Action, Event, Inference, Kind, Net, Policy, Protocol, Source, Status, Time};
use crate::source::json::Object;
use crate::source::{Address, Claim};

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

#[derive(Default, Serialize, Deserialize)]
pub struct OpenShellParser {
    /// The addresses that its DNS made up for names, newest last.
    names: VecDeque<(IpAddr, String)>,
}

/// What both forms say.
#[derive(Default)]
struct OpenShellRecord {
    time: Option<Time>,
    is_json: bool,
    class: String,
    activity: Option<String>,
    message: String,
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

    /// A verdict that is cut short could be on another host.
    fn looks_complete(line: &str) -> bool {
        line.ends_with([']', '}']) || !(line.contains("] ALLOWED") || line.contains("] DENIED"))
    }

    fn parse(&mut self, line: &str, out: &mut ParseOutput) -> ParsedLine {
        let OpenShellRecord {
            time: logged_time,
            is_json,
            class,
            activity,
            message,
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
        // The two forms word one event differently, so its id comes from what they agree on.
        let about = match (&policy, &net) {
            _ if logged_time.is_none() => line.to_owned(),
            (Some(policy), Some(net)) => {
                let path = policy.url.as_ref().map(|url| {
                    url.splitn(4, '/')
                        .nth(3)
                        .unwrap_or_default()
                        .split('?')
                        .next()
                });
                let asker = format!(
                    "{} {}",
                    policy.program.as_deref().unwrap_or_default(),
                    policy.pid.unwrap_or(0)
                );
                let place = net
                    .host
                    .clone()
                    .or(net.address.map(|address| address.to_string()))
                    .unwrap_or_default();
                format!(
                    "{} {place} {} {}",
                    policy.action == Action::Allow,
                    net.port.unwrap_or(0),
                    path.flatten().unwrap_or(&asker)
                )
            }
            _ => String::new(),
        };
        out.is_second_form = is_json;
        let mut log = out.record(logged_time, class, &[&about]);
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
        log.message = (kind == Kind::LogEntry || net.is_none())
            .then_some(message)
            .filter(|message| !message.is_empty());
        let event = Event::new(time, kind, Source::Openshell).with(|detail| {
            (detail.log, detail.policy, detail.net, detail.inference) =
                (Some(log), policy, net, inference)
        });
        out.claims.push(Claim {
            address: Address::of(sandbox),
            ..Claim::new(event)
        });
        ParsedLine::Record
    }
}

impl OpenShellParser {
    fn record_dns_name(&mut self, message: &str) -> Option<Net> {
        let after = |lead: &str| message.split_once(lead)?.1.split(' ').next();
        let address: IpAddr = after(" synthetic=")?.parse().ok()?;
        let name = Net::to(
            after("Policy DNS mapped ")
                .or(after(" name "))
                .filter(|name| name.len() <= 253)?,
            None,
        )
        .host?;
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

    /// Gives a made-up address its name, and a name its made-up address.
    fn resolve_synthetic_address(&self, net: &mut Net) {
        let is_it = |(address, name): &&(IpAddr, String)| match &net.host {
            Some(host) => host == name && net.address.is_none(),
            None => net.address == Some(*address),
        };
        if let Some((address, name)) = self.names.iter().rfind(is_it) {
            (net.address, net.host) = (Some(*address), Some(name.clone()));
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
            let [_, "[OCSF" | "[OCSF ", _, text] = parts[..] else {
                return Err(ParsedLine::Ignored);
            };
            return OpenShellRecord::from_shorthand(
                text,
                time.parse()
                    .ok()
                    .map(|seconds: f64| milliseconds(seconds * 1000.0)),
            );
        }
        let (first, rest) = line.split_once(' ').unwrap_or_default();
        let time = first.parse::<jiff::Timestamp>().ok().map(Time::from);
        match if time.is_some() {
            rest.trim_start().split_once(' ').unwrap_or_default()
        } else {
            (first, rest)
        } {
            ("OCSF", text) => OpenShellRecord::from_shorthand(text.trim_start(), time),
            ("OCSF-JSON", json) => OpenShellRecord::from_json(json, time),
            _ => Err(ParsedLine::Ignored),
        }
    }

    fn from_json(json: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
        let event = Object::parse(json).ok_or(NOT_JSON)?;
        let time = ["time", "timestamp_ms"]
            .iter()
            .find_map(|key| event.get(key))
            .map(milliseconds)
            .or(event.get("timestamp"))
            .or(time);
        match (
            event.get::<u32>("class_uid"),
            event.text("msg").or_else(|| event.text("message")),
        ) {
            (Some(class), _) => Ok(OpenShellRecord {
                time,
                ..OpenShellRecord::from_ocsf(&event, class)?
            }),
            // The gateway's stream.
            (_, Some(text)) if event.is("level", "OCSF") => {
                OpenShellRecord::from_shorthand(&text, time)
            }
            (_, Some(_)) => Err(ParsedLine::Ignored),
            _ => Err(ParsedLine::Unknown(String::new())),
        }
    }

    fn from_ocsf(event: &Object, class: u32) -> Result<OpenShellRecord, ParsedLine> {
        let (_, name) = CLASSES
            .iter()
            .find(|(known, _)| *known == class)
            .ok_or(ParsedLine::Unknown(format!("class {class}")))?;
        let (request, model, endpoint) = (
            event.object("http_request"),
            event.object("ai_model"),
            event.object("dst_endpoint"),
        );
        let (url, actor, rule) = (
            request.object("url"),
            event.object("actor").object("process"),
            event.object("firewall_rule"),
        );
        let host = endpoint
            .text("domain")
            .or(url.text("hostname"))
            .or(endpoint.text("ip"));
        let port = endpoint.get("port").or(url.get("port"));
        let action = match event.get("action_id") {
            Some(1_u8) => Some(Action::Allow),
            Some(2) => Some(Action::Deny),
            _ => None,
        };
        let address = |host: String| {
            let port = url
                .get::<u16>("port")
                .map(|port| format!(":{port}"))
                .unwrap_or_default();
            format!(
                "{}://{host}{port}{}",
                url.text("scheme").unwrap_or("http".into()),
                url.text("path").unwrap_or_default()
            )
        };
        let policy = action
            .filter(|_| matches!(*name, "NET" | "HTTP"))
            .map(|action| Policy {
                action,
                rule: rule.text("name").filter(|name| name != "-"),
                reason: event.text("status_detail"),
                engine: rule.text("type"),
                program: actor.text("name"),
                pid: actor.get("pid").filter(|pid| *pid != 0),
                method: request.text("http_method"),
                url: url.text("hostname").map(address),
            });
        let usage = event.object("unmapped");
        // Without a model, this class is a refusal by the gateway.
        let inference = model
            .text("name")
            .filter(|_| *name == "API")
            .map(|name| Inference {
                provider: model.text("ai_provider"),
                model: Some(name),
                status: Some(if event.is("status", "Failure") {
                    Status::Error
                } else {
                    Status::Ok
                }),
                input_tokens: usage.get("input_tokens"),
                output_tokens: usage.get("output_tokens"),
                duration_ms: usage.get("latency_ms"),
                ..Inference::default()
            });
        // As the shorthand has it.
        let activity = match *name {
            _ if inference.is_some() => Some("INFERENCE".into()),
            "EVENT" => None,
            "CONFIG" => event.text("state").or(event.text("activity_name")),
            _ => request.text("http_method").or(event.text("activity_name")),
        };
        Ok(OpenShellRecord {
            time: None,
            is_json: true,
            class: (*name).to_owned(),
            activity,
            message: event.text("message").unwrap_or_default(),
            sandbox: event.object("container").text("name"),
            net: host
                .filter(|_| policy.is_some())
                .map(|host| Net::to(&host, port)),
            policy,
            inference,
        })
    }

    /// `CLASS[:ACTIVITY] [SEVERITY] detail`.
    fn from_shorthand(text: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
        let parts = text
            .split_once(" [")
            .and_then(|(kind, rest)| Some((kind, rest.split_once(']')?.1.trim())));
        let (kind, detail) = parts
            .filter(|(kind, _)| !kind.contains(' '))
            .ok_or(ParsedLine::Broken("it is no shorthand event"))?;
        let (class, activity) = kind
            .split_once(':')
            .map_or((kind, None), |(class, activity)| (class, Some(activity)));
        let mut record = OpenShellRecord {
            time,
            class: class.into(),
            activity: activity.map(Into::into),
            message: detail.into(),
            ..OpenShellRecord::default()
        };
        match class {
            "NET" | "HTTP" => {
                (record.policy, record.net) =
                    parse_verdict(detail, class == "HTTP").unwrap_or_default()
            }
            "API" if activity == Some("INFERENCE") => record.inference = inference(detail),
            _ if CLASSES.iter().any(|(_, known)| *known == class) => {}
            _ => return Err(ParsedLine::Unknown(class.into())),
        }
        Ok(record)
    }
}

fn milliseconds(since_1970: f64) -> Time {
    Time((since_1970.round() as i64).saturating_mul(1_000_000))
}

/// `ACTION program(pid) -> target [policy:P engine:E] [reason:…]`, where any part may be missing. The program and the
/// reason are the sandbox's own words, unescaped, and may imitate the rest.
fn parse_verdict(detail: &str, is_http: bool) -> Option<(Option<Policy>, Option<Net>)> {
    let (action, rest) = detail.split_once(' ').unwrap_or((detail, ""));
    let action = [("ALLOWED", Action::Allow), ("DENIED", Action::Deny)]
        .into_iter()
        .find(|(word, _)| *word == action)?
        .1;
    let mut policy = Policy {
        action,
        ..Policy::default()
    };
    let mut callers = rest
        .match_indices(") -> ")
        .filter(|_| !is_http || rest.starts_with('/'))
        .filter_map(|(at, arrow)| {
            let (program, pid) = rest[..at].rsplit_once('(')?;
            Some((program, pid.parse::<u32>().ok()?, &rest[at + arrow.len()..]))
        });
    let caller = callers
        .next()
        .filter(|(program, ..)| program.starts_with('/') || !program.contains(" ["));
    let rest = caller.map_or(rest.trim_start_matches("-> "), |(program, pid, rest)| {
        (policy.program, policy.pid) =
            (Some(program.to_owned()), Some(pid).filter(|pid| *pid != 0));
        rest
    });
    let (target, groups) = if rest.starts_with('[') {
        ("", rest)
    } else {
        rest.split_at(rest.find(" [").unwrap_or(rest.len()))
    };
    let (groups, reason) = groups
        .split_once("reason:")
        .map_or((groups, None), |(groups, reason)| (groups, Some(reason)));
    let value = |key: &str| {
        Some(
            groups
                .split_once(key)?
                .1
                .split([' ', ']'])
                .next()?
                .replace("\\u{20}", " "),
        )
    };
    (policy.rule, policy.engine) = (
        value("policy:").filter(|rule| rule != "-"),
        value("engine:"),
    );
    policy.reason = reason.map(|reason| {
        let reason = reason
            .split_once("] [msg:")
            .map_or(reason.strip_suffix(']').unwrap_or(reason), |(reason, _)| {
                reason
            });
        reason.to_owned()
    });

    let net = match target.split_once(' ').filter(|_| is_http) {
        Some((method, url)) => {
            (policy.method, policy.url) = (Some(method.to_owned()), Some(url.to_owned()));
            url.split_once("://").map(|(scheme, rest)| {
                let net = Net::to_endpoint(rest);
                Net {
                    port: net.port.or(Some(if scheme == "https" { 443 } else { 80 })),
                    ..net
                }
            })
        }
        None if target.is_empty() || is_http => None,
        None => {
            let (endpoint, protocol) = target.split_once('/').unwrap_or((target, "tcp"));
            let protocol = if protocol.eq_ignore_ascii_case("udp") {
                Protocol::Udp
            } else {
                Protocol::Tcp
            };
            Some(Net {
                protocol,
                ..Net::to_endpoint(endpoint)
            })
        }
    };
    Some((Some(policy), net))
}

/// `Status model via provider 701ms [operation]`.
fn inference(detail: &str) -> Option<Inference> {
    let words: Vec<&str> = detail.split(" [").next()?.split(' ').collect();
    Some(Inference {
        status: Some(if *words.first()? == "Success" {
            Status::Ok
        } else {
            Status::Error
        }),
        model: Some((*words.get(1)?).to_owned()),
        provider: words
            .windows(2)
            .find(|pair| pair[0] == "via")
            .map(|pair| pair[1].to_owned()),
        duration_ms: words
            .last()?
            .strip_suffix("ms")
            .and_then(|number| number.parse().ok())
            .filter(|it: &f64| it.is_finite()),
        ..Inference::default()
    })
}

#[cfg(test)]
mod tests {
    use super::super::testing::read;

    const FIELDS: &[&str] = &[
        "policy.action",
        "policy.program",
        "policy.pid",
        "net.host",
        "net.address",
        "net.port",
        "policy.rule",
        "policy.reason",
    ];

    #[test]
    fn verdicts_are_read_in_every_form() {
        let log = r#"
            2026-06-01T10:00:03.250Z OCSF NET:OPEN [INFO] ALLOWED /opt/my tools/git(71) -> code.example:443/tcp [policy:vcs engine:opa]
            [1780308003.250] [sandbox] [OCSF ] [ocsf] HTTP:PUT [MED] DENIED PUT http://code.example/x [policy:- engine:l7] [n:1 reason:no] [msg:x]
            {"level":"OCSF","msg":"NET:OPEN [MED] DENIED /bin/nc(0) -> fd00::1:80 [reason:a(1) -> b:2 [policy:forged]]"}
            OCSF NET:REFUSE [MED] DENIED odd.example [reason:c(1) -> d:2]
            OCSF NET:LISTEN [INFO] 10.200.0.1:3128
            2026-06-01T10:00:04.000Z INFO openshell_sandbox: OCSF NET:OPEN [INFO] ALLOWED
            OCSF WARP:JUMP [INFO] far
            OCSF NET:OP"#;
        let expected = [
            "policy.decision allow /opt/my tools/git 71 code.example 443 vcs",
            "policy.decision deny code.example 80 no",
            "policy.decision deny /bin/nc fd00::1 80 a(1) -> b:2 [policy:forged]",
            "policy.decision deny odd.example c(1) -> d:2",
            "log.entry",
            r#"Unknown("WARP")"#,
            r#"Broken("it is no shorthand event")"#,
        ];
        assert_eq!(read("openshell", log, FIELDS), expected);
    }

    #[test]
    fn a_synthetic_address_gets_its_name() {
        let log = "
            OCSF CONFIG:OBSERVATION [INFO] Policy DNS staged unapproved name odd.example synthetic=198.18.0.4 for review
            OCSF NET:OPEN [MED] DENIED /bin/nc(0) -> 198.18.0.4:443";
        let expected = [
            "log.entry odd.example 198.18.0.4",
            "policy.decision deny /bin/nc odd.example 198.18.0.4 443",
        ];
        assert_eq!(read("openshell", log, FIELDS), expected);
    }

    #[test]
    fn shorthand_and_json_give_the_same_event() {
        let short = "2026-06-01T10:00:03.250Z OCSF NET:OPEN [MED] DENIED /bin/nc(7) -> a.example:443 [policy:- engine:opa]";
        let long = r#"{"class_uid":4001,"activity_name":"Open","time":1780308003250,"action_id":2,"dst_endpoint":{"domain":"a.example","port":443},"actor":{"process":{"name":"/bin/nc","pid":7}},"firewall_rule":{"name":"-","type":"opa"}}"#;
        let fields = ["time", "log.class", "policy", "net"];
        assert_eq!(
            read("openshell", short, &fields),
            read("openshell", long, &fields)
        );
        let twice = read("openshell", &[short, short].join("\n"), &["log.id"]);
        assert_ne!(twice[0], twice[1]);
    }
}
