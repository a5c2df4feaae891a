//! Describes an event in words: a verb and its object.

use anstyle::Style;

use super::style::{CALL, CHANGE, ERROR, NETWORK, PLAIN, PROGRAM, QUIET, STRONG, severity_style};
use super::text::{self, command_line, count, escape};
use crate::event::{
    Access, Action, Coverage, Detail, Dns, Event, Exit, File, Finding, Gap, GapReason, Inference,
    Kind, Log, Mode, Net, Policy, Protocol, Status, Tool, Update, Via, name_of,
};

pub struct EventDescription {
    pub verb: &'static str,
    pub style: Style,
    /// Text from the sandbox, not yet escaped.
    pub object: String,
}

pub fn describe(event: &Event) -> EventDescription {
    let (verb, style) = verb_and_style(event);
    EventDescription {
        verb,
        style,
        object: describe_object(event).unwrap_or_default(),
    }
}

fn verb_and_style(event: &Event) -> (&'static str, Style) {
    let detail = event.detail();
    let file = event.file.as_ref();
    match event.kind {
        Kind::ProcessFork => ("fork", QUIET),
        Kind::ProcessExec => ("exec", PROGRAM),
        Kind::ProcessExit => ("exit", QUIET),
        Kind::ProcessJoin => ("join", STRONG),
        Kind::ProcessLeave => ("leave", STRONG),
        Kind::FileOpen if file.is_some_and(|file| file.created) => ("create", CHANGE),
        Kind::FileOpen if file.is_some_and(|file| file.access == Some(Access::Read)) => {
            ("read", PLAIN)
        }
        Kind::FileOpen => ("write", CHANGE),
        Kind::FileLink if file.is_some_and(|file| file.symbolic == Some(true)) => {
            ("symlink", CHANGE)
        }
        Kind::NetDestination if event.is_denial() => ("denied", ERROR),
        Kind::NetDestination => ("contact", NETWORK),
        Kind::DnsQuery => ("dns", NETWORK),
        Kind::TurnStart => ("turn", STRONG),
        Kind::ToolStart => ("call", CALL.bold()),
        Kind::ToolEnd => ("return", CALL),
        Kind::ToolSeen => ("seen", QUIET),
        Kind::ToolDefine => ("define", QUIET),
        Kind::InferenceStart => ("ask", STRONG),
        Kind::InferenceEnd => ("reply", STRONG),
        Kind::PolicyDecision
            if detail
                .policy
                .as_ref()
                .is_some_and(|it| it.action == Action::Allow) =>
        {
            ("allow", NETWORK)
        }
        Kind::PolicyDecision => ("deny", ERROR),
        Kind::LogEntry => ("log", QUIET),
        Kind::Gap => ("gap", ERROR.bold()),
        Kind::Finding => (
            "finding",
            detail
                .finding
                .as_ref()
                .map_or(ERROR, |it| severity_style(it.severity)),
        ),
        Kind::ContainerStart => ("runs", STRONG),
        Kind::WorkspaceState => ("folder", QUIET),
        Kind::CauseUpdate => ("revised", QUIET),
        // The verb of any other type is the part of its name after the dot.
        kind => {
            let style = match kind.family() {
                "file" => CHANGE,
                "net" => NETWORK,
                _ => STRONG,
            };
            (kind.name().rsplit('.').next().unwrap_or_default(), style)
        }
    }
}

