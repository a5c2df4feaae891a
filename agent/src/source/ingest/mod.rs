//! Receives reports from taps. Nothing is ever written to a tap, and nothing that it sends is
//! trusted.

mod call_ids;
mod connection;
mod expected;

use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandtrail_common::ingest::{Capture, IngestMessage, LINE_MAX, PROTOCOL};

use self::call_ids::CallIdAllocator;
use self::connection::TapConnection;
use self::expected::ExpectedSenders;
use super::{Claim, ServerId, socket};
use crate::clock::Clock;
use crate::event::{Event, GapReason, ProcessId, Source, Time, Trust};
use crate::sandbox::{cgroups, process};

const CONNECTIONS_MAX: usize = 128;
/// The longest name of a tool or a server, and the longest id of a call.
const NAME_MAX: usize = 128;
/// How much is read from one tap before the kernel's ring gets its turn.
const READ_MAX: usize = 256 * 1024;
/// How many bytes a second one sandbox may send. Beyond that it is not read for a while, and
/// its taps count what they have to drop.
const RATE_MAX: f64 = 8e6;
/// How many bytes it may send at once.
const BURST_MAX: f64 = 16e6;
/// Each line counts as this many bytes more.
const LINE_COST: f64 = 1000.0;

pub enum IngestReport {
    /// This process is an MCP tap, and so a part of sandtrail.
    Tap(ServerId, ProcessId),
    Claim(Box<Claim>),
    /// A bridge on the host is about to start its server. The bridge's pid comes first.
    Server(ServerId, u32, u32),
    Inference(HookConnection),
}

/// An inference hook's connection after its greeting, to be read by another thread.
pub struct HookConnection {
    pub stream: UnixStream,
    /// Bytes after the greeting that were read from the stream, but not parsed.
    pub unread: Vec<u8>,
    pub capture: Capture,
    pub trust: Trust,
}

impl From<Event> for IngestReport {
    fn from(event: Event) -> IngestReport {
        IngestReport::Claim(Box::new(Claim::new(event)))
    }
}

/// Who may report, besides root.
#[derive(Default)]
pub struct AllowedSenders {
    pub uid: u32,
    /// Any process in here, whatever user it has become.
    pub cgroup: Option<PathBuf>,
    /// `run` and its proxy, which are outside the sandbox even where that has no cgroup.
    pub on_host: Vec<u32>,
}

pub struct Ingest {
    pub senders: AllowedSenders,
    pub expected: ExpectedSenders,
    listeners: Vec<UnixListener>,
    connections: Vec<TapConnection>,
    last_connection_number: u64,
    call_ids: CallIdAllocator,
    pub clock: Clock,
    started: Time,
    /// When all that the sandbox has sent would have arrived, had it kept to `RATE_MAX`.
    budget_spent_until: Time,
}

impl Ingest {
    pub fn new(clock: Clock, started: Time) -> Ingest {
        Ingest {
            senders: AllowedSenders::default(),
            expected: ExpectedSenders::default(),
            listeners: Vec::new(),
            connections: Vec::new(),
            last_connection_number: 0,
            call_ids: CallIdAllocator::new(),
            clock,
            started,
            budget_spent_until: clock.now(),
        }
    }

    pub fn listen(&mut self, listener: UnixListener) -> std::io::Result<()> {
        listener.set_nonblocking(true)?;
        self.listeners.push(listener);
        Ok(())
    }

    pub fn add_connection(
        &mut self,
        stream: UnixStream,
        process: Option<ProcessId>,
        trust: Trust,
    ) -> Option<&mut TapConnection> {
        stream.set_nonblocking(true).ok()?;
        self.last_connection_number += 1;
        self.connections.push(TapConnection::new(
            self.last_connection_number,
            stream,
            process,
            trust,
        ));
        self.connections.last_mut()
    }

    /// Adds an authorised sender, if there is room for it. `bridge_port` is from its first message,
    /// if the caller has already read that.
    pub fn try_add_connection(
        &mut self,
        stream: UnixStream,
        pid: u32,
        trust: Trust,
        bridge_port: Option<u16>,
        out: &mut Vec<IngestReport>,
    ) {
        self.expected.mark_arrived(pid);
        if self.connections.len() >= CONNECTIONS_MAX {
            out.push(Event::gap(self.clock.now(), Source::Mcp, GapReason::TableFull, None).into());
        } else if let Some(connection) = self.add_connection(stream, process::id(pid), trust) {
            connection.bridge_port = bridge_port;
        }
    }

