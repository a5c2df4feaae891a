//! The verdicts that the supervisor logged as plain `tracing` lines, until OpenShell v0.0.24.
//!
//! No value is escaped, and the sandbox chooses its programs' paths, so a value can imitate any
//! field. A verdict is therefore taken only from a place in the line that no value can reach.

use std::sync::LazyLock;

use regex::Regex;

use super::{OpenShellRecord, ParsedLine};
use crate::event::{Action, Net, Policy, Protocol, Severity, Time};

const TARGETS: [&str; 3] = [
    "openshell_sandbox::proxy",
    "openshell_sandbox::l7::relay",
    "openshell_sandbox::bypass_monitor",
];
const DENIED: &str = r#" action="deny" "#;
const ALLOWED: &str = r#" action="allow" "#;
/// How the messages start that are logged only for a denial.
const DENIALS: [&str; 5] = [
    "CONNECT blocked: ",
    "FORWARD blocked: ",
    "FORWARD rejected: ",
    "Inference interception denied",
    "BYPASS_DETECT",
];
const CUT: ParsedLine = ParsedLine::Broken("its verdict is cut short");
const FORGED: ParsedLine =
    ParsedLine::Broken("a value imitates its verdict, so the real one is not known");

/// The end of an allowed connection's or request's line.
static ALLOWED_END: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^ action="allow" engine="\w+" policy=[^"]* reason=""( connect_msg="\w+")?$"#)
        .expect("a constant pattern is valid")
});

type ParsedVerdict = Result<(Policy, Option<Net>), ParsedLine>;

pub fn is_target(target: &str) -> bool {
    TARGETS.contains(&target)
}

pub fn is_supervisors_line(line: &str) -> bool {
    line.split(' ')
        .filter(|word| !word.is_empty())
        .take(5)
        .any(|word| is_target(word.trim_matches(['[', ']', ':'])))
}

pub fn looks_complete(line: &str) -> bool {
    match OpenShellRecord::parse(line) {
        Ok(record) => record.net.is_some_and(|net| net.port.is_some()) && line.contains("reason="),
        Err(_) => false,
    }
}

/// A line of the supervisor's file, from its message on. The fields are in the order of the code.
pub fn parse(text: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
    let verdict = if DENIALS.iter().any(|message| text.starts_with(message)) {
        denial(text)
    } else if text.starts_with("CONNECT src_addr=") {
        let at = text.find(DENIED).ok_or(CUT)?;
        connection(text, at, Action::Deny)
    } else if text.starts_with("src_addr=") {
        // Only an allowed CONNECT has no message.
        let at = allowed_at(text)
            .filter(|_| text.contains(" connect_msg="))
            .ok_or(CUT)?;
        connection(text, at, Action::Allow)
    } else if text.starts_with("FORWARD src_addr=") {
        forwarded(text)
    } else if text.starts_with("FORWARD dst_host=") {
        // A request to an inspected endpoint is logged like this only if it is denied.
        denial(text)
    } else if text.starts_with("L7_REQUEST ") {
        inspected(text)
    } else {
        return Err(ParsedLine::Ignored);
    };
    to_record(verdict, text, time)
}

