//! What the probes cost a sandbox's TCP traffic on loopback, where nothing hides it.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use super::compare_over;
use crate::harness::{Fixture, RunExt, action, linux, stdout};

const ROUNDS: usize = 41;
const BLOCK: usize = 128 * 1024;
const BLOCKS: u32 = 8 * 1024;
const CONNECTIONS: u32 = 2000;
const REQUEST: &[u8] = b"CONNECT host.test:443 HTTP/1.1\r\nHost: host.test:443\r\n\r\n";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";

/// A client and its proxy's end, after the proxy has agreed.
fn open_tunnel(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut server = listener.accept().unwrap().0;
    client.write_all(REQUEST).unwrap();
    server.read_exact(&mut [0; REQUEST.len()]).unwrap();
    server.write_all(REPLY).unwrap();
    client.read_exact(&mut [0; REPLY.len()]).unwrap();
    (client, server)
}

fn listen() -> TcpListener {
    // A new namespace has no connections left waiting from the last round.
    linux::unshare_network();
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// Prints the nanoseconds that one block takes through a tunnel, between two threads.
fn bulk() {
    let (mut client, mut server) = open_tunnel(&listen());
    let started = Instant::now();
    let reader = std::thread::spawn(move || {
        let mut block = vec![0; BLOCK];
        while server.read(&mut block).unwrap() > 0 {}
    });
    let block = vec![0xff; BLOCK];
    for _ in 0..BLOCKS {
        client.write_all(&block).unwrap();
    }
    drop(client);
    reader.join().unwrap();
    println!("{}", started.elapsed().as_nanos() / u128::from(BLOCKS));
}

/// Prints the nanoseconds that it takes to open a tunnel and to close it, both ends included.
fn connections() {
    let listener = listen();
    let started = Instant::now();
    for _ in 0..CONNECTIONS {
        open_tunnel(&listener);
    }
    println!("{}", started.elapsed().as_nanos() / u128::from(CONNECTIONS));
}

pub fn run(fixture: &Fixture) {
    let sandtrail = fixture.public_sandtrail();
    for (title, work, tunnels) in [
        ("128 KiB through a tunnel", bulk as fn(), 1),
        ("a new connection, with a CONNECT", connections, CONNECTIONS),
    ] {
        let measure = |prefix: &[&str]| -> f64 {
            let mut command =
                fixture.command(prefix.iter().map(OsString::from).chain(action::argv(work)));
            stdout(&command.assert_success()).trim().parse().unwrap()
        };
        let recorded = || {
            let nanoseconds = measure(&[&sandtrail, "run", "--require-kernel", "--"]);
            let destinations = fixture.query(&["events", "--type", "net.destination,gap"]);
            assert_eq!(destinations.len(), tunnels as usize);
            nanoseconds
        };
        // Without the egress probe, no connection has a first byte to pass on.
        let without_requests = || {
            measure(&[
                "env",
                "SANDTRAIL_SKIP_PROBE=packet_out",
                &sandtrail,
                "run",
                "--",
            ])
        };
        compare_over(
            ROUNDS,
            title,
            &[
                ("bare", &|| measure(&[])),
                ("bare again", &|| measure(&[])),
                ("sandtrail", &recorded),
                ("sandtrail, no destinations", &without_requests),
            ],
        );
    }
}
