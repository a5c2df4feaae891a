//! The bounded queue between a proxy and the thread that talks to the collector.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::Request;
use super::wire::{Api, Header, Kind, Opening, PAYLOAD_MAX};
use crate::ingest::{Capture, DAEMON_SOCKET, Message, PROTOCOL, SOCKET_VARIABLE};

const QUEUED_MAX: usize = 96 << 20;
/// What a frame takes beside its payload.
const FRAME_COST: usize = 128;
/// A frame waits this long, so that passing it on does not compete with the bytes that it tells of.
const DELAY: Duration = Duration::from_millis(2);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub type Payload = Box<dyn AsRef<[u8]> + Send>;
type Connect = Box<dyn FnMut() -> Option<UnixStream> + Send>;

#[derive(Clone)]
pub struct Handle {
    frames: Sender<(Header, Payload)>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    queued: AtomicUsize,
    opened: AtomicU64,
    dropped: AtomicU64,
    /// Those of the dropped that no collector has heard of.
    untold: AtomicU64,
}

pub struct Open {
    handle: Handle,
    key: u64,
    /// What dropping this will say.
    ending: Kind,
}

pub fn usual_socket() -> PathBuf {
    std::env::var_os(SOCKET_VARIABLE)
        .unwrap_or(DAEMON_SOCKET.into())
        .into()
}