/// A line of `openshell logs`. Its fields are sorted, so `action` comes before any other value.
pub fn parse_sorted(text: &str, time: Option<Time>) -> Result<OpenShellRecord, ParsedLine> {
    if text.starts_with("L7_REQUEST ") {
        return to_record(inspected(text), text, time);
    }
    let is_denial = DENIALS.iter().any(|message| text.starts_with(message));
    let has_verdict = ["CONNECT action=", "FORWARD action=", "event "]
        .iter()
        .any(|start| text.starts_with(start));
    let action = match first(text, "action") {
        _ if is_denial => Action::Deny,
        Some("allow") if has_verdict => Action::Allow,
        Some("deny") if has_verdict => Action::Deny,
        _ => return Err(ParsedLine::Ignored),
    };
    // Free text stands on both sides of the destination, but an allowed line has no reason.
    let pick = if action == Action::Allow { last } else { only };
    let host = pick(text, host_key(text));
    let net = host.map(|host| destination(host, pick(text, "dst_port"), only(text, "proto")));
    let reason = text
        .split_once(" reason=")
        .map(|(_, rest)| rest.rsplit_once(" src_addr=").map_or(rest, |it| it.0));
    let mut policy = Policy {
        action,
        rule: named(pick(text, "policy")),
        engine: named(pick(text, "engine")),
        reason: named(reason).filter(|_| action == Action::Deny),
        ..caller(text)
    };
    set_request(
        &mut policy,
        net.as_ref(),
        pick(text, "method"),
        pick(text, "path"),
    );
    to_record(Ok((policy, net)), text, time)
}

fn to_record(
    verdict: ParsedVerdict,
    text: &str,
    time: Option<Time>,
) -> Result<OpenShellRecord, ParsedLine> {
    let (policy, net) = verdict?;
    let (class, activity) = match &policy.method {
        Some(method) => ("HTTP", method.clone()),
        None => ("NET", "OPEN".into()),
    };
    Ok(OpenShellRecord {
        time,
        class: class.into(),
        activity: Some(activity),
        severity: text
            .starts_with("BYPASS_DETECT")
            .then_some(Severity::Medium),
        policy: Some(policy),
        net,
        ..OpenShellRecord::default()
    })
}

/// Where the verdict starts, if the line ends as an allowed one does.
fn allowed_at(text: &str) -> Option<usize> {
    text.rfind(ALLOWED)
        .filter(|at| ALLOWED_END.is_match(&text[*at..]))
}

/// A plain HTTP request has the same message whatever its verdict.
fn forwarded(text: &str) -> ParsedVerdict {
    let denied_at = text.find(DENIED);
    let Some(allowed_at) = allowed_at(text) else {
        return connection(text, denied_at.ok_or(CUT)?, Action::Deny);
    };
    match denied_at {
        // With no command line, no value stands where this denial does.
        Some(at)
            if text[..at].ends_with(" cmdline=-")
                && !text[..at].contains(" cmdline=/")
                && caller(&text[..at]).pid.is_some()
                && !text[at..].contains(" cmdline=") =>
        {
            connection(text, at, Action::Deny)
        }
        // A reason can only repeat the values before it. If those hold an imitation, the end may too.
        Some(_) if text[..allowed_at].contains(ALLOWED) => Err(FORGED),
        _ => connection(text, allowed_at, Action::Allow),
    }
}

/// The destination comes before any value of the sandbox's, and the verdict's fields start `at`.
fn connection(text: &str, at: usize, action: Action) -> ParsedVerdict {
    let (request, verdict) = text.split_at(at);
    let net = destination(
        first(request, "dst_host").ok_or(CUT)?,
        first(request, "dst_port"),
        None,
    );
    let (fields, reason) = verdict.split_once(" reason=").ok_or(CUT)?;
    let mut policy = Policy {
        action,
        rule: named(first(fields, "policy")),
        engine: named(first(fields, "engine")),
        reason: named(Some(reason)).filter(|_| action == Action::Deny),
        ..caller(text)
    };
    if text.starts_with("FORWARD") {
        set_request(
            &mut policy,
            Some(&net),
            first(request, "method"),
            first(request, "path"),
        );
    }
    Ok((policy, Some(net)))
}

fn denial(text: &str) -> ParsedVerdict {
    let host = first(text, host_key(text));
    let net = host.map(|host| destination(host, first(text, "dst_port"), first(text, "proto")));
    let message = text.split(" dst_").next().unwrap_or_default();
    let reason = text
        .split_once(" reason=")
        .map_or(message, |(_, rest)| rest);
    let reason = [" hint=", " host="].iter().fold(reason, |reason, next| {
        reason.rsplit_once(next).map_or(reason, |it| it.0)
    });
    let mut policy = Policy {
        reason: named(Some(reason)),
        ..caller(text)
    };
    if text.starts_with("FORWARD dst_host=") {
        set_request(
            &mut policy,
            net.as_ref(),
            first(text, "method"),
            first(text, "path"),
        );
    }
    Ok((policy, net))
}

