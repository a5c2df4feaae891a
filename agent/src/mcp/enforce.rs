//! Applies a policy in the stdio tap. Each message is held until all of it has been checked.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use super::recorder::TapRecorder;
use super::relay::write_all;
use crate::source::json::{LazyObject, to_standard_json};
use crate::source::mcp::lines::McpLine;
use crate::source::mcp::policy::{Denial, ToolPolicy};
use crate::source::mcp::rpc;
use crate::source::mcp::session::id_of_oversized;

pub struct PolicyEnforcer {
    policy: ToolPolicy,
    recorder: Arc<TapRecorder>,
    /// Locked, because responses to denied calls are written between the server's lines.
    to_client: Mutex<File>,
}

impl PolicyEnforcer {
    pub fn new(policy: ToolPolicy, recorder: Arc<TapRecorder>, to_client: File) -> PolicyEnforcer {
        PolicyEnforcer {
            policy,
            recorder,
            to_client: Mutex::new(to_client),
        }
    }

    pub fn handle_client_line(&self, line: McpLine, to_server: &mut File) -> io::Result<()> {
        let messages = match line {
            McpLine::Whole(bytes) if bytes.trim_ascii().is_empty() => return Ok(()),
            McpLine::Whole(bytes) => rpc::split(bytes),
            McpLine::TooLong { .. } => None,
        };
        let Some((messages, is_batch)) = messages else {
            let denial = Denial::unreadable("the message is not JSON, or is over 16 MiB");
            self.recorder
                .record(|session, time| session.report_denial("", &denial, time));
            return self.send_to_client(
                rpc::error(None, rpc::PARSE_ERROR, &denial.reason, ().into()).as_bytes(),
            );
        };
        let (mut allowed, mut refusals) = (Vec::new(), Vec::new());
        for text in messages {
            let message = LazyObject::parse(&text).unwrap_or_default();
            let Some(denial) = self.policy.check(&message) else {
                allowed.push(text);
                continue;
            };
            self.recorder
                .record(|session, time| session.report_denial(&text, &denial, time));
            if let Some(id) = message.raw("id") {
                refusals.push(denial.error_response(Some(id)));
            }
        }
        if !refusals.is_empty() {
            self.send_to_client(rpc::join(&refusals, is_batch).as_bytes())?;
        }
        if allowed.is_empty() {
            return Ok(());
        }
        let line = rpc::join(&allowed, is_batch) + "\n";
        self.recorder.record(|session, time| {
            session.handle_client_line(McpLine::Whole(line.as_bytes()), time)
        });
        write_all(to_server, line.as_bytes())
    }

    pub fn handle_server_line(&self, line: McpLine) -> io::Result<()> {
        let bytes = match line {
            McpLine::Whole(bytes) => bytes,
            McpLine::TooLong { head, tail } => {
                let id = id_of_oversized(head, tail).map(|id| id.to_string());
                if id.is_none() {
                    // No call can be ended with the error, so the session counts the line as lost.
                    self.recorder
                        .record(|session, time| session.handle_server_line(line, time));
                }
                let error = rpc::error(
                    id.as_deref(),
                    rpc::INTERNAL_ERROR,
                    "the server's answer is over 16 MiB",
                    ().into(),
                );
                return self.handle_server_line(McpLine::Whole(error.as_bytes()));
            }
        };
        self.recorder
            .record(|session, time| session.handle_server_line(McpLine::Whole(bytes), time));
        match self.filter_tool_lists(bytes) {
            Some(filtered) => self.send_to_client(filtered.as_bytes()),
            None => self.send_to_client(bytes),
        }
    }

    /// Removes denied tools from any list in the line. Returns `None` if it cannot hold a list.
    fn filter_tool_lists(&self, line: &[u8]) -> Option<String> {
        memchr::memmem::find(line, b"\"tools\"")?;
        let (mut messages, is_batch) =
            rpc::split(to_standard_json(String::from_utf8_lossy(line)).as_bytes())?;
        for text in &mut messages {
            let filtered =
                LazyObject::parse(text).and_then(|message| self.policy.filter_list(&message));
            if let Some(filtered) = filtered {
                *text = filtered;
            }
        }
        Some(rpc::join(&messages, is_batch))
    }

    fn send_to_client(&self, line: &[u8]) -> io::Result<()> {
        let line = [line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat();
        write_all(
            &mut self
                .to_client
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
            &line,
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::mcp::TapReporter;
    use crate::source::mcp::session::McpSession;

    #[test]
    fn an_oversized_message_without_an_id_leaves_a_gap() {
        let (stream, mut collector) = UnixStream::pair().unwrap();
        let reporter = TapReporter::new(Some(stream), None, Default::default());
        let session = McpSession::new(None, "server".into());
        let policy = ToolPolicy::new(&[], &[], true).unwrap();
        let line = McpLine::TooLong {
            head: b"{",
            tail: b"}",
        };
        let recorder = Arc::new(TapRecorder::new(session, reporter));
        let enforcer = PolicyEnforcer::new(policy, recorder, tempfile::tempfile().unwrap());
        enforcer.handle_server_line(line).unwrap();
        drop(enforcer);
        let mut reports = String::new();
        collector.read_to_string(&mut reports).unwrap();
        assert!(reports.contains(r#""type":"dropped""#), "{reports}");
    }
}