/// Describes the most specific part that the event has.
fn describe_object(event: &Event) -> Option<String> {
    let detail = event.detail();
    let text = if let Some(gap) = &detail.gap {
        describe_gap(gap, event)
    } else if let Some(Finding {
        severity,
        rule,
        summary,
        ..
    }) = &detail.finding
    {
        format!("{} {rule}: {summary}", name_of(severity))
    } else if let Some(health) = &detail.health {
        let state = health.reason.clone().unwrap_or(name_of(&health.state));
        format!("{}: {state}", health.part)
    } else if event.kind == Kind::WorkspaceState
        && let Some(workspace) = &detail.workspace
    {
        format!(
            "{}, with the earlier state of {}",
            workspace.root,
            count(workspace.files.len() as u64, "path")
        )
    } else if let Some(container) = &detail.container {
        match &container.image {
            Some(image) => format!("the container {}, of {image}", container.name),
            None => format!("the container {}", container.name),
        }
    } else if let Some(update) = &detail.update {
        describe_update(update)
    } else if let Some(policy) = &detail.policy {
        describe_policy(policy, detail)
    } else if let Some(turn) = &detail.turn {
        match &turn.prompt {
            Some(prompt) => format!("{}: {prompt}", turn.number),
            None => turn.number.to_string(),
        }
    } else if let Some(inference) = &detail.inference {
        describe_inference(inference)
    } else if event.kind == Kind::LogEntry
        && let Some(log) = &detail.log
    {
        describe_log(log)
    } else if event.kind == Kind::ProcessExec
        && let Some(program) = describe_process(event)
    {
        program
    } else if let Some(file) = &event.file {
        describe_file(file)
    } else if let Some(net) = &detail.net {
        describe_net(net)
    } else if let Some(dns) = &detail.dns {
        describe_dns(dns)
    } else if let Some(exit) = &detail.exit {
        describe_exit(exit)
    } else if let Some(tool) = &detail.tool {
        describe_tool(tool)
    } else if event.kind == Kind::SandboxStart
        && let Some(coverage) = &detail.coverage
    {
        describe_coverage(coverage)
    } else {
        describe_process(event)?
    };
    Some(text)
}

fn describe_process(event: &Event) -> Option<String> {
    let process = event.process.as_deref()?;
    match &process.argv {
        Some(argv) if event.error.is_none() => Some(command_line(argv)),
        _ if event.kind == Kind::ProcessFork => Some(format!("from {}", process.parent?.pid)),
        _ => process.exe.as_deref().map(str::to_owned),
    }
}

fn describe_gap(gap: &Gap, event: &Event) -> String {
    let mut words = gap
        .count
        .map_or("events".into(), |lost| count(lost, "event"));
    words += if gap.reason == GapReason::Retention {
        " removed"
    } else {
        " not recorded"
    };
    if let Some(since) = gap.since {
        words += &format!(" for {}", text::duration(event.time.since(since)));
    }
    words += &format!(": {}", name_of(&gap.reason));
    words += &match (&gap.problem, &gap.log, gap.offset, &event.file) {
        (Some(problem), Some(log), Some(offset), _) => {
            format!(", {log} at byte {offset}: {problem}")
        }
        (Some(problem), Some(log), ..) => format!(", {log}: {problem}"),
        (Some(problem), ..) => format!(", {problem}"),
        (.., Some(file)) => format!(", about {}", file.path),
        _ => String::new(),
    };
    words
}

fn describe_update(update: &Update) -> String {
    match update.process {
        Some(process) => format!("the cause of what process {} has done", process.pid),
        None => format!(
            "the cause of {}",
            count(update.events.len() as u64, "earlier event")
        ),
    }
}

/// One escaped line, such as `write /etc/hosts (EACCES)`.
pub fn describe_line(event: &Event) -> String {
    let EventDescription { verb, object, .. } = describe(event);
    let error = event
        .error
        .as_ref()
        .map(|error| format!(" ({error})"))
        .unwrap_or_default();
    escape(format!("{verb} {object}{error}").trim_end())
}

fn describe_file(file: &File) -> String {
    let id = |id: Option<u32>| id.map(|id| id.to_string()).unwrap_or_default();
    match (&file.to, &file.mode, file.owner) {
        (Some(to), ..) if file.symbolic.is_some() => format!("{to} → {}", file.path),
        (Some(to), ..) => format!(
            "{} {} {to}",
            file.path,
            if file.exchanged { '↔' } else { '→' }
        ),
        (_, Some(mode), _) => format!("{} {mode}", file.path),
        (_, _, Some(owner)) => format!("{} {}:{}", file.path, id(owner.uid), id(owner.gid)),
        _ => file.path.to_string(),
    }
}

