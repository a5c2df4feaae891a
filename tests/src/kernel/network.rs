//! Listening, connecting and accepting, for TCP, UDP, ICMP and Unix sockets.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener, UnixStream};

use libc::*;

use crate::harness::{Fixture, field_text, linux};

tests! {
    tcp_is_recorded_once_with_its_byte_counts,
    addresses_are_normalised,
    a_non_blocking_connect_has_its_real_outcome,
    fast_open_connects_too,
    refusals_have_their_errno,
    udp_is_recorded_once_for_each_destination,
    unix_sockets_have_absolute_paths,
    icmp_is_not_missed,
    a_brokered_connect_is_credited_to_its_caller,
}

/// A `sockaddr`, in a buffer large enough for any.
pub fn sockaddr(address: &str) -> [u8; 28] {
    let address: SocketAddr = address.parse().unwrap();
    let mut bytes = [0; 28];
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    match address {
        SocketAddr::V4(address) => {
            bytes[0] = AF_INET as u8;
            bytes[4..8].copy_from_slice(&address.ip().octets());
        }
        SocketAddr::V6(address) => {
            bytes[0] = AF_INET6 as u8;
            bytes[8..24].copy_from_slice(&address.ip().octets());
        }
    }
    bytes
}

fn tcp_is_recorded_once_with_its_byte_counts(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let listener = TcpListener::bind("0.0.0.0:80").unwrap();
        let mut client = TcpStream::connect("127.0.0.2:80").unwrap();
        let (mut server, _) = listener.accept().unwrap();
        client.write_all(&[0; 1000]).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        server.read_to_end(&mut Vec::new()).unwrap();
        server.write_all(b"thanks").unwrap();
        drop(server);
        client.read_to_end(&mut Vec::new()).unwrap();
    });
    assert_eq!(
        trail.network_summaries(),
        [
            "listen tcp 0.0.0.0 80",
            "connect tcp 127.0.0.2 80",
            "accept tcp 127.0.0.1 80"
        ]
    );
    let mut closes = trail.summaries(
        "net.close",
        &[
            "net.address",
            "net.bytes_sent",
            "net.bytes_received",
            "error",
        ],
    );
    closes.sort();
    assert_eq!(closes, ["127.0.0.1 6 1000", "127.0.0.2 1000 6"]);
    assert!(
        trail.of_type("net.").iter().all(
            |event| event["process"]["id"] == trail.of_type("process.exec")[0]["process"]["id"]
        )
    );
}

fn addresses_are_normalised(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let _listener = TcpListener::bind("[::]:80").unwrap();
        for address in [
            "[0:0::1]:80",
            "[::ffff:127.0.0.1]:80",
            "0.0.0.0:80",
            "[::ffff:127.0.0.1]:81",
            "[::]:81",
        ] {
            drop(TcpStream::connect(address));
        }
    });
    let expected = [
        "listen tcp :: 80",
        "connect tcp ::1 80",
        "connect tcp 127.0.0.1 80",
        "connect tcp 127.0.0.1 80",
        "connect tcp 127.0.0.1 81 ECONNREFUSED",
        "connect tcp ::1 81 ECONNREFUSED",
    ];
    assert_eq!(trail.network_summaries(), expected);
}