fn now() -> u64 {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Handle {
    pub fn to_path(socket: PathBuf) -> Handle {
        Handle::start(
            Box::new(move || UnixStream::connect(&socket).ok()),
            Capture::Nothing,
        )
    }

    pub fn start(connect: Connect, capture: Capture) -> Handle {
        let ((frames, queue), counts) = (mpsc::channel(), Arc::<Counts>::default());
        let courier = Courier {
            connect,
            capture,
            counts: counts.clone(),
            line: None,
            tried: None,
            open: HashSet::new(),
        };
        // With no thread, every frame is refused, and so counted.
        let _ = thread::Builder::new()
            .name("sandtrail-hook".into())
            .spawn(move || courier.carry(&queue));
        Handle { frames, counts }
    }

    pub fn open(&self, request: Request) -> Option<Open> {
        let (api, model) = Api::at(request.path)?;
        let [model, host, encoding, sandbox] =
            [model, request.host, request.encoding, request.sandbox]
                .map(|it| it.map(str::to_owned));
        let opening = serde_json::to_vec(&Opening {
            api,
            model,
            host,
            encoding,
            sandbox,
            traceparent: request.traceparent.map(str::to_owned),
            connection: request.connection,
        })
        .ok()?;
        let key = self.counts.opened.fetch_add(1, Relaxed);
        if !(self.has_room(opening.len()) && self.send(Kind::Request, key, Box::new(opening))) {
            self.counts.drop_untold(1);
            return None;
        }
        Some(Open {
            handle: self.clone(),
            key,
            ending: Kind::Cancelled,
        })
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }

    pub fn flush(&self, patience: Duration) {
        let began = Instant::now();
        while self.counts.queued.load(Relaxed) > 0 && began.elapsed() < patience {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn has_room(&self, len: usize) -> bool {
        len <= PAYLOAD_MAX && self.counts.queued.load(Relaxed) + len < QUEUED_MAX
    }

    fn send(&self, kind: Kind, key: u64, payload: Payload) -> bool {
        let len = (*payload).as_ref().len();
        self.counts.queued.fetch_add(len + FRAME_COST, Relaxed);
        self.frames
            .send((
                Header {
                    kind,
                    key,
                    time: now(),
                    len: len as u32,
                },
                payload,
            ))
            .is_ok()
    }
}

impl Open {
    /// Returns whether there was room.
    pub fn note(&self, kind: Kind, payload: Payload) -> bool {
        self.handle.has_room((*payload).as_ref().len()) && self.handle.send(kind, self.key, payload)
    }

    pub fn close(mut self, ending: Kind) {
        self.ending = ending;
    }
}

/// There is always room for an end, since there was for its start.
impl Drop for Open {
    fn drop(&mut self) {
        self.handle.send(self.ending, self.key, Box::new([]));
    }
}

impl Counts {
    fn drop_untold(&self, count: u64) {
        self.dropped.fetch_add(count, Relaxed);
        self.untold.fetch_add(count, Relaxed);
    }
}

struct Courier {
    connect: Connect,
    capture: Capture,
    counts: Arc<Counts>,
    line: Option<BufWriter<UnixStream>>,
    tried: Option<Instant>,
    /// The exchanges whose starts have gone down this line.
    open: HashSet<u64>,
}

impl Courier {
    fn carry(mut self, queue: &Receiver<(Header, Payload)>) {
        loop {
            let has_news = self.counts.untold.load(Relaxed) > 0;
            let first = match queue.recv_timeout(if has_news {
                RETRY_PAUSE
            } else {
                Duration::from_secs(3600)
            }) {
                Ok(frame) => Some(frame),
                Err(RecvTimeoutError::Timeout) if has_news => None,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let age = first.as_ref().map_or(DELAY, |(header, _)| {
                Duration::from_nanos(now().saturating_sub(header.time))
            });
            thread::sleep(DELAY.saturating_sub(age));
            let frames: Vec<_> = first
                .into_iter()
                .chain(queue.try_iter().take(1024))
                .collect();
            // A line is found to be dead only by writing to it, and what starts in this batch can go down a new one.
            let is_sent = (0..2).any(|_| self.deliver(&frames).is_ok());
            if !is_sent {
                self.counts.drop_untold(
                    frames
                        .iter()
                        .filter(|(header, _)| header.kind == Kind::Request)
                        .count() as u64,
                );
            }
            self.counts.queued.fetch_sub(
                frames
                    .iter()
                    .map(|(header, _)| header.len as usize + FRAME_COST)
                    .sum(),
                Relaxed,
            );
        }
    }

    fn deliver(&mut self, frames: &[(Header, Payload)]) -> io::Result<()> {
        let mut line = self.line.take().map_or_else(|| self.reconnect(), Ok)?;
        let (under_way, untold) = (self.open.len() as u64, self.counts.untold.load(Relaxed));
        if let Err(error) = self.write(&mut line, frames, untold) {
            self.open.clear();
            self.counts.drop_untold(under_way);
            return Err(error);
        }
        self.counts.untold.fetch_sub(untold, Relaxed);
        self.line = Some(line);
        Ok(())
    }

    fn write(
        &mut self,
        line: &mut BufWriter<UnixStream>,
        frames: &[(Header, Payload)],
        untold: u64,
    ) -> io::Result<()> {
        if untold > 0 {
            line.write_all(
                &Header {
                    kind: Kind::Dropped,
                    key: untold,
                    time: now(),
                    len: 0,
                }
                .to_bytes(),
            )?;
        }
        for (header, payload) in frames {
            let is_known = match header.kind {
                Kind::Request => self.open.insert(header.key),
                Kind::RequestBody | Kind::Response | Kind::Chunk => self.open.contains(&header.key),
                _ => self.open.remove(&header.key),
            };
            if is_known {
                self.counts
                    .dropped
                    .fetch_add(u64::from(header.kind == Kind::Lost), Relaxed);
                line.write_all(&header.to_bytes())?;
                line.write_all((**payload).as_ref())?;
            }
        }
        line.flush()
    }

    fn reconnect(&mut self) -> io::Result<BufWriter<UnixStream>> {
        let is_due = self
            .tried
            .is_none_or(|tried| tried.elapsed() >= RETRY_PAUSE);
        self.tried = if is_due {
            Some(Instant::now())
        } else {
            self.tried
        };
        let mut line = BufWriter::new(
            is_due
                .then(&mut self.connect)
                .flatten()
                .ok_or(io::ErrorKind::NotConnected)?,
        );
        serde_json::to_writer(
            &mut line,
            &Message::Inference {
                protocol: PROTOCOL,
                capture: self.capture,
            },
        )?;
        line.write_all(b"\n").map(|()| line)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Hook;
    use super::*;

    #[test]
    fn a_collector_that_does_not_read_costs_exchanges_and_no_time() {
        let (line, _collector) = UnixStream::pair().unwrap();
        let (mut line, body) = (Some(line), Arc::<[u8]>::from(vec![0; 8 << 20]));
        let hook = Hook::through(move || line.take(), Capture::Nothing);
        for _ in 0..100 {
            hook.request(Request::new("/v1/messages"))
                .request_body(&body);
        }
        assert!(
            (QUEUED_MAX / 2..QUEUED_MAX + (1 << 20))
                .contains(&hook.queue.counts.queued.load(Relaxed))
        );
    }

    #[test]
    fn with_no_collector_each_exchange_is_counted() {
        let hook = Hook::through(|| None, Capture::Nothing);
        ["/v1/messages", "/v1/models", "/api/chat?key=x"]
            .into_iter()
            .for_each(|path| hook.request(Request::new(path)).end());
        hook.flush(Duration::from_secs(30));
        assert_eq!(hook.dropped(), 2);
    }
}
