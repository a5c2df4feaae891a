//! Records system calls on sockets: the socket and the request. The collector interprets them.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use sandtrail_common::kernel::{Member as M, Op, Operand, RecordKind, SocketInfo, Tag, quirks};

use crate::builder::RecordBuilder;
use crate::file::file_type;
use crate::memory::{AddressSpace, offset, opaque, read_member, read_pointer, user_pointer};
use crate::operands::{SyscallFrame, op_at};
use crate::syscall::errno;
use crate::walk::{AT_FDCWD, path_of_fd, push_path, push_root};
use crate::{task, tcp};

const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;
const EAGAIN: i32 = 11;
const EEXIST: i32 = 17;
const S_IFSOCK: u16 = 0o140_000;
const SOCKADDR_MAX: usize = 128;
/// The most messages that one `sendmmsg` takes.
const UIO_MAXIOV: u32 = 1024;

/// A socket and an address that it has sent to. For a Unix address, `address` is a digest.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Flow {
    pub inode: u64,
    pub address: [u64; 2],
    pub port: u32,
    pub errno: u32,
}

/// Only the first datagram of a flow is reported. One that falls out of here is reported again.
#[map]
static FLOWS: LruHashMap<Flow, u8> = LruHashMap::with_max_entries(4096, 0);

impl Flow {
    #[inline(always)]
    pub fn is_new(&self) -> bool {
        FLOWS.get_ptr(self).is_none() && FLOWS.insert(self, 0, BPF_NOEXIST.into()) != Err(-EEXIST)
    }
}

/// The `struct sock` behind a `struct file`, or 0.
#[inline(always)]
pub fn sock_of(file: u64) -> u64 {
    if file_type(file) == S_IFSOCK {
        read_pointer(read_pointer(file, M::FilePrivate), M::SocketSock)
    } else {
        0
    }
}

#[inline(always)]
pub fn inode_of(sock: u64) -> u64 {
    read_member(
        read_pointer(
            read_pointer(read_pointer(sock, M::SockSocket), M::SocketFile),
            M::FileInode,
        ),
        M::InodeNumber,
    )
}

#[inline(always)]
pub fn describe(sock: u64, socket: &mut SocketInfo) {
    socket.inode = inode_of(sock);
    socket.family = read_member(sock, M::SockFamily);
    socket.socket_type = read_member(sock, M::SockType);
    socket.protocol = read_member(sock, M::SockProtocol);
    socket.state = read_member::<u8>(sock, M::SockState).into();
    socket.local_port = read_member(sock, M::SockLocalPort);
    socket.peer_port = u16::from_be(read_member(sock, M::SockPeerPort));
    socket.padding = 0;
    let (local, peer) = if socket.family == AF_INET6 {
        (offset(M::SockLocal6), offset(M::SockPeer6))
    } else {
        (offset(M::SockLocal), offset(M::SockPeer))
    };
    AddressSpace::Kernel.copy(&mut socket.local, sock + local);
    AddressSpace::Kernel.copy(&mut socket.peer, sock + peer);
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn on_socket_call(
    slot: u32,
    sandbox: u32,
    index: u64,
    base: u64,
    result: i32,
) -> u32 {
    let Some(frame) = SyscallFrame::new(index, base) else {
        return 0;
    };
    if op_at(index) == 0 || (frame.is(Op::Socket) && result >= 0) {
        return 0;
    }
    let is_send = frame.is(Op::SendTo) || frame.is(Op::SendMsg) || frame.is(Op::SendMmsg);
    // A full buffer or an empty queue is not a failure: the program will try again.
    if result == -EAGAIN && (is_send || frame.is(Op::Accept)) {
        return 0;
    }
    let is_32_bit = frame.has_quirk(quirks::POINTERS_32);
    let name = frame.pointer(Operand::Name);
    let messages = if frame.is(Op::SendMmsg) {
        result.max(1) as u32
    } else {
        1
    };
    // Most sends go to a connected peer, and name none.
    if is_send
        && messages == 1
        && (name == 0 || (!frame.is(Op::SendTo) && user_pointer(name, is_32_bit) == 0))
    {
        return 0;
    }

    let Some(record) = RecordBuilder::for_current(slot, sandbox, RecordKind::Syscall) else {
        return 0;
    };
    record.header.errno = errno(result);
    record.push(Tag::Syscall, frame.syscall_info());
    if frame.is(Op::Socket) {
        record.send();
        return 0;
    }
    let accepted = frame.is(Op::Accept) && result >= 0;
    let sock = sock_of(if accepted {
        task::file_at(result)
    } else {
        frame.file()
    });
    if sock == 0 {
        // A connection was accepted, but its descriptor is gone. The collector records a gap.
        if accepted {
            record.send();
        }
        return 0;
    }
    if !matches!(
        read_member(sock, M::SockFamily),
        AF_UNIX | AF_INET | AF_INET6
    ) {
        return 0;
    }
    if frame.is(Op::SendMsg) || frame.is(Op::SendMmsg) {
        report_messages(slot, sock, name, messages, is_32_bit.into());
    } else if is_send {
        report_destination(slot, sock, name, frame.number(Operand::Value));
    } else {
        report_socket(slot, sock, name, frame.number(Operand::Value));
        if accepted {
            tcp::track_accepted(sandbox, sock);
        }
    }
    0
}

/// Reports where each `msghdr` of an array is addressed to.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_messages(
    slot: u32,
    sock: u64,
    first: u64,
    count: u32,
    is_32_bit: u32,
) -> u32 {
    let (pointer_size, message_size) = if is_32_bit != 0 { (4, 32) } else { (8, 64) };
    for index in 0..UIO_MAXIOV {
        if index >= opaque(&count) {
            break;
        }
        let message = first + u64::from(index) * message_size;
        report_destination(
            slot,
            sock,
            user_pointer(message, is_32_bit != 0),
            AddressSpace::User.read(message + pointer_size),
        );
    }
    0
}

