//! Decides which MCP tools may be called, from `--allow` and `--deny`.

use anyhow::{Context, Result};
use globset::{Glob, GlobMatcher};
use serde_json::json;
use serde_json::value::RawValue;

use super::rpc;
use crate::source::json::LazyObject;

/// The members that decide what a message does.
const ROUTING_KEYS: [&str; 4] = ["id", "method", "name", "params"];

pub struct ToolPolicy {
    allow: Vec<GlobMatcher>,
    deny: Vec<GlobMatcher>,
    /// Whether a tool that no rule matches is denied.
    denies_by_default: bool,
}

#[derive(Debug)]
pub struct Denial {
    pub tool: Option<String>,
    pub rule: String,
    pub reason: String,
}

impl ToolPolicy {
    /// A tool that no rule matches is allowed only with `allow_by_default` and an empty `allow`.
    pub fn new(allow: &[String], deny: &[String], allow_by_default: bool) -> Result<ToolPolicy> {
        let compile = |globs: &[String]| -> Result<Vec<_>> {
            globs
                .iter()
                .map(|glob| {
                    Ok(Glob::new(glob)
                        .with_context(|| format!("{glob} is not a valid glob pattern"))?
                        .compile_matcher())
                })
                .collect()
        };
        Ok(ToolPolicy {
            allow: compile(allow)?,
            deny: compile(deny)?,
            denies_by_default: !allow_by_default || !allow.is_empty(),
        })
    }

    /// Returns a denial if the client's message must not reach the server.
    pub fn check(&self, message: &LazyObject) -> Option<Denial> {
        let params = message.object("params");
        let method = message.text("method");
        let has_invalid_method = message.raw("method").is_some() && method.is_none();
        if is_ambiguous(message) || is_ambiguous(&params) || has_invalid_method {
            return Some(Denial::unreadable("the message can be read in two ways"));
        }
        // A lenient server might ignore case and spaces in the method.
        if !method?.trim().eq_ignore_ascii_case("tools/call") {
            return None;
        }
        match params.text("name") {
            Some(tool) => self.check_tool(tool),
            None => Some(Denial::unreadable("the call names no tool")),
        }
    }

    /// Removes denied tools from a server's list. Returns `None` if there is nothing to remove.
    pub fn filter_list(&self, answer: &LazyObject) -> Option<String> {
        let tools: Vec<&RawValue> = answer.object("result").get("tools")?;
        let is_allowed = |tool: &&str| {
            LazyObject::parse(tool)
                .and_then(|it| it.text("name"))
                .is_some_and(|it| self.check_tool(it).is_none())
        };
        let allowed: Vec<&str> = tools
            .iter()
            .map(|tool| tool.get())
            .filter(is_allowed)
            .collect();
        if allowed.len() == tools.len() {
            return None;
        }
        Some(answer.to_json_replacing(&["result", "tools"], &format!("[{}]", allowed.join(","))))
    }

    fn check_tool(&self, tool: String) -> Option<Denial> {
        let (rule, reason) = match self.deny.iter().find(|glob| glob.is_match(&tool)) {
            Some(glob) => (
                format!("--deny {}", glob.glob()),
                "a --deny rule matches it",
            ),
            None if tool.contains(char::is_control) || tool.trim() != tool => {
                ("unreadable".into(), "its name is not plain")
            }
            None if self.denies_by_default
                && !self.allow.iter().any(|glob| glob.is_match(&tool)) =>
            {
                ("default".into(), "no --allow rule matches it")
            }
            None => return None,
        };
        Some(Denial {
            tool: Some(tool),
            rule,
            reason: reason.into(),
        })
    }
}

impl Denial {
    pub fn unreadable(reason: &str) -> Denial {
        Denial {
            tool: None,
            rule: "unreadable".into(),
            reason: reason.into(),
        }
    }

    pub fn error_response(&self, id: Option<&str>) -> String {
        match &self.tool {
            Some(tool) => {
                let message = format!("sandtrail denies the tool {tool:?}: {}", self.reason);
                rpc::error(
                    id,
                    rpc::DENIED,
                    &message,
                    json!({"tool": tool, "reason": self.reason}),
                )
            }
            None => rpc::error(
                id,
                rpc::INVALID_REQUEST,
                &format!("sandtrail refuses this: {}", self.reason),
                json!(null),
            ),
        }
    }
}

/// Whether a server could read a routing key differently. Parsers disagree on which of two
/// duplicate keys counts, and Go's ignores case, even matching `ſ` to `s`.
fn is_ambiguous(object: &LazyObject) -> bool {
    ROUTING_KEYS.iter().any(|name| {
        let alike: Vec<_> = object
            .keys()
            .filter(|key| key.to_uppercase() == name.to_uppercase())
            .collect();
        alike.len() > 1 || alike.iter().any(|key| key != name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deny_wins_and_what_could_be_misread_does_not_pass() {
        let policy = ToolPolicy::new(&["git_*".into()], &["*_push".into()], true).unwrap();
        let cases = [
            (r#"{"method":"tools/call","params":{"name":"git_log"}}"#, ""),
            (r#"{"method":"tools/list"}"#, ""),
            (r#"{"id":1,"result":{}}"#, ""),
            (
                r#"{"method":"tools/call","params":{"name":"git\u005fpush"}}"#,
                "--deny *_push",
            ),
            (
                r#"{"method":"tools\/call","params":{"name":"rm"}}"#,
                "default",
            ),
            (
                r#"{"method":"tools/call","params":{"name":"rm","name":"git_log"}}"#,
                "unreadable",
            ),
            (
                r#"{"method":"tools/call","params":{"name":"git_log","Name":"rm"}}"#,
                "unreadable",
            ),
            (
                r#"{"method":"tools/call","params":{"name":"git_log"},"paramſ":{"name":"rm"}}"#,
                "unreadable",
            ),
            (
                r#"{"Method":"tools/call","params":{"name":"rm"}}"#,
                "unreadable",
            ),
            (
                r#"{"method":["tools/call"],"params":{"name":"rm"}}"#,
                "unreadable",
            ),
            (r#"{"method":"tools/call","params":["rm"]}"#, "unreadable"),
            (
                r#"{"method":"tools/call","params":{"name":"git_push\u0000"}}"#,
                "unreadable",
            ),
        ];
        for (message, rule) in cases {
            assert_eq!(
                policy
                    .check(&LazyObject::parse(message).unwrap())
                    .map(|denial| denial.rule)
                    .unwrap_or_default(),
                rule,
                "{message}"
            );
        }
        let list = LazyObject::parse(
            r#"{"id":1,"result":{"tools":[{"name":"rm"},{"name":"git_log","n":1e999}],"nextCursor":"c"}}"#,
        )
        .unwrap();
        assert_eq!(
            policy.filter_list(&list).unwrap(),
            r#"{"id":1,"result":{"tools":[{"name":"git_log","n":1e999}],"nextCursor":"c"}}"#
        );
    }
}
