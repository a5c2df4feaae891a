//! Turns one model request and its response into claims.

use std::io;
use std::sync::Arc;

use sandtrail_common::inference::wire::{FrameKind as Frame, PAYLOAD_MAX, RequestMetadata};
use sandtrail_common::ingest::Capture;

use super::api::{self, ApiParser, CALLS_MAX, ModelReply};
use super::decode::BodyDecoder;
use super::framing::JsonFramer;
use super::prompt::capture_prompt;
use super::turn::find_turn;
use super::unanswered::UnansweredCalls;
use crate::event::{
    Event, GapReason, Inference, Kind, Source, Status, Time, Tool, Trust, milliseconds,
};
use crate::source::json::LazyObject;
use crate::source::logs::mcp_server_of;
use crate::source::{Claim, ClaimAddress, TurnRequest};

/// What an event that cannot be parsed may contain if it is about a call.
const CALL_SIGNS: [&str; 4] = ["_call", "functionCall", "partial_json", "tool_use"];

pub struct Exchange {
    parser: ApiParser,
    address: ClaimAddress,
    trust: Trust,
    capture: Capture,
    started: Time,
    /// `None` once the request has been reported.
    request: Option<io::Result<BodyDecoder>>,
    /// `None` before the response, and once it cannot be read.
    response: Option<BodyDecoder>,
    framer: JsonFramer,
    reply: ModelReply,
    /// The turn in a request that offered no tools. It counts only if the reply has a call.
    doubtful_turn: Option<Claim>,
    /// The calls that the provider runs. They end with the reply.
    hosted_calls: Vec<Arc<str>>,
    has_ended: bool,
    /// The calls that had no result when the request began.
    pub unanswered: UnansweredCalls,
    pub claims: Vec<Claim>,
}

