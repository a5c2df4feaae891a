//! DNS queries, and the host names that they add to later connections.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use crate::harness::{Fixture, Trail, linux};

tests! {
    a_query_on_an_unconnected_socket_names_the_next_connect,
    the_c_librarys_lookups_are_seen ["getent"],
    queries_over_tcp_and_ipv6_and_those_that_fail,
}

fn encode_query(name: &str) -> Vec<u8> {
    let labels = name
        .split('.')
        .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
        .into_iter()
        .chain(labels)
        .chain([0, 0, 1, 0, 1])
        .collect()
}

/// Names that start with `api` are an alias of `edge`, which is 127.0.0.9 and has no IPv6 address.
/// No other exists.
fn encode_response(encode_query: &[u8]) -> Vec<u8> {
    let mut reply = encode_query.to_vec();
    let wants_ipv4 = encode_query[encode_query.len() - 3] == 1;
    let exists = encode_query[13..16].eq_ignore_ascii_case(b"api");
    // The header's flags: a response, with the code NOERROR or NXDOMAIN.
    reply[2] = 0x81;
    reply[3] = if exists { 0x80 } else { 0x83 };
    if exists && wants_ipv4 {
        reply[7] = 2;
        reply.extend(b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x06\x04edge\0");
        reply.extend(b"\x04edge\0\0\x01\0\x01\0\0\0\x3c\0\x04\x7f\0\0\x09");
    }
    reply
}

fn serve_udp(address: &str) {
    let server = UdpSocket::bind(address).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((len, client)) = server.recv_from(&mut buffer) {
            server
                .send_to(&encode_response(&buffer[..len]), client)
                .unwrap();
        }
    });
}

fn queries(trail: &Trail) -> Vec<String> {
    assert!(
        trail
            .of_type("dns.query")
            .iter()
            .all(|query| query["process"]["pid"].is_u64())
    );
    trail.summaries(
        "dns.query",
        &["dns.name", "dns.type", "dns.rcode", "dns.answers"],
    )
}

fn a_query_on_an_unconnected_socket_names_the_next_connect(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        serve_udp("127.0.0.1:53");
        drop(TcpStream::connect("127.0.0.9:443"));
        let client = UdpSocket::bind("0.0.0.0:0").unwrap();
        client
            .send_to(&encode_query("API.example.test"), "127.0.0.1:53")
            .unwrap();
        client.recv(&mut [0; 512]).unwrap();
        drop(TcpStream::connect("127.0.0.9:443"));
    });
    assert_eq!(
        queries(&trail),
        [r#"api.example.test A NOERROR ["edge","127.0.0.9"]"#]
    );
    let connects: Vec<_> = trail
        .network_summaries()
        .into_iter()
        .filter(|line| line.starts_with("connect tcp"))
        .collect();
    assert_eq!(
        connects,
        [
            "connect tcp 127.0.0.9 443 ECONNREFUSED",
            "connect tcp 127.0.0.9 443 api.example.test ECONNREFUSED"
        ]
    );
}

fn the_c_librarys_lookups_are_seen(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        linux::unshare_mounts();
        for (file, text) in [
            ("resolv.conf", "nameserver 127.0.0.1\n"),
            ("nsswitch.conf", "hosts: dns\n"),
        ] {
            std::fs::write(file, text).unwrap();
            linux::bind_mount(file, &format!("/etc/{file}"));
        }
        serve_udp("127.0.0.1:53");
        assert!(
            std::process::Command::new("getent")
                .args(["ahosts", "api.example.test"])
                .output()
                .unwrap()
                .status
                .success()
        );
    });
    let mut found = queries(&trail);
    found.sort();
    assert_eq!(
        found,
        [
            r#"api.example.test A NOERROR ["edge","127.0.0.9"]"#,
            "api.example.test AAAA NOERROR []"
        ]
    );
    assert!(
        trail
            .summaries("dns.query", &["process.exe"])
            .iter()
            .all(|exe| exe.ends_with("/getent"))
    );
}

fn queries_over_tcp_and_ipv6_and_those_that_fail(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let listener = TcpListener::bind("127.0.0.1:53").unwrap();
        let mut client = TcpStream::connect("127.0.0.1:53").unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let framed = |message: Vec<u8>| [vec![0, message.len() as u8], message].concat();
        client.write_all(&framed(encode_query("api.test"))).unwrap();
        let _len = server.read(&mut [0; 512]).unwrap();
        server
            .write_all(&framed(encode_response(&encode_query("api.test"))))
            .unwrap();
        let _len = client.read(&mut [0; 512]).unwrap();

        serve_udp("[::1]:53");
        let client = UdpSocket::bind("[::]:0").unwrap();
        client.connect("[::1]:53").unwrap();
        client.send(&encode_query("absent.test")).unwrap();
        client.recv(&mut [0; 512]).unwrap();
        UdpSocket::bind("0.0.0.0:0")
            .unwrap()
            .send_to(&encode_query("unheard.test"), "127.0.0.2:53")
            .unwrap();
    });
    assert_eq!(
        queries(&trail),
        [
            r#"api.test A NOERROR ["edge","127.0.0.9"]"#,
            "absent.test A NXDOMAIN []",
            "unheard.test A"
        ]
    );
}
