//! One request and its response, as claims.

use std::io;

use ring::digest::{Context, SHA256};
use sandtrail_common::inference::wire::{Kind as Frame, Opening, PAYLOAD_MAX};
use sandtrail_common::ingest::Capture;
use serde_json::Value;

use super::api::{self, ApiParser, CAPTURE_MAX, ModelReply};
use super::decode::BodyDecoder;
use super::framing::JsonFramer;
use crate::event::{
    Event, GapReason, Inference, Kind, Source, Status, Time, Tool, Trust, milliseconds,
};
use crate::source::json::{Object, value_or_text};
use crate::source::logs::server_of;
use crate::source::{Address, Claim};

/// The keys under which the APIs have the text of a conversation.
const TEXT_KEYS: [&str; 7] = [
    "content",
    "input",
    "instructions",
    "output",
    "prompt",
    "system",
    "text",
];

pub struct Exchange {
    parser: ApiParser,
    address: Address,
    trust: Trust,
    capture: Capture,
    started: Time,
    /// Until the request has been told of.
    request: Option<io::Result<BodyDecoder>>,
    /// `None` before the response, and once it cannot be read.
    response: Option<BodyDecoder>,
    framer: JsonFramer,
    reply: ModelReply,
    has_ended: bool,
    pub claims: Vec<Claim>,
}

impl Exchange {
    pub fn new(opening: Opening, started: Time, trust: Trust, capture: Capture) -> Exchange {
        let (parser, id) = (
            api::parser_for(opening.api),
            format!("req-{}", ulid::Ulid::generate()),
        );
        let provider = Some(parser.provider.to_owned());
        Exchange {
            reply: ModelReply::new(
                Inference {
                    id,
                    provider,
                    host: opening.host,
                    model: opening.model,
                    traceparent: opening.traceparent,
                    ..Inference::default()
                },
                capture,
            ),
            parser,
            address: Address {
                connection: opening.connection,
                ..Address::of(opening.sandbox)
            },
            trust,
            capture,
            started,
            request: Some(BodyDecoder::new(
                opening.encoding.as_deref().unwrap_or_default(),
            )),
            response: None,
            framer: JsonFramer::default(),
            has_ended: false,
            claims: Vec::new(),
        }
    }

    /// The bytes that it holds.
    pub fn len(&self) -> usize {
        self.request
            .iter()
            .flatten()
            .map(BodyDecoder::len)
            .sum::<usize>()
            + self.framer.len()
            + self.reply.len()
    }

    pub fn request_body(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self
            .request
            .iter_mut()
            .flatten()
            .next()
            .map(|decoder| decoder.feed(bytes))
        {
            self.request = Some(Err(error));
        }
    }

    /// Tells of the request if all of it has come, which only parsing it can show. With `is_last`, no more will.
    pub fn try_parse_request(&mut self, is_last: bool) {
        let Some(request) = &mut self.request else {
            return;
        };
        let body = request
            .as_mut()
            .map(BodyDecoder::take)
            .map_err(|error| error.to_string());
        let text = body
            .as_deref()
            .map(String::from_utf8_lossy)
            .unwrap_or_default();
        let parsed = (is_last || text.trim_end().ends_with('}'))
            .then(|| Object::parse(&text))
            .flatten();
        if parsed.is_none() && !is_last {
            drop(text);
            return request
                .iter_mut()
                .zip(body)
                .for_each(|(decoder, body)| decoder.put_back(body));
        }
        self.request = None;
        if let Err(problem) = &body {
            self.emit_gap(
                self.started,
                GapReason::BadLine,
                format!("a request could not be read: {problem}"),
            );
        }
        let parsed = parsed.unwrap_or_default();
        for result in (self.parser.parse_results)(&parsed) {
            let status = Some(if result.is_error {
                Status::Error
            } else {
                Status::Ok
            });
            let (call, name) = (
                result.id.unwrap_or_default().into(),
                result.name.unwrap_or_default().into(),
            );
            self.emit(Claim::tool(
                self.started,
                Kind::ToolEnd,
                Source::Proxy,
                Tool {
                    call,
                    name,
                    status,
                    pid: result.pid,
                    terminal: result.terminal,
                    trust: self.trust,
                    ..Tool::default()
                },
            ));
        }
        self.reply.inference.model = parsed.text("model").or(self.reply.inference.model.take());
        let mut inference = self.reply.inference.clone();
        (inference.prompt, inference.truncated) =
            prompt(body.as_deref().unwrap_or_default(), self.capture).unwrap_or_default();
        self.emit(Claim::inference(
            self.started,
            Kind::InferenceStart,
            Source::Proxy,
            inference,
        ));
    }

    pub fn response(&mut self, status: u16, encoding: &str, time: Time) {
        self.try_parse_request(true);
        self.reply.inference.http_status = Some(status);
        self.response = BodyDecoder::new(encoding)
            .inspect_err(|error| self.abandon_response(time, error))
            .ok();
    }

    pub fn chunk(&mut self, bytes: &[u8], time: Time) {
        let Some(decoder) = self.response.as_mut().filter(|_| !self.has_ended) else {
            return;
        };
        let (fed, bytes) = (decoder.feed(bytes), decoder.take());
        self.parse_response(Some(&bytes), time);
        match fed {
            Err(error) if !self.has_ended => self.abandon_response(time, &error),
            _ if self.len() > PAYLOAD_MAX => {
                self.abandon_response(time, &io::Error::other("one of its events is over 64 MiB"))
            }
            _ => {}
        }
    }

