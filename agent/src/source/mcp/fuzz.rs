//! The fuzz target for MCP messages.

use super::lines::McpLine;
use super::session::McpSession;
use super::{ToolPolicy, rpc};
use crate::source::json::LazyObject;

/// Treats the lines as alternately the client's and the server's. Returns the tap's reports.
pub fn conversation(bytes: &[u8]) -> Vec<u8> {
    let mut session = McpSession::new(None, "server".into());
    let policy = ToolPolicy::new(&[], &["rm".into()], true).unwrap();
    let mut reports = Vec::new();
    for (line, turn) in bytes.split(|byte| *byte == b'\n').zip(0..) {
        reports.extend(if turn % 2 == 0 {
            session.handle_client_line(McpLine::Whole(line), turn)
        } else {
            session.handle_server_line(McpLine::Whole(line), turn)
        });
        for text in rpc::split(line).unwrap_or_default().0 {
            let message = LazyObject::parse(&text).unwrap();
            if let Some(denial) = policy.check(&message) {
                reports.extend(session.report_denial(&text, &denial, turn));
            }
            if let Some(answer) = &policy.filter_list(&message) {
                assert!(LazyObject::parse(answer).is_some());
            }
        }
    }
    reports
        .iter()
        .flat_map(|report| (serde_json::to_string(report).unwrap() + "\n").into_bytes())
        .collect()
}