    /// Reserves the call id in an earlier collector's event, so that ids stay unique.
    pub fn reserve_call_id(&mut self, event: &Event) {
        if event.source == Source::Mcp
            && let Some(tool) = event.reported_call()
        {
            self.call_ids
                .reserve(tool.alias.as_ref().unwrap_or(&tool.call));
        }
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Whether the sandbox has sent too much, and is not being read for now.
    pub fn is_throttled(&self) -> bool {
        !self.connections.is_empty()
            && self
                .budget_spent_until
                .since(self.clock.now())
                .as_secs_f64()
                > BURST_MAX / RATE_MAX
    }

    /// Whether anything is waiting to be read.
    pub fn is_readable(&self) -> bool {
        let mut senders: Vec<_> = self
            .descriptors()
            .map(|sender| PollFd::new(sender, PollFlags::POLLIN))
            .collect();
        !senders.is_empty() && poll(&mut senders, PollTimeout::ZERO) != Ok(0)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let connections = if self.is_throttled() {
            &[]
        } else {
            &self.connections[..]
        };
        self.listeners.iter().map(AsFd::as_fd).chain(
            connections
                .iter()
                .map(|connection| connection.stream.as_fd()),
        )
    }

    /// Reads what has arrived, without waiting.
    pub fn read(&mut self, out: &mut Vec<IngestReport>) {
        let waiting = self.listeners.iter().flat_map(|listener| {
            listener
                .incoming()
                .map_while(Result::ok)
                .take(CONNECTIONS_MAX)
        });
        for stream in waiting.collect::<Vec<_>>() {
            self.accept(stream, out);
        }
        if self.is_throttled() {
            return;
        }
        let mut connections = std::mem::take(&mut self.connections);
        connections.retain_mut(|connection| {
            let is_open = self.read_from(connection, out);
            if !is_open && !connection.is_handed_over {
                connection.close(self.clock.now(), out);
            }
            is_open
        });
        self.connections = connections;
    }

    /// Ends the calls that are still open, and leaves a gap for senders that were never read.
    pub fn close(&mut self, out: &mut Vec<IngestReport>) {
        if let missing @ 1.. = self.expected.missing() {
            let gap = Event::gap(
                self.clock.now(),
                Source::Mcp,
                GapReason::TapDropped,
                Some(missing),
            );
            out.push(
                gap.with_problem("a tap or a hook connected, and was never read".into())
                    .into(),
            );
        }
        for mut connection in self.connections.drain(..) {
            connection.close(self.clock.now(), out);
        }
    }

    fn accept(&mut self, stream: UnixStream, out: &mut Vec<IngestReport>) {
        let Ok(peer) = socket::peer(&stream) else {
            return;
        };
        let pid = peer.pid;
        let is_inside = self
            .senders
            .cgroup
            .as_ref()
            .and_then(|cgroup| Some(cgroups::folder_of(pid).ok()?.starts_with(cgroup)));
        let is_inside = self.expected.has(pid).then_some(true).or(is_inside);
        if ![0, self.senders.uid].contains(&peer.uid) && is_inside != Some(true) {
            log::debug!("refused a report from process {pid}, which is not the sandbox's");
            return;
        }
        let is_on_host = is_inside == Some(false) || self.senders.on_host.contains(&pid);
        let trust = if is_on_host {
            Trust::Host
        } else {
            Trust::Sandbox
        };
        self.try_add_connection(stream, pid, trust, None, out);
    }

    /// Returns whether the connection is still open.
    fn read_from(&mut self, connection: &mut TapConnection, out: &mut Vec<IngestReport>) -> bool {
        let mut bytes = Vec::new();
        let is_open = match (&connection.stream)
            .take(READ_MAX as u64)
            .read_to_end(&mut bytes)
        {
            Ok(len) => len == READ_MAX,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        };
        self.spend_budget(&bytes);
        let mut bad_lines = 0;
        let mut used = 0;
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            used += piece.len();
            let room = (LINE_MAX + 1).saturating_sub(connection.line.len());
            connection.line.extend(&piece[..piece.len().min(room)]);
            if !piece.ends_with(b"\n") {
                continue;
            }
            let line = std::mem::take(&mut connection.line);
            match serde_json::from_slice(&line) {
                Ok(
                    IngestMessage::Hello { protocol, .. }
                    | IngestMessage::Inference { protocol, .. },
                ) if protocol != PROTOCOL => {
                    out.push(self.protocol_mismatch(protocol));
                    connection.line = line;
                    return false;
                }
                Ok(IngestMessage::Inference { capture, .. }) => {
                    out.push(self.hand_over(connection, &bytes[used..], capture));
                    connection.is_handed_over = true;
                    return false;
                }
                Ok(message) if line.len() <= LINE_MAX => {
                    // A sender can lie about the time, or live in a time namespace.
                    let to_time = |time: u64| {
                        self.clock
                            .to_wall_time(time)
                            .min(self.clock.now())
                            .max(self.started)
                    };
                    connection.handle(message, &mut self.call_ids, to_time, out);
                }
                _ => bad_lines += u64::from(!line.trim_ascii().is_empty()),
            }
        }
        if bad_lines > 0 {
            out.push(connection.gap(self.clock.now(), GapReason::BadLine, bad_lines));
        }
        is_open
    }

