//! Real proxies and a web server on loopback. They run outside the recording.

use std::io::{BufRead, BufReader, Lines};
use std::net::TcpStream;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use crate::harness::{Fixture, RunExt, test_program, wait_until};

/// Tests share a network namespace, so each proxy needs a port of its own.
static NEXT_PORT: AtomicU16 = AtomicU16::new(13_100);

pub const PROXY_LOGIN: &str = "agent:open-sesame-7";

/// A server that is ended when this is dropped.
pub struct BackgroundServer(Child);

impl Drop for BackgroundServer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The server of every host under `.test`.
pub struct Origin {
    server: BackgroundServer,
    log: Lines<BufReader<ChildStdout>>,
    pub http: u16,
    pub https: u16,
}

impl Origin {
    pub fn start(fixture: &Fixture) -> Origin {
        let certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -keyout ../origin.key -out ../origin.pem";
        fixture
            .command(["openssl"])
            .args(certificate.split(' '))
            .assert_success();
        let mut server = fixture
            .command(["python3"])
            .arg(test_program("origin.py"))
            .args(["../origin.pem", "../origin.key"])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(server.stdout.take().unwrap()).lines();
        let ports = log.next().unwrap().unwrap();
        let (http, https) = ports.split_once(' ').unwrap();
        Origin {
            http: http.parse().unwrap(),
            https: https.parse().unwrap(),
            server: BackgroundServer(server),
            log,
        }
    }

    /// Stops it, and returns each `HOST:PORT` that a request really reached, in order of name.
    pub fn into_reached(self) -> Vec<String> {
        drop(self.server);
        let mut hosts: Vec<_> = self.log.map(Result::unwrap).collect();
        hosts.sort();
        hosts.dedup();
        hosts
    }
}

pub fn free_port() -> u16 {
    NEXT_PORT.fetch_add(1, Ordering::Relaxed)
}

/// Writes the settings of a tinyproxy that refuses `denied.test`, and returns its command.
pub fn tinyproxy_command(fixture: &Fixture, port: u16) -> String {
    let filter = fixture.path("../filter");
    fixture.write("../filter", "^denied\\.test$\n");
    let settings =
        format!("Port {port}\nListen 127.0.0.1\nLogLevel Critical\nFilter \"{filter}\"\n");
    fixture.write("../tinyproxy.conf", &settings);
    format!("tinyproxy -d -c {}", fixture.path("../tinyproxy.conf"))
}

pub fn tinyproxy(fixture: &Fixture) -> (BackgroundServer, u16) {
    let port = free_port();
    (
        start(fixture, &tinyproxy_command(fixture, port), port),
        port,
    )
}

/// It wants [`PROXY_LOGIN`], refuses `denied.test`, and keeps connections alive.
pub fn squid(fixture: &Fixture) -> (BackgroundServer, u16) {
    let port = free_port();
    let settings = format!(
        "http_port 127.0.0.1:{port}
        auth_param basic program /usr/lib/squid/basic_fake_auth
        acl known proxy_auth REQUIRED
        acl refused dstdomain denied.test
        http_access deny !known
        http_access deny refused
        http_access allow all
        cache deny all
        cache_mem 1 MB
        cache_log /dev/null
        access_log none
        pid_filename none
        pinger_enable off
        max_filedescriptors 1024
        visible_hostname proxy.test
        dns_nameservers 127.0.0.1"
    );
    fixture.write("../squid.conf", &settings);
    let command = format!("squid -N -n e2e{port} -f {}", fixture.path("../squid.conf"));
    (start(fixture, &command, port), port)
}

/// A SOCKS 5 proxy that wants [`PROXY_LOGIN`].
pub fn microsocks(fixture: &Fixture) -> (BackgroundServer, u16) {
    let port = free_port();
    let (user, password) = PROXY_LOGIN.split_once(':').unwrap();
    let command = format!("microsocks -i 127.0.0.1 -p {port} -u {user} -P {password}");
    (start(fixture, &command, port), port)
}

fn start(fixture: &Fixture, command: &str, port: u16) -> BackgroundServer {
    let mut command = fixture.command(command.split(' '));
    let server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let server = BackgroundServer(server.unwrap());
    wait_until("the proxy to listen", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    server
}
