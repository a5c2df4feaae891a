//! Where a connection asks to go, read from its first bytes. The peers here are scripts, so that
//! each byte is chosen. `crate::destinations` has real programs and proxies.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

use crate::harness::{Fixture, Trail, linux};

tests! {
    each_protocol_names_its_host_in_a_network_namespace_of_the_sandbox,
    a_request_belongs_to_the_process_that_connected,
    a_kept_connection_names_each_host_even_after_an_upload,
    a_request_may_travel_with_the_syn,
    other_protocols_leave_no_word_and_a_broken_request_leaves_a_gap,
}

const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const FORBIDDEN: &[u8] = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n";
/// Reversed where it is sent, so that no argument or file of the test holds it.
const SECRET: &str = "terces-a-si-siht";

/// A client, and the server's end of its connection.
struct ScriptedConnection {
    client: TcpStream,
    server: TcpStream,
}

impl ScriptedConnection {
    fn to(address: &str) -> ScriptedConnection {
        let listener = TcpListener::bind(address).unwrap();
        let client = TcpStream::connect(address).unwrap();
        client.set_nodelay(true).unwrap();
        let server = listener.accept().unwrap().0;
        ScriptedConnection { client, server }
    }

    /// Sends a request in packets of this size, and then its reply.
    fn exchange(&self, request: &[u8], size: usize, reply: &[u8]) -> &ScriptedConnection {
        for piece in request.chunks(size) {
            (&self.client).write_all(piece).unwrap();
            (&self.server)
                .read_exact(&mut vec![0; piece.len()])
                .unwrap();
        }
        (&self.server).write_all(reply).unwrap();
        (&self.client)
            .read_exact(&mut vec![0; reply.len()])
            .unwrap();
        self
    }
}

fn secret() -> String {
    SECRET.chars().rev().collect()
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// The server name comes after `padding` bytes.
fn client_hello(name: &str, padding: usize) -> Vec<u8> {
    let extension = |kind: u8, data: &[u8]| [&[0, kind][..], &with_length(data)].concat();
    let name = with_length(&[&[0][..], &with_length(name.as_bytes())].concat());
    let extensions = [
        extension(21, &vec![0; padding]),
        extension(13, &[0, 2, 4, 3]),
        extension(0, &name),
    ];
    let suites_and_compression = [0, 0, 2, 0x13, 1, 1, 0];
    let hello = [
        &[3, 3][..],
        &[7; 32],
        &suites_and_compression,
        &with_length(&extensions.concat()),
    ]
    .concat();
    let message = [&[1, 0][..], &with_length(&hello)].concat();
    [&[0x16, 3, 1][..], &with_length(&message)].concat()
}

fn destinations(trail: &Trail) -> Vec<String> {
    let fields = [
        "net.host",
        "net.port",
        "net.via",
        "net.proxy",
        "net.tunnel",
        "net.denied",
        "error",
    ];
    trail.summaries("net.destination", &fields)
}

fn each_protocol_names_its_host_in_a_network_namespace_of_the_sandbox(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let secret = secret();
        let connect = |host: &str| {
            format!("CONNECT {host} HTTP/1.1\r\nProxy-Authorization: {secret}\r\n\r\n")
        };
        let login_page = [
            b"HTTP/1.1 407 Login\r\nContent-Length: 9000\r\n\r\n",
            &[b'x'; 9000][..],
        ]
        .concat();
        ScriptedConnection::to("127.0.0.1:7001")
            .exchange(connect("One.Test:443").as_bytes(), 1, &login_page)
            .exchange(connect("One.Test:443").as_bytes(), 999, OK)
            .exchange(&client_hello("one.test", 0), 999, b"");
        ScriptedConnection::to("[::1]:7002").exchange(
            connect("[2001:db8::1]:22").as_bytes(),
            20,
            FORBIDDEN,
        );
        ScriptedConnection::to("127.0.0.1:7003")
            .exchange(connect("front.test:443").as_bytes(), 999, OK)
            .exchange(&client_hello("back.test", 15_000), 1400, b"");
        ScriptedConnection::to("127.0.0.1:7004").exchange(
            &client_hello("tls.test", 15_000),
            60_000,
            b"",
        );
        let get = format!("GET /{secret} HTTP/1.1\r\nCookie: {secret}\r\nHost: plain.test\r\n\r\n");
        ScriptedConnection::to("127.0.0.1:7005").exchange(get.as_bytes(), 7, OK);
        ScriptedConnection::to("127.0.0.1:7006")
            .exchange(b"\x05\x01\x02", 1, b"\x05\x02")
            .exchange(
                &[b"\x01\x02me\x10", secret.as_bytes()].concat(),
                99,
                b"\x01\x00",
            )
            .exchange(
                b"\x05\x01\x00\x03\x09five.test\x01\xbb",
                99,
                b"\x05\x05\x00\x01\0\0\0\0\0\0",
            );
        let four = [
            b"\x04\x01\x00\x50\0\0\0\x01",
            secret.as_bytes(),
            b"\0four.test\0",
        ]
        .concat();
        ScriptedConnection::to("127.0.0.1:7007").exchange(&four, 99, b"\0\x5b\0\0\0\0\0\0");
    });
    let expected = [
        "one.test 443 connect 127.0.0.1:7001",
        "2001:db8::1 22 connect [::1]:7002 denied",
        "front.test 443 connect 127.0.0.1:7003",
        "back.test 443 tls 127.0.0.1:7003 front.test:443",
        "tls.test 7004 tls",
        "plain.test 7005 http",
        "five.test 443 socks 127.0.0.1:7006 ECONNREFUSED",
        "four.test 80 socks 127.0.0.1:7007 denied",
    ];
    assert_eq!(destinations(&trail), expected);
    assert_eq!(trail.summaries("gap", &["gap.problem"]), [""; 0]);
    let findings = trail.summaries("finding", &["finding.rule", "finding.severity", "net.host"]);
    assert_eq!(findings, ["server-name-mismatch medium back.test"]);
    let file = fixture.query(&["sandboxes"])[0]["trail"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(!String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(&secret()));
}