fn a_non_blocking_connect_has_its_real_outcome(fixture: &Fixture) {
    fn start_connect(address: &str) -> i64 {
        let socket = sys!(SYS_socket, AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        assert_eq!(
            try_sys!(SYS_connect, socket, sockaddr(address).as_ptr(), 16),
            -i64::from(EINPROGRESS)
        );
        socket
    }
    fn finish_connect(socket: i64, address: &str) {
        let mut writable = pollfd {
            fd: socket as i32,
            events: POLLOUT,
            revents: 0,
        };
        sys!(SYS_ppoll, &raw mut writable, 1, 0, 0);
        try_sys!(SYS_connect, socket, sockaddr(address).as_ptr(), 16);
    }
    let trail = fixture.record(|| {
        linux::unshare_network();
        let listener = TcpListener::bind("127.0.0.1:80").unwrap();
        sys!(SYS_listen, listener.as_raw_fd(), 0);
        finish_connect(start_connect("127.0.0.1:81"), "127.0.0.1:81");
        finish_connect(start_connect("127.0.0.1:80"), "127.0.0.1:80");
        // The queue is now full, so these SYNs are dropped: one is given up, and one is refused
        // when it is sent again.
        sys!(SYS_close, start_connect("127.0.0.1:80"));
        let late = start_connect("127.0.0.1:80");
        drop(listener);
        finish_connect(late, "127.0.0.1:80");
    });
    let expected = [
        "connect tcp 127.0.0.1 81 ECONNREFUSED",
        "connect tcp 127.0.0.1 80",
        "connect tcp 127.0.0.1 80 ECANCELED",
        "connect tcp 127.0.0.1 80 ECONNREFUSED",
    ];
    assert_eq!(trail.network_summaries()[2..], expected);
}

fn fast_open_connects_too(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let _listener = TcpListener::bind("127.0.0.1:80").unwrap();
        let socket = sys!(SYS_socket, AF_INET, SOCK_STREAM, 0);
        sys!(
            SYS_sendto,
            socket,
            "hello",
            5,
            MSG_FASTOPEN,
            sockaddr("127.0.0.1:80").as_ptr(),
            16
        );
        sys!(
            SYS_sendto,
            socket,
            "again",
            5,
            0,
            sockaddr("127.0.0.9:9").as_ptr(),
            16
        );
    });
    assert_eq!(
        trail.network_summaries(),
        ["listen tcp 127.0.0.1 80", "connect tcp 127.0.0.1 80"]
    );
}

fn refusals_have_their_errno(fixture: &Fixture) {
    let trail = fixture.record(|| {
        // A namespace in which not even loopback is up, so that there is no route to anywhere.
        sys!(SYS_unshare, CLONE_NEWNET);
        drop(TcpStream::connect("127.0.0.1:443"));
        drop(
            UdpSocket::bind("0.0.0.0:0")
                .unwrap()
                .send_to(b"x", "127.0.0.1:53"),
        );
        sys!(SYS_setuid, 4242);
        drop(TcpListener::bind("0.0.0.0:80"));
        linux::seccomp(SYS_connect, SECCOMP_RET_ERRNO | EACCES as u32, 0);
        drop(TcpStream::connect("[::1]:22"));
        linux::seccomp(SYS_socket, SECCOMP_RET_ERRNO | EPERM as u32, 0);
        drop((
            TcpStream::connect("127.0.0.1:443"),
            UdpSocket::bind("0.0.0.0:0"),
            UnixStream::connect("x"),
        ));
        try_sys!(SYS_socket, AF_NETLINK, SOCK_RAW, 0);
    });
    let expected = [
        "connect tcp 127.0.0.1 443 ENETUNREACH",
        "connect udp 127.0.0.1 53 ENETUNREACH",
        "listen tcp 0.0.0.0 80 EACCES",
        "connect tcp ::1 22 EACCES",
        "connect tcp EPERM",
        "connect udp EPERM",
        "connect unix EPERM",
    ];
    assert_eq!(trail.network_summaries(), expected);
}

/// Sends one byte to each address in one call.
fn send_many(socket: i32, addresses: &[&[u8]]) {
    let mut byte = iovec {
        iov_base: c"x".as_ptr().cast_mut().cast(),
        iov_len: 1,
    };
    let messages = addresses.iter().map(|address| {
        // SAFETY: zeros are a valid `mmsghdr`.
        let mut message: mmsghdr = unsafe { std::mem::zeroed() };
        message.msg_hdr.msg_name = address.as_ptr().cast_mut().cast();
        message.msg_hdr.msg_namelen = address.len() as u32;
        message.msg_hdr.msg_iov = &raw mut byte;
        message.msg_hdr.msg_iovlen = 1;
        message
    });
    let mut messages: Vec<_> = messages.collect();
    if let [only] = &messages[..] {
        sys!(SYS_sendmsg, socket, &raw const only.msg_hdr, 0);
    } else {
        sys!(
            SYS_sendmmsg,
            socket,
            messages.as_mut_ptr(),
            messages.len(),
            0
        );
    }
}

