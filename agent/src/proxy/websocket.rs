//! Relays a WebSocket unchanged. Each client message is reported as a request, and the server
//! messages that follow as its response.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandtrail_common::inference::Exchange;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::{RequestContext, SharedExchange};

/// No collector can decode this, so a response that is said to have it becomes a gap.
const UNREADABLE_ENCODING: &str = "invalid-websocket-frame";

/// Finds the payloads of data frames in a stream, without buffering them.
#[derive(Default)]
struct FrameParser {
    /// The bytes of an incomplete header.
    header: Vec<u8>,
    current: Option<OpenFrame>,
    /// A header was invalid, so no later frame can be found.
    has_failed: bool,
}

/// A frame whose payload is arriving.
struct OpenFrame {
    header: FrameHeader,
    offset: usize,
    remaining: u64,
}

pub async fn relay(client: OnUpgrade, server: reqwest::Response, context: RequestContext) {
    let Ok(client) = client.await else { return };
    let Ok(server) = server.upgrade().await else {
        return;
    };
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client));
    let (from_server, to_server) = tokio::io::split(server);
    let context = Arc::new(context);
    let exchange = SharedExchange::new(None);
    let has_response = Arc::new(AtomicBool::new(true));

    let client_relay = tokio::spawn({
        let context = context.clone();
        let exchange = exchange.clone();
        let has_response = has_response.clone();
        async move {
            let on_payload = |starts_message: bool, payload: &[u8]| {
                if starts_message {
                    has_response.store(false, Ordering::Relaxed);
                    exchange.replace(context.open(&hyper::HeaderMap::new()));
                }
                exchange.with(|exchange| exchange.request_body(payload));
            };
            let on_invalid = || report_gap(context.open(&hyper::HeaderMap::new()));
            let _ = copy(from_client, to_server, on_payload, on_invalid).await;
            exchange.cancel();
        }
    });
    let on_payload = |_: bool, payload: &[u8]| {
        exchange.with(|exchange| {
            if !has_response.swap(true, Ordering::Relaxed) {
                exchange.response(200, None);
            }
            exchange.chunk(payload);
        })
    };
    let on_invalid = || report_gap(context.open(&hyper::HeaderMap::new()));
    let _ = copy(from_server, to_client, on_payload, on_invalid).await;
    exchange.end();
    client_relay.abort();
}

/// Reports traffic that cannot be read, as an exchange that is lost.
fn report_gap(mut exchange: Exchange) {
    exchange.response(200, Some(UNREADABLE_ENCODING));
    exchange.end();
}

/// `on_payload` gets each piece of a message before it is forwarded, and whether it is the
/// first. After an invalid frame, which is for the client and the server to reject, `on_invalid` is
/// called once and the rest is forwarded unread.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut on_payload: impl FnMut(bool, &[u8]),
    on_invalid: impl Fn(),
) -> io::Result<()> {
    let mut frames = FrameParser::default();
    let mut buffer = vec![0; 64 * 1024];
    while let len @ 1.. = from.read(&mut buffer).await? {
        if !frames.has_failed {
            frames.feed(&buffer[..len], &mut on_payload);
            if frames.has_failed {
                on_invalid();
            }
        }
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
    }
    to.shutdown().await
}

impl FrameParser {
    fn feed(&mut self, mut bytes: &[u8], on_payload: &mut impl FnMut(bool, &[u8])) {
        while !self.has_failed
            && let Some((first, rest)) = bytes.split_first()
        {
            let Some(frame) = &mut self.current else {
                self.push_header_byte(*first);
                bytes = rest;
                continue;
            };
            let len = bytes
                .len()
                .min(frame.remaining.try_into().unwrap_or(usize::MAX));
            let (piece, rest) = bytes.split_at(len);
            if let OpCode::Data(data) = frame.header.opcode {
                let starts_message = data != Data::Continue && frame.offset == 0;
                on_payload(starts_message, &frame.unmask(piece));
            }
            frame.offset += len;
            frame.remaining -= len as u64;
            if frame.remaining == 0 {
                self.current = None;
            }
            bytes = rest;
        }
    }

    fn push_header_byte(&mut self, byte: u8) {
        self.header.push(byte);
        match FrameHeader::parse(&mut Cursor::new(&self.header)) {
            Ok(Some((header, len))) => {
                self.header.clear();
                if len > 0 {
                    self.current = Some(OpenFrame {
                        header,
                        offset: 0,
                        remaining: len,
                    });
                }
            }
            Ok(None) => {}
            Err(_) => self.has_failed = true,
        }
    }
}

impl OpenFrame {
    fn unmask(&self, piece: &[u8]) -> Vec<u8> {
        let mask = self.header.mask.unwrap_or_default();
        let mask = mask.into_iter().cycle().skip(self.offset % 4);
        piece
            .iter()
            .zip(mask)
            .map(|(byte, mask)| byte ^ mask)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_wherever_the_stream_is_cut() {
        // A masked message in two frames with a ping between them, and a plain one.
        let stream = [
            &[0x01, 0x82, 1, 2, 3, 4, b'a' ^ 1, b'b' ^ 2][..],
            &[0x89, 1, b'p'],
            &[0x80, 1, b'c'],
            &[0x81, 1, b'd'],
        ]
        .concat();
        for size in 1..stream.len() {
            let (mut frames, mut seen) = (FrameParser::default(), String::new());
            let mut on_payload = |starts: bool, piece: &[u8]| {
                seen += &format!(
                    "{}{}",
                    if starts { "|" } else { "" },
                    str::from_utf8(piece).unwrap()
                )
            };
            for chunk in stream.chunks(size) {
                frames.feed(chunk, &mut on_payload);
            }
            assert_eq!(seen, "|abc|d");
        }
    }

    #[test]
    fn an_invalid_frame_is_forwarded_and_leaves_one_gap() {
        use std::io::{BufRead, BufReader, Read};
        use std::os::unix::net::UnixStream;

        use sandtrail_common::inference::{Hook, Request};
        use sandtrail_common::ingest::Capture;

        use crate::event::Kind;

        let (hook_end, collector_end) = UnixStream::pair().unwrap();
        let mut hook_end = Some(hook_end);
        let hook = Hook::with_connector(move || hook_end.take(), Capture::Nothing);
        let on_invalid = || report_gap(hook.request(Request::new("/v1/responses")));
        // Opcode 3 is reserved.
        let (invalid, valid) = (&[0x83, 1, b'a'][..], &[0x81, 1, b'b'][..]);
        let mut forwarded = Vec::new();
        let from = AsyncReadExt::chain(invalid, valid);
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let copying = copy(from, &mut forwarded, |_, _| {}, on_invalid);
        runtime.unwrap().block_on(copying).unwrap();
        assert_eq!(forwarded, [invalid, valid].concat());

        hook.flush(std::time::Duration::from_secs(10));
        drop(hook);
        let mut collector_end = BufReader::new(collector_end);
        let mut frames = Vec::new();
        collector_end.skip_until(b'\n').unwrap();
        collector_end.read_to_end(&mut frames).unwrap();
        assert_eq!(
            crate::source::inference::kinds_of_events(frames),
            [Kind::InferenceStart, Kind::Gap, Kind::InferenceEnd]
        );
    }
}