    pub fn end(&mut self, how: Frame, time: Time) {
        self.try_parse_request(true);
        self.parse_response(None, time);
        let status = match how {
            _ if self.has_ended => return,
            Frame::Lost => {
                self.emit_gap(
                    time,
                    GapReason::TapDropped,
                    "a model's reply was not seen to its end".into(),
                );
                Status::Lost
            }
            _ if self.reply.has_finished || self.is_http_error() => Status::Ok,
            Frame::Cancelled => Status::Cancelled,
            // Some servers end a stream with its usage alone.
            Frame::End
                if self.reply.inference.output_tokens.is_some()
                    && self.parser.provider == "openai" =>
            {
                self.reply.finish();
                self.emit_calls(time);
                Status::Ok
            }
            _ => {
                self.reply.inference.error = Some(
                    if self.response.is_some() {
                        "broken_off"
                    } else {
                        "unreachable"
                    }
                    .into(),
                );
                Status::Error
            }
        };
        self.emit_end(status, time);
    }

    fn is_http_error(&self) -> bool {
        self.reply.inference.http_status >= Some(300)
    }

    /// With no bytes, the body has ended.
    fn parse_response(&mut self, bytes: Option<&[u8]>, time: Time) {
        let Exchange {
            framer,
            reply,
            parser,
            ..
        } = self;
        let mut take = |text: &str| match Object::parse(text) {
            _ if reply.is_complete => {}
            Some(object) if !reply.read_error(&object) => (parser.parse_response)(&object, reply),
            None if text == "[DONE]" => {
                reply.finish();
                reply.is_complete = true;
            }
            _ => {}
        };
        match bytes {
            Some(bytes) => framer.feed(bytes, &mut take),
            None => framer.finish(&mut take),
        }
        if self.reply.has_output {
            self.reply
                .inference
                .first_token_ms
                .get_or_insert(milliseconds(time.since(self.started)));
        }
        self.emit_calls(time);
        if self.reply.is_complete {
            self.emit_end(Status::Ok, time);
        }
    }

    fn emit_calls(&mut self, time: Time) {
        for call in std::mem::take(&mut self.reply.ready) {
            let server = call
                .namespace
                .as_deref()
                .and_then(server_of)
                .or_else(|| server_of(&call.name));
            let (id, inference) = (
                call.id.unwrap_or_default().into(),
                Some(self.reply.inference.id.clone()),
            );
            let tool = Tool {
                call: id,
                name: call.name.into(),
                server,
                arguments: call.arguments,
                inference,
                trust: self.trust,
                ..Tool::default()
            };
            self.reply.inference.calls.push(tool.call.clone());
            self.emit(Claim::tool(time, Kind::ToolStart, Source::Proxy, tool));
        }
    }

    fn emit_end(&mut self, status: Status, time: Time) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let (status, inference) = (
            if self.is_http_error() {
                Status::Error
            } else {
                status
            },
            self.reply.take_inference(),
        );
        let (status, duration_ms) = (
            inference.status.or(Some(status)),
            Some(milliseconds(time.since(self.started))),
        );
        self.emit(Claim::inference(
            time,
            Kind::InferenceEnd,
            Source::Proxy,
            Inference {
                status,
                duration_ms,
                ..inference
            },
        ));
    }

    fn abandon_response(&mut self, time: Time, error: &io::Error) {
        (self.response, self.framer) = (None, JsonFramer::default());
        self.emit_gap(
            time,
            GapReason::BadLine,
            format!("a model's reply could not be read: {error}"),
        );
        self.emit_end(Status::Lost, time);
    }

    fn emit_gap(&mut self, time: Time, reason: GapReason, problem: String) {
        let gap = Event::gap(time, Source::Proxy, reason, Some(1));
        self.emit(Claim::new(gap.because(problem)));
    }

    fn emit(&mut self, mut claim: Claim) {
        claim.fit();
        self.claims.push(Claim {
            address: self.address.clone(),
            ..claim
        });
    }
}

/// With whether it was cut. A request repeats the whole conversation, so its end is what is new.
fn prompt(body: &[u8], capture: Capture) -> Option<(Option<String>, bool)> {
    fn gather<'a>(value: &'a Value, key: &str, texts: &mut Vec<&'a str>) {
        match value {
            Value::String(text) if TEXT_KEYS.contains(&key) => texts.push(text),
            Value::Array(items) => items.iter().for_each(|item| gather(item, key, texts)),
            Value::Object(members) if key != "tools" => members
                .iter()
                .for_each(|(key, member)| gather(member, key, texts)),
            _ => {}
        }
    }
    match capture {
        Capture::Nothing => None,
        Capture::Hashes => {
            let mut hash = Context::new(&SHA256);
            hash.update(body);
            Some((Some(api::format_digest(hash)), false))
        }
        Capture::Text => {
            let (request, mut texts) = (value_or_text(str::from_utf8(body).ok()?), Vec::new());
            gather(&request, "", &mut texts);
            let text = texts.join("\n");
            let Some(excess) = text.len().checked_sub(CAPTURE_MAX + 1) else {
                return Some((Some(text), false));
            };
            // From a line's start, so that no secret loses the name that gives it away.
            let rest = &text[text.ceil_char_boundary(excess)..];
            let start = rest
                .split_once('\n')
                .or_else(|| rest.split_once(' '))
                .map_or_else(
                    || rest.trim_start_matches(|c: char| c.is_ascii()),
                    |(_, start)| start,
                );
            Some((Some(start.to_owned()), true))
        }
    }
}
