//! Translates records about sockets and packets into events.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use sandtrail_common::kernel::{Op, RecordKind, SocketInfo, StreamPosition, SyscallInfo, Tag};

use super::address::{self, inet};
use super::destinations::{Destinations, StreamDirection, mark_relayed};
use super::dns::DnsLookups;
use super::files::{FileTranslator, UnreadableOperand};
use super::record::{MalformedRecord, ProbeRecord};
use super::routine;
use super::tcp::TcpConnections;
use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Net, Process, Protocol, Time};

const ESTABLISHED: u16 = 1;
/// Docker redirects the packets for this address to a random port.
const DOCKER_RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11)), 53);

pub struct NetworkTranslator {
    connections: TcpConnections,
    destinations: Destinations,
    lookups: DnsLookups,
    /// The process that last used each socket. Replies arrive outside process context.
    owners: BoundedCache<u64, Arc<Process>>,
    /// The (socket, destination, errno) flows already reported. A datagram is seen twice: as a
    /// system call and as a packet.
    reported: BoundedCache<(u64, Net, i32), ()>,
}

impl NetworkTranslator {
    pub fn new() -> NetworkTranslator {
        NetworkTranslator {
            connections: TcpConnections::new(),
            destinations: Destinations::default(),
            lookups: DnsLookups::new(),
            owners: BoundedCache::new(4096),
            reported: BoundedCache::new(4096),
        }
    }

    /// Handles a record from the network stack. `template` has the time and any process.
    pub fn on_stack_record(
        &mut self,
        record: &ProbeRecord,
        mut template: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), MalformedRecord> {
        let socket: SocketInfo = record.value(Tag::Socket).ok_or(MalformedRecord)?;
        let protocol = address::protocol_of(&socket).ok_or(MalformedRecord)?;
        let peer = address::peer(&socket);
        template.process = template
            .process
            .or_else(|| self.owners.get(&socket.inode).cloned());
        match record.kind {
            RecordKind::TcpOpening => {
                let mut event = self.connect(socket.inode, inet(protocol, Some(peer)), template);
                self.destinations.on_opening(socket.inode, peer, &mut event);
                self.connections.on_syn_sent(socket.inode, peer, event, out);
            }
            RecordKind::TcpEstablished => {
                let (inode, port) = (socket.inode, socket.local_port);
                match self.connections.on_established(inode, port, out) {
                    Some(connect) => self.destinations.on_established(inode, connect, out),
                    None => self.destinations.set_local_port(inode, port),
                }
            }
            RecordKind::TcpClosed => {
                let traffic = record.value(Tag::Traffic).ok_or(MalformedRecord)?;
                let (inode, time) = (socket.inode, template.time);
                let is_relayed = self.destinations.close(inode, time, &self.lookups, out);
                if let Some(mut close) =
                    self.connections.close(inode, record.errno(), traffic, time)
                {
                    if is_relayed {
                        mark_relayed(&mut close);
                    }
                    out.push(close);
                }
            }
            RecordKind::Datagram => {
                let mut peer = peer;
                if peer.ip() == DOCKER_RESOLVER.ip() {
                    peer = DOCKER_RESOLVER;
                }
                self.on_datagram(socket.inode, inet(protocol, Some(peer)), 0, template, out)
            }
            _ => {
                let payload = record.part(Tag::Payload).ok_or(MalformedRecord)?.bytes;
                self.lookups.on_payload(
                    socket.inode,
                    payload,
                    protocol == Protocol::Tcp,
                    &template,
                    out,
                );
            }
        }
        Ok(())
    }

    /// Handles some of the first bytes of a TCP connection.
    pub fn on_stream_record(
        &mut self,
        record: &ProbeRecord,
        time: Time,
        out: &mut Vec<Event>,
    ) -> Result<(), MalformedRecord> {
        let position: StreamPosition = record.value(Tag::StreamPosition).ok_or(MalformedRecord)?;
        let bytes = record.part(Tag::Payload).ok_or(MalformedRecord)?.bytes;
        let direction = if record.kind == RecordKind::StreamSent {
            StreamDirection::Sent
        } else {
            StreamDirection::Received
        };
        self.destinations
            .on_payload((direction, position), bytes, time, &self.lookups, out);
        Ok(())
    }

