//! TCP connections, followed through the kernel's own state changes. These give the address really
//! dialled and the real outcome, however the connection was asked for: blocking or not, by Fast
//! Open, or through io_uring.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use sandtrail_common::kernel::{
    Loss, Member as M, PartHeader, RecordHeader, RecordKind, SocketInfo, Tag, Traffic,
};

use crate::memory::read_member;
use crate::ring::{self, part_header};
use crate::socket::{describe, inode_of};
use crate::{scope, stream, task};

pub const IPPROTO_TCP: u16 = 6;
pub const ESTABLISHED: u32 = 1;
const SYN_SENT: u32 = 2;
const CLOSE: u32 = 7;
const LAST_ACK: u32 = 9;
/// The socket's flag for having received a FIN.
const SOCK_DONE: u64 = 1 << 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct TrackedSocket {
    /// Kept here because a closed socket loses its inode before the connection ends.
    inode: u64,
    sandbox: u32,
    /// Detects a stale entry whose address has been reused by another socket.
    peer_port: u32,
}

/// Keyed by the socket's address. State changes happen in interrupts, where the current task does
/// not show which sandbox owns the socket.
#[map]
static CONNECTIONS: HashMap<u64, TrackedSocket> = HashMap::with_max_entries(16 * 1024, 0);

/// Built on the stack, because an interrupt may arrive while this CPU's buffer is in use.
#[repr(C, packed(4))]
struct TcpRecord {
    header: RecordHeader,
    socket_part: PartHeader,
    socket: SocketInfo,
    traffic_part: PartHeader,
    traffic: Traffic,
}

#[raw_tracepoint]
pub fn inet_sock_set_state(context: RawTracePointContext) -> u32 {
    on_state(
        context.arg(0),
        context.arg::<u64>(1) as u32,
        context.arg::<u64>(2) as u32,
    );
    0
}

#[inline(always)]
fn on_state(sock: u64, from: u32, to: u32) {
    if from == CLOSE && to == SYN_SENT {
        let Some(sandbox) = scope::of_current() else {
            return;
        };
        if track(sandbox, sock) {
            stream::follow(sandbox, sock);
            report_tcp(sandbox, RecordKind::TcpOpening as u32, sock, inode_of(sock));
        }
    } else if to == ESTABLISHED {
        let Some(tracked) = tracked(sock) else {
            return;
        };
        report_tcp(
            tracked.sandbox,
            RecordKind::TcpEstablished as u32,
            sock,
            tracked.inode,
        );
    } else if to == CLOSE || to == LAST_ACK {
        stream::forget(sock);
        finish(sock);
    }
}

#[inline(always)]
fn peer_port(sock: u64) -> u32 {
    read_member::<u16>(sock, M::SockPeerPort).into()
}

#[inline(always)]
fn tracked(sock: u64) -> Option<TrackedSocket> {
    // SAFETY: the value is copied out at once.
    let tracked = unsafe { CONNECTIONS.get(sock).copied() }?;
    (tracked.peer_port == peer_port(sock)).then_some(tracked)
}

#[inline(always)]
fn track(sandbox: u32, sock: u64) -> bool {
    if read_member::<u16>(sock, M::SockProtocol) != IPPROTO_TCP {
        return false;
    }
    let tracked = TrackedSocket {
        inode: inode_of(sock),
        sandbox,
        peer_port: peer_port(sock),
    };
    if CONNECTIONS.insert(sock, tracked, 0).is_err() {
        ring::count_loss(sandbox, Loss::TableFull);
    }
    true
}

#[inline(always)]
fn finish(sock: u64) {
    if let Some(tracked) = tracked(sock)
        && CONNECTIONS.remove(sock).is_ok()
    {
        report_tcp(
            tracked.sandbox,
            RecordKind::TcpClosed as u32,
            sock,
            tracked.inode,
        );
    }
}

#[inline(always)]
pub fn track_accepted(sandbox: u32, sock: u64) {
    // The peer may have reset the connection while it waited to be accepted.
    if track(sandbox, sock) && u32::from(read_member::<u8>(sock, M::SockState)) == CLOSE {
        finish(sock);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_tcp(sandbox: u32, kind: u32, sock: u64, inode: u64) -> u32 {
    let mut header = if kind == RecordKind::TcpOpening as u32 {
        task::header(sandbox, RecordKind::TcpOpening)
    } else {
        RecordHeader {
            kind: kind as u8,
            ..task::header_without_task(sandbox, RecordKind::TcpClosed)
        }
    };
    header.errno = read_member::<u32>(sock, M::SockError) as u16;
    let mut socket = SocketInfo::default();
    describe(sock, &mut socket);
    socket.inode = inode;
    // The kernel counts a received FIN as a byte.
    let fin = u64::from(read_member::<u64>(sock, M::SockFlags) & SOCK_DONE != 0);
    let traffic = Traffic {
        sent: read_member::<u64>(sock, M::TcpSent).saturating_sub(read_member(sock, M::TcpResent)),
        received: read_member::<u64>(sock, M::TcpReceived).saturating_sub(fin),
    };
    let socket_part = part_header::<SocketInfo>(Tag::Socket);
    let traffic_part = part_header::<Traffic>(Tag::Traffic);
    ring::send(
        &header,
        &TcpRecord {
            header,
            socket_part,
            socket,
            traffic_part,
            traffic,
        },
    );
    0
}
