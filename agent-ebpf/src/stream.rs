//! Passes on the first bytes of each TCP connection that a sandbox opens, so that the collector can
//! read where it asks to go.
//!
//! A connection is followed in *turns*. A turn is what the program sends without hearing from its
//! peer, and then the peer's reply. Only the start of each is passed on, and only for the few turns
//! that a handshake can take. After that the connection is forgotten, and its packets cost one
//! look-up that finds nothing.

use core::mem::size_of;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::SkBuffContext;
use sandtrail_common::kernel::{
    Loss, Member as M, PartHeader, REPLY_MAX, REQUEST_MAX, RecordHeader, RecordKind,
    StreamPosition, Tag,
};

use crate::memory::{opaque, read_member};
use crate::ring::{self, RECORDS, part_header};
use crate::socket::inode_of;
use crate::task;

/// Enough for a login of three rounds, the request, and a ClientHello in the tunnel.
const TURNS_MAX: u8 = 6;
/// A record's size must be a constant, so a payload takes one small record or several large ones.
const SMALL_PAYLOAD: usize = 256;
const LARGE_PAYLOAD: usize = 2048;
/// The longest method that is looked past, as in `PROPPATCH`.
const METHOD_MAX: usize = 9;
const TLS_HANDSHAKE: u8 = 0x16;

/// The members of a TCP header that place a packet's payload in its stream.
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: u32,
    pub is_syn: bool,
    /// The peer's port, in the byte order of the network.
    pub peer_port: u16,
    /// Where the payload starts in the packet, and its length.
    pub payload: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct FollowedStream {
    inode: u64,
    sandbox: u32,
    /// The sequence numbers of this turn's first byte, of the next byte that has not been sent
    /// yet, and of the reply's first byte.
    turn_start: u32,
    next_sent: u32,
    reply_start: u32,
    /// Detects a stale entry whose address has been reused by another socket.
    peer_port: u16,
    has_sent: u8,
    /// How many more turns are followed. The reply to the last one is not.
    turns_left: u8,
    /// It has asked for an absolute URL, so its turns are requests to a proxy, or their bodies.
    is_to_proxy: u32,
}

/// Keyed by the socket's address.
#[map]
static STREAMS: HashMap<u64, FollowedStream> = HashMap::with_max_entries(16 * 1024, 0);

#[repr(C)]
struct StreamRecord<const PAYLOAD: usize> {
    header: RecordHeader,
    /// An empty part that brings `position` to its alignment.
    padding_part: PartHeader,
    position_part: PartHeader,
    position: StreamPosition,
    payload_part: PartHeader,
    payload: [u8; PAYLOAD],
}

#[inline(always)]
pub fn follow(sandbox: u32, sock: u64) {
    let stream = FollowedStream {
        inode: inode_of(sock),
        sandbox,
        peer_port: read_member(sock, M::SockPeerPort),
        turns_left: TURNS_MAX,
        ..FollowedStream::default()
    };
    if STREAMS.insert(sock, stream, 0).is_err() {
        ring::count_loss(sandbox, Loss::TableFull);
    }
}

#[inline(always)]
pub fn forget(sock: u64) {
    let _ = STREAMS.remove(sock);
}

#[inline(always)]
fn followed(sock: u64, segment: &Segment) -> Option<&'static mut FollowedStream> {
    // SAFETY: the map's values are allocated in advance, and TCP sends under the socket's lock.
    let stream = unsafe { &mut *STREAMS.get_ptr_mut(sock)? };
    (stream.peer_port == segment.peer_port).then_some(stream)
}

#[inline(always)]
pub fn on_sent(context: &SkBuffContext, sock: u64, segment: &Segment) {
    let Some(stream) = followed(sock, segment) else {
        return;
    };
    // With Fast Open, the SYN carries data, and takes one sequence number itself.
    let sequence = segment.sequence.wrapping_add(segment.is_syn.into());
    let is_first = stream.has_sent == 0;
    let is_retransmitted = (sequence.wrapping_sub(stream.next_sent) as i32) < 0;
    if !is_first && is_retransmitted {
        return;
    }
    stream.has_sent = 1;
    stream.next_sent = sequence.wrapping_add(segment.len);

    if is_first || segment.acknowledged != stream.reply_start {
        let head = first_bytes(context, segment);
        if stream.turns_left == 0 || (is_first && !may_start_a_request(head[0])) {
            forget(sock);
            return;
        }
        match TurnKind::of(&head) {
            TurnKind::AbsoluteUrl => {
                stream.is_to_proxy = 1;
                stream.turns_left = TURNS_MAX;
            }
            TurnKind::ToServer if stream.is_to_proxy == 0 => stream.turns_left = 0,
            _ => stream.turns_left -= 1,
        }
        stream.turn_start = sequence;
        stream.reply_start = segment.acknowledged;
    }
    let position = StreamPosition {
        inode: stream.inode,
        turn_start: stream.turn_start,
        sequence,
    };
    let room = (REQUEST_MAX as u32).saturating_sub(sequence.wrapping_sub(stream.turn_start));
    let header = task::header_without_task(stream.sandbox, RecordKind::StreamSent);
    let is_last = stream.turns_left == 0 && segment.len >= room;
    report::<REQUEST_MAX>(context, &header, position, segment, room);
    if is_last {
        forget(sock);
    }
}

