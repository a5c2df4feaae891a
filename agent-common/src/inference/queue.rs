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
use super::wire::{Api, FrameHeader, FrameKind, PAYLOAD_MAX, RequestMetadata};
use crate::ingest::{
    Capture, DAEMON_SOCKET, IngestMessage, PROTOCOL, SOCKET_VARIABLE, begin_message,
};

const QUEUED_MAX: usize = 96 << 20;
/// The memory that a queued frame uses besides its payload.
const FRAME_OVERHEAD: usize = 128;
/// A frame waits this long, so that sending it does not compete with the proxy's own traffic.
const DELAY: Duration = Duration::from_millis(2);
const BATCH_FRAMES: usize = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub type Payload = Box<dyn AsRef<[u8]> + Send>;
type Connector = Box<dyn FnMut() -> Option<UnixStream> + Send>;

#[derive(Clone)]
pub struct QueueHandle {
    frames: Sender<(FrameHeader, Payload)>,
    counts: Arc<QueueCounters>,
}

#[derive(Default)]
struct QueueCounters {
    queued: AtomicUsize,
    opened: AtomicU64,
    dropped: AtomicU64,
    /// Dropped exchanges that have not been reported to a collector yet.
    unreported: AtomicU64,
}

pub struct OpenExchange {
    handle: QueueHandle,
    key: u64,
    /// The frame that is sent when this is dropped.
    ending: FrameKind,
}

