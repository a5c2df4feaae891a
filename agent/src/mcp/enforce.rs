//! The stdio tap under a policy. It must see the whole of each message before any of it goes on.

use std::fs::File;
use std::io;
use std::sync::{Mutex, PoisonError};

use super::relay::write_all;
use super::tap::{Shared, report};
use crate::source::json::Object;
use crate::source::mcp::lines::Line;
use crate::source::mcp::policy::{Denial, Policy};
use crate::source::mcp::rpc;
use crate::source::mcp::session::id_at_an_end;

pub struct Enforcer {
    pub policy: Policy,
    /// Answers to denied calls go between the server's lines.
    pub to_client: Mutex<File>,
}

impl Enforcer {
    pub fn client_said(&self, line: Line, to_server: &mut File, shared: &Shared) -> io::Result<()> {
        let messages = match line {
            Line::Whole(bytes) if bytes.trim_ascii().is_empty() => return Ok(()),
            Line::Whole(bytes) => rpc::split(bytes),
            Line::TooLong { .. } => None,
        };
        let Some((messages, is_batch)) = messages else {
            let denial = Denial::unreadable("the message is not JSON, or is over 16 MiB");
            report(shared, |session, time| session.denied("", &denial, time));
            return self.tell_client(
                rpc::error(None, rpc::PARSE_ERROR, &denial.reason, ().into()).as_bytes(),
            );
        };
        let (mut allowed, mut refusals) = (Vec::new(), Vec::new());
        for text in messages {
            let message = Object::parse(&text).unwrap_or_default();
            let Some(denial) = self.policy.judge(&message) else {
                allowed.push(text);
                continue;
            };
            report(shared, |session, time| session.denied(&text, &denial, time));
            refusals.extend(message.raw("id").map(|id| denial.answer(Some(id))));
        }
        if !refusals.is_empty() {
            self.tell_client(rpc::join(&refusals, is_batch).as_bytes())?;
        }
        if allowed.is_empty() {
            return Ok(());
        }
        let line = rpc::join(&allowed, is_batch) + "\n";
        report(shared, |session, time| {
            session.client_said(Line::Whole(line.as_bytes()), time)
        });
        write_all(to_server, line.as_bytes())
    }

    pub fn server_said(&self, line: Line, shared: &Shared) -> io::Result<()> {
        let bytes = match line {
            Line::Whole(bytes) => bytes,
            Line::TooLong { head, tail } => {
                let id = id_at_an_end(head, tail).map(|id| id.to_string());
                let error = rpc::error(
                    id.as_deref(),
                    rpc::INTERNAL_ERROR,
                    "the server's answer is over 16 MiB",
                    ().into(),
                );
                return self.server_said(Line::Whole(error.as_bytes()), shared);
            }
        };
        report(shared, |session, time| {
            session.server_said(Line::Whole(bytes), time)
        });
        let may_list_tools = memchr::memmem::find(bytes, b"\"tools\"").is_some();
        let Some((messages, is_batch)) = may_list_tools
            .then(|| {
                rpc::split(crate::source::json::strict(String::from_utf8_lossy(bytes)).as_bytes())
            })
            .flatten()
        else {
            return self.tell_client(bytes);
        };
        let filter = |text: String| {
            Object::parse(&text)
                .and_then(|answer| self.policy.filter_list(&answer))
                .unwrap_or(text)
        };
        self.tell_client(
            rpc::join(
                &messages.into_iter().map(filter).collect::<Vec<_>>(),
                is_batch,
            )
            .as_bytes(),
        )
    }

    fn tell_client(&self, line: &[u8]) -> io::Result<()> {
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