fn a_request_belongs_to_the_process_that_connected(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let by_child = ScriptedConnection::to("127.0.0.1:7001");
        linux::wait(linux::fork(|| {
            by_child.exchange(b"CONNECT child.test:1 HTTP/1.1\r\n\r\n", 99, OK);
        }));
        let by_thread = ScriptedConnection::to("127.0.0.1:7002");
        let write = move || {
            by_thread.exchange(b"CONNECT thread.test:1 HTTP/1.1\r\n\r\n", 99, OK);
        };
        std::thread::spawn(write).join().unwrap();
    });
    let connector = &trail.summaries("net.connect", &["process.id"])[0];
    assert_eq!(
        trail.summaries("net.destination", &["net.host", "process.id"]),
        ["child.test", "thread.test"].map(|host| format!("{host} {connector}"))
    );
}

fn a_kept_connection_names_each_host_even_after_an_upload(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let connection = ScriptedConnection::to("127.0.0.1:7001");
        let upload = [
            b"PUT http://first.test/ HTTP/1.1\r\nContent-Length: 300000\r\n\r\n",
            &vec![b'x'; 300_000][..],
        ];
        connection.exchange(&upload.concat(), 30_000, OK);
        // A body is no request, whatever it looks like.
        for body in [
            &b"see /usr/share/doc for more"[..],
            b"GET http://body.test/ HTTP/1.1\r\n\r\n",
        ] {
            let head = format!(
                "PUT http://first.test/ HTTP/1.1\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            connection
                .exchange(head.as_bytes(), 99, b"HTTP/1.1 100 Continue\r\n\r\n")
                .exchange(body, 99, OK);
        }
        for _ in 0..20 {
            connection.exchange(b"GET http://first.test/a HTTP/1.1\r\n\r\n", 99, OK);
        }
        connection.exchange(
            b"GET http://second.test:81/ HTTP/1.1\r\n\r\n",
            99,
            FORBIDDEN,
        );
    });
    let expected = [
        "first.test 80 http 127.0.0.1:7001",
        "second.test 81 http 127.0.0.1:7001 denied",
    ];
    assert_eq!(destinations(&trail), expected);
}

fn a_request_may_travel_with_the_syn(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        // Both ends use Fast Open, and need no cookie for it.
        std::fs::write("/proc/sys/net/ipv4/tcp_fastopen", "1543").unwrap();
        let listener = TcpListener::bind("127.0.0.1:7001").unwrap();
        let socket = sys!(SYS_socket, libc::AF_INET, libc::SOCK_STREAM, 0);
        // SAFETY: nothing else owns this new descriptor.
        let client = unsafe { TcpStream::from_raw_fd(socket as i32) };
        let address: [u8; 16] = [2, 0, 0x1b, 0x59, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
        let request = b"CONNECT early.test:443 HTTP/1.1\r\n\r\n";
        sys!(
            SYS_sendto,
            client.as_raw_fd(),
            request.as_ptr(),
            request.len(),
            libc::MSG_FASTOPEN,
            address.as_ptr(),
            16
        );
        let server = listener.accept().unwrap().0;
        (&server).read_exact(&mut vec![0; request.len()]).unwrap();
        ScriptedConnection { client, server }.exchange(b"", 1, FORBIDDEN);
    });
    assert_eq!(
        destinations(&trail),
        ["early.test 443 connect 127.0.0.1:7001 denied"]
    );
}

fn other_protocols_leave_no_word_and_a_broken_request_leaves_a_gap(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        ScriptedConnection::to("127.0.0.1:7001")
            .exchange(b"", 1, b"220 ready\r\n")
            .exchange(b"EHLO mail.test\r\n", 99, b"250 ok\r\n");
        ScriptedConnection::to("127.0.0.1:7002").exchange(&[0xff; 100_000], 30_000, b"ok");
        ScriptedConnection::to("127.0.0.1:7003").exchange(
            &client_hello("cut.test", 500)[..300],
            999,
            b"",
        );
        std::thread::sleep(Duration::from_millis(50));
    });
    assert_eq!(destinations(&trail), [""; 0]);
    assert_eq!(
        trail.summaries("gap", &["gap.reason", "gap.problem"]),
        ["unreadable the destination of a TLS ClientHello could not be read"]
    );
}
