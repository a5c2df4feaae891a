//! What the hook sends after its greeting: frames of raw bytes. The collector does all the parsing,
//! so that a proxy needs no new release when an API changes.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub const HEADER_LEN: usize = 21;
/// The largest payload of one frame, and the largest request body.
pub const PAYLOAD_MAX: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// With an [`Opening`] as JSON.
    Request,
    RequestBody,
    /// With the status in two bytes, and the encoding.
    Response,
    Chunk,
    End,
    Failed,
    Cancelled,
    /// The hook had no room for the rest of this exchange.
    Lost,
    /// `key` exchanges could not be reported at all.
    Dropped,
}

#[derive(Clone, Copy, Debug)]
pub struct FrameHeader {
    pub kind: FrameKind,
    pub key: u64,
    /// Nanoseconds on the clock of the kernel's events.
    pub time: u64,
    pub len: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestMetadata {
    pub api: Api,
    /// The model, if the path names it.
    pub model: Option<String>,
    pub host: Option<String>,
    pub encoding: Option<String>,
    pub sandbox: Option<String>,
    pub traceparent: Option<String>,
    pub connection: Option<(SocketAddr, SocketAddr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Chat,
    Responses,
    Messages,
    Gemini,
    Ollama,
    Interactions,
}

impl Api {
    /// The API that a path belongs to, and the model if the path names it.
    pub fn from_path(path: &str) -> Option<(Api, Option<&str>)> {
        let path = path.split('?').next()?.trim_end_matches('/');
        let (folder, last) = path.rsplit_once('/')?;
        match (last, last.rsplit_once(':')) {
            ("completions", _) => Some((Api::Chat, None)),
            ("responses", _) => Some((Api::Responses, None)),
            ("interactions", _) => Some((Api::Interactions, None)),
            // Bedrock serves other makers' models, in other formats, at the same path.
            ("invoke" | "invoke-with-response-stream", _) => {
                let (_, model) = folder.rsplit_once("/model/")?;
                let is_claude = model.contains("anthropic") || model.contains("inference-profile");
                is_claude.then_some((Api::Messages, Some(model)))
            }
            // OpenAI's threads have messages too.
            ("messages", _) if !folder.contains("/threads/") => Some((Api::Messages, None)),
            ("chat" | "generate", _) if folder.ends_with("/api") => Some((Api::Ollama, None)),
            (_, Some((model, "generateContent" | "streamGenerateContent"))) => {
                Some((Api::Gemini, Some(model)))
            }
            (_, Some((model, "rawPredict" | "streamRawPredict")))
                if folder.contains("/anthropic/") =>
            {
                Some((Api::Messages, Some(model)))
            }
            _ => None,
        }
    }
}

impl FrameHeader {
    pub fn to_bytes(self) -> Vec<u8> {
        [
            &[self.kind as u8][..],
            &self.key.to_le_bytes(),
            &self.time.to_le_bytes(),
            &self.len.to_le_bytes(),
        ]
        .concat()
    }

    pub fn parse(bytes: &[u8; HEADER_LEN]) -> Option<FrameHeader> {
        use FrameKind::*;
        let kind = *[
            Request,
            RequestBody,
            Response,
            Chunk,
            End,
            Failed,
            Cancelled,
            Lost,
            Dropped,
        ]
        .get(usize::from(bytes[0]))?;
        let key = u64::from_le_bytes(*bytes[1..].first_chunk()?);
        let time = u64::from_le_bytes(*bytes[9..].first_chunk()?);
        let len = u32::from_le_bytes(*bytes.last_chunk()?);
        (len as usize <= PAYLOAD_MAX).then_some(FrameHeader {
            kind,
            key,
            time,
            len,
        })
    }
}
