//! One gRPC call as an HTTP/2 request, so that both transports share a client and its TLS.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::RequestBuilder;

use super::Signal;
use super::channel::reason;
use crate::export::SendOutcome;
use crate::export::http::HttpReply;

/// Whether the message is compressed, and its length.
const PREFIX_LEN: usize = 5;
const INVALID_ARGUMENT: u8 = 3;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
/// Unknown, failed precondition and internal: these events may have made the receiver fail.
const SERVER_FAILURES: [u8; 3] = [2, 9, 13];

/// What is needed of `google.rpc.Status` and the `RetryInfo` among its details.
#[derive(Message)]
struct Status {
    #[prost(message, repeated, tag = 3)]
    details: Vec<Detail>,
}

#[derive(Message)]
struct Detail {
    #[prost(string, tag = 1)]
    type_url: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, tag = 1)]
    delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(uint64, tag = 1)]
    seconds: u64,
    #[prost(uint64, tag = 2)]
    nanoseconds: u64,
}

pub fn path(signal: Signal) -> &'static str {
    match signal {
        Signal::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        Signal::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        Signal::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    }
}

pub fn build_request(request: RequestBuilder, message: &[u8], is_gzipped: bool) -> RequestBuilder {
    let request = request
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let request = if is_gzipped {
        request.header("grpc-encoding", "gzip")
    } else {
        request
    };
    request.body(
        [
            &[is_gzipped.into()][..],
            &(message.len() as u32).to_be_bytes(),
            message,
        ]
        .concat(),
    )
}

fn code(answer: &HttpReply) -> Option<u8> {
    answer.header("grpc-status")?.parse().ok()
}

/// Whether the receiver lacks the signal. One that only lacks gzip sends the same status code.
pub fn is_unimplemented(answer: &HttpReply) -> bool {
    code(answer) == Some(UNIMPLEMENTED)
        && !answer
            .header("grpc-message")
            .is_some_and(|message| message.contains("gzip"))
}

/// Returns the outcome, and the reply's protobuf message.
pub fn outcome(answer: &HttpReply) -> (SendOutcome, &[u8]) {
    let message =
        percent_decode_str(answer.header("grpc-message").unwrap_or_default()).decode_utf8_lossy();
    let error = |code: u8| {
        format!("it answered gRPC status {code} {}", reason(&message))
            .trim_end()
            .to_owned()
    };
    let outcome = match (code(answer), retry_delay(answer)) {
        (None, _) => SendOutcome::Retry(
            None,
            format!("it answered {}, and not in gRPC", answer.status),
        ),
        (Some(0), _) => SendOutcome::Accepted,
        (Some(RESOURCE_EXHAUSTED), None) => SendOutcome::TooLarge,
        (Some(INVALID_ARGUMENT), _) => SendOutcome::Rejected(error(INVALID_ARGUMENT)),
        (Some(code), None) if SERVER_FAILURES.contains(&code) => SendOutcome::Failed(error(code)),
        (Some(code), delay) => SendOutcome::Retry(delay, error(code)),
    };
    (outcome, answer.body.get(PREFIX_LEN..).unwrap_or_default())
}

fn retry_delay(answer: &HttpReply) -> Option<Duration> {
    let status = BASE64_STANDARD_NO_PAD
        .decode(
            answer
                .header("grpc-status-details-bin")?
                .trim_end_matches('='),
        )
        .ok()?;
    let details = Status::decode(&status[..]).ok()?.details;
    let info = details
        .iter()
        .find(|detail| detail.type_url.ends_with("google.rpc.RetryInfo"))?;
    let Delay {
        seconds,
        nanoseconds,
    } = RetryInfo::decode(&info.value[..])
        .ok()?
        .delay
        .unwrap_or_default();
    Some(Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds)))
}
