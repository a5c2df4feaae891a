//! Tracks TCP connections. The kernel reports an attempt in pieces (the SYN, the system call's
//! return and the answer), which are merged into one `net.connect` with its real outcome.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use sandtrail_common::kernel::Traffic;

use super::translate::error_name;
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, GapReason, Kind, ProcessId, Source, Time};

/// How long an attempt waits for its outcome before it is recorded as still in progress.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long an attempt that ended with no error waits for its system call to name one.
const ERRNO_TIMEOUT: Duration = Duration::from_millis(5);
/// Twice what the probes can track. More than this means that closes were lost.
pub const TRACKED_MAX: usize = 32 * 1024;

struct PendingConnect {
    event: Event,
    deadline: Time,
    is_closed: bool,
}

#[derive(Clone, Copy)]
struct ConnectAttempt {
    process: Option<ProcessId>,
    peer: SocketAddr,
    syscall_returned: bool,
}

/// All tables are keyed by the socket's inode.
pub struct TcpConnections {
    pending: HashMap<u64, PendingConnect>,
    /// Each connection's opening event, from which its `net.close` is built.
    open: HashMap<u64, Event>,
    /// The latest attempt on each socket.
    attempts: BoundedCache<u64, ConnectAttempt>,
}

impl TcpConnections {
    pub fn new() -> TcpConnections {
        TcpConnections {
            pending: HashMap::default(),
            open: HashMap::default(),
            attempts: BoundedCache::new(8192),
        }
    }

    pub fn on_syn_sent(
        &mut self,
        socket: u64,
        peer: SocketAddr,
        event: Event,
        out: &mut Vec<Event>,
    ) {
        self.attempts.insert(
            socket,
            ConnectAttempt {
                process: process_of(&event),
                peer,
                syscall_returned: false,
            },
        );
        let event = Event {
            error: error_name(libc::EINPROGRESS),
            ..event
        };
        if self.pending.len() >= TRACKED_MAX {
            out.push(table_full_gap(&event));
            out.push(event);
            return;
        }
        let earlier = self.pending.insert(
            socket,
            PendingConnect {
                deadline: event.time + TIMEOUT,
                event,
                is_closed: false,
            },
        );
        if let Some(earlier) = earlier {
            out.push(earlier.event);
        }
    }

    /// Returns the `net.connect`, unless it has been reported as still in progress.
    pub fn on_established(
        &mut self,
        socket: u64,
        local_port: u16,
        out: &mut Vec<Event>,
    ) -> Option<Event> {
        let PendingConnect { event, .. } = self.pending.remove(&socket)?;
        let event = Event {
            error: None,
            ..event
        }
        .with(|detail| {
            if let Some(net) = &mut detail.net {
                net.local_port = Some(local_port);
            }
        });
        self.track_open(socket, &event, out);
        Some(event)
    }

    /// Reports a connection as open, and remembers it until it closes.
    pub fn report_open(&mut self, socket: u64, event: Event, out: &mut Vec<Event>) {
        self.track_open(socket, &event, out);
        out.push(event);
    }

    fn track_open(&mut self, socket: u64, event: &Event, out: &mut Vec<Event>) {
        if self.open.len() < TRACKED_MAX {
            self.open.insert(socket, event.clone());
        } else {
            out.push(table_full_gap(event));
        }
    }

    /// Handles a system call that may have started an attempt. Returns whether the TCP probe
    /// reports that attempt. If not, it failed before any SYN, or another process made it on this
    /// one's behalf.
    pub fn on_connect_return(
        &mut self,
        socket: u64,
        requested: Option<SocketAddr>,
        errno: i32,
        call: &Event,
        out: &mut Vec<Event>,
    ) -> bool {
        // Programs call connect again to learn how the first call went.
        if matches!(errno, libc::EALREADY | libc::EISCONN) {
            return true;
        }
        let Some(&attempt) = self.attempts.get(&socket) else {
            return false;
        };
        if attempt.process != process_of(call)
            || (attempt.syscall_returned && requested != Some(attempt.peer))
        {
            return false;
        }
        self.attempts.insert(
            socket,
            ConnectAttempt {
                syscall_returned: true,
                ..attempt
            },
        );
        if !matches!(errno, 0 | libc::EINPROGRESS | libc::EINTR)
            && let Some(PendingConnect { event, .. }) = self.pending.remove(&socket)
        {
            out.push(Event {
                error: error_name(errno),
                ..event
            });
        }
        true
    }

    /// Returns the `net.close`, if the connection had been established.
    pub fn close(
        &mut self,
        socket: u64,
        errno: i32,
        traffic: Traffic,
        time: Time,
    ) -> Option<Event> {
        if let Some(pending) = self.pending.get_mut(&socket) {
            pending.event.error = error_name(if errno == 0 { libc::ECANCELED } else { errno });
            pending.deadline = time + ERRNO_TIMEOUT;
            pending.is_closed = true;
            return None;
        }
        let close = Event {
            kind: Kind::NetClose,
            time,
            error: error_name(errno),
            ..self.open.remove(&socket)?
        };
        Some(close.with(|detail| {
            if let Some(net) = &mut detail.net {
                net.bytes_sent = Some(traffic.sent);
                net.bytes_received = Some(traffic.received);
            }
        }))
    }

    pub fn expire(&mut self, now: Time, out: &mut Vec<Event>) {
        let overdue: Vec<_> = self
            .pending
            .extract_if(|_, pending| pending.deadline <= now)
            .collect();
        for (
            socket,
            PendingConnect {
                event, is_closed, ..
            },
        ) in overdue
        {
            // One that is still in progress will have its outcome on its `net.close`.
            if is_closed {
                out.push(event)
            } else {
                self.report_open(socket, event, out)
            }
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }
}

fn process_of(event: &Event) -> Option<ProcessId> {
    event.process.as_ref().map(|process| process.id)
}

/// The gap for a connection that is reported but not tracked, so that its close will be missing.
fn table_full_gap(connection: &Event) -> Event {
    let gap = Event::gap(
        connection.time,
        Source::Kernel,
        GapReason::TableFull,
        Some(1),
    );
    Event {
        process: connection.process.clone(),
        ..gap.with_problem("too many TCP connections to track how this one ends".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds one connection more than a table holds, and expects a gap for that one only.
    fn assert_overflow_leaves_a_gap(add: fn(&mut TcpConnections, u64, Event, &mut Vec<Event>)) {
        let mut connections = TcpConnections::new();
        let event = Event::new(Time(0), Kind::NetConnect, Source::Kernel);
        let mut out = Vec::new();
        for socket in 0..TRACKED_MAX as u64 {
            add(&mut connections, socket, event.clone(), &mut out);
        }
        assert!(out.iter().all(|event| event.kind != Kind::Gap));
        out.clear();
        add(&mut connections, u64::MAX, event, &mut out);
        let kinds: Vec<_> = out.iter().map(|event| event.kind).collect();
        assert_eq!(kinds, [Kind::Gap, Kind::NetConnect]);
    }

    #[test]
    fn too_many_open_connections_leave_a_gap() {
        assert_overflow_leaves_a_gap(TcpConnections::report_open);
    }

    #[test]
    fn too_many_pending_connects_leave_a_gap() {
        assert_overflow_leaves_a_gap(|connections, socket, event, out| {
            connections.on_syn_sent(socket, ([127, 0, 0, 1], 80).into(), event, out);
        });
    }
}
