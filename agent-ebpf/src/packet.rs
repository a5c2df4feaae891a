//! Watches a sandbox's packets for datagram destinations, DNS and the first bytes of TCP
//! connections. No packet is ever blocked.

use core::mem::size_of;

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::cgroup_skb;
use aya_ebpf::programs::SkBuffContext;
use sandtrail_common::kernel::{
    DNS_MAX, Loss, Member as M, PartHeader, RecordHeader, RecordKind, SocketInfo, Tag,
};

use crate::memory::{AddressSpace, opaque, read_member};
use crate::ring::{self, RECORDS, part_header};
use crate::socket::{AF_INET, AF_INET6, Flow, describe, inode_of};
use crate::stream::{self, Segment};
use crate::tcp::{ESTABLISHED, IPPROTO_TCP};
use crate::{scope, task};

const ALLOW: i32 = 1;
const IPPROTO_UDP: u16 = 17;
const TCP_SYN: u8 = 2;
const DNS_PORT: u16 = 53;
const IPV4_DESTINATION_OFFSET: usize = 16;
const IPV6_DESTINATION_OFFSET: usize = 24;

/// These programs can nest, so they build their records in the ring, not in a per-CPU buffer.
#[repr(C)]
struct PacketRecord<const PAYLOAD: usize> {
    header: RecordHeader,
    /// An empty part that brings `socket` to its alignment.
    padding_part: PartHeader,
    socket_part: PartHeader,
    socket: SocketInfo,
    payload_part: PartHeader,
    payload: [u8; PAYLOAD],
}

struct Packet {
    family: u16,
    protocol: u16,
    source_port: u16,
    destination_port: u16,
    /// Where the transport's payload starts.
    payload: u32,
    /// These three are 0 unless it is TCP.
    sequence: u32,
    acknowledged: u32,
    flags: u8,
}

impl Packet {
    #[inline(always)]
    fn segment(&self, context: &SkBuffContext, peer_port: u16) -> Segment {
        Segment {
            sequence: self.sequence,
            acknowledged: self.acknowledged,
            is_syn: self.flags & TCP_SYN != 0,
            peer_port: peer_port.to_be(),
            payload: self.payload,
            len: context.len().saturating_sub(self.payload),
        }
    }
}

#[cgroup_skb(egress)]
pub fn packet_out(context: SkBuffContext) -> i32 {
    on_egress(&context);
    ALLOW
}

#[cgroup_skb(ingress)]
pub fn packet_in(context: SkBuffContext) -> i32 {
    on_ingress(&context);
    ALLOW
}

#[inline(always)]
fn on_egress(context: &SkBuffContext) {
    let Some(packet) = parse(context) else {
        return;
    };
    let is_tcp = packet.protocol == IPPROTO_TCP;
    if is_tcp && packet.destination_port != DNS_PORT {
        let segment = packet.segment(context, packet.destination_port);
        if segment.len > 0 {
            stream::on_sent(context, sock_of(context), &segment);
        }
        return;
    }
    let Some((sandbox, sock)) = owner(context) else {
        return;
    };
    // TCP may send from an interrupt, but a datagram is sent in its sender's process context.
    let sender = task::current();
    let header = if !is_tcp && scope::of_task(sender) == Some(sandbox) {
        task::header_for(sender, sandbox, RecordKind::Datagram)
    } else {
        task::header_without_task(sandbox, RecordKind::Datagram)
    };
    if !is_tcp {
        let address = if packet.family == AF_INET6 {
            let Ok(address) = context.load::<[u64; 2]>(IPV6_DESTINATION_OFFSET) else {
                return;
            };
            address
        } else {
            let Ok(address) = context.load::<u32>(IPV4_DESTINATION_OFFSET) else {
                return;
            };
            [address.into(), 0]
        };
        let flow = Flow {
            inode: inode_of(sock),
            address,
            port: packet.destination_port.into(),
            errno: 0,
        };
        if !is_connected_to(sock, &flow, packet.family) && flow.is_new() {
            report::<4>(context, header, sock, &packet, Some(address));
        }
    }
    if packet.destination_port == DNS_PORT && context.len() > packet.payload {
        report::<DNS_MAX>(
            context,
            RecordHeader {
                kind: RecordKind::DnsSent as u8,
                ..header
            },
            sock,
            &packet,
            None,
        );
    }
}

#[inline(always)]
fn on_ingress(context: &SkBuffContext) {
    let Some(packet) = parse(context) else {
        return;
    };
    if packet.protocol == IPPROTO_TCP && packet.source_port != DNS_PORT {
        let segment = packet.segment(context, packet.source_port);
        if segment.len > 0 || segment.is_syn {
            stream::on_received(context, sock_of(context), &segment);
        }
    } else if packet.source_port == DNS_PORT && context.len() > packet.payload {
        let Some((sandbox, sock)) = owner(context) else {
            return;
        };
        report::<DNS_MAX>(
            context,
            task::header_without_task(sandbox, RecordKind::DnsReceived),
            sock,
            &packet,
            None,
        );
    }
}

