//! Reads the frames that an inference hook sends. It runs on its own thread, because a prompt can
//! take long to parse.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use foldhash::HashMap;
use sandtrail_common::inference::wire::{FrameHeader, FrameKind as Frame, HEADER_LEN};
use sandtrail_common::ingest::Capture;

use super::exchange::Exchange;
use super::unanswered::UnansweredCalls;
use crate::clock::Clock;
use crate::event::{Event, GapReason, Source, Time, Trust};
use crate::source::feed::{ClaimBatch, FeedClosed, FeedCommand, FeedSender, SourceFeed};
use crate::source::ingest::HookConnection;
use crate::waker::WakerHandle;

const EXCHANGES_MAX: usize = 1024;
/// The most bytes that all the exchanges of one hook may buffer.
const BUFFERED_MAX: usize = 128 << 20;
/// How often an idle connection checks whether its sandbox has ended.
const READ_TIMEOUT: Duration = Duration::from_millis(100);

struct HookListener {
    feed_sender: FeedSender,
    exchanges: HashMap<u64, Exchange>,
    unanswered: UnansweredCalls,
    clock: Clock,
    trust: Trust,
    capture: Capture,
}

pub fn listen(handover: HookConnection, clock: Clock, waker: WakerHandle) -> SourceFeed {
    let HookConnection {
        stream,
        unread,
        capture,
        trust,
    } = handover;
    SourceFeed::start(waker, move |feed_sender| {
        let mut listener = HookListener {
            feed_sender,
            exchanges: HashMap::default(),
            unanswered: UnansweredCalls::default(),
            clock,
            trust,
            capture,
        };
        let _ = stream.set_nonblocking(false);
        let _ = stream.set_read_timeout(Some(READ_TIMEOUT));
        listener.listen(BufReader::with_capacity(
            64 * 1024,
            Cursor::new(unread).chain(stream),
        ))?;
        let unfinished: Vec<u64> = listener.exchanges.keys().copied().collect();
        for key in unfinished {
            listener.end(key, Frame::Lost, clock.now())?;
        }
        Ok(())
    })
}

type HookStream = BufReader<io::Chain<Cursor<Vec<u8>>, UnixStream>>;

impl HookListener {
    fn listen(&mut self, mut stream: HookStream) -> Result<(), FeedClosed> {
        // Exchanges whose request has grown. To save work, they are parsed only once the buffer
        // is empty.
        let mut pending_requests = Vec::new();
        while let Some(mut header) = self.read_exact(&mut stream, 1) {
            let Some(rest) = self.read_exact(&mut stream, HEADER_LEN - 1) else {
                return self.report_half_a_frame();
            };
            header.extend(rest);
            let Some(header) = header.first_chunk().and_then(FrameHeader::parse) else {
                return self.feed_sender.send_event(Event::gap(
                    self.clock.now(),
                    Source::Proxy,
                    GapReason::BadLine,
                    None,
                ));
            };
            let Some(payload) = self.read_exact(&mut stream, header.len as usize) else {
                return self.report_half_a_frame();
            };
            self.handle_frame(header, &payload)?;
            if header.kind == Frame::RequestBody && pending_requests.last() != Some(&header.key) {
                pending_requests.push(header.key);
            }
            if stream.buffer().is_empty() || pending_requests.len() >= EXCHANGES_MAX {
                for key in pending_requests.drain(..) {
                    if let Some(exchange) = self.exchanges.get_mut(&key) {
                        exchange.try_parse_request(false);
                    }
                    self.send_claims(key)?;
                }
            }
        }
        Ok(())
    }

    /// The hook has gone before it had sent all. An open exchange leaves a gap of its own.
    fn report_half_a_frame(&self) -> Result<(), FeedClosed> {
        if !self.exchanges.is_empty() {
            return Ok(());
        }
        let gap = Event::gap(self.clock.now(), Source::Proxy, GapReason::TapDropped, None);
        self.feed_sender.send_event(gap)
    }