/// Reports a send to an address, unless this socket has already sent there with the same outcome.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_destination(slot: u32, sock: u64, address: u64, len: u32) -> u32 {
    if is_new_flow(slot, sock, address, len) != 0 {
        report_socket(slot, sock, address, len);
    }
    0
}

/// A separate function, so that its stack frame is gone before the deepest calls. A chain of calls
/// gets 512 bytes of stack, and older kernels round each frame up to 32.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn is_new_flow(slot: u32, sock: u64, address: u64, len: u32) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    if address == 0 || len == 0 {
        return 0;
    }
    let [family, port]: [u16; 2] = AddressSpace::User.read(address);
    let mut flow = Flow {
        inode: inode_of(sock),
        address: [0; 2],
        port: u16::from_be(port).into(),
        errno: record.header.errno.into(),
    };
    match family {
        AF_INET6 => flow.address = unmapped(AddressSpace::User.read(address + 8)),
        AF_UNIX => flow.address[0] = hash_address(slot, address, len),
        _ => flow.address[0] = AddressSpace::User.read::<u32>(address + 4).into(),
    }
    flow.is_new().into()
}

/// Converts an IPv4-mapped IPv6 address to the IPv4 address that the packet will carry.
#[inline(always)]
fn unmapped(address: [u64; 2]) -> [u64; 2] {
    if address[0] == 0 && address[1] as u32 == 0xffff_0000 {
        [address[1] >> 32, 0]
    } else {
        address
    }
}

/// Hashes a Unix address, using the record's spare space as scratch.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hash_address(slot: u32, address: u64, len: u32) -> u64 {
    let Some(buffer) = RecordBuilder::get(slot).and_then(|record| record.spare::<SOCKADDR_MAX>())
    else {
        return 0;
    };
    let len = opaque(&u64::from(len)).min(SOCKADDR_MAX as u64) as usize;
    AddressSpace::User.copy(&mut buffer[..len], address);
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for (index, byte) in buffer.iter().enumerate() {
        if index >= opaque(&len) {
            break;
        }
        hash = (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash
}

/// Adds a socket's description, and returns its family. A separate function for the same reason as
/// [`is_new_flow`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn push_socket(slot: u32, sock: u64) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    let mut socket = SocketInfo::default();
    describe(sock, &mut socket);
    record.push(Tag::Socket, socket);
    socket.family.into()
}

/// Sends the record with a socket and an address added, then removes those parts again.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn report_socket(slot: u32, sock: u64, address: u64, len: u32) -> u32 {
    let Some(record) = RecordBuilder::get(slot) else {
        return 0;
    };
    let mark = record.mark();
    let family = push_socket(slot, sock);
    if address != 0 {
        record.push_bytes::<SOCKADDR_MAX>(Tag::Address, AddressSpace::User, address, len.into());
    }
    if family == u32::from(AF_UNIX) {
        push_root(slot);
        push_path(
            slot,
            Tag::Base as u32,
            0,
            task::current(),
            path_of_fd(AT_FDCWD),
        );
        // A connect is about the other end; listen and accept are about this one.
        let named = if address != 0 {
            read_pointer(sock, M::UnixPeer)
        } else {
            sock
        };
        let named = if named == 0 { sock } else { named };
        let bound = read_pointer(named, M::UnixAddress);
        if bound != 0 {
            let len: u32 = read_member(bound, M::UnixAddressLen);
            let name = bound + offset(M::UnixAddressName);
            record.push_bytes::<SOCKADDR_MAX>(
                Tag::BoundAddress,
                AddressSpace::Kernel,
                name,
                len.into(),
            );
        }
        if read_pointer(named, M::UnixPath) != 0 {
            push_path(
                slot,
                Tag::Path as u32,
                0,
                task::current(),
                named + offset(M::UnixPath),
            );
        }
    }
    record.send();
    record.rewind(mark);
    0
}
