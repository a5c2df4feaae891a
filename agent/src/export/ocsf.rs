//! An event in OCSF 1.8. What has no place there, its cause above all, is under
//! `unmapped.sandtrail`.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::severity;
use crate::event::text::head;
use crate::event::{Access, Entry, Event, Kind, Net, Process, Severity, Status, name_of};
use crate::view::{self, text::command_line};

// Class ids.
const BASE: u32 = 0;
const FILE: u32 = 1001;
const PROCESS: u32 = 1007;
const FINDING: u32 = 2004;
const NETWORK: u32 = 4001;
const DNS: u32 = 4003;
const API: u32 = 6003;

// Activity ids. Each class numbers its own.
const FILE_CREATE: u32 = 1;
const FILE_READ: u32 = 2;
const FILE_UPDATE: u32 = 3;
const FILE_DELETE: u32 = 4;
const FILE_RENAME: u32 = 5;
const FILE_SET_SECURITY: u32 = 7;
const PROCESS_LAUNCH: u32 = 1;
const PROCESS_TERMINATE: u32 = 2;
const FINDING_CREATE: u32 = 1;
const NETWORK_OPEN: u32 = 1;
const NETWORK_CLOSE: u32 = 2;
const NETWORK_FAIL: u32 = 4;
const NETWORK_REFUSE: u32 = 5;
const NETWORK_TRAFFIC: u32 = 6;
const NETWORK_LISTEN: u32 = 7;
const DNS_TRAFFIC: u32 = 6;
const OTHER: u32 = 99;

/// The fields that every event has are structs, since JSON values would halve the throughput.
#[skip_serializing_none]
#[derive(Serialize)]
struct OcsfEvent<'a> {
    class_uid: u32,
    category_uid: u32,
    activity_id: u32,
    activity_name: Option<&'a str>,
    type_uid: u32,
    time: i64,
    severity_id: u8,
    status_id: u8,
    status_code: Option<&'a str>,
    message: String,
    metadata: OcsfMetadata<'a>,
    device: OcsfDevice<'a>,
    actor: OcsfActor<'a>,
    /// What its class adds.
    #[serde(flatten)]
    class_fields: Value,
    unmapped: OcsfUnmapped<'a>,
}

#[derive(Serialize)]
struct OcsfMetadata<'a> {
    version: &'a str,
    product: OcsfProduct,
    profiles: [&'a str; 1],
    uid: String,
    sequence: u64,
    event_code: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_uid: Option<&'a Arc<str>>,
}

#[derive(Serialize)]
struct OcsfProduct {
    name: &'static str,
    vendor_name: &'static str,
    version: &'static str,
}

#[derive(Serialize)]
struct OcsfDevice<'a> {
    type_id: u8,
    hostname: &'a str,
}

#[derive(Serialize)]
struct OcsfActor<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<Arc<RawValue>>,
    app_name: &'a str,
    app_uid: &'a str,
}

#[derive(Serialize)]
struct OcsfUnmapped<'a> {
    sandtrail: &'a Entry,
}

thread_local! {
    /// The process of the last event, which is most often that of the next.
    static LAST_ACTOR: Cell<Option<(Arc<Process>, Arc<RawValue>)>> = const { Cell::new(None) };
}

/// One line of JSON, whose strings and lists are cut until it has at most `max` bytes.
pub fn line(entry: &Entry, max: usize) -> String {
    let whole = serde_json::to_string(&convert(entry)).unwrap_or_default();
    if whole.len() <= max {
        return whole;
    }
    let mut json = serde_json::to_value(convert(entry)).unwrap_or_default();
    json["metadata"]["is_truncated"] = true.into();
    for limit in [4096, 1024, 256, 64] {
        shorten(&mut json, limit);
        let line = json.to_string();
        if line.len() <= max {
            return line;
        }
    }
    json["unmapped"] = json!({"sandtrail": {"type": entry.event.kind.name(), "seq": entry.seq}});
    json.to_string()
}