pub fn default_socket() -> PathBuf {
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

impl QueueHandle {
    pub fn to_path(socket: PathBuf) -> QueueHandle {
        QueueHandle::start(
            Box::new(move || UnixStream::connect(&socket).ok()),
            Capture::Nothing,
        )
    }

    pub fn start(connect: Connector, capture: Capture) -> QueueHandle {
        let (frames, queue) = mpsc::channel();
        let counts = Arc::<QueueCounters>::default();
        let forwarder = Forwarder {
            connect,
            capture,
            counts: counts.clone(),
            stream: None,
            last_attempt: None,
            open: HashSet::new(),
        };
        // If the thread cannot start, every send fails and is counted as dropped.
        let _ = thread::Builder::new()
            .name("sandtrail-hook".into())
            .spawn(move || forwarder.run(&queue));
        QueueHandle { frames, counts }
    }

    pub fn open(&self, request: Request) -> Option<OpenExchange> {
        let (api, model) = Api::from_path(request.path)?;
        let [model, host, encoding, sandbox] =
            [model, request.host, request.encoding, request.sandbox]
                .map(|it| it.map(str::to_owned));
        let opening = serde_json::to_vec(&RequestMetadata {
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
        if !(self.has_room(opening.len()) && self.send(FrameKind::Request, key, Box::new(opening)))
        {
            self.counts.count_dropped(1);
            return None;
        }
        Some(OpenExchange {
            handle: self.clone(),
            key,
            ending: FrameKind::Cancelled,
        })
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }

    pub fn flush(&self, timeout: Duration) {
        let started = Instant::now();
        while self.counts.queued.load(Relaxed) > 0 && started.elapsed() < timeout {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn has_room(&self, len: usize) -> bool {
        len <= PAYLOAD_MAX && self.counts.queued.load(Relaxed) + len < QUEUED_MAX
    }

    fn send(&self, kind: FrameKind, key: u64, payload: Payload) -> bool {
        let len = (*payload).as_ref().len();
        self.counts.queued.fetch_add(len + FRAME_OVERHEAD, Relaxed);
        self.frames
            .send((
                FrameHeader {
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

impl OpenExchange {
    /// Returns whether there was room.
    pub fn send_frame(&self, kind: FrameKind, payload: Payload) -> bool {
        self.handle.has_room((*payload).as_ref().len()) && self.handle.send(kind, self.key, payload)
    }

    pub fn close(mut self, ending: FrameKind) {
        self.ending = ending;
    }
}

/// The final frame ignores the queue's bound: there is only one for each accepted request.
impl Drop for OpenExchange {
    fn drop(&mut self) {
        self.handle.send(self.ending, self.key, Box::new([]));
    }
}

impl QueueCounters {
    fn count_dropped(&self, count: u64) {
        self.dropped.fetch_add(count, Relaxed);
        self.unreported.fetch_add(count, Relaxed);
    }
}

struct Forwarder {
    connect: Connector,
    capture: Capture,
    counts: Arc<QueueCounters>,
    stream: Option<BufWriter<UnixStream>>,
    last_attempt: Option<Instant>,
    /// The exchanges whose request frame was sent on the current connection.
    open: HashSet<u64>,
}

impl Forwarder {
    fn run(mut self, queue: &Receiver<(FrameHeader, Payload)>) {
        loop {
            let has_unreported = self.counts.unreported.load(Relaxed) > 0;
            let timeout = if has_unreported {
                RETRY_PAUSE
            } else {
                Duration::from_secs(3600)
            };
            let first = match queue.recv_timeout(timeout) {
                Ok(frame) => Some(frame),
                Err(RecvTimeoutError::Timeout) if has_unreported => None,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let age = first.as_ref().map_or(DELAY, |(header, _)| {
                Duration::from_nanos(now().saturating_sub(header.time))
            });
            thread::sleep(DELAY.saturating_sub(age));
            let frames: Vec<_> = first
                .into_iter()
                .chain(queue.try_iter().take(BATCH_FRAMES))
                .collect();
            self.send_batch(&frames);
        }
    }

    fn send_batch(&mut self, frames: &[(FrameHeader, Payload)]) {
        // Only a write shows that a connection is dead, so a batch that fails is tried once more on
        // a new one.
        let sent = self.deliver(frames).or_else(|_| self.deliver(frames));
        if sent.is_err() {
            let requests = frames
                .iter()
                .filter(|(header, _)| header.kind == FrameKind::Request);
            self.counts.count_dropped(requests.count() as u64);
        }
        let bytes = frames
            .iter()
            .map(|(header, _)| header.len as usize + FRAME_OVERHEAD)
            .sum();
        self.counts.queued.fetch_sub(bytes, Relaxed);
    }

    fn deliver(&mut self, frames: &[(FrameHeader, Payload)]) -> io::Result<()> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.reconnect()?,
        };
        let in_flight = self.open.len() as u64;
        let unreported = self.counts.unreported.load(Relaxed);
        if let Err(error) = self.write(&mut stream, frames, unreported) {
            self.open.clear();
            self.counts.count_dropped(in_flight);
            return Err(error);
        }
        self.counts.unreported.fetch_sub(unreported, Relaxed);
        self.stream = Some(stream);
        Ok(())
    }

    fn write(
        &mut self,
        stream: &mut BufWriter<UnixStream>,
        frames: &[(FrameHeader, Payload)],
        unreported: u64,
    ) -> io::Result<()> {
        if unreported > 0 {
            stream.write_all(
                &FrameHeader {
                    kind: FrameKind::Dropped,
                    key: unreported,
                    time: now(),
                    len: 0,
                }
                .to_bytes(),
            )?;
        }
        for (header, payload) in frames {
            let is_idle = self.open.is_empty();
            let is_known = match header.kind {
                FrameKind::Request => self.open.insert(header.key),
                FrameKind::RequestBody | FrameKind::Response | FrameKind::Chunk => {
                    self.open.contains(&header.key)
                }
                _ => self.open.remove(&header.key),
            };
            if is_known {
                if header.kind == FrameKind::Lost {
                    self.counts.dropped.fetch_add(1, Relaxed);
                }
                let mut bytes = &header.to_bytes()[..];
                // While an exchange is open, the collector notices a loss by itself.
                if is_idle && stream.buffer().is_empty() {
                    begin_message(stream.get_ref(), bytes[0])?;
                    bytes = &bytes[1..];
                }
                stream.write_all(bytes)?;
                stream.write_all((**payload).as_ref())?;
            }
        }
        stream.flush()
    }

    fn reconnect(&mut self) -> io::Result<BufWriter<UnixStream>> {
        if self
            .last_attempt
            .is_some_and(|last| last.elapsed() < RETRY_PAUSE)
        {
            return Err(io::ErrorKind::NotConnected.into());
        }
        self.last_attempt = Some(Instant::now());
        let mut stream = BufWriter::new((self.connect)().ok_or(io::ErrorKind::NotConnected)?);
        serde_json::to_writer(
            &mut stream,
            &IngestMessage::Inference {
                protocol: PROTOCOL,
                capture: self.capture,
            },
        )?;
        stream.write_all(b"\n")?;
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Hook;
    use super::*;

    #[test]
    fn a_stalled_collector_neither_blocks_nor_grows_the_queue() {
        let (stream, _collector) = UnixStream::pair().unwrap();
        let mut stream = Some(stream);
        let body = Arc::<[u8]>::from(vec![0; 8 << 20]);
        let hook = Hook::with_connector(move || stream.take(), Capture::Nothing);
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
        let hook = Hook::with_connector(|| None, Capture::Nothing);
        for path in ["/v1/messages", "/v1/models", "/api/chat?key=x"] {
            hook.request(Request::new(path)).end();
        }
        hook.flush(Duration::from_secs(30));
        assert_eq!(hook.dropped(), 2);
    }
}