impl Exchange {
    pub fn new(
        opening: RequestMetadata,
        started: Time,
        trust: Trust,
        capture: Capture,
    ) -> Exchange {
        let parser = api::parser_for(opening.api);
        let id = format!("req-{}", ulid::Ulid::generate());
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
            address: ClaimAddress {
                connection: opening.connection,
                ..ClaimAddress::for_sandbox(opening.sandbox)
            },
            trust,
            capture,
            started,
            request: Some(BodyDecoder::new(
                opening.encoding.as_deref().unwrap_or_default(),
            )),
            response: None,
            framer: JsonFramer::default(),
            doubtful_turn: None,
            hosted_calls: Vec::new(),
            has_ended: false,
            unanswered: UnansweredCalls::default(),
            claims: Vec::new(),
        }
    }

    /// How many bytes are buffered.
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
        if let Some(Ok(decoder)) = &mut self.request
            && let Err(error) = decoder.feed(bytes)
        {
            self.request = Some(Err(error));
        }
    }

    /// Reports the request if it is complete, which only parsing it can show. With `is_last`, no
    /// more of it will arrive, so it is reported in any case.
    pub fn try_parse_request(&mut self, is_last: bool) {
        match &mut self.request {
            None => {}
            Some(Ok(decoder)) => {
                let body = decoder.take();
                let text = String::from_utf8_lossy(&body);
                let may_be_complete = is_last || text.trim_end().ends_with('}');
                let parsed = if may_be_complete {
                    LazyObject::parse(&text)
                } else {
                    None
                };
                if parsed.is_some() || is_last {
                    self.emit_request(&parsed.unwrap_or_default(), &body);
                } else {
                    drop(parsed);
                    decoder.put_back(body);
                }
            }
            Some(Err(error)) if is_last => {
                let problem = format!("a request could not be read: {error}");
                self.emit_gap(self.started, GapReason::BadLine, problem);
                self.emit_request(&LazyObject::default(), &[]);
            }
            Some(Err(_)) => {}
        }
    }

    /// Ends the tool calls whose results are in the request, and starts the inference.
    fn emit_request(&mut self, request: &LazyObject, body: &[u8]) {
        self.request = None;
        let mut results = (self.parser.parse_results)(request);
        if results.is_empty() {
            results = self.unanswered.quoted_in(body);
        }
        for result in results {
            let status = if result.is_error {
                Status::Error
            } else {
                Status::Ok
            };
            let tool = Tool {
                call: result.id.unwrap_or_default().into(),
                name: result.name.unwrap_or_default().into(),
                status: Some(status),
                pid: result.pid,
                terminal: result.terminal,
                trust: self.trust,
                ..Tool::default()
            };
            self.emit(Claim::tool(
                self.started,
                Kind::ToolEnd,
                Source::Proxy,
                tool,
            ));
        }
        self.emit_turn(request);
        if let Some(model) = request.text("model") {
            self.reply.inference.model = Some(model);
        }
        let mut inference = self.reply.inference.clone();
        if let Some(prompt) = capture_prompt(body, self.capture) {
            inference.prompt = Some(prompt.text);
            inference.truncated = prompt.is_truncated;
        }
        self.emit(Claim::inference(
            self.started,
            Kind::InferenceStart,
            Source::Proxy,
            inference,
        ));
    }

    fn emit_turn(&mut self, request: &LazyObject) {
        let Some(turn) = find_turn(request) else {
            return;
        };
        let mut claim = Claim::turn(self.started, Source::Proxy, turn.prompt);
        claim.turn_request = Some(TurnRequest {
            id: self.reply.inference.id.clone(),
            opens_conversation: turn.opens_conversation,
        });
        if turn.offers_tools {
            self.emit(claim);
        } else {
            claim.truncate();
            self.doubtful_turn = Some(claim);
        }
    }

    pub fn response(&mut self, status: u16, encoding: &str, time: Time) {
        self.try_parse_request(true);
        self.reply.inference.http_status = Some(status);
        match BodyDecoder::new(encoding) {
            Ok(decoder) => self.response = Some(decoder),
            Err(error) => self.abandon_response(time, &error),
        }
    }

    pub fn chunk(&mut self, bytes: &[u8], time: Time) {
        if self.has_ended {
            return;
        }
        let Some(decoder) = &mut self.response else {
            return;
        };
        let decoded = decoder.feed(bytes);
        let bytes = decoder.take();
        self.parse_response(Some(&bytes), time);
        match decoded {
            Err(error) if !self.has_ended => self.abandon_response(time, &error),
            _ if self.len() > PAYLOAD_MAX => {
                self.abandon_response(time, &io::Error::other("one of its events is over 64 MiB"))
            }
            _ => {}
        }
    }

    pub fn end(&mut self, ending: Frame, time: Time) {
        self.try_parse_request(true);
        self.parse_response(None, time);
        if self.has_ended {
            return;
        }
        let status = match ending {
            Frame::Lost => {
                self.emit_gap(
                    time,
                    GapReason::TapDropped,
                    "a model's reply was not seen to its end".into(),
                );
                Status::Lost
            }
            _ if self.reply.has_finished || self.is_http_error() => {
                self.reply.finish();
                self.emit_calls(time);
                Status::Ok
            }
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
                let error = if self.response.is_some() {
                    "broken_off"
                } else {
                    "unreachable"
                };
                self.reply.inference.error = Some(error.into());
                Status::Error
            }
        };
        self.emit_end(status, time);
    }

    fn is_http_error(&self) -> bool {
        self.reply.inference.http_status >= Some(300)
    }

    /// Parses the next decoded bytes of the response. `None` means that the body has ended.
    fn parse_response(&mut self, bytes: Option<&[u8]>, time: Time) {
        let Exchange {
            framer,
            reply,
            parser,
            ..
        } = self;
        let mut on_object = |text: &str| match LazyObject::parse(text) {
            _ if reply.is_complete => {}
            Some(object) if !reply.read_error(&object) => (parser.parse_response)(&object, reply),
            None if text == "[DONE]" => {
                reply.finish();
                reply.is_complete = true;
            }
            None if CALL_SIGNS.iter().any(|sign| text.contains(sign)) => {
                reply.unreadable_calls += 1
            }
            _ => {}
        };
        match bytes {
            Some(bytes) => framer.feed(bytes, &mut on_object),
            None => framer.finish(&mut on_object),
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
        for (call, preamble) in std::mem::take(&mut self.reply.ready) {
            if let Some(turn) = self.doubtful_turn.take() {
                self.emit(turn);
            }
            let server = call
                .namespace
                .as_deref()
                .and_then(mcp_server_of)
                .or_else(|| mcp_server_of(&call.name));
            let id: Arc<str> = match call.id {
                Some(id) => id.into(),
                None if call.is_hosted => format!(
                    "{}-hosted-{}",
                    self.reply.inference.id,
                    self.hosted_calls.len()
                )
                .into(),
                None => "".into(),
            };
            if call.is_hosted {
                self.hosted_calls.push(id.clone());
            }
            let tool = Tool {
                call: id,
                hosted: call.is_hosted,
                name: call.name.into(),
                server,
                arguments: call.arguments,
                preamble,
                inference: Some(self.reply.inference.id.clone()),
                trust: self.trust,
                ..Tool::default()
            };
            self.reply.inference.calls.push(tool.call.clone());
            self.emit(Claim::tool(time, Kind::ToolStart, Source::Proxy, tool));
        }
    }

    /// Ends the inference, unless it has already ended.
    fn emit_end(&mut self, status: Status, time: Time) {
        if self.has_ended {
            return;
        }
        self.has_ended = true;
        if self.reply.has_dropped_calls {
            let problem = format!("a model's reply had more than {CALLS_MAX} tool calls");
            let gap = Event::gap(time, Source::Proxy, GapReason::TableFull, None);
            self.emit(Claim::new(gap.with_problem(problem)));
        }
        let status = if self.is_http_error() {
            Status::Error
        } else {
            status
        };
        self.emit_unreadable_calls(status, time);
        for id in std::mem::take(&mut self.hosted_calls) {
            let has_failed = self.reply.failed_hosted_calls.iter().any(|it| *it == *id);
            let status = match status {
                _ if has_failed => Status::Error,
                Status::Ok => Status::Ok,
                _ => Status::Lost,
            };
            self.emit(Claim::hosted_end(time, Source::Proxy, id, status));
        }
        let mut inference = self.reply.take_inference();
        inference.status.get_or_insert(status);
        inference.duration_ms = Some(milliseconds(time.since(self.started)));
        self.emit(Claim::inference(
            time,
            Kind::InferenceEnd,
            Source::Proxy,
            inference,
        ));
    }

    /// A reply that broke off or hit its limit ends in half a call, which no agent runs.
    fn emit_unreadable_calls(&mut self, status: Status, time: Time) {
        let mut count = self.reply.unreadable_calls;
        if status == Status::Ok && !self.reply.has_hit_limit {
            count += self.reply.cut_off_calls;
        }
        if count > 0 {
            let gap = Event::gap(time, Source::Proxy, GapReason::BadLine, Some(count));
            let problem = "a tool call in a model's reply could not be read";
            self.emit(Claim::new(gap.with_problem(problem.into())));
        }
    }

    fn abandon_response(&mut self, time: Time, error: &io::Error) {
        self.response = None;
        self.framer = JsonFramer::default();
        self.emit_gap(
            time,
            GapReason::BadLine,
            format!("a model's reply could not be read: {error}"),
        );
        self.emit_end(Status::Lost, time);
    }

    fn emit_gap(&mut self, time: Time, reason: GapReason, problem: String) {
        let gap = Event::gap(time, Source::Proxy, reason, Some(1));
        self.emit(Claim::new(gap.with_problem(problem)));
    }

    fn emit(&mut self, mut claim: Claim) {
        claim.truncate();
        self.claims.push(Claim {
            address: self.address.clone(),
            keeps_prompts: matches!(self.capture, Capture::Text | Capture::Prompts),
            ..claim
        });
    }
}
