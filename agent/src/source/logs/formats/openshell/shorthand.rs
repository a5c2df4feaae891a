//! OpenShell's events in its one-line shorthand.

use super::{CLASSES, OpenShellRecord, ParsedLine};
use crate::event::{Action, Inference, Net, Policy, Protocol, Severity, Status, Time};

/// `CLASS[:ACTIVITY] [SEVERITY] detail`.
pub fn parse(text: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
    let parts =
        split_at_text(text, " [").and_then(|(kind, rest)| Some((kind, rest.split_once(']')?)));
    let (kind, (severity, detail)) = parts
        .filter(|(kind, _)| !kind.contains(' '))
        .ok_or(ParsedLine::Broken("it is not a shorthand event"))?;
    let detail = detail.trim();
    let (class, activity) = kind
        .split_once(':')
        .map_or((kind, None), |(class, activity)| (class, Some(activity)));
    let mut record = OpenShellRecord {
        time,
        class: class.into(),
        activity: activity.map(Into::into),
        message: detail.into(),
        severity: match severity {
            "LOW" => Some(Severity::Low),
            "MED" => Some(Severity::Medium),
            "HIGH" | "CRIT" | "FATAL" => Some(Severity::High),
            _ => None,
        },
        ..OpenShellRecord::default()
    };
    match class {
        "NET" | "HTTP" => {
            if let Some((policy, net)) = decision(detail, class == "HTTP") {
                record.policy = Some(policy);
                record.net = net;
            }
        }
        "API" if activity == Some("INFERENCE") => record.inference = inference(detail),
        _ if CLASSES.iter().any(|(_, known)| *known == class) => {}
        _ => return Err(ParsedLine::Unknown(class.into())),
    }
    Ok(record)
}

/// `ACTION program(pid) -> target [policy:P engine:E] [reason:…]`, where any part may be missing.
/// The program and the reason are unescaped text from the sandbox, and may imitate the other parts.
fn decision(detail: &str, is_http: bool) -> Option<(Policy, Option<Net>)> {
    let (action, rest) = detail.split_once(' ').unwrap_or((detail, ""));
    let action = match action {
        "ALLOWED" => Action::Allow,
        "DENIED" => Action::Deny,
        _ => return None,
    };
    let mut policy = Policy {
        action,
        ..Policy::default()
    };
    let rest = match split_caller(rest, is_http) {
        Some((program, pid, rest)) => {
            policy.program = Some(program.to_owned());
            policy.pid = Some(pid).filter(|pid| *pid != 0);
            rest
        }
        None => rest.trim_start_matches("-> "),
    };
    let (target, groups) = if rest.starts_with('[') {
        ("", rest)
    } else {
        rest.split_at(split_at_text(rest, " [").map_or(rest.len(), |(target, _)| target.len()))
    };
    read_groups(groups, &mut policy);
    if is_http && let Some((_, note)) = groups.split_once("reason:").or(groups.split_once("[msg:"))
    {
        super::read_request_note(note.strip_suffix(']').unwrap_or(note), &mut policy);
    }

    let mut net = None;
    if is_http {
        if let Some((method, url)) = target.split_once(' ') {
            policy.method = Some(method.to_owned());
            policy.url = Some(url.to_owned());
            net = url_destination(url);
        }
    } else if !target.is_empty() {
        net = Some(endpoint_destination(target));
    }
    Some((policy, net))
}

/// Splits `program(pid) -> rest` at the first arrow that follows a pid.
fn split_caller(text: &str, is_http: bool) -> Option<(&str, u32, &str)> {
    if is_http && !text.starts_with('/') {
        return None;
    }
    let (program, pid, rest) = text.match_indices(')').find_map(|(at, _)| {
        let rest = text[at..].strip_prefix(") -> ")?;
        let (program, pid) = text[..at].rsplit_once('(')?;
        Some((program, pid.parse().ok()?, rest))
    })?;
    let is_inside_a_group = !program.starts_with('/') && program.contains(" [");
    if is_inside_a_group {
        return None;
    }
    Some((program, pid, rest))
}

/// Reads `[policy:P engine:E] [reason:…] [msg:…]`. Nothing after `reason:` counts as a key.
fn read_groups(mut groups: &str, policy: &mut Policy) {
    if let Some((before, rest)) = split_at_text(groups, "reason:") {
        groups = before;
        let reason = match rest.split_once("] [msg:") {
            Some((reason, _)) => reason,
            None => rest.strip_suffix(']').unwrap_or(rest),
        };
        policy.reason = Some(reason.to_owned());
    }
    let value = |key: &str| {
        let (_, rest) = split_at_text(groups, key)?;
        let word = rest.split([' ', ']']).next()?;
        Some(if word.contains('\\') {
            word.replace("\\u{20}", " ")
        } else {
            word.to_owned()
        })
    };
    policy.rule = value("policy:").filter(|rule| rule != "-");
    policy.engine = value("engine:");
}

/// As `str::split_once`, which takes longer to prepare its search than these lines take to read.
fn split_at_text<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let mut starts = memchr::memchr_iter(*separator.as_bytes().first()?, text.as_bytes());
    starts.find_map(|at| Some((text.get(..at)?, text.get(at..)?.strip_prefix(separator)?)))
}

fn url_destination(url: &str) -> Option<Net> {
    let (scheme, rest) = url.split_once("://")?;
    let mut net = Net::from_endpoint(rest);
    net.port
        .get_or_insert(if scheme == "https" { 443 } else { 80 });
    Some(net)
}

/// `host:port[/protocol]`.
fn endpoint_destination(target: &str) -> Net {
    let (endpoint, protocol) = target.split_once('/').unwrap_or((target, "tcp"));
    let protocol = if protocol.eq_ignore_ascii_case("udp") {
        Protocol::Udp
    } else {
        Protocol::Tcp
    };
    Net {
        protocol,
        ..Net::from_endpoint(endpoint)
    }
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
