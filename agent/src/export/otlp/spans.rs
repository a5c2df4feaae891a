//! Spans, in the GenAI and MCP conventions.

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{self as wire};
use prost::Message;

use super::OtlpSignal;
use super::attributes::AttributeList;
use super::channel::{OtlpChannel, REQUEST_MAX};
use crate::event::text::head;
use crate::event::{Entry, Exit, Inference, Process, Status, Tool, name_of};
use crate::export::trace::{SpanSubject, TraceSpan};
use crate::export::{ExportRecord, SendOutcome, Sink, fill_batch};

/// Where Tempo would cut it anyway.
const ATTRIBUTE_MAX: usize = 2048;
const NAME_MAX: usize = 128;

pub struct SpanSink(pub OtlpChannel);

impl Sink for SpanSink {
    fn send(&mut self, records: &[ExportRecord]) -> (usize, SendOutcome) {
        let encode = |record: &ExportRecord| {
            record
                .spans
                .iter()
                .map(|span| convert(span, record).encode_to_vec())
                .collect()
        };
        let size = |spans: &Vec<Vec<u8>>| spans.iter().map(Vec::len).sum();
        let batch = fill_batch(records.iter().map(encode), size, REQUEST_MAX);
        (
            batch.len(),
            self.0.send_items(
                records.first().map_or("", |first| &first.host),
                batch.iter().flatten(),
            ),
        )
    }

    fn signal(&self) -> Option<OtlpSignal> {
        Some(OtlpSignal::Traces)
    }
}

/// A span's name, its kind and, if it failed, its `error.type`.
type SpanSummary = (String, SpanKind, Option<String>);

fn convert(
    TraceSpan {
        context,
        start,
        subject,
    }: &TraceSpan,
    end: &Entry,
) -> wire::Span {
    let mut attributes = AttributeList::new(ATTRIBUTE_MAX);
    attributes.put("sandtrail.sandbox.id", &*end.sandbox.id);
    attributes.put("sandtrail.sandbox.name", &*end.sandbox.name);
    let (name, kind, error) = match subject {
        SpanSubject::Request(request) => describe_request(request, &mut attributes),
        SpanSubject::Call(tool) => describe_call(tool, &mut attributes),
        SpanSubject::Command {
            process,
            exit,
            call,
        } => describe_command(process, exit.as_ref(), call, &mut attributes),
    };
    attributes.put("error.type", error.clone());
    attributes.put(
        "sandtrail.truncated",
        attributes.is_truncated.then_some(true),
    );
    wire::Span {
        trace_id: context.trace.to_be_bytes().into(),
        span_id: context.span.to_be_bytes().into(),
        parent_span_id: context
            .parent
            .map(|parent| parent.to_be_bytes().into())
            .unwrap_or_default(),
        name: name.trim_end().to_owned(),
        kind: kind.into(),
        start_time_unix_nano: start.0.min(end.event.time.0) as u64,
        end_time_unix_nano: end.event.time.0 as u64,
        attributes: attributes.list,
        status: error.map(|message| wire::Status {
            code: StatusCode::Error.into(),
            message,
        }),
        ..Default::default()
    }
}

/// An end that was not seen is no failure.
fn failure(status: Option<Status>) -> Option<String> {
    status
        .filter(|status| !matches!(status, Status::Ok | Status::Lost))
        .as_ref()
        .map(name_of)
}

fn describe_request(request: &Inference, attributes: &mut AttributeList) -> SpanSummary {
    attributes.put("gen_ai.operation.name", "chat");
    attributes.put("gen_ai.request.model", request.model.clone());
    attributes.put("gen_ai.response.id", request.response_id.clone());
    attributes.put(
        "gen_ai.response.time_to_first_chunk",
        request.first_token_ms.map(|time| time / 1000.0),
    );
    attributes.put("server.address", request.host.clone());
    attributes.add("inference", request);
    let name = format!("chat {}", request.model.as_deref().unwrap_or_default());
    (
        name,
        SpanKind::Client,
        failure(request.status).map(|status| request.error.clone().unwrap_or(status)),
    )
}

fn describe_call(tool: &Tool, attributes: &mut AttributeList) -> SpanSummary {
    attributes.put("gen_ai.operation.name", "execute_tool");
    let error = failure(tool.status).map(|status| {
        if status == "error" {
            "tool_error".into()
        } else {
            status
        }
    });
    let Some(server) = &tool.server else {
        attributes.add("tool", tool);
        return (
            format!("execute_tool {}", tool.name),
            SpanKind::Internal,
            error,
        );
    };
    let name = tool
        .name
        .strip_prefix(&format!("mcp__{server}__"))
        .unwrap_or(&tool.name);
    attributes.put("mcp.method.name", "tools/call");
    attributes.put("gen_ai.tool.name", name);
    attributes.add("tool", tool);
    (format!("tools/call {name}"), SpanKind::Client, error)
}

fn describe_command(
    process: &Process,
    exit: Option<&Exit>,
    call: &str,
    attributes: &mut AttributeList,
) -> SpanSummary {
    // Under the convention's name, viewers would take the command for a call.
    attributes.put("sandtrail.cause.call", call);
    attributes.add_process(process);
    attributes.add("exit", &exit);
    let error = exit.and_then(|exit| {
        exit.signal
            .clone()
            .or(exit.code.filter(|code| *code != 0).map(|it| it.to_string()))
    });
    let called = process
        .argv
        .iter()
        .flatten()
        .next()
        .and_then(|program| program.rsplit('/').next());
    (
        head(called.or(process.name()).unwrap_or("process"), NAME_MAX).to_owned(),
        SpanKind::Internal,
        error,
    )
}
