//! The stdio tap under a policy. It must see the whole of each message before any of it goes on.

use std::fs::File;
use std::io;
use std::sync::{Mutex, PoisonError};

use super::relay::write_all;
use super::tap::{SharedTapState, report};
use crate::source::json::Object;
use crate::source::mcp::lines::McpLine;
use crate::source::mcp::policy::{Denial, Policy};
use crate::source::mcp::rpc;
use crate::source::mcp::session::id_of_oversized;

pub struct PolicyEnforcer {
    pub policy: Policy,
    /// ResponseStream to denied calls go between the server's lines.
    pub to_client: Mutex<File>,
}

impl PolicyEnforcer {
    pub fn handle_client_line(
        &self,
        line: McpLine,
        to_server: &mut File,
        shared: &SharedTapState,
    ) -> io::Result<()> {
        let messages = match line {
            McpLine::Whole(bytes) if bytes.trim_ascii().is_empty() => return Ok(()),
            McpLine::Whole(bytes) => rpc::split(bytes),
            McpLine::TooLong { .. } => None,
        };
        let Some((messages, is_batch)) = messages else {
            let denial = Denial::unreadable("the message is not JSON, or is over 16 MiB");
            report(shared, |session, time| {
                session.report_denial("", &denial, time)
            });
            return self.send_to_client(
                rpc::error(None, rpc::PARSE_ERROR, &denial.reason, ().into()).as_bytes(),
            );
        };
        let (mut allowed, mut refusals) = (Vec::new(), Vec::new());
        for text in messages {
            let message = Object::parse(&text).unwrap_or_default();
            let Some(denial) = self.policy.check(&message) else {
                allowed.push(text);
                continue;
            };
            report(shared, |session, time| {
                session.report_denial(&text, &denial, time)
            });
            refusals.extend(message.raw("id").map(|id| denial.error_response(Some(id))));
        }
        if !refusals.is_empty() {
            self.send_to_client(rpc::join(&refusals, is_batch).as_bytes())?;
        }
        if allowed.is_empty() {
            return Ok(());
        }
        let line = rpc::join(&allowed, is_batch) + "\n";
        report(shared, |session, time| {
            session.handle_client_line(McpLine::Whole(line.as_bytes()), time)
        });
        write_all(to_server, line.as_bytes())
    }

    pub fn handle_server_line(&self, line: McpLine, shared: &SharedTapState) -> io::Result<()> {
        let bytes = match line {
            McpLine::Whole(bytes) => bytes,
            McpLine::TooLong { head, tail } => {
                let id = id_of_oversized(head, tail).map(|id| id.to_string());
                let error = rpc::error(
                    id.as_deref(),
                    rpc::INTERNAL_ERROR,
                    "the server's answer is over 16 MiB",
                    ().into(),
                );
                return self.handle_server_line(McpLine::Whole(error.as_bytes()), shared);
            }
        };
        report(shared, |session, time| {
            session.handle_server_line(McpLine::Whole(bytes), time)
        });
        let may_list_tools = memchr::memmem::find(bytes, b"\"tools\"").is_some();
        let Some((messages, is_batch)) = may_list_tools
            .then(|| {
                rpc::split(crate::source::json::strict(String::from_utf8_lossy(bytes)).as_bytes())
            })
            .flatten()
        else {
            return self.send_to_client(bytes);
        };
        let filter = |text: String| {
            Object::parse(&text)
                .and_then(|answer| self.policy.filter_list(&answer))
                .unwrap_or(text)
        };
        self.send_to_client(
            rpc::join(
                &messages.into_iter().map(filter).collect::<Vec<_>>(),
                is_batch,
            )
            .as_bytes(),
        )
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
