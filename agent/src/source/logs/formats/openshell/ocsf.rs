//! OpenShell's events as OCSF JSON.

use super::{CLASSES, OpenShellRecord, ParsedLine};
use crate::event::{Action, Inference, Net, Policy, Severity, Status};
use crate::source::json::LazyObject;

pub fn parse(event: &LazyObject, class_uid: u32) -> Result<OpenShellRecord, ParsedLine> {
    let Some(&(_, class)) = CLASSES.iter().find(|(known, _)| *known == class_uid) else {
        return Err(ParsedLine::Unknown(format!("class {class_uid}")));
    };
    let request = event.object("http_request");
    let mut record = OpenShellRecord {
        is_json: true,
        class: class.to_owned(),
        message: event.text("message").unwrap_or_default(),
        sandbox: event.object("container").text("name"),
        severity: match event.get::<u8>("severity_id") {
            Some(2) => Some(Severity::Low),
            Some(3) => Some(Severity::Medium),
            Some(4..=6) => Some(Severity::High),
            _ => None,
        },
        ..OpenShellRecord::default()
    };
    match class {
        "NET" | "HTTP" => record.policy = decision(event, &request),
        "API" => record.inference = inference(event),
        _ => {}
    }
    if let Some(policy) = &mut record.policy {
        super::read_request_note(&record.message, policy);
        record.net = destination(event, &request);
    }
    // Named as in the shorthand, so that both forms get the same id.
    record.activity = match class {
        _ if record.inference.is_some() => Some("INFERENCE".into()),
        "EVENT" => None,
        "CONFIG" => event.text("state").or(event.text("activity_name")),
        _ => request.text("http_method").or(event.text("activity_name")),
    };
    Ok(record)
}

fn decision(event: &LazyObject, request: &LazyObject) -> Option<Policy> {
    let action = match event.get::<u8>("action_id")? {
        1 => Action::Allow,
        2 => Action::Deny,
        _ => return None,
    };
    let rule = event.object("firewall_rule");
    let process = event.object("actor").object("process");
    Some(Policy {
        action,
        rule: rule.text("name").filter(|name| name != "-"),
        reason: event.text("status_detail"),
        engine: rule.text("type"),
        program: process.text("name"),
        pid: process.get("pid").filter(|pid| *pid != 0),
        method: request.text("http_method"),
        url: url_text(&request.object("url")),
        ..Policy::default()
    })
}

fn url_text(url: &LazyObject) -> Option<String> {
    let host = url.text("hostname")?;
    let scheme = url.text("scheme").unwrap_or("http".into());
    let path = url.text("path").unwrap_or_default();
    Some(match url.get::<u16>("port") {
        Some(port) => format!("{scheme}://{host}:{port}{path}"),
        None => format!("{scheme}://{host}{path}"),
    })
}

fn destination(event: &LazyObject, request: &LazyObject) -> Option<Net> {
    let endpoint = event.object("dst_endpoint");
    let url = request.object("url");
    let host = endpoint
        .text("domain")
        .or(url.text("hostname"))
        .or(endpoint.text("ip"))?;
    Some(Net::from_host(
        &host,
        endpoint.get("port").or(url.get("port")),
    ))
}

/// `None` if the event names no model, as when the gateway refused the request.
fn inference(event: &LazyObject) -> Option<Inference> {
    let model = event.object("ai_model");
    let usage = event.object("unmapped");
    let status = if event.has_string("status", "Failure") {
        Status::Error
    } else {
        Status::Ok
    };
    Some(Inference {
        model: Some(model.text("name")?),
        provider: model.text("ai_provider"),
        status: Some(status),
        input_tokens: usage.get("input_tokens"),
        output_tokens: usage.get("output_tokens"),
        duration_ms: usage.get("latency_ms"),
        ..Inference::default()
    })
}