/// The field that holds the destination, which the message decides.
fn host_key(text: &str) -> &'static str {
    if text.starts_with("BYPASS_DETECT") {
        "dst_addr"
    } else if text.starts_with("Inference") {
        "host"
    } else {
        "dst_host"
    }
}

/// A request's target holds no space, so the first `l7_decision` is the real one.
fn inspected(text: &str) -> ParsedVerdict {
    let net = destination(
        first(text, "dst_host").ok_or(CUT)?,
        first(text, "dst_port"),
        None,
    );
    let (_, reason) = text.split_once(" l7_deny_reason=").ok_or(CUT)?;
    let (action, audited) = match first(text, "l7_decision") {
        Some("allow") if reason.is_empty() || reason.starts_with(" l7_protocol=") => {
            (Action::Allow, false)
        }
        Some("allow") => return Err(FORGED),
        Some("audit") => (Action::Allow, true),
        Some("deny") => (Action::Deny, false),
        _ => return Err(CUT),
    };
    let mut policy = Policy {
        action,
        audited,
        rule: named(first(text, "policy")),
        engine: Some("l7".into()),
        reason: named(reason.split(" l7_protocol=").next()),
        ..Policy::default()
    };
    set_request(
        &mut policy,
        Some(&net),
        first(text, "l7_action"),
        first(text, "l7_target"),
    );
    Ok((policy, Some(net)))
}

/// The program that asked. It is left out if a value imitates it, since a wrong pid would join the
/// verdict to another process.
fn caller(text: &str) -> Policy {
    let mut policy = Policy::default();
    if let Some((before, _)) = text.split_once(" binary_pid=")
        && let Some(pid) = only(text, "binary_pid")
    {
        policy.program = named(before.split_once(" binary=").map(|it| it.1));
        policy.pid = pid.parse().ok().filter(|pid| *pid != 0);
    }
    policy
}

/// The query is left out, since it may hold secrets.
fn set_request(policy: &mut Policy, net: Option<&Net>, method: Option<&str>, target: Option<&str>) {
    if let (Some(net), Some(method), Some(target)) = (net, method, target) {
        let path = target.split('?').next().unwrap_or_default();
        policy.reason = policy
            .reason
            .take()
            .map(|reason| reason.replace(target, path));
        policy.method = Some(method.to_owned());
        policy.url = Some(format!("http://{}{path}", net.endpoint()));
    }
}

fn destination(host: &str, port: Option<&str>, protocol: Option<&str>) -> Net {
    let mut net = Net::from_host(host, port.and_then(|port| port.parse().ok()));
    if protocol.is_some_and(|protocol| protocol.eq_ignore_ascii_case("udp")) {
        net.protocol = Protocol::Udp;
    }
    net
}

/// The first word of each value that seems to be this field's.
fn values<'a>(text: &'a str, key: &str) -> impl DoubleEndedIterator<Item = &'a str> {
    let words = text.split(' ');
    words.filter_map(move |word| Some(word.strip_prefix(key)?.strip_prefix('=')?.trim_matches('"')))
}

fn first<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    values(text, key).next()
}

fn last<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    values(text, key).next_back()
}

/// `None` if the line has two different values for the field.
fn only<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = first(text, key)?;
    values(text, key)
        .all(|other| other == value)
        .then_some(value)
}

/// A dash stands for a value that is not known.
fn named(value: Option<&str>) -> Option<String> {
    let value = value?.trim_matches('"');
    (!value.is_empty() && value != "-").then(|| value.to_owned())
}
