//! Sends reports to the collector, without letting a slow collector stall the MCP session.

use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandtrail_common::ingest::{IngestMessage, PROTOCOL, begin_message};

use crate::clock;
use crate::source::socket;

/// How long one message may wait for a collector that has kept up until now.
const SEND_TIMEOUT: Duration = Duration::from_millis(50);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const BACKLOG_MAX: usize = 4 << 20;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);

/// Reconnects to the collector, which may be a daemon that has restarted.
pub type CollectorFinder = Box<dyn Fn() -> Option<UnixStream> + Send>;

/// What a sender says of itself each time it connects.
#[derive(Default)]
pub struct SenderIdentity {
    /// The id of the sandbox that a sender on the host reports for.
    pub sandbox: Option<String>,
    pub bridge_port: Option<u16>,
}

pub struct TapReporter {
    identity: SenderIdentity,
    find: Option<CollectorFinder>,
    last_attempt: Option<Instant>,
    /// `None` while recording is failing.
    stream: Option<UnixStream>,
    backlog: Vec<u8>,
    /// The socket has the start of a message, whose rest is in the backlog.
    is_in_message: bool,
    dropped: u64,
}

impl TapReporter {
    pub fn new(
        stream: Option<UnixStream>,
        find: Option<CollectorFinder>,
        identity: SenderIdentity,
    ) -> TapReporter {
        let mut reporter = TapReporter {
            identity,
            find,
            last_attempt: None,
            stream: None,
            backlog: Vec::new(),
            is_in_message: false,
            dropped: 0,
        };
        reporter.connect(stream);
        reporter
    }

    pub fn send(&mut self, messages: Vec<IngestMessage>) {
        self.reconnect_if_gone();
        let timeout = if self.backlog.is_empty() {
            SEND_TIMEOUT
        } else {
            Duration::ZERO
        };
        for message in messages {
            // Ends get extra room: they are small, and later events would be attributed to a call
            // that was left open.
            let limit = if matches!(
                message,
                IngestMessage::CallEnd { .. } | IngestMessage::CallDenied { .. }
            ) {
                2 * BACKLOG_MAX
            } else {
                BACKLOG_MAX
            };
            if self.stream.is_some() && self.backlog.len() < limit {
                self.queue(&message)
            } else {
                self.dropped += 1
            }
        }
        self.flush(timeout);
    }

    fn connect(&mut self, stream: Option<UnixStream>) {
        self.stream = stream.filter(|stream| stream.set_nonblocking(true).is_ok());
        self.queue(&IngestMessage::Hello {
            protocol: PROTOCOL,
            sandbox: self.identity.sandbox.clone(),
            bridge_port: self.identity.bridge_port,
        });
        self.flush(SEND_TIMEOUT);
    }

    fn reconnect_if_gone(&mut self) {
        // Nothing is ever sent back, so the socket is readable only when it has been closed.
        let is_closed = |stream: &UnixStream| {
            poll(
                &mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)],
                PollTimeout::ZERO,
            ) == Ok(1)
        };
        if self.stream.as_ref().is_some_and(is_closed) {
            self.disconnect();
        }
        if self.stream.is_none()
            && self
                .last_attempt
                .is_none_or(|last_attempt| last_attempt.elapsed() >= RECONNECT_INTERVAL)
        {
            self.last_attempt = Some(Instant::now());
            self.connect(self.find.as_ref().and_then(|find| find()));
        }
    }

    fn disconnect(&mut self) {
        if self.last_attempt.is_none() {
            log::warn!(
                "the collector has gone, or does not record this sandbox; the session goes on"
            );
        }
        self.dropped += self.backlog.iter().filter(|byte| **byte == b'\n').count() as u64;
        self.stream = None;
        self.is_in_message = false;
        self.backlog = Vec::new();
    }

    pub fn finish(&mut self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        self.flush(EXIT_TIMEOUT);
        self.find = None;
        if let Some(stream) = self.stream.take()
            && let Err(error) = socket::close_and_wait(&stream, deadline)
            && error.kind() == ErrorKind::WouldBlock
        {
            log::warn!("the collector is stopped or behind, so the last calls may not be recorded");
        }
    }

    fn queue(&mut self, message: &IngestMessage) {
        if self.stream.is_some() && serde_json::to_writer(&mut self.backlog, message).is_ok() {
            self.backlog.push(b'\n');
        }
    }

    fn flush(&mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while let Some(mut stream) = self.stream.as_ref() {
            if self.backlog.is_empty() {
                match std::mem::take(&mut self.dropped) {
                    0 => return,
                    count => self.queue(&IngestMessage::Dropped {
                        time: clock::since_boot(),
                        count,
                    }),
                }
                continue;
            }
            match stream.write(&self.backlog) {
                Ok(written) => {
                    self.is_in_message = self.backlog.drain(..written).next_back() != Some(b'\n');
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    let left =
                        PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()));
                    let mut writable = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
                    if poll(&mut writable, left.unwrap_or(PollTimeout::ZERO)) != Ok(1) {
                        if !self.is_in_message && begin_message(stream, self.backlog[0]).is_ok() {
                            self.backlog.remove(0);
                            self.is_in_message = true;
                        }
                        return;
                    }
                }
                Err(_) => self.disconnect(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_tap_that_dies_with_a_backlog_leaves_half_a_message() {
        let (stream, mut collector) = UnixStream::pair().unwrap();
        let mut reporter = TapReporter::new(Some(stream), None, SenderIdentity::default());
        while reporter.backlog.is_empty() {
            reporter.send(vec![IngestMessage::Server { pid: 1 }]);
        }
        drop(reporter);
        let mut sent = Vec::new();
        collector.read_to_end(&mut sent).unwrap();
        assert_ne!(sent.last(), Some(&b'\n'));
    }
}