/// The packet's sandbox and the address of its `struct sock`.
#[inline(always)]
fn owner(context: &SkBuffContext) -> Option<(u32, u64)> {
    // SAFETY: `skb` is the program's context.
    let sandbox = scope::of_cgroup(unsafe { helper::bpf_skb_cgroup_id(context.skb.skb) })?;
    Some((sandbox, sock_of(context)))
}

#[inline(always)]
fn sock_of(context: &SkBuffContext) -> u64 {
    // SAFETY: `skb` is the program's context, and the verifier checks the member.
    let typed = unsafe { (*context.skb.skb).__bindgen_anon_2.sk };
    // The verifier forbids arithmetic on a socket pointer, so it is turned into a number by copying
    // it.
    AddressSpace::Kernel.read(&raw const typed as u64)
}

/// Whether this destination was already reported when the socket connected.
#[inline(always)]
fn is_connected_to(sock: u64, flow: &Flow, family: u16) -> bool {
    let peer = if family == AF_INET6 {
        read_member(sock, M::SockPeer6)
    } else {
        [read_member::<u32>(sock, M::SockPeer).into(), 0]
    };
    u32::from(read_member::<u8>(sock, M::SockState)) == ESTABLISHED
        && peer[0] == flow.address[0]
        && peer[1] == flow.address[1]
        && (flow.port == 0
            || u32::from(u16::from_be(read_member(sock, M::SockPeerPort))) == flow.port)
}

#[inline(always)]
fn parse(context: &SkBuffContext) -> Option<Packet> {
    let start: [u8; 10] = context.load(0).ok()?;
    let (family, protocol, transport) = if start[0] >> 4 == 6 {
        (AF_INET6, u16::from(start[6]), 40)
    } else {
        (
            AF_INET,
            u16::from(start[9]),
            usize::from(start[0] & 0xf) * 4,
        )
    };
    let (header, header_len) = match protocol {
        IPPROTO_UDP => ([context.load(transport).ok()?, 0, 0, 0], 8),
        IPPROTO_TCP => {
            let header: [u32; 4] = context.load(transport).ok()?;
            (header, (u32::from_be(header[3]) >> 28) * 4)
        }
        _ => ([0; 4], 0),
    };
    let ports = u32::from_be(header[0]);
    Some(Packet {
        family,
        protocol,
        source_port: (ports >> 16) as u16,
        destination_port: ports as u16,
        payload: transport as u32 + header_len,
        sequence: u32::from_be(header[1]),
        acknowledged: u32::from_be(header[2]),
        flags: (u32::from_be(header[3]) >> 16) as u8,
    })
}

/// Reports either a datagram's `destination`, or the payload.
#[inline(always)]
fn report<const PAYLOAD: usize>(
    context: &SkBuffContext,
    header: RecordHeader,
    sock: u64,
    packet: &Packet,
    destination: Option<[u64; 2]>,
) {
    let entry = if ring::has_room_for(&header, size_of::<PacketRecord<PAYLOAD>>()) {
        RECORDS.reserve::<PacketRecord<PAYLOAD>>(0)
    } else {
        None
    };
    let Some(mut entry) = entry else {
        ring::count_loss(header.sandbox, Loss::RingFull);
        return;
    };
    // SAFETY: the record is all integers, so whatever the ring held there is a valid one.
    let record = unsafe { entry.assume_init_mut() };
    record.header = header;
    record.padding_part = part_header::<()>(Tag::Number);
    record.socket_part = part_header::<SocketInfo>(Tag::Socket);
    describe(sock, &mut record.socket);
    record.payload_part = part_header::<()>(Tag::Payload);
    if let Some(address) = destination {
        record.socket.family = packet.family;
        record.socket.peer_port = packet.destination_port;
        record.socket.peer[..size_of::<u64>()].copy_from_slice(&address[0].to_ne_bytes());
        record.socket.peer[size_of::<u64>()..].copy_from_slice(&address[1].to_ne_bytes());
    } else {
        // Written so that the verifier sees a length from 1 to `PAYLOAD`.
        let last = opaque(&u64::from(context.len() - packet.payload - 1)).min(PAYLOAD as u64 - 1);
        let (from, to) = (context.skb.skb.cast(), record.payload.as_mut_ptr().cast());
        // SAFETY: at most `PAYLOAD` bytes are written to the payload.
        if unsafe { helper::bpf_skb_load_bytes(from, packet.payload, to, last as u32 + 1) } == 0 {
            record.payload_part.len = last as u16 + 1;
        }
    }
    entry.submit(0);
}
