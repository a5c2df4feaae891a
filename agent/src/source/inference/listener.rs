//! The collector's end of a hook's line. It has a thread of its own, since a prompt can take long to parse.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use foldhash::HashMap;
use sandtrail_common::inference::wire::{HEADER_LEN, Header, Kind as Frame};
use sandtrail_common::ingest::Capture;

use super::exchange::Exchange;
use crate::bell::Rope;
use crate::clock::Clock;
use crate::event::{Event, GapReason, Source, Time, Trust};
use crate::source::feed::{Batch, Feed, Gone, Order, Outlet};
use crate::source::ingest::Handover;

const EXCHANGES_MAX: usize = 1024;
/// Of all the exchanges of one hook.
const BUFFERED_MAX: usize = 128 << 20;
/// How soon a quiet line is left when its sandbox has ended.
const READ_TIMEOUT: Duration = Duration::from_millis(100);

struct HookListener {
    outlet: Outlet,
    exchanges: HashMap<u64, Exchange>,
    clock: Clock,
    trust: Trust,
    capture: Capture,
}

pub fn listen(
    Handover {
        stream,
        unread,
        capture,
        trust,
    }: Handover,
    clock: Clock,
    rope: Rope,
) -> Feed {
    Feed::start(rope, move |outlet| {
        let mut listener = HookListener {
            outlet,
            exchanges: HashMap::default(),
            clock,
            trust,
            capture,
        };
        let _ = (
            stream.set_nonblocking(false),
            stream.set_read_timeout(Some(READ_TIMEOUT)),
        );
        listener.listen(BufReader::with_capacity(
            64 * 1024,
            Cursor::new(unread).chain(stream),
        ))?;
        let keys: Vec<u64> = listener.exchanges.keys().copied().collect();
        keys.into_iter()
            .try_for_each(|key| listener.end(key, Frame::Lost, clock.now()))
    })
}

type HookStream = BufReader<io::Chain<Cursor<Vec<u8>>, UnixStream>>;

impl HookListener {
    fn listen(&mut self, mut line: HookStream) -> Result<(), Gone> {
        // Exchanges that have had some of their request since the line was last empty.
        let mut pending_requests = Vec::new();
        while let Some(header) = self.read_exact(&mut line, HEADER_LEN) {
            let Some(header) = header.first_chunk().and_then(Header::parse) else {
                return self.outlet.tell(Event::gap(
                    self.clock.now(),
                    Source::Proxy,
                    GapReason::BadLine,
                    None,
                ));
            };
            let Some(payload) = self.read_exact(&mut line, header.len as usize) else {
                break;
            };
            self.handle_frame(header, &payload)?;
            pending_requests.extend(
                (header.kind == Frame::RequestBody && pending_requests.last() != Some(&header.key))
                    .then_some(header.key),
            );
            if line.buffer().is_empty() || pending_requests.len() >= EXCHANGES_MAX {
                for key in pending_requests.drain(..) {
                    self.exchanges
                        .entry(key)
                        .and_modify(|exchange| exchange.try_parse_request(false));
                    self.send_claims(key)?;
                }
            }
        }
        Ok(())
    }

    /// `None` at the end of the line, or when it is quiet and its sandbox has ended.
    fn read_exact(&self, line: &mut HookStream, len: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            match line.fill_buf() {
                Ok([]) => return None,
                Ok(buffer) => {
                    let taken = buffer.len().min(len - bytes.len());
                    bytes.extend(&buffer[..taken]);
                    line.consume(taken);
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return None;
                }
                Err(_) if matches!(self.outlet.wait(Duration::ZERO), Order::Finish) => return None,
                Err(_) => {}
            }
        }
        Some(bytes)
    }

    fn handle_frame(
        &mut self,
        Header {
            kind, key, time, ..
        }: Header,
        payload: &[u8],
    ) -> Result<(), Gone> {
        let time = self.clock.date(time).min(self.clock.now());
        let gap =
            |reason: GapReason, count: u64| Event::gap(time, Source::Proxy, reason, Some(count));
        let is_full = self.exchanges.len() >= EXCHANGES_MAX;
        match (kind, self.exchanges.get_mut(&key)) {
            (Frame::Dropped, _) => return self.outlet.tell(gap(GapReason::TapDropped, key)),
            (Frame::Request, _) if is_full => {
                return self.outlet.tell(gap(GapReason::TableFull, 1));
            }
            (Frame::Request, _) => match serde_json::from_slice(payload) {
                Ok(opening) => drop(
                    self.exchanges
                        .insert(key, Exchange::new(opening, time, self.trust, self.capture)),
                ),
                Err(_) => return self.outlet.tell(gap(GapReason::BadLine, 1)),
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

    fn end(&mut self, key: u64, ending: Frame, time: Time) -> Result<(), Gone> {
        self.exchanges
            .entry(key)
            .and_modify(|exchange| exchange.end(ending, time));
        self.send_claims(key)
            .map(|()| drop(self.exchanges.remove(&key)))
    }

    fn send_claims(&mut self, key: u64) -> Result<(), Gone> {
        let claims = self
            .exchanges
            .get_mut(&key)
            .map(|exchange| std::mem::take(&mut exchange.claims))
            .unwrap_or_default();
        if claims.is_empty() {
            Ok(())
        } else {
            self.outlet.send(Batch {
                claims,
                checkpoint: None,
            })
        }
    }
}