    fn hand_over(
        &self,
        connection: &TapConnection,
        unread: &[u8],
        capture: Capture,
    ) -> IngestReport {
        match connection.stream.try_clone() {
            Ok(stream) => IngestReport::Inference(HookConnection {
                stream,
                unread: unread.to_vec(),
                capture,
                trust: connection.trust,
            }),
            // The collector is out of descriptors.
            Err(error) => Event::gap(self.clock.now(), Source::Proxy, GapReason::TableFull, None)
                .with_problem(format!("a proxy's connection could not be kept: {error}"))
                .into(),
        }
    }

    fn spend_budget(&mut self, bytes: &[u8]) {
        let lines = bytes.iter().filter(|byte| **byte == b'\n').count();
        let cost = bytes.len() as f64 + lines as f64 * LINE_COST;
        let delay = Duration::from_secs_f64((cost / RATE_MAX).min(1.0));
        self.budget_spent_until = self.budget_spent_until.max(self.clock.now()) + delay;
    }

    fn protocol_mismatch(&self, protocol: u32) -> IngestReport {
        let reason = format!(
            "a tap speaks protocol {protocol}, and this collector {PROTOCOL}; \
             use one release of sandtrail for both"
        );
        log::warn!("{reason}");
        Event::health(self.clock.now(), "ingest", Some(reason)).into()
    }
}

/// The claims that result from a sender writing `bytes`.
#[cfg(any(fuzzing, test))]
pub fn parse_claims(bytes: &[u8]) -> Vec<Claim> {
    let (mut sender, stream) = UnixStream::pair().unwrap();
    let mut ingest = Ingest::new(Clock::new(), Time(0));
    let mut reports = Vec::new();
    let mut rest = bytes.chunks(64 * 1024);
    ingest.add_connection(stream, None, Trust::Sandbox);
    while ingest.connection_count() > 0 {
        let _ = match rest.next() {
            Some(chunk) => std::io::Write::write_all(&mut sender, chunk),
            None => sender.shutdown(std::net::Shutdown::Write),
        };
        ingest.read(&mut reports);
    }
    reports
        .into_iter()
        .filter_map(|report| {
            if let IngestReport::Claim(claim) = report {
                Some(*claim)
            } else {
                None
            }
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events_from(bytes: Vec<u8>) -> Vec<String> {
        let describe = |claim: &Claim| match claim.event.detail() {
            crate::event::Detail {
                tool: Some(tool), ..
            } => format!("{} {:?}", tool.call, tool.status),
            other => format!("{:?}", other.gap.as_ref().unwrap().reason),
        };
        parse_claims(&bytes).iter().map(describe).collect()
    }

    fn start(key: u64, id: &str) -> String {
        format!(
            r#"{{"type":"call_start","time":1,"key":{key},"id":"{id}","server":"s","name":"n"}}{}"#,
            "\r\n"
        )
    }

    #[test]
    fn a_bad_line_is_a_gap_and_the_rest_is_read() {
        let mut events = events_from(
            [&"x".repeat(3 * LINE_MAX), "\n\n", &start(1, "a")]
                .concat()
                .into(),
        );
        events.sort();
        assert_eq!(events, ["BadLine", "a None", "a Some(Lost)"]);
    }

    #[test]
    fn an_id_cannot_be_taken_twice() {
        let events = events_from(
            [start(1, "a"), start(2, "a"), start(3, "mcp-2")]
                .concat()
                .into(),
        );
        assert_eq!(events[..3], ["a None", "mcp-2 None", "mcp-3 None"]);
    }
}