fn udp_is_recorded_once_for_each_destination(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let _server = UdpSocket::bind("127.0.0.1:1").unwrap();
        let connected = UdpSocket::bind("0.0.0.0:0").unwrap();
        connected.connect("127.0.0.1:1").unwrap();
        connected.send(b"x").unwrap();
        connected.send_to(b"x", "127.0.0.1:1").unwrap();
        let unconnected = UdpSocket::bind("[::]:0").unwrap();
        for address in [
            "[::1]:2",
            "[::1]:2",
            "[::ffff:127.0.0.1]:3",
            "127.0.0.1:3",
            "0.0.0.0:3",
        ] {
            unconnected.send_to(b"x", address).unwrap();
        }
        send_many(unconnected.as_raw_fd(), &[&sockaddr("[::1]:4")]);
        send_many(
            unconnected.as_raw_fd(),
            &[&sockaddr("[::1]:5"), &sockaddr("[::1]:6")],
        );
    });
    let expected = [
        "listen udp 127.0.0.1 1",
        "connect udp 127.0.0.1 1",
        "connect udp ::1 2",
        "connect udp 127.0.0.1 3",
        "connect udp ::1 4",
        "connect udp ::1 5",
        "connect udp ::1 6",
    ];
    assert_eq!(trail.network_summaries(), expected);
}

fn unix_sockets_have_absolute_paths(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let listener = UnixListener::bind("./stream").unwrap();
        std::os::unix::fs::symlink("stream", "alias").unwrap();
        drop((
            UnixStream::connect("alias").unwrap(),
            listener.accept().unwrap(),
            UnixStream::connect("../work/absent"),
        ));
        let name = unix::SocketAddr::from_abstract_name("a\0b").unwrap();
        drop((
            UnixListener::bind_addr(&name).unwrap(),
            UnixStream::connect_addr(&name).unwrap(),
        ));
        let _one = UnixDatagram::bind("one").unwrap();
        let _two = UnixDatagram::bind("two").unwrap();
        let sender = UnixDatagram::unbound().unwrap();
        sender.send_to(b"x", "one").unwrap();
        sender.send_to(b"x", "./one").unwrap();
        send_many(sender.as_raw_fd(), &[b"\x01\0one", b"\x01\0two"]);
    });
    let expected = [
        "listen unix stream",
        "connect unix stream",
        "accept unix stream",
        "connect unix absent ENOENT",
        "listen unix @a@b",
        "connect unix @a@b",
        "listen unix one",
        "listen unix two",
        "connect unix one",
        "connect unix two",
    ];
    assert_eq!(trail.network_summaries(), expected);
}

fn icmp_is_not_missed(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let socket = sys!(SYS_socket, AF_INET, SOCK_RAW, IPPROTO_ICMP);
        sys!(
            SYS_sendto,
            socket,
            [8_u8, 0, 0xf7, 0xff, 0, 0, 0, 0].as_ptr(),
            8,
            0,
            sockaddr("127.0.0.3:7").as_ptr(),
            16
        );
    });
    assert_eq!(trail.network_summaries(), ["connect icmp 127.0.0.3"]);
}

/// As a sandbox's supervisor does: the kernel never runs the caller's connect, and another process
/// answers for it.
fn a_brokered_connect_is_credited_to_its_caller(fixture: &Fixture) {
    const RECEIVE: u64 = 0xc050_2100;
    const SEND: u64 = 0xc018_2101;
    let trail = fixture.record(|| {
        let listener = linux::seccomp(
            SYS_connect,
            SECCOMP_RET_USER_NOTIF,
            SECCOMP_FILTER_FLAG_NEW_LISTENER,
        );
        let caller = linux::fork(|| {
            drop((
                TcpStream::connect("127.0.0.7:443").unwrap(),
                TcpStream::connect("127.0.0.8:22").unwrap_err(),
            ))
        });
        for error in [0, -EACCES] {
            let mut notification = [0_u64; 10];
            sys!(SYS_ioctl, listener, RECEIVE, notification.as_mut_ptr());
            sys!(
                SYS_ioctl,
                listener,
                SEND,
                [notification[0], 0, u64::from(error as u32)].as_ptr()
            );
        }
        linux::wait(caller);
    });
    assert_eq!(
        trail.network_summaries(),
        [
            "connect tcp 127.0.0.7 443",
            "connect tcp 127.0.0.8 22 EACCES"
        ]
    );
    assert_eq!(
        trail.summaries("net.connect", &["process.id"]),
        vec![field_text(trail.of_type("process.fork")[1], "process.id"); 2]
    );
}
