//! The fuzz target for model traffic.

use sandtrail_common::inference::wire::{Api, FrameKind as Frame, RequestMetadata};
use sandtrail_common::ingest::Capture;

use super::exchange::Exchange;
use crate::event::{Time, Trust};
use crate::source::Claim;

/// The first three bytes choose the API, the encoding and the chunk size. The rest of the first
/// line is the request, and what follows is the response.
pub fn exchange(bytes: &[u8]) -> Vec<Claim> {
    let Some(([api, encoding, size], rest)) = bytes.split_first_chunk() else {
        return Vec::new();
    };
    let api = [
        Api::Chat,
        Api::Responses,
        Api::Messages,
        Api::Gemini,
        Api::Ollama,
        Api::Interactions,
    ][usize::from(if *api > 127 { 5 } else { api % 5 })];
    let (request, response) =
        rest.split_at(rest.iter().position(|byte| *byte == b'\n').unwrap_or(0));
    let opening = RequestMetadata {
        api,
        model: None,
        host: None,
        encoding: None,
        sandbox: None,
        traceparent: None,
        connection: None,
    };
    let mut exchange = Exchange::new(opening, Time(0), Trust::Host, Capture::Text);
    exchange.request_body(request);
    let (status, encoding) = [
        (200, ""),
        (400, ""),
        (200, "gzip"),
        (200, "br"),
        (200, "zstd"),
        (200, "deflate"),
    ][usize::from(encoding % 6)];
    exchange.response(status, encoding, Time(0));
    let response = response.get(1..).unwrap_or_default();
    for chunk in response.chunks(usize::from(*size) + 1) {
        exchange.chunk(chunk, Time(1));
    }
    exchange.end(Frame::End, Time(2));
    std::mem::take(&mut exchange.claims)
}