fn describe_net(net: &Net) -> String {
    let mut words = net.endpoint();
    if let (Some(host), Some(address)) = (&net.host, net.address)
        && *host != address.to_string()
    {
        words += &format!(" ({address})");
    }
    if let Some(tunnel) = &net.tunnel {
        words += &format!(" in a tunnel to {tunnel}");
    }
    match (net.proxy, net.via) {
        (Some(proxy), _) => words += &format!(" through {proxy}"),
        (None, Some(Via::Tls)) => words += " by its TLS server name",
        (None, Some(_)) => words += " by its Host header",
        (None, None) if net.relayed => words += " as a relay",
        (None, None) => {}
    }
    if net.protocol != Protocol::Tcp {
        words += &format!(" {}", name_of(&net.protocol));
    }
    if let Some((sent, received)) = net.bytes_sent.zip(net.bytes_received) {
        words += &format!(
            ", {} sent, {} received",
            count(sent, "byte"),
            text::number(received)
        );
    }
    words
}

fn describe_dns(dns: &Dns) -> String {
    let answer = match (&dns.answers, dns.rcode.as_deref()) {
        (Some(answers), _) if !answers.is_empty() => answers.join(", "),
        (_, Some("NOERROR")) => "nothing".into(),
        (_, rcode) => rcode.unwrap_or("no answer").into(),
    };
    format!("{} {} → {answer}", dns.name, dns.kind)
}

fn describe_exit(exit: &Exit) -> String {
    let how = exit
        .signal
        .clone()
        .or(exit.code.map(|code| code.to_string()))
        .unwrap_or_default();
    format!("{how} after {}", text::milliseconds(exit.duration_ms))
}

fn describe_policy(policy: &Policy, detail: &Detail) -> String {
    let request = policy
        .method
        .as_ref()
        .zip(policy.url.as_ref())
        .map(|(method, url)| format!("{method} {url}"));
    let tool = detail.tool.as_ref().map(|tool| tool.name.to_string());
    let subject = request
        .or(detail.net.as_ref().map(Net::endpoint))
        .or(tool)
        .unwrap_or_default();
    let part = |lead: &str, text: &Option<String>| {
        text.as_ref()
            .map(|text| format!("{lead}{text}"))
            .unwrap_or_default()
    };
    format!(
        "{subject}{}{}{}{}{}",
        part(", the tool ", &policy.tool),
        part(" for ", &policy.program),
        if policy.audited {
            ", though it breaks the policy"
        } else {
            ""
        },
        part(", by ", &policy.rule),
        part(": ", &policy.reason)
    )
}

fn describe_inference(inference: &Inference) -> String {
    let mut parts = Vec::from_iter(inference.model.clone());
    if let Some(status) = inference.status
        && (status != Status::Ok || inference.duration_ms.is_some())
    {
        parts.push(outcome(status, inference.duration_ms));
    }
    parts.extend(inference.error.clone());
    if let Some(tokens) = inference.input_tokens {
        parts.push(format!("{} in", count(tokens, "token")));
    }
    if let Some(tokens) = inference.output_tokens {
        parts.push(format!("{} out", text::number(tokens)));
    }
    if !inference.calls.is_empty() {
        parts.push(count(inference.calls.len() as u64, "call"));
    }
    parts.join(", ")
}

fn describe_log(log: &Log) -> String {
    [
        &log.severity.as_ref().map(name_of),
        &log.class,
        &log.message,
    ]
    .into_iter()
    .flatten()
    .cloned()
    .collect::<Vec<_>>()
    .join(" ")
}

fn describe_tool(tool: &Tool) -> String {
    match tool.status {
        Some(status) => outcome(status, tool.duration_ms),
        None => tool
            .arguments
            .as_ref()
            .map(ToString::to_string)
            .or(tool.description.clone())
            .unwrap_or_default(),
    }
}

/// As in "ok after 12 ms".
pub fn outcome(status: Status, duration_ms: Option<f64>) -> String {
    name_of(&status)
        + &duration_ms
            .map(|duration| format!(" after {}", text::milliseconds(duration)))
            .unwrap_or_default()
}

fn describe_coverage(coverage: &Coverage) -> String {
    let mut words = if coverage.mode == Mode::Kernel {
        "recording from the kernel".to_owned()
    } else {
        "recording logs and tool calls only".to_owned()
    };
    for missing in &coverage.missing {
        words += &format!("; not {}: {}", missing.what, missing.reason);
    }
    words
}