fn convert(entry: &Entry) -> OcsfEvent<'_> {
    let (event, detail, sandbox) = (&entry.event, entry.event.detail(), &entry.sandbox);
    let (class, activity) = classify(event);
    let status = detail
        .tool
        .as_ref()
        .and_then(|it| it.status)
        .or(detail.inference.as_ref().and_then(|it| it.status));
    let has_failed = event.error.is_some()
        || severity::of(event).is_some()
        || status.is_some_and(|it| it != Status::Ok);
    let actor = actor_process(entry);
    OcsfEvent {
        class_uid: class,
        category_uid: class / 1000,
        activity_id: activity,
        activity_name: (activity == OTHER).then(|| event.kind.name()),
        type_uid: class * 100 + activity,
        time: event.time.0 / 1_000_000,
        severity_id: severity::of(event).map_or(1, |severity| severity as u8 + 2),
        // For a finding, 1 means new.
        status_id: if has_failed && class != FINDING { 2 } else { 1 },
        status_code: if class == FINDING {
            None
        } else {
            event.error.as_deref()
        },
        message: head(&view::describe_line(event), 1024).to_owned(),
        metadata: OcsfMetadata {
            version: "1.8.0",
            product: OcsfProduct {
                name: "sandtrail",
                vendor_name: "sandtrail",
                version: env!("CARGO_PKG_VERSION"),
            },
            profiles: ["host"],
            uid: entry.id(),
            sequence: entry.seq,
            event_code: event.kind.name(),
            correlation_uid: event.call(),
        },
        device: OcsfDevice {
            type_id: 0,
            hostname: &entry.host,
        },
        class_fields: class_fields(class, entry, actor.as_deref()),
        actor: OcsfActor {
            process: actor,
            app_name: &sandbox.name,
            app_uid: &sandbox.id,
        },
        unmapped: OcsfUnmapped { sandtrail: entry },
    }
}

/// The event's process as OCSF JSON, if it has one with a known pid.
fn actor_process(entry: &Entry) -> Option<Arc<RawValue>> {
    let process = entry.event.process.as_ref()?;
    if process.pid == 0 {
        return None;
    }
    let json = match LAST_ACTOR.take() {
        Some((last, json)) if Arc::ptr_eq(&last, process) => json,
        _ => to_raw_value(&process_object(process, &entry.sandbox.name))
            .ok()?
            .into(),
    };
    LAST_ACTOR.set(Some((process.clone(), json.clone())));
    Some(json)
}

fn class_fields(class: u32, entry: &Entry, process: Option<&RawValue>) -> Value {
    let (event, detail) = (&entry.event, entry.event.detail());
    let here = || json!({"hostname": entry.host});
    let mut class_fields = match (class, &event.file, &detail.net, &detail.dns) {
        (FINDING, ..) => finding_fields(entry, process),
        (FILE, Some(file), ..) => {
            let files = [
                ("file", Some(&file.path)),
                ("file_result", file.to.as_ref()),
            ];
            files
                .into_iter()
                .filter_map(|(name, path)| Some((name, file_object(path?))))
                .collect()
        }
        (PROCESS, ..) => {
            json!({"process": process, "exit_code": detail.exit.as_ref().and_then(|exit| exit.code)})
        }
        (NETWORK, _, Some(net), _) => {
            let is_inbound = event.kind == Kind::NetAccept;
            let (here, there) = (here(), endpoint_object(net));
            let (from, to) = if is_inbound {
                (&there, &here)
            } else {
                (&here, &there)
            };
            let direction = match event.kind {
                Kind::NetAccept => 1,
                Kind::NetConnect | Kind::NetDestination => 2,
                _ => 0,
            };
            json!({
                "src_endpoint": from, "dst_endpoint": to,
                "connection_info": {"direction_id": direction, "protocol_name": name_of(&net.protocol)},
                "traffic": net.bytes_sent.map(|sent| json!({"bytes_out": sent, "bytes_in": net.bytes_received})),
            })
        }
        (DNS, _, _, Some(dns)) => {
            let answers = dns.answers.as_ref().map(|all| {
                all.iter()
                    .map(|it| json!({"rdata": it}))
                    .collect::<Vec<_>>()
            });
            json!({"src_endpoint": here(), "query": {"hostname": dns.name, "type": dns.kind}, "answers": answers})
        }
        (API, ..) => {
            let (tool, reply) = (detail.tool.as_ref(), detail.inference.as_ref());
            let service = tool
                .and_then(|it| it.server.as_ref())
                .or(reply.and_then(|it| it.model.as_ref()));
            let api = json!({"operation": tool.map_or("chat", |it| &it.name), "service": service.map(|name| json!({"name": name}))});
            json!({"api": api, "src_endpoint": here()})
        }
        _ => json!({}),
    };
    drop_nulls(&mut class_fields);
    class_fields
}

