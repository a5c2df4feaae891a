//! An event in words.

use anstyle::Style;

use super::style::{CALL, CHANGE, ERROR, NETWORK, PLAIN, PROGRAM, QUIET, STRONG, severity_style};
use super::text::{self, command_line, count, inert};
use crate::event::{
    Access, Action, Coverage, Detail, Dns, Event, Exit, File, GapReason, Inference, Kind, Log,
    Mode, Net, Policy, Protocol, Status, Tool, name_of,
};

pub struct EventDescription {
    pub verb: &'static str,
    pub style: Style,
    /// Raw text from the sandbox.
    pub object: String,
}

pub fn describe(event: &Event) -> EventDescription {
    let (detail, process) = (event.detail(), event.process.as_deref());
    let file = event.file.as_ref();
    let (verb, style) = match event.kind {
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
        Kind::DnsQuery => ("dns", NETWORK),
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
        Kind::CauseUpdate => ("revised", QUIET),
        // The rest go by the second half of their names.
        kind => {
            let style = match kind.family() {
                "file" => CHANGE,
                "net" => NETWORK,
                _ => STRONG,
            };
            (kind.name().rsplit('.').next().unwrap_or_default(), style)
        }
    };

    let describe_process = || match (event.kind, process?) {
        (_, process) if process.argv.is_some() && event.error.is_none() => {
            process.argv.as_deref().map(command_line)
        }
        (Kind::ProcessFork, process) => process.parent.map(|parent| format!("from {}", parent.pid)),
        (_, process) => process.exe.as_deref().map(str::to_owned),
    };
    let gap = detail.gap.as_ref().map(|gap| {
        let lost = gap
            .count
            .map_or("events".into(), |lost| count(lost, "event"));
        let offset = gap
            .offset
            .map(|offset| format!(" at byte {offset}"))
            .unwrap_or_default();
        let describe_log = gap.problem.as_ref().map(|problem| match &gap.log {
            Some(log) => format!(", {log}{offset}: {problem}"),
            None => format!(", {problem}"),
        });
        let about = describe_log
            .or(file.map(|file| format!(", about {}", file.path)))
            .unwrap_or_default();
        let since = gap
            .since
            .map(|since| format!(" for {}", text::duration(event.time.since(since))))
            .unwrap_or_default();
        let fate = if gap.reason == GapReason::Retention {
            "removed"
        } else {
            "not recorded"
        };
        format!("{lost} {fate}{since}: {}{about}", name_of(&gap.reason))
    });
    let update = detail.update.as_ref().map(|update| match update.process {
        Some(process) => format!("the cause of what process {} has done", process.pid),
        None => format!(
            "the cause of {}",
            count(update.events.len() as u64, "earlier event")
        ),
    });
    let health = detail.health.as_ref().map(|health| {
        format!(
            "{}: {}",
            health.part,
            health
                .reason
                .clone()
                .unwrap_or_else(|| name_of(&health.state))
        )
    });
    let finding = detail
        .finding
        .as_ref()
        .map(|it| format!("{} {}: {}", name_of(&it.severity), it.rule, it.summary));
    let object = gap
        .or(finding)
        .or(health)
        .or(update)
        .or_else(|| {
            detail
                .policy
                .as_ref()
                .map(|policy| describe_policy(policy, detail))
        })
        .or_else(|| detail.inference.as_ref().map(describe_inference))
        .or_else(|| {
            detail
                .log
                .as_ref()
                .filter(|_| event.kind == Kind::LogEntry)
                .map(describe_log)
        })
        .or_else(|| describe_process().filter(|_| event.kind == Kind::ProcessExec))
        .or_else(|| file.map(describe_file))
        .or_else(|| detail.net.as_ref().map(describe_net))
        .or_else(|| detail.dns.as_ref().map(describe_dns))
        .or_else(|| detail.exit.as_ref().map(describe_exit))
        .or_else(|| detail.tool.as_ref().map(describe_tool))
        .or_else(|| {
            detail
                .coverage
                .as_ref()
                .filter(|_| event.kind == Kind::SandboxStart)
                .map(describe_coverage)
        })
        .or_else(describe_process);
    EventDescription {
        verb,
        style,
        object: object.unwrap_or_default(),
    }
}

/// One inert line, such as `write /etc/hosts (EACCES)`.
pub fn sentence(event: &Event) -> String {
    let EventDescription { verb, object, .. } = describe(event);
    let error = event
        .error
        .as_ref()
        .map(|error| format!(" ({error})"))
        .unwrap_or_default();
    inert(format!("{verb} {object}{error}").trim_end())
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
    if let Some(address) = net.address.filter(|_| net.host.is_some()) {
        words += &format!(" ({address})");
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
        "{subject}{}{}{}",
        part(" for ", &policy.program),
        part(", by ", &policy.rule),
        part(": ", &policy.reason)
    )
}

fn describe_inference(inference: &Inference) -> String {
    let parts = [
        inference.model.clone(),
        inference
            .status
            .filter(|status| *status != Status::Ok || inference.duration_ms.is_some())
            .map(|it| outcome(it, inference.duration_ms)),
        inference.error.clone(),
        inference
            .input_tokens
            .map(|tokens| format!("{} in", count(tokens, "token"))),
        inference
            .output_tokens
            .map(|tokens| format!("{} out", text::number(tokens))),
        (!inference.calls.is_empty()).then(|| count(inference.calls.len() as u64, "call")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn describe_log(log: &Log) -> String {
    [&log.class, &log.message]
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
    let lead = if coverage.mode == Mode::Kernel {
        "recording from the kernel"
    } else {
        "recording logs and tool calls only"
    };
    coverage
        .missing
        .iter()
        .fold(lead.into(), |words, missing_part| {
            format!(
                "{words}; not {}: {}",
                missing_part.what, missing_part.reason
            )
        })
}
