//! Network events.

use std::net::SocketAddr;
use std::sync::Arc;

use sandtrail_common::kernel::{self as wire, Act, Op, Socket, Tag};

use super::address::{self, inet};
use super::dns::Lookups;
use super::files::{Files, Unreadable};
use super::record::Record;
use super::routine;
use super::tcp::Connections;
use crate::event::{Event, Kind, Net, Process, Protocol, Time};
use crate::recent::Recent;

const ESTABLISHED: u16 = 1;

pub struct Network {
    connections: Connections,
    lookups: Lookups,
    /// Who last connected or sent on each socket: an answer arrives on no process's time.
    owners: Recent<u64, Arc<Process>>,
    /// What each socket has been said to reach. A datagram is seen both as a system call and as a packet.
    told: Recent<(u64, Net, i32), ()>,
}

impl Network {
    pub fn new() -> Network {
        Network {
            connections: Connections::new(),
            lookups: Lookups::new(),
            owners: Recent::new(4096),
            told: Recent::new(4096),
        }
    }

    /// What the network stack itself reported. `blank` has the time and, where there was one, the process.
    pub fn observed(
        &mut self,
        record: &Record,
        mut blank: Event,
        out: &mut Vec<Event>,
    ) -> Option<()> {
        let socket: Socket = record.value(Tag::Socket)?;
        let (protocol, peer) = (address::protocol_of(&socket)?, address::peer(&socket));
        blank.process = blank
            .process
            .or_else(|| self.owners.get(&socket.inode).cloned());
        match record.kind {
            wire::Kind::TcpOpening => {
                let event = self.connect(socket.inode, inet(protocol, Some(peer)), blank);
                self.connections.dial(socket.inode, peer, event, out);
            }
            wire::Kind::TcpEstablished => {
                self.connections
                    .establish(socket.inode, socket.local_port, out)
            }
            wire::Kind::TcpClosed => {
                self.connections.close(
                    socket.inode,
                    record.errno(),
                    record.value(Tag::Traffic)?,
                    blank.time,
                    out,
                );
            }
            wire::Kind::Datagram => {
                self.sent(socket.inode, inet(protocol, Some(peer)), 0, blank, out)
            }
            _ => {
                let payload = record.part(Tag::Payload)?.bytes;
                self.lookups.observe(
                    socket.inode,
                    payload,
                    protocol == Protocol::Tcp,
                    &blank,
                    out,
                );
            }
        }
        Some(())
    }

    /// A call on a socket. `blank` has the event's time, process and error.
    pub fn called(
        &mut self,
        record: &Record,
        (op, act): (Op, Act),
        files: &Files,
        mut blank: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), Unreadable> {
        if op == Op::Socket {
            let protocol =
                address::protocol(act.flags as i32, act.value as i32, act.second_value as i32);
            out.extend(
                protocol.map(|protocol| event(Kind::NetConnect, inet(protocol, None), blank)),
            );
            return Ok(());
        }
        let socket: Socket = record.value(Tag::Socket).ok_or(Unreadable)?;
        let Some(protocol) = address::protocol_of(&socket) else {
            return Ok(());
        };
        let (errno, asked) = (record.errno(), address::asked(record));
        let dialled = asked.map(address::destination);
        let net = |ip: Option<SocketAddr>, trust_kernel: bool| match protocol {
            Protocol::Unix => address::unix(record, trust_kernel, files, &blank),
            _ => inet(protocol, ip),
        };
        let is_datagram = i32::from(socket.style) == libc::SOCK_DGRAM;
        let is_send = matches!(op, Op::SendTo | Op::SendMsg | Op::SendMmsg);

        match op {
            Op::Connect if address::asks_to_disconnect(record) => {}
            // On a stream, only Fast Open makes a send connect.
            _ if is_send
                && protocol == Protocol::Tcp
                && act.flags as i32 & libc::MSG_FASTOPEN == 0 => {}
            _ if (is_send || op == Op::Connect) && protocol == Protocol::Tcp => {
                let is_told = self
                    .connections
                    .covers(socket.inode, dialled, errno, &blank, out);
                if !is_told {
                    let net = net(dialled, false);
                    blank
                        .error
                        .take_if(|_| errno == libc::EINPROGRESS && socket.state == ESTABLISHED);
                    out.push(self.connect(socket.inode, net, blank));
                }
            }
            Op::Connect => {
                let is_connected = errno == 0 && socket.state == ESTABLISHED;
                let net = net(
                    if is_connected {
                        Some(address::peer(&socket))
                    } else {
                        dialled
                    },
                    errno == 0,
                );
                self.told.insert((socket.inode, net.clone(), errno), ());
                out.push(self.connect(socket.inode, net, blank));
            }
            _ if is_send => self.sent(socket.inode, net(dialled, false), errno, blank, out),
            Op::Bind | Op::Listen => {
                // A client binds to port 0. A datagram socket has no listen call, and serves once it is bound.
                let is_serving =
                    asked.is_none_or(|asked| asked.port() != 0) && (errno != 0 || is_datagram);
                if op == Op::Listen || is_serving {
                    let is_bound = op == Op::Listen || errno == 0;
                    let net = net(
                        if is_bound {
                            Some(address::local(&socket))
                        } else {
                            asked
                        },
                        is_bound,
                    );
                    out.push(event(Kind::NetListen, net, blank));
                }
            }
            Op::Accept if errno == 0 => {
                let local_port = (protocol != Protocol::Unix).then_some(socket.local_port);
                let net = Net {
                    local_port,
                    ..net(Some(address::peer(&socket)), true)
                };
                match event(Kind::NetAccept, net, blank) {
                    accepted if protocol == Protocol::Tcp => {
                        self.connections.begin(socket.inode, accepted, out)
                    }
                    accepted => out.push(accepted),
                }
            }
            Op::Accept if matches!(errno, libc::EPERM | libc::EACCES) => {
                out.push(event(Kind::NetAccept, net(None, true), blank));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn expire(&mut self, now: Time, out: &mut Vec<Event>) {
        self.connections.expire(now, out);
        self.lookups.expire(now, out);
    }

    pub fn is_waiting(&self) -> bool {
        self.connections.is_waiting() || !self.lookups.is_empty()
    }

    /// The first datagram to an address counts as connecting to it.
    fn sent(&mut self, socket: u64, net: Net, errno: i32, blank: Event, out: &mut Vec<Event>) {
        let flow = (socket, net, errno);
        if self.told.get(&flow).is_none() {
            out.push(self.connect(socket, flow.1.clone(), blank));
            self.told.insert(flow, ());
        }
    }

    fn connect(&mut self, socket: u64, mut net: Net, blank: Event) -> Event {
        if let Some(process) = &blank.process {
            self.owners.insert(socket, process.clone());
        }
        net.host = net
            .address
            .and_then(|address| self.lookups.name_of(address));
        let routine = net
            .path
            .as_deref()
            .is_some_and(|path| routine::is_routine_socket(path, &blank));
        Event {
            routine,
            ..event(Kind::NetConnect, net, blank)
        }
    }
}

fn event(kind: Kind, net: Net, blank: Event) -> Event {
    Event { kind, ..blank }.with(|detail| detail.net = Some(net))
}