/// The class, and its activity.
fn classify(event: &Event) -> (u32, u32) {
    let detail = event.detail();
    let has_process = event.process.as_ref().is_some_and(|it| it.pid != 0);
    match (event.kind, &event.file, &detail.net) {
        (Kind::Gap | Kind::LogEntry | Kind::CauseUpdate, ..) => (BASE, OTHER),
        (Kind::Finding, ..) => (FINDING, FINDING_CREATE),
        (Kind::FileOpen, Some(file), _) if file.created => (FILE, FILE_CREATE),
        (Kind::FileOpen, Some(file), _) if file.access == Some(Access::Read) => (FILE, FILE_READ),
        (Kind::FileOpen, Some(_), _) => (FILE, FILE_UPDATE),
        (Kind::FileTruncate, Some(_), _) => (FILE, FILE_UPDATE),
        (Kind::FileDelete, Some(_), _) => (FILE, FILE_DELETE),
        (Kind::FileRename, Some(_), _) => (FILE, FILE_RENAME),
        (Kind::FileChmod | Kind::FileChown, Some(_), _) => (FILE, FILE_SET_SECURITY),
        (_, Some(_), _) => (FILE, FILE_CREATE),
        (Kind::ProcessFork | Kind::ProcessExec, ..) if has_process => (PROCESS, PROCESS_LAUNCH),
        (Kind::ProcessExit, ..) if has_process => (PROCESS, PROCESS_TERMINATE),
        (Kind::ProcessJoin | Kind::ProcessLeave, ..) if has_process => (PROCESS, OTHER),
        (Kind::DnsQuery, ..) if detail.dns.is_some() => (DNS, DNS_TRAFFIC),
        (_, _, Some(_)) if event.error.is_some() => (NETWORK, NETWORK_FAIL),
        (_, _, Some(_)) if event.is_denial() => (NETWORK, NETWORK_REFUSE),
        // The connect has reported the opening already.
        (Kind::NetDestination, _, Some(_)) => (NETWORK, NETWORK_TRAFFIC),
        (Kind::NetClose, _, Some(_)) => (NETWORK, NETWORK_CLOSE),
        (Kind::NetListen, _, Some(_)) => (NETWORK, NETWORK_LISTEN),
        (_, _, Some(_)) => (NETWORK, NETWORK_OPEN),
        _ if detail.tool.is_some() || detail.inference.is_some() => (API, OTHER),
        _ => (BASE, OTHER),
    }
}

/// A finding carries all of its context, since a SIEM may be sent nothing else.
fn finding_fields(entry: &Entry, process: Option<&RawValue>) -> Value {
    let (event, detail, sandbox) = (&entry.event, entry.event.detail(), &entry.sandbox);
    let Some(finding) = &detail.finding else {
        return json!({});
    };
    let user = sandbox.user.as_ref().map(|name| json!({"name": name}));
    let tool = event.tool_name();
    let related: Vec<_> = finding
        .events
        .iter()
        .map(|seq| json!({"uid": format!("{}-{seq}", sandbox.id)}))
        .collect();
    let mut evidence = json!({
        "actor": {"process": process, "user": user, "app_name": sandbox.name},
        "container": sandbox.image.as_ref().map(|image| json!({"name": sandbox.name, "image": {"name": image, "uid": image}})),
        "file": event.file.as_ref().map(|file| file_object(file.to.as_ref().unwrap_or(&file.path))),
        "dst_endpoint": detail.net.as_ref().map(endpoint_object),
        "api": tool.map(|tool| json!({"operation": tool, "request": event.call().map(|call| json!({"uid": call}))})),
    });
    drop_nulls(&mut evidence);
    json!({
        "is_alert": finding.severity >= Severity::Medium, "evidences": [evidence],
        "finding_info": {
            "uid": entry.id(), "title": finding.rule, "desc": finding.summary, "related_events": related,
            "analytic": {"name": finding.rule, "type_id": 1},
        },
    })
}

fn process_object(process: &Process, sandbox: &str) -> Value {
    let mut json = json!({
        "pid": process.pid, "uid": process.id, "name": process.name(), "path": process.exe, "sandbox": sandbox,
        "cmd_line": process.argv.as_deref().map(command_line), "working_directory": process.cwd,
        "user": process.uid.map(|uid| json!({"uid": uid.to_string()})),
        "parent_process": process.parent.map(|parent| json!({"pid": parent.pid, "uid": parent})),
    });
    drop_nulls(&mut json);
    json
}

fn file_object(path: &str) -> Value {
    json!({"path": path, "name": path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/"), "type_id": 0})
}

fn endpoint_object(net: &Net) -> Value {
    let name = (net.address.is_none() && net.host.is_none())
        .then(|| net.path.as_deref().unwrap_or("unknown"));
    let hostname = net
        .host
        .as_ref()
        .filter(|host| host.parse::<IpAddr>().is_err());
    let proxy = net
        .proxy
        .map(|proxy| json!({"ip": proxy.ip(), "port": proxy.port()}));
    json!({"ip": net.address, "port": net.port, "hostname": hostname, "name": name, "proxy_endpoint": proxy})
}

fn drop_nulls(json: &mut Value) {
    if let Value::Object(members) = json {
        members.retain(|_, member| !member.is_null());
        for member in members.values_mut() {
            drop_nulls(member);
        }
    }
}

fn shorten(json: &mut Value, limit: usize) {
    match json {
        Value::String(text) => text.truncate(head(text, limit).len()),
        Value::Array(items) => {
            items.truncate(limit / 16);
            for item in items {
                shorten(item, limit);
            }
        }
        Value::Object(members) => {
            for member in members.values_mut() {
                shorten(member, limit);
            }
        }
        _ => {}
    }
}
