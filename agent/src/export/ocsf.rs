//! An event in OCSF 1.8. What has no place there, its cause above all, is under `unmapped.sandtrail`.

use serde_json::{Value, json};

use super::severity::Severity;
use crate::event::text::head;
use crate::event::{Access, Entry, Event, Kind, Net, Process, name_of};
use crate::view::{self, text::command_line};

const BASE: u32 = 0;
const FILE: u32 = 1001;
const PROCESS: u32 = 1007;
const NETWORK: u32 = 4001;
const DNS: u32 = 4003;
const API: u32 = 6003;
const OTHER: u32 = 99;

/// The same at every sending.
pub fn id(entry: &Entry) -> String {
    format!("{}-{}", entry.sandbox.id, entry.seq)
}

/// One line of JSON, whose strings and lists are cut until it has at most `max` bytes.
pub fn line(entry: &Entry, max: usize) -> String {
    let mut json = convert(entry);
    for limit in [4096, 1024, 256, 64] {
        let line = json.to_string();
        if line.len() <= max {
            return line;
        }
        shorten(&mut json, limit);
        json["metadata"]["is_truncated"] = true.into();
    }
    if json.to_string().len() > max {
        json["unmapped"] = json!({"sandtrail": {"type": entry.event.kind.name(), "seq": entry.seq}});
    }
    json.to_string()
}

fn convert(entry: &Entry) -> Value {
    let (event, detail) = (&entry.event, entry.event.detail());
    let (class, activity) = classify(event);
    let product = json!({"name": "sandtrail", "vendor_name": "sandtrail", "version": env!("CARGO_PKG_VERSION")});
    let has_failed = event.error.is_some()
        || Severity::of(event) > Severity::Info
        || detail
            .tool
            .as_ref()
            .and_then(|it| it.status)
            .or(detail.inference.as_ref().and_then(|it| it.status))
            .is_some_and(|it| it != crate::event::Status::Ok);
    let process = event.process.as_deref().filter(|it| it.pid != 0).map(|it| of_process(it, &entry.sandbox.name));
    let mut json = json!({
        "class_uid": class,
        "category_uid": class / 1000,
        "activity_id": activity,
        "activity_name": (activity == OTHER).then(|| event.kind.name()),
        "type_uid": class * 100 + activity,
        "time": event.time.0 / 1_000_000,
        "severity_id": Severity::of(event) as u8,
        "status_id": if has_failed { 2 } else { 1 },
        "status_code": event.error,
        "message": head(&view::sentence(event), 1024),
        "metadata": {
            "version": "1.8.0", "product": product, "profiles": ["host"], "uid": id(entry), "sequence": entry.seq,
            "event_code": event.kind.name(), "correlation_uid": event.calls().next().filter(|_| event.calls().count() == 1),
        },
        "device": {"type_id": 0, "hostname": entry.host},
        "actor": {"process": process, "app_name": entry.sandbox.name, "app_uid": entry.sandbox.id},
    });
    let here = json!({"hostname": entry.host});
    let more = match (class, &event.file, &detail.net, &detail.dns) {
        (FILE, Some(file), ..) => json!({"file": of_file(&file.path), "file_result": file.to.as_deref().map(of_file)}),
        (PROCESS, ..) => json!({"process": process, "exit_code": detail.exit.as_ref().and_then(|exit| exit.code)}),
        (NETWORK, _, Some(net), _) => {
            let (is_inbound, there) = (event.kind == Kind::NetAccept, of_net(net));
            let (from, to) = if is_inbound { (&there, &here) } else { (&here, &there) };
            let direction = match event.kind {
                Kind::NetAccept => 1,
                Kind::NetConnect => 2,
                _ => 0,
            };
            json!({
                "src_endpoint": from, "dst_endpoint": to,
                "connection_info": {"direction_id": direction, "protocol_name": name_of(&net.protocol)},
                "traffic": net.bytes_sent.map(|sent| json!({"bytes_out": sent, "bytes_in": net.bytes_received})),
            })
        }
        (DNS, _, _, Some(dns)) => {
            let answers = dns.answers.as_ref().map(|all| all.iter().map(|it| json!({"rdata": it})).collect::<Vec<_>>());
            json!({"src_endpoint": here, "query": {"hostname": dns.name, "type": dns.kind}, "answers": answers})
        }
        (API, ..) => {
            let (tool, reply) = (detail.tool.as_ref(), detail.inference.as_ref());
            let service = tool.and_then(|it| it.server.as_ref()).or(reply.and_then(|it| it.model.as_ref()));
            let api = json!({"operation": tool.map_or("chat", |it| &it.name), "service": service.map(|name| json!({"name": name}))});
            json!({"api": api, "src_endpoint": here})
        }
        _ => json!({}),
    };
    if let (Value::Object(members), Value::Object(more)) = (&mut json, more) {
        members.extend(more);
    }
    drop_nulls(&mut json);
    json["unmapped"] = json!({"sandtrail": entry});
    json
}

