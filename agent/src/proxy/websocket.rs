//! Relaying a WebSocket. Its bytes pass unchanged; each message of the client's is a request, and the server's answer it.

use std::io::{self, Cursor};
use std::sync::{Arc, Mutex};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandtrail_common::inference::Exchange;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::{RequestContext, SharedExchange};

const HEADER_MAX: usize = 14;

/// Finds the payloads of data frames in a stream, without holding any.
#[derive(Default)]
struct FrameParser {
    header: Vec<u8>,
    /// The frame under way, and how much of it has passed, and is left.
    current: Option<(FrameHeader, usize, u64)>,
}

pub async fn relay(
    client: OnUpgrade,
    server: reqwest::Response,
    context: RequestContext,
) -> Option<()> {
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client.await.ok()?));
    let (from_server, to_server) = tokio::io::split(server.upgrade().await.ok()?);
    let exchange = SharedExchange(Arc::new(Mutex::new(None)));
    let (asking, is_answered) = (
        exchange.clone(),
        Arc::new(std::sync::atomic::AtomicBool::new(true)),
    );
    let (was_answered, order) = (is_answered.clone(), std::sync::atomic::Ordering::Relaxed);
    let upward = tokio::spawn(async move {
        let on_payload = |starts: bool, payload: &[u8]| {
            if starts {
                was_answered.store(false, order);
                drop(asking.replace(Some(context.open(&hyper::HeaderMap::new()))));
            }
            asking.with(|exchange| exchange.request_body(payload));
        };
        let _ = copy(from_client, to_server, on_payload).await;
        drop(asking.take());
    });
    let on_payload = |_: bool, payload: &[u8]| {
        exchange.with(|exchange| {
            if !is_answered.swap(true, order) {
                exchange.response(200, None);
            }
            exchange.chunk(payload);
        })
    };
    let _ = copy(from_server, to_client, on_payload).await;
    exchange.take().into_iter().for_each(Exchange::end);
    upward.abort();
    Some(())
}

/// `on_payload` gets each piece of a message before it goes on, and whether that is the message's first.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut on_payload: impl FnMut(bool, &[u8]),
) -> io::Result<()> {
    let (mut frames, mut buffer) = (FrameParser::default(), vec![0; 64 * 1024]);
    while let len @ 1.. = from.read(&mut buffer).await? {
        frames.feed(&buffer[..len], &mut on_payload);
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
    }
    to.shutdown().await
}

impl FrameParser {
    fn feed(&mut self, mut bytes: &[u8], on_payload: &mut impl FnMut(bool, &[u8])) {
        while let Some((first, rest)) = bytes.split_first() {
            let Some((header, passed, left)) = &mut self.current else {
                // What is no frame is for the two addresses to refuse.
                self.header
                    .extend((self.header.len() < HEADER_MAX).then_some(*first));
                if let Ok(Some((header, len))) = FrameHeader::parse(&mut Cursor::new(&self.header))
                {
                    (self.current, self.header) =
                        (Some((header, 0, len)).filter(|_| len > 0), Vec::new());
                }
                bytes = rest;
                continue;
            };
            let (piece, rest) =
                bytes.split_at(bytes.len().min((*left).try_into().unwrap_or(usize::MAX)));
            if let OpCode::Data(data) = header.opcode {
                let mask = header
                    .mask
                    .unwrap_or_default()
                    .into_iter()
                    .cycle()
                    .skip(*passed % 4);
                on_payload(
                    data != Data::Continue && *passed == 0,
                    &piece
                        .iter()
                        .zip(mask)
                        .map(|(byte, mask)| byte ^ mask)
                        .collect::<Vec<_>>(),
                );
            }
            (*passed, *left, bytes) = (*passed + piece.len(), *left - piece.len() as u64, rest);
            self.current.take_if(|(_, _, left)| *left == 0);
        }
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
            stream
                .chunks(size)
                .for_each(|chunk| frames.feed(chunk, &mut on_payload));
            assert_eq!(seen, "|abc|d");
        }
    }
}