    /// Returns `None` at the end of the stream, or when it is idle and its sandbox has ended.
    fn read_exact(&self, stream: &mut HookStream, len: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            match stream.fill_buf() {
                Ok([]) => return None,
                Ok(buffer) => {
                    let taken = buffer.len().min(len - bytes.len());
                    bytes.extend(&buffer[..taken]);
                    stream.consume(taken);
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return None;
                }
                Err(_) if matches!(self.feed_sender.wait(Duration::ZERO), FeedCommand::Finish) => {
                    return None;
                }
                Err(_) => {}
            }
        }
        Some(bytes)
    }

    fn handle_frame(&mut self, header: FrameHeader, payload: &[u8]) -> Result<(), FeedClosed> {
        let FrameHeader {
            kind, key, time, ..
        } = header;
        let time = self.clock.to_wall_time(time).min(self.clock.now());
        let gap =
            |reason: GapReason, count: u64| Event::gap(time, Source::Proxy, reason, Some(count));
        if kind == Frame::Request {
            // A hook that reuses a key can send no more of the exchange that had it.
            self.end(key, Frame::Lost, time)?;
        }
        let is_full = self.exchanges.len() >= EXCHANGES_MAX;
        match (kind, self.exchanges.get_mut(&key)) {
            (Frame::Dropped, _) => {
                return self.feed_sender.send_event(gap(GapReason::TapDropped, key));
            }
            (Frame::Request, _) if is_full => {
                return self.feed_sender.send_event(gap(GapReason::TableFull, 1));
            }
            (Frame::Request, _) => match serde_json::from_slice(payload) {
                Ok(opening) => {
                    let mut exchange = Exchange::new(opening, time, self.trust, self.capture);
                    exchange.unanswered = self.unanswered.clone();
                    self.exchanges.insert(key, exchange);
                }
                Err(_) => return self.feed_sender.send_event(gap(GapReason::BadLine, 1)),
            },
            (_, None) => {}
            (Frame::RequestBody, Some(exchange)) => exchange.request_body(payload),
            (Frame::Response, Some(exchange)) => {
                let (status, encoding) = payload.split_first_chunk().unwrap_or((&[0; 2], &[]));
                exchange.response(
                    u16::from_le_bytes(*status),
                    &String::from_utf8_lossy(encoding),
                    time,
                );
            }
            (Frame::Chunk, Some(exchange)) => exchange.chunk(payload, time),
            (ending, Some(_)) => return self.end(key, ending, time),
        }
        let is_large = self
            .exchanges
            .get(&key)
            .is_some_and(|exchange| exchange.len() > BUFFERED_MAX / EXCHANGES_MAX);
        if is_large && self.exchanges.values().map(Exchange::len).sum::<usize>() > BUFFERED_MAX {
            return self.end(key, Frame::Lost, time);
        }
        self.send_claims(key)
    }

    fn end(&mut self, key: u64, ending: Frame, time: Time) -> Result<(), FeedClosed> {
        if let Some(exchange) = self.exchanges.get_mut(&key) {
            exchange.end(ending, time);
        }
        self.send_claims(key)?;
        self.exchanges.remove(&key);
        Ok(())
    }

    fn send_claims(&mut self, key: u64) -> Result<(), FeedClosed> {
        let Some(exchange) = self.exchanges.get_mut(&key) else {
            return Ok(());
        };
        let claims = std::mem::take(&mut exchange.claims);
        if claims.is_empty() {
            return Ok(());
        }
        for claim in &claims {
            self.unanswered.observe(claim);
        }
        self.feed_sender.send(ClaimBatch {
            claims,
            checkpoint: None,
        })
    }
}

/// The kinds of the events that a hook's bytes give, once it has disconnected.
#[cfg(test)]
pub fn kinds_of_events(frames: Vec<u8>) -> Vec<crate::event::Kind> {
    let connection = HookConnection {
        stream: UnixStream::pair().unwrap().0,
        unread: frames,
        capture: Capture::Nothing,
        trust: Trust::Host,
    };
    let waker = crate::waker::Waker::new().unwrap();
    let mut feed = listen(connection, Clock::new(), waker.handle);
    let mut kinds = Vec::new();
    while !feed.has_ended {
        let claims = feed.try_recv().unwrap_or_default().claims;
        kinds.extend(claims.iter().map(|claim| claim.event.kind));
        std::thread::sleep(Duration::from_millis(1));
    }
    kinds
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Kind::{Gap, InferenceEnd, InferenceStart};

    #[test]
    fn reusing_the_key_of_an_open_exchange_leaves_a_gap() {
        let frame = |kind: Frame, payload: &str| {
            let header = FrameHeader {
                kind,
                key: 1,
                time: 0,
                len: payload.len() as u32,
            };
            [header.to_bytes(), payload.into()].concat()
        };
        let request = frame(Frame::Request, r#"{"api":"chat"}"#);
        let frames = [request.clone(), request, frame(Frame::Cancelled, "")];
        assert_eq!(
            kinds_of_events(frames.concat()),
            [
                InferenceStart,
                Gap,
                InferenceEnd,
                InferenceStart,
                InferenceEnd
            ]
        );
    }
}
