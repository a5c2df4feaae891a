//! What an agent, and those who stand between it and the world, say of its work.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_false;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tool {
    /// The id under which the call was first seen. Absent where no call is meant, as on `tool.define`.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub call: Arc<str>,
    /// The id that this source has for it, if that is another. A model may give several calls one id.
    pub alias: Option<Arc<str>>,
    /// The call that this one is a part of, such as the one that started its subagent.
    pub parent: Option<Arc<str>>,
    /// The `inference.id` of the reply that asked for it.
    pub inference: Option<String>,
    /// The `turn.number` of the turn in which the model asked for it.
    pub turn: Option<u32>,
    /// Only with `--prompts` or `--capture`: what the model wrote just before it asked for the call.
    pub preamble: Option<String>,
    pub name: Arc<str>,
    pub server: Option<String>,
    pub arguments: Option<serde_json::Value>,
    pub trust: Trust,
    /// The model's provider ran it on its own servers, so it has no effects in the sandbox.
    #[serde(default, skip_serializing_if = "is_false")]
    pub hosted: bool,
    pub status: Option<Status>,
    pub duration_ms: Option<f64>,
    /// The W3C trace context that the client sent with it.
    pub traceparent: Option<String>,
    /// The process that its result says it ran in, as the agent numbers it.
    pub pid: Option<u32>,
    /// The number of the terminal that its result says it has left open.
    pub terminal: Option<u32>,
    /// On `tool.define`, as are the next three.
    pub description: Option<String>,
    pub annotations: Option<serde_json::Value>,
    /// The rest of the definition, such as its `title` and `inputSchema`.
    pub definition: Option<serde_json::Value>,
    /// A hash of the whole definition, from before any of it was cut or masked.
    pub digest: Option<String>,
    /// The arguments, the preamble or the definition were cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
}

/// The user spoke. The calls that follow, until the next turn, are the agent's answer.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    /// Counts from 1 in each sandbox.
    pub number: u32,
    /// Only with `--prompts` or `--capture`: what the user asked.
    pub prompt: Option<String>,
    /// The prompt was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
}

/// Where the call was seen. What is seen inside the sandbox, the sandbox could have forged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    Host,
    #[default]
    Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Error,
    /// A policy or a person refused it.
    Denied,
    Cancelled,
    /// Its end was not seen.
    Lost,
}

/// One request to a model. A count that is unknown is absent.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Inference {
    pub id: String,
    /// From a proxy: the server's own id for its reply.
    pub response_id: Option<String>,
    /// From a proxy: the server.
    pub host: Option<String>,
    pub provider: Option<String>,
    pub model: Option<String>,
    pub status: Option<Status>,
    /// Cached ones included.
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cache_read_tokens: Option<u64>,
    pub cache_write_tokens: Option<u64>,
    pub first_token_ms: Option<f64>,
    pub duration_ms: Option<f64>,
    /// The tool calls that the reply asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Arc<str>>,
    pub http_status: Option<u16>,
    /// From a proxy: the W3C trace context that the request carried.
    pub traceparent: Option<String>,
    /// The type or code of the server's error; or `broken_off`. Never its message, which can quote a key.
    pub error: Option<String>,
    /// Only with `--capture`: the end of the conversation's text, or `sha256:` and the hash of the request's body.
    pub prompt: Option<String>,
    /// Only with `--capture`: the start of the reply's text, or the hash of all of it.
    pub reply: Option<String>,
    /// Its log ended before it said that the reply was whole. A later import brings the counts up to date.
    #[serde(default, skip_serializing_if = "is_false")]
    pub provisional: bool,
    /// A name, the list of calls, the prompt or the reply was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
}

/// A verdict on the event's `net` or `tool`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Policy {
    pub action: Action,
    pub rule: Option<String>,
    pub reason: Option<String>,
    pub engine: Option<String>,
    /// The program that asked, as the log names it.
    pub program: Option<String>,
    /// Its pid, as the log numbers it.
    pub pid: Option<u32>,
    /// Of an HTTP request.
    pub method: Option<String>,
    pub url: Option<String>,
    /// The MCP tool that the request was for.
    pub tool: Option<String>,
    /// The request breaks the policy, and was allowed only because the policy is not enforced.
    #[serde(default, skip_serializing_if = "is_false")]
    pub audited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Allow,
    #[default]
    Deny,
}

/// The record in another program's log that an event was read from.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Log {
    /// The same wherever and however often the record is read.
    pub id: String,
    /// What sort of record it is, in the log's own words.
    pub class: Option<String>,
    pub message: Option<String>,
    /// How serious the log says that it is. Mere information has none.
    pub severity: Option<super::Severity>,
    /// A string of the record was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
}
