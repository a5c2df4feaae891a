//! The events of `darkshell watch`.

use std::sync::Arc;

use super::{DarkShellRecord, ParsedLine, WATCH_IDS};
use crate::event::text::head;
use crate::event::{
    Access, Action, Event, Exit, File, GapReason, Kind, Net, Policy, Process, Source,
};

const TEXT_MAX: usize = 128 * 1024;

impl DarkShellRecord<'_> {
    pub(super) fn parse_watch_event(&mut self, kind: String) -> ParsedLine {
        let text = |key: &str| {
            self.fields
                .text(key)
                .map(|text| head(&text, TEXT_MAX).to_owned())
        };
        match &*kind {
            "mcp_tool_call" | "mcp" => self.call(WATCH_IDS, None),
            "inference" => self.inference(),
            "command_executed" => self.command(&self.text(&["command"]).unwrap_or_default()),
            "file_changed" => self.file_change(&text("path").unwrap_or_default(), text("process")),
            "network_request" | "policy_decision" => self.policy_decision(&kind),
            "sandbox_state_change" => self.push_with_id(
                self.event(Kind::LogEntry),
                &kind,
                &text("phase").unwrap_or_default(),
            ),
            "watch_meta" => self.push_with_id(
                self.meta_event(),
                &kind,
                &text("message").unwrap_or_default(),
            ),
            _ => ParsedLine::Unknown(kind),
        }
    }

    /// A gap if `watch` says that it lost events, and otherwise a log entry.
    fn meta_event(&self) -> Event {
        let gap = |reason, count| Event::gap(self.time, Source::Darkshell, reason, Some(count));
        if let Some(count) = self.fields.get("overflow_count") {
            gap(GapReason::TapDropped, count)
        } else if self.fields.get::<u64>("parse_error_offset").is_some() {
            gap(GapReason::BadLine, 1)
        } else {
            self.event(Kind::LogEntry)
        }
    }

    fn command(&mut self, whole: &str) -> ParsedLine {
        let command = head(whole, TEXT_MAX);
        let argv = shlex::split(command).unwrap_or_else(|| vec![command.to_owned()]);
        let process = Some(Arc::new(Process {
            argv: Some(argv),
            truncated: command.len() < whole.len(),
            ..Process::default()
        }));
        let exit = self
            .fields
            .get("exit_code")
            .zip(self.fields.get("duration_ms"));
        let exit = exit.map(|(code, duration_ms)| Exit {
            code: Some(code),
            signal: None,
            duration_ms,
        });
        let event = Event {
            process,
            ..self.event(Kind::ProcessExec)
        }
        .with(|detail| detail.exit = exit);
        self.push_with_id(event, "command_executed", command)
    }

    fn file_change(&mut self, path: &str, program: Option<String>) -> ParsedLine {
        let operation = self.text(&["operation"]).unwrap_or_default();
        let (kind, access) = match &*operation {
            "create" | "modify" => (Kind::FileOpen, Some(Access::Write)),
            "delete" => (Kind::FileDelete, None),
            "rename" => (Kind::FileRename, None),
            _ => return ParsedLine::Unknown(format!("file_changed {operation}")),
        };
        let file = Some(File {
            path: path.into(),
            access,
            created: operation == "create",
            ..File::default()
        });
        let process = program.map(|program| {
            Arc::new(Process {
                exe: Some(program.into()),
                ..Process::default()
            })
        });
        self.push_with_id(
            Event {
                file,
                process,
                ..self.event(kind)
            },
            "file_changed",
            &format!("{operation} {path}"),
        )
    }

    fn policy_decision(&mut self, class: &str) -> ParsedLine {
        let Some(result) = self.text(&["policy_result", "result"]) else {
            return ParsedLine::Broken("it has no result");
        };
        let policy = Policy {
            action: if result.starts_with("allow") {
                Action::Allow
            } else {
                Action::Deny
            },
            rule: self.text(&["rule_matched"]),
            reason: self.text(&["action"]),
            program: self.text(&["binary"]),
            method: self.text(&["method"]),
            ..Policy::default()
        };
        let net = match self.text(&["host"]) {
            Some(host) => Some(Net::from_host(&host, self.fields.get("port"))),
            None => self
                .text(&["endpoint"])
                .map(|endpoint| Net::from_endpoint(&endpoint)),
        };
        let about = format!(
            "{result} {}",
            self.text(&["host", "endpoint"]).unwrap_or_default()
        );
        self.push_with_id(
            self.event(Kind::PolicyDecision).with(|detail| {
                detail.policy = Some(policy);
                detail.net = net;
            }),
            class,
            &about,
        )
    }
}