/// The class, and its activity.
fn classify(event: &Event) -> (u32, u32) {
    let (detail, has_process) = (event.detail(), event.process.as_ref().is_some_and(|process| process.pid != 0));
    match (event.kind, &event.file, &detail.net) {
        (Kind::Gap | Kind::LogEntry | Kind::CauseUpdate, ..) => (BASE, OTHER),
        (Kind::FileOpen, Some(file), _) if file.created => (FILE, 1),
        (Kind::FileOpen, Some(file), _) => (FILE, if file.access == Some(Access::Read) { 2 } else { 3 }),
        (Kind::FileTruncate, Some(_), _) => (FILE, 3),
        (Kind::FileDelete, Some(_), _) => (FILE, 4),
        (Kind::FileRename, Some(_), _) => (FILE, 5),
        (Kind::FileChmod | Kind::FileChown, Some(_), _) => (FILE, 7),
        (_, Some(_), _) => (FILE, 1),
        (Kind::ProcessFork | Kind::ProcessExec, ..) if has_process => (PROCESS, 1),
        (Kind::ProcessExit, ..) if has_process => (PROCESS, 2),
        (Kind::ProcessJoin | Kind::ProcessLeave, ..) if has_process => (PROCESS, OTHER),
        (Kind::DnsQuery, ..) if detail.dns.is_some() => (DNS, 6),
        (_, _, Some(_)) if event.error.is_some() => (NETWORK, 4),
        (_, _, Some(_)) if Severity::of(event) == Severity::Medium => (NETWORK, 5),
        (Kind::NetClose, _, Some(_)) => (NETWORK, 2),
        (Kind::NetListen, _, Some(_)) => (NETWORK, 7),
        (_, _, Some(_)) => (NETWORK, 1),
        _ if detail.tool.is_some() || detail.inference.is_some() => (API, OTHER),
        _ => (BASE, OTHER),
    }
}

fn of_process(process: &Process, sandbox: &str) -> Value {
    json!({
        "pid": process.pid, "uid": process.id, "name": process.name(), "path": process.exe, "sandbox": sandbox,
        "cmd_line": process.argv.as_deref().map(command_line), "working_directory": process.cwd,
        "user": process.uid.map(|uid| json!({"uid": uid.to_string()})),
        "parent_process": process.parent.map(|parent| json!({"pid": parent.pid, "uid": parent})),
    })
}

fn of_file(path: &str) -> Value {
    json!({"path": path, "name": path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/"), "type_id": 0})
}

fn of_net(net: &Net) -> Value {
    let name = (net.address.is_none() && net.host.is_none()).then(|| net.path.as_deref().unwrap_or("unknown"));
    json!({"ip": net.address, "port": net.port, "hostname": net.host, "name": name})
}

fn drop_nulls(json: &mut Value) {
    if let Value::Object(members) = json {
        members.retain(|_, member| !member.is_null());
        members.values_mut().for_each(drop_nulls);
    }
}

fn shorten(json: &mut Value, limit: usize) {
    match json {
        Value::String(text) => text.truncate(head(text, limit).len()),
        Value::Array(items) => {
            items.truncate(limit / 16);
            items.iter_mut().for_each(|item| shorten(item, limit));
        }
        Value::Object(members) => members.values_mut().for_each(|member| shorten(member, limit)),
        _ => {}
    }
}
