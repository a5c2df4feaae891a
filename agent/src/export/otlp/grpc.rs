//! One gRPC call as an HTTP/2 request, so that both transports share a client and its TLS.

use std::io::Read;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use flate2::read::GzDecoder;
use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::RequestBuilder;
use tonic_types::{RpcStatusExt, Status};

use super::OtlpSignal;
use super::channel::reason;
use crate::export::SendOutcome;
use crate::export::http::HttpReply;

/// Whether the message is compressed, and its length.
const PREFIX_LEN: usize = 5;
const REPLY_MAX: u64 = 1 << 20;
const INVALID_ARGUMENT: u8 = 3;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
/// Unknown, failed precondition and internal: these events may have made the receiver fail.
const SERVER_FAILURES: [u8; 3] = [2, 9, 13];

pub fn path(signal: OtlpSignal) -> &'static str {
    match signal {
        OtlpSignal::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        OtlpSignal::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        OtlpSignal::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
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
pub fn outcome(answer: &HttpReply) -> (SendOutcome, Vec<u8>) {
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
        (Some(RESOURCE_EXHAUSTED), None) if is_about_size(&message) => SendOutcome::TooLarge,
        // A collector passes a back end's 429 on like this, with no delay.
        (Some(RESOURCE_EXHAUSTED), None) => SendOutcome::Throttled(error(RESOURCE_EXHAUSTED)),
        (Some(INVALID_ARGUMENT), _) => SendOutcome::Rejected(error(INVALID_ARGUMENT)),
        (Some(code), None) if SERVER_FAILURES.contains(&code) => SendOutcome::Failed(error(code)),
        (Some(code), delay) => SendOutcome::Retry(delay, error(code)),
    };
    (outcome, reply_message(&answer.body))
}

fn is_about_size(message: &str) -> bool {
    let message = message.to_ascii_lowercase();
    ["larger than max", "too large"]
        .iter()
        .any(|words| message.contains(words))
}

/// A receiver may compress its reply to a request that was compressed.
fn reply_message(body: &[u8]) -> Vec<u8> {
    let message = body.get(PREFIX_LEN..).unwrap_or_default();
    if body.first() != Some(&1) {
        return message.to_vec();
    }
    let mut plain = Vec::new();
    let _ = GzDecoder::new(message)
        .take(REPLY_MAX)
        .read_to_end(&mut plain);
    plain
}

fn retry_delay(answer: &HttpReply) -> Option<Duration> {
    let status = BASE64_STANDARD_NO_PAD
        .decode(
            answer
                .header("grpc-status-details-bin")?
                .trim_end_matches('='),
        )
        .ok()?;
    let info = Status::decode(&status[..]).ok()?.get_details_retry_info()?;
    Some(info.retry_delay.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use tonic_types::RetryInfo;

    use super::*;

    fn exhausted(details: &[u8]) -> SendOutcome {
        let mut headers = reqwest::header::HeaderMap::new();
        headers.insert("grpc-status", u16::from(RESOURCE_EXHAUSTED).into());
        let details = BASE64_STANDARD_NO_PAD.encode(details);
        headers.insert("grpc-status-details-bin", details.parse().unwrap());
        outcome(&HttpReply {
            status: reqwest::StatusCode::OK,
            headers,
            body: Vec::new(),
        })
        .0
    }

    fn retry_after(seconds: i64) -> Vec<u8> {
        let mut info = tonic_types::pb::RetryInfo::default();
        info.retry_delay.get_or_insert_default().seconds = seconds;
        let mut status = Status {
            details: vec![Default::default()],
            ..Status::default()
        };
        status.details[0].type_url = RetryInfo::TYPE_URL.into();
        status.details[0].value = info.encode_to_vec();
        status.encode_to_vec()
    }

    #[test]
    fn the_retry_delay_is_read_from_the_status_details() {
        let delay = |details: &[u8]| match exhausted(details) {
            SendOutcome::Retry(delay, _) => delay,
            _ => None,
        };
        assert_eq!(delay(&retry_after(7)), Some(Duration::from_secs(7)));
        assert_eq!(delay(&retry_after(-1)), Some(Duration::ZERO));
        assert!(matches!(exhausted(b"\xff\xff"), SendOutcome::Throttled(_)));
    }

    #[test]
    fn only_a_message_about_size_means_too_large() {
        assert!(is_about_size(
            "grpc: received message larger than max (5000000 vs. 4194304)"
        ));
        assert!(is_about_size("Error, decoded message length too large"));
        assert!(!is_about_size(
            "responded with HTTP Status Code 429, Message=Ingestion rate limit exceeded"
        ));
    }

    #[test]
    fn a_compressed_reply_is_read() {
        let mut encoder = flate2::write::GzEncoder::new(vec![1, 0, 0, 0, 0], Default::default());
        std::io::Write::write_all(&mut encoder, b"reply").unwrap();
        assert_eq!(reply_message(&encoder.finish().unwrap()), b"reply");
        assert_eq!(reply_message(b"\0\0\0\0\x05reply"), b"reply");
    }
}
