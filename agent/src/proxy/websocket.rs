//! Relays a WebSocket unchanged, and passes each whole message on to be reported.

use std::io::{self, Cursor};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandtrail_common::inference::wire::PAYLOAD_MAX;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::OpCode;

use super::RequestContext;
use super::lanes::RequestLanes;

/// Joins the data frames of a stream into messages.
#[derive(Default)]
struct FrameParser {
    /// The bytes of an incomplete header.
    header: Vec<u8>,
    current: Option<OpenFrame>,
    message: Vec<u8>,
    /// A header was invalid or a message too long, so nothing more is read.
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
    let lanes = RequestLanes::new(move || context.open(&hyper::HeaderMap::new()));
    let lanes = Arc::new(Mutex::new(lanes));

    let client_relay = tokio::spawn({
        let lanes = lanes.clone();
        async move {
            let on_message = |message: &[u8]| lock(&lanes).add_client_message(message);
            let _ = copy(from_client, to_server, on_message, || {
                lock(&lanes).report_gap()
            })
            .await;
            lock(&lanes).cancel_all();
        }
    });
    let on_message = |message: &[u8]| lock(&lanes).add_server_message(message);
    let _ = copy(from_server, to_client, on_message, || {
        lock(&lanes).report_gap()
    })
    .await;
    lock(&lanes).end_all();
    client_relay.abort();
}

fn lock(lanes: &Mutex<RequestLanes>) -> MutexGuard<'_, RequestLanes> {
    lanes.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `on_message` gets each message before its end is forwarded. After an invalid frame, which is for
/// the client and the server to reject, `on_invalid` is called once and the rest is forwarded unread.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut on_message: impl FnMut(&[u8]),
    on_invalid: impl Fn(),
) -> io::Result<()> {
    let mut frames = FrameParser::default();
    let mut buffer = vec![0; 64 * 1024];
    while let len @ 1.. = from.read(&mut buffer).await? {
        if !frames.has_failed {
            frames.feed(&buffer[..len], &mut on_message);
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
    fn feed(&mut self, mut bytes: &[u8], on_message: &mut impl FnMut(&[u8])) {
        while !self.has_failed
            && let Some((first, rest)) = bytes.split_first()
        {
            match &mut self.current {
                None => {
                    self.push_header_byte(*first);
                    bytes = rest;
                }
                Some(frame) => {
                    let len = bytes
                        .len()
                        .min(frame.remaining.try_into().unwrap_or(usize::MAX));
                    let (piece, rest) = bytes.split_at(len);
                    if frame.is_data() {
                        self.message.extend(frame.unmask(piece));
                    }
                    frame.offset += len;
                    frame.remaining -= len as u64;
                    bytes = rest;
                }
            }
            self.has_failed |= self.message.len() > PAYLOAD_MAX;
            let ended = self.current.take_if(|frame| frame.remaining == 0);
            if ended.is_some_and(|frame| frame.is_data() && frame.header.is_final)
                && !self.message.is_empty()
            {
                on_message(&std::mem::take(&mut self.message));
            }
        }
    }

    fn push_header_byte(&mut self, byte: u8) {
        self.header.push(byte);
        match FrameHeader::parse(&mut Cursor::new(&self.header)) {
            Ok(Some((header, len))) => {
                self.header.clear();
                self.current = Some(OpenFrame {
                    header,
                    offset: 0,
                    remaining: len,
                });
            }
            Ok(None) => {}
            Err(_) => self.has_failed = true,
        }
    }
}

impl OpenFrame {
    fn is_data(&self) -> bool {
        matches!(self.header.opcode, OpCode::Data(_))
    }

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
            let mut on_message =
                |message: &[u8]| seen += &format!("|{}", str::from_utf8(message).unwrap());
            for chunk in stream.chunks(size) {
                frames.feed(chunk, &mut on_message);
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
        let reporting = hook.clone();
        let lanes = RequestLanes::new(move || reporting.request(Request::new("/v1/responses")));
        let on_invalid = move || lanes.report_gap();
        // Opcode 3 is reserved.
        let (invalid, valid) = (&[0x83, 1, b'a'][..], &[0x81, 1, b'b'][..]);
        let mut forwarded = Vec::new();
        let from = AsyncReadExt::chain(invalid, valid);
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let copying = copy(from, &mut forwarded, |_| {}, on_invalid);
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
