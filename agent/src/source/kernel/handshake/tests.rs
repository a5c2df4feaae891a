//! Tests of handshakes, from bytes to steps.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;

/// Each turn is what the program sends, and then what it gets back.
type ByteTurns = Vec<(Vec<u8>, Vec<u8>)>;

fn client_hello(name: &str, padding: usize, fragment: Option<usize>) -> Vec<u8> {
    crate::http::client::install_crypto_provider();
    let provider = rustls::crypto::CryptoProvider::get_default().unwrap();
    let mut config = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    config.alpn_protocols = vec![vec![b'x'; 200]; padding / 200];
    config.max_fragment_size = fragment;
    let name = name.to_owned().try_into().unwrap();
    let mut client = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
    let mut bytes = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

/// Feeds the turns as the probes would, in pieces of this size.
fn steps_in_pieces(turns: &ByteTurns, size: usize) -> String {
    let mut handshake = Handshake::default();
    let mut steps = Vec::new();
    // The sequence numbers wrap around on the way.
    let mut starts = [u32::MAX - 20, u32::MAX - 3];
    for (sent, received) in turns {
        for (direction, (bytes, max)) in [(sent, REQUEST_MAX), (received, REPLY_MAX)]
            .into_iter()
            .enumerate()
        {
            let turn_start = starts[direction];
            for (index, piece) in bytes[..bytes.len().min(max)].chunks(size).enumerate() {
                let sequence = turn_start.wrapping_add((index * size) as u32);
                let position = StreamPosition {
                    inode: 1,
                    turn_start,
                    sequence,
                };
                steps.extend(match direction {
                    0 => handshake.on_sent(position, piece),
                    _ => handshake.on_received(position, piece),
                });
            }
            starts[direction] = turn_start.wrapping_add(bytes.len() as u32);
        }
    }
    steps.extend(handshake.finish());
    assert_eq!(handshake.buffered(), 0);
    let brief = |step: &HandshakeStep| match step {
        HandshakeStep::ProxyRequest(it) => format!("{:?} {} {}", it.via, it.host, it.port.unwrap()),
        HandshakeStep::ServerName(it) => format!("name {}", it.host),
        HandshakeStep::Verdict(verdict) => format!("{verdict:?}"),
        HandshakeStep::Unreadable(_) => "gap".into(),
    };
    steps.iter().map(brief).collect::<Vec<_>>().join(", ")
}

fn turns(turns: &[(&[u8], &[u8])]) -> ByteTurns {
    turns
        .iter()
        .map(|(sent, received)| (sent.to_vec(), received.to_vec()))
        .collect()
}

const OK: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
const FORBIDDEN: &[u8] = b"HTTP/1.1 403 Forbidden\r\n\r\nno";
const CONNECT: &[u8] = b"CONNECT A.Example.:443 HTTP/1.1\r\nHost: other\r\n\r\n";
const GET: &[u8] = b"GET http://u:pw@a.example/p?q=@b HTTP/1.1\r\n\r\n";

#[rustfmt::skip]
fn examples() -> Vec<(ByteTurns, &'static str)> {
    let hello = client_hello("b.example", 0, None);
    let upload = [b"PUT http://a.example:81/ HTTP/1.1\r\nContent-Length: 50000\r\n\r\n", &GET.repeat(1200)[..50_000]].concat();
    let long_url = [b"GET http://a.example/", &[b'x'; 30_000][..], b" HTTP/1.1\r\n\r\n"].concat();
    let long_head = [b"GET / HTTP/1.1\r\nHost: a.example\r\nCookie: ", &[b'x'; 30_000][..], b"\r\n\r\n"].concat();
    vec![
        (turns(&[(CONNECT, OK), (&hello, b"")]), "Connect a.example 443, Allowed, name b.example"),
        (turns(&[(&[CONNECT, &hello].concat(), OK)]), "Connect a.example 443, name b.example, Allowed"),
        (turns(&[(CONNECT, FORBIDDEN)]), "Connect a.example 443, Denied"),
        (turns(&[(CONNECT, b"HTTP/1.0 504 Timeout\n\n")]), "Connect a.example 443, Failed(110)"),
        (turns(&[(CONNECT, &[b"HTTP/1.1 407 Login\r\n\r\n", &[b'x'; 9000][..]].concat()), (CONNECT, OK)]),
            "Connect a.example 443, LoginNeeded, Connect a.example 443, Allowed"),
        (turns(&[(b"CONNECT [::FFFF:10.0.0.1]:22 HTTP/1.0\n\n", OK), (b"SSH-2.0-x\r\n", b"")]), "Connect 10.0.0.1 22, Allowed"),
        (turns(&[(b"CONNECT [2001:db8::1]:443 HTTP/1.1\r\n\r\n", b"SSH-2.0\r\n")]), "Connect 2001:db8::1 443, Unknown"),
        (turns(&[(GET, OK), (b"GET https://b.example HTTP/1.1\r\n\r\n", FORBIDDEN)]), "Http a.example 80, Allowed, Http b.example 443, DeniedOrPassedOn"),
        (turns(&[(GET, b"HTTP/1.1 403 No\r\nVia: 1.1 p\r\n\r\n")]), "Http a.example 80, Allowed"),
        (turns(&[(GET, b"HTTP/1.1 403 No\r\nVia: 1.1 p\r\nX-Squid-Error: E\r\n\r\n")]), "Http a.example 80, Denied"),
        (turns(&[(GET, b"HTTP/1.1 500 Oops\r\n\r\n")]), "Http a.example 80, Allowed"),
        (turns(&[(&upload, OK), (GET, OK)]), "Http a.example 81, Allowed, Http a.example 80, Allowed"),
        (turns(&[(b"PUT http://a.example/ HTTP/1.1\r\nContent-Length: 2\r\n\r\n", b"HTTP/1.1 100 Go\r\n\r\n"), (b"\x16\x03", FORBIDDEN)]),
            "Http a.example 80, DeniedOrPassedOn"),
        (turns(&[(&[GET, GET].concat(), OK)]), "Http a.example 80, Http a.example 80, Allowed, Unknown"),
        (turns(&[(b"\r\nGET /x HTTP/1.1\r\nhOsT:  [::1]:8080 \r\n\r\n", OK)]), "name ::1"),
        (turns(&[(&long_url, OK)]), "Http a.example 80, Allowed"),
        (turns(&[(b"PUT http://a.example/ HTTP/1.1\r\nContent-Length: 46\r\n\r\n", b"HTTP/1.1 100 Go\r\n\r\n"), (b"GET http://body.example/ HTTP/1.1\r\n\r\n", OK), (GET, OK)]),
            "Http a.example 80, Allowed, Http a.example 80, Allowed"),
        (turns(&[(GET, b"HTTP/1.1 404 No\r\nServer: oauth2-proxy\r\n\r\n")]), "Http a.example 80, Allowed"),
        (turns(&[(&long_head, OK)]), "name a.example"),
        (turns(&[(&client_hello("big.example", 15_000, None), b"")]), "name big.example"),
        (turns(&[(&client_hello("cut.example", 2000, Some(64)), b"")]), "name cut.example"),
        (turns(&[(b"\x04\x01\x00\x50\x0a\x00\x00\x01me\x00", b"\x00\x5a\0\0\0\0\0\0")]), "Socks 10.0.0.1 80, Allowed"),
        (turns(&[(b"\x04\x01\x01\xbb\x00\x00\x00\x01\x00a.example\x00", b"\x00\x5b\0\0\0\0\0\0")]), "Socks a.example 443, Denied"),
        (turns(&[(b"\x05\x01\x02", b"\x05\x02"), (b"\x01\x02me\x02pw", b"\x01\x00"), (b"\x05\x01\x00\x03\x09a.example\x01\xbb", b"\x05\x00\x00\x01\0\0\0\0\0\0"), (&hello, b"")]),
            "Socks a.example 443, Allowed, name b.example"),
        (turns(&[(b"\x05\x01\x00\x05\x01\x00\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x00\x16", b"\x05\x00\x05\x02\x00\x01")]), "Socks ::1 22, Denied"),
        // Recognised, but not readable.
        (turns(&[(b"GET http://a.exam", OK)]), "gap"),
        (turns(&[(b"CONNECT a.exam", b"")]), "gap"),
        (turns(&[(b"CONNECT a%1b[2J:443 HTTP/1.1\r\n\r\n", OK)]), "gap"),
        (turns(&[(&hello[..100], b"")]), "gap"),
        (turns(&[(b"\x05\x01\x00", b"\x05\x00"), (b"\x05\x01\x00\x03\x03a/b\x00\x50", b"")]), "gap"),
        (turns(&[(b"\x05\x01\x00", b"\x05\x00"), (b"\x05\x03\x00\x01\0\0\0\0\0\0", b"")]), "gap"),
        // Nothing to say.
        (turns(&[(&client_hello("10.0.0.1", 0, None), b"")]), ""),
        (turns(&[(b"GET / HTTP/1.0\r\n\r\n", OK)]), ""),
        (turns(&[(b"GET /key\r\n", b"+OK\r\n")]), ""),
        (turns(&[(b"CONNECT {\"verbose\":false}\r\n", b"+OK\r\n")]), ""),
        (turns(&[(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"")]), ""),
        (turns(&[(b"\x05\x00\x0b\x03\x10\0\0\0", b"")]), ""),
        (turns(&[(b"\x04\x01\x00\x00\x01\x02\x03\x04\x05\x00", b"")]), ""),
        (turns(&[(b"\x16\x00\x00\x00\x01\x02\x03", b"")]), ""),
        (turns(&[(b"hello", b"")]), ""),
    ]
}

#[test]
fn each_example_reads_the_same_in_pieces_of_any_size() {
    for (turns, expected) in examples() {
        let is_small = turns.iter().all(|(sent, _)| sent.len() < 5000);
        for size in [if is_small { 1 } else { 97 }, 200, 1460, REQUEST_MAX] {
            let start = String::from_utf8_lossy(&turns[0].0[..turns[0].0.len().min(40)]);
            assert_eq!(
                steps_in_pieces(&turns, size),
                expected,
                "{start:?} by {size}"
            );
        }
    }
}

#[test]
fn a_reply_may_come_out_of_order_and_twice() {
    let at = |sequence| StreamPosition {
        inode: 1,
        turn_start: 7,
        sequence,
    };
    let mut handshake = Handshake::default();
    handshake.on_sent(at(7), CONNECT);
    assert_eq!(handshake.on_received(at(17), &FORBIDDEN[10..]), []);
    assert_eq!(handshake.on_received(at(7), &FORBIDDEN[..4]), []);
    let denied = HandshakeStep::Verdict(ProxyVerdict::Denied);
    assert_eq!(handshake.on_received(at(7), &FORBIDDEN[..12]), [denied]);
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn damaged_bytes_give_nothing_but_hosts(
        example in 0..22_usize,
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        size in 50..500_usize,
    ) {
        static EXAMPLES: std::sync::LazyLock<Vec<(ByteTurns, &str)>> = std::sync::LazyLock::new(examples);
        let mut turns = EXAMPLES[example].0.clone();
        for (at, byte) in damage {
            let turn = at.index(turns.len());
            let sent = &mut turns[turn].0;
            let offset = at.index(sent.len().min(200));
            sent[offset] = byte;
        }
        let steps = steps_in_pieces(&turns, size);
        prop_assert!(steps.bytes().all(|it| it.is_ascii_alphanumeric() || b" ,.:-_()".contains(&it)), "{steps}");
    }
}