    /// A call on a socket. `template` has the event's time, process and error.
    pub fn on_syscall(
        &mut self,
        record: &ProbeRecord,
        (op, syscall): (Op, SyscallInfo),
        files: &FileTranslator,
        mut template: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), UnreadableOperand> {
        if op == Op::Socket {
            let protocol = address::protocol(
                syscall.flags as i32,
                syscall.value as i32,
                syscall.second_value as i32,
            );
            if let Some(protocol) = protocol {
                out.push(event(Kind::NetConnect, inet(protocol, None), template));
            }
            return Ok(());
        }
        let socket: SocketInfo = record.value(Tag::Socket).ok_or(UnreadableOperand)?;
        let Some(protocol) = address::protocol_of(&socket) else {
            return Ok(());
        };
        let errno = record.errno();
        let requested = address::requested(record);
        let destination = requested.map(address::destination);
        let net = |ip: Option<SocketAddr>, trust_kernel: bool| match protocol {
            Protocol::Unix => address::unix(record, trust_kernel, files, &template),
            _ => inet(protocol, ip),
        };
        let is_datagram = i32::from(socket.socket_type) == libc::SOCK_DGRAM;
        let is_send = matches!(op, Op::SendTo | Op::SendMsg | Op::SendMmsg);

        match op {
            Op::Connect if address::is_disconnect(record) => {}
            // On a stream, only Fast Open makes a send connect.
            _ if is_send
                && protocol == Protocol::Tcp
                && syscall.flags as i32 & libc::MSG_FASTOPEN == 0 => {}
            _ if (is_send || op == Op::Connect) && protocol == Protocol::Tcp => {
                let is_reported = self.connections.on_connect_return(
                    socket.inode,
                    destination,
                    errno,
                    &template,
                    out,
                );
                if !is_reported {
                    let net = net(destination, false);
                    if errno == libc::EINPROGRESS && socket.state == ESTABLISHED {
                        template.error = None;
                    }
                    if matches!(errno, 0 | libc::EINPROGRESS) {
                        self.destinations.on_brokered(socket.inode, &template);
                    }
                    out.push(self.connect(socket.inode, net, template));
                }
            }
            Op::Connect => {
                let is_connected = errno == 0 && socket.state == ESTABLISHED;
                let net = net(
                    if is_connected {
                        Some(address::peer(&socket))
                    } else {
                        destination
                    },
                    errno == 0,
                );
                self.reported.insert((socket.inode, net.clone(), errno), ());
                let connect = self.connect(socket.inode, net, template);
                if protocol == Protocol::Unix && errno == 0 {
                    self.destinations.on_unix_connect(&connect);
                }
                out.push(connect);
            }
            _ if is_send => {
                self.on_datagram(socket.inode, net(destination, false), errno, template, out)
            }
            Op::Bind | Op::Listen => {
                // A client binds to port 0. A datagram socket has no listen call, and serves once
                // it is bound.
                let is_serving = requested.is_none_or(|requested| requested.port() != 0)
                    && (errno != 0 || is_datagram);
                if op == Op::Listen || is_serving {
                    let is_bound = op == Op::Listen || errno == 0;
                    let net = net(
                        if is_bound {
                            Some(address::local(&socket))
                        } else {
                            requested
                        },
                        is_bound,
                    );
                    out.push(event(Kind::NetListen, net, template));
                }
            }
            Op::Accept if errno == 0 => {
                let local_port = (protocol != Protocol::Unix).then_some(socket.local_port);
                let net = Net {
                    local_port,
                    ..net(Some(address::peer(&socket)), true)
                };
                let accepted = event(Kind::NetAccept, net, template);
                self.destinations.on_accept(&accepted);
                if protocol == Protocol::Tcp {
                    self.connections.report_open(socket.inode, accepted, out);
                } else {
                    out.push(accepted);
                }
            }
            Op::Accept if matches!(errno, libc::EPERM | libc::EACCES) => {
                out.push(event(Kind::NetAccept, net(None, true), template));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn expire(&mut self, now: Time, out: &mut Vec<Event>) {
        self.connections.expire(now, out);
        self.destinations.expire(now, &self.lookups, out);
        self.lookups.expire(now, out);
    }

    pub fn has_pending(&self) -> bool {
        self.connections.has_pending()
            || self.destinations.has_pending()
            || !self.lookups.is_empty()
    }

    /// The first datagram to an address counts as connecting to it.
    fn on_datagram(
        &mut self,
        socket: u64,
        net: Net,
        errno: i32,
        template: Event,
        out: &mut Vec<Event>,
    ) {
        let flow = (socket, net, errno);
        if self.reported.get(&flow).is_none() {
            out.push(self.connect(socket, flow.1.clone(), template));
            self.reported.insert(flow, ());
        }
    }

    fn connect(&mut self, socket: u64, mut net: Net, template: Event) -> Event {
        if let Some(process) = &template.process {
            self.owners.insert(socket, process.clone());
        }
        net.host = net
            .address
            .and_then(|address| self.lookups.name_of(address));
        let routine = net
            .path
            .as_deref()
            .is_some_and(|path| routine::is_routine_socket(path, &template));
        Event {
            routine,
            ..event(Kind::NetConnect, net, template)
        }
    }
}

fn event(kind: Kind, net: Net, template: Event) -> Event {
    Event { kind, ..template }.with(|detail| detail.net = Some(net))
}