#[inline(always)]
pub fn on_received(context: &SkBuffContext, sock: u64, segment: &Segment) {
    let Some(stream) = followed(sock, segment) else {
        return;
    };
    if segment.is_syn {
        stream.reply_start = segment.sequence.wrapping_add(1);
        return;
    }
    if stream.has_sent == 0 || stream.turns_left == 0 {
        return;
    }
    let position = StreamPosition {
        inode: stream.inode,
        turn_start: stream.reply_start,
        sequence: segment.sequence,
    };
    let room = (REPLY_MAX as u32).saturating_sub(segment.sequence.wrapping_sub(stream.reply_start));
    let header = task::header_without_task(stream.sandbox, RecordKind::StreamReceived);
    report::<REPLY_MAX>(context, &header, position, segment, room);
}

/// Whether this can be the first byte of TLS, of SOCKS or of HTTP.
#[inline(always)]
fn may_start_a_request(byte: u8) -> bool {
    matches!(byte, TLS_HANDSHAKE | 4 | 5 | b'\r' | b'\n') || byte.is_ascii_alphabetic()
}

/// What the first bytes of a turn say about the turns after it.
enum TurnKind {
    /// A request to a proxy, which may be asked for another host on the same connection.
    AbsoluteUrl,
    /// A ClientHello, or a request for a path. What follows is for the same server.
    ToServer,
    Other,
}

impl TurnKind {
    #[inline(always)]
    fn of(head: &[u8; 16]) -> TurnKind {
        if head[0] == TLS_HANDSHAKE {
            return TurnKind::ToServer;
        }
        for index in 0..=METHOD_MAX {
            if head[index] == b' ' && index > 0 {
                return match [head[index + 1], head[index + 2], head[index + 3]] {
                    [b'/', ..] => TurnKind::ToServer,
                    [b'h', b't', b't'] | [b'H', b'T', b'T'] | [b'f', b't', b'p'] => {
                        TurnKind::AbsoluteUrl
                    }
                    _ => TurnKind::Other,
                };
            }
            // Only a method is followed by a target. SOCKS has bytes of any value.
            if head[index] < b'A' {
                break;
            }
        }
        TurnKind::Other
    }
}

/// The start of a payload. Of a short one, only the first byte.
#[inline(always)]
fn first_bytes(context: &SkBuffContext, segment: &Segment) -> [u8; 16] {
    let start = segment.payload as usize;
    if let Ok(head) = context.load(start) {
        return head;
    }
    let mut head = [0; 16];
    head[0] = context.load(start).unwrap_or(0);
    head
}

/// Passes on at most `room` bytes of a segment, which is at most `MAX`.
#[inline(always)]
fn report<const MAX: usize>(
    context: &SkBuffContext,
    header: &RecordHeader,
    mut position: StreamPosition,
    segment: &Segment,
    room: u32,
) {
    let skb = context.skb.skb;
    let mut from = segment.payload;
    let end = from + segment.len.min(room);
    for _ in 0..MAX.div_ceil(LARGE_PAYLOAD) {
        let left = opaque(&end).saturating_sub(from);
        if left == 0 {
            break;
        }
        if left <= SMALL_PAYLOAD as u32 {
            report_piece::<SMALL_PAYLOAD>(skb, header, position, from, left);
            break;
        }
        report_piece::<LARGE_PAYLOAD>(skb, header, position, from, left);
        from += LARGE_PAYLOAD as u32;
        position.sequence = position.sequence.wrapping_add(LARGE_PAYLOAD as u32);
    }
}

/// These programs can nest, so the record is built in the ring, not in a per-CPU buffer.
#[inline(always)]
fn report_piece<const PAYLOAD: usize>(
    skb: *mut __sk_buff,
    header: &RecordHeader,
    position: StreamPosition,
    from: u32,
    len: u32,
) {
    let entry = if ring::has_room_for(header, size_of::<StreamRecord<PAYLOAD>>()) {
        RECORDS.reserve::<StreamRecord<PAYLOAD>>(0)
    } else {
        None
    };
    let Some(mut entry) = entry else {
        ring::count_loss(header.sandbox, Loss::RingFull);
        return;
    };
    // SAFETY: the record is all integers, so whatever the ring held there is a valid one.
    let record = unsafe { entry.assume_init_mut() };
    record.header = *header;
    record.padding_part = part_header::<()>(Tag::Number);
    record.position_part = part_header::<StreamPosition>(Tag::StreamPosition);
    record.position = position;
    record.payload_part = part_header::<()>(Tag::Payload);
    // Written so that the verifier sees a length from 1 to `PAYLOAD`.
    let last = opaque(&u64::from(len - 1)).min(PAYLOAD as u64 - 1);
    let to = record.payload.as_mut_ptr().cast();
    // SAFETY: at most `PAYLOAD` bytes are written to the payload.
    if unsafe { helper::bpf_skb_load_bytes(skb.cast(), from, to, last as u32 + 1) } == 0 {
        record.payload_part.len = last as u16 + 1;
    }
    entry.submit(0);
}
