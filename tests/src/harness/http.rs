//! HTTP by hand, so that a test sees and controls every byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use serde_json::Value;

use super::{RunExt, send_signal};

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

/// A request or a response.
#[derive(Debug, Default)]
pub struct HttpMessage {
    pub head: String,
    pub body: Vec<u8>,
}

impl HttpMessage {
    pub fn read_head(reader: &mut impl BufRead) -> HttpMessage {
        let mut message = HttpMessage::default();
        while reader.read_line(&mut message.head).unwrap_or(0) > 2 {}
        message
    }

    pub fn read(reader: &mut impl BufRead) -> HttpMessage {
        let mut message = HttpMessage::read_head(reader);
        if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = read_chunk(reader) {
                message.body.extend(chunk);
            }
        } else {
            let len = message
                .header("content-length")
                .map_or(0, |len| len.parse().unwrap());
            message.body.reserve(len as usize);
            reader.take(len).read_to_end(&mut message.body).unwrap();
        }
        message
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, it)| it)
    }

    pub fn status(&self) -> u16 {
        self.head
            .split(' ')
            .nth(1)
            .map_or(0, |status| status.parse().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{}{}", self.head, String::from_utf8_lossy(&self.body)))
    }
}

/// `None` at the body's end, or if it breaks off.
pub fn read_chunk(reader: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut size = String::new();
    reader.read_line(&mut size).ok()?;
    let mut chunk = vec![0; usize::from_str_radix(size.trim(), 16).ok()? + 2];
    reader.read_exact(&mut chunk).ok()?;
    chunk.truncate(chunk.len() - 2);
    if chunk.is_empty() { None } else { Some(chunk) }
}

pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

pub const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

pub struct HttpConnection {
    pub stream: BufReader<TcpStream>,
    host: String,
    path: String,
}

impl HttpConnection {
    pub fn open(url: &str) -> HttpConnection {
        let rest = url.trim_start_matches("http://");
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let stream = TcpStream::connect(host).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        HttpConnection {
            stream: BufReader::new(stream),
            host: host.into(),
            path: path.into(),
        }
    }

    /// `headers` may replace the usual ones.
    pub fn send(&mut self, method: &str, path: &str, headers: &[&str], body: &[u8]) {
        let defaults = [
            format!("Host: {}", self.host),
            format!("Content-Length: {}", body.len()),
        ];
        let kept = defaults.iter().filter(|defaults| {
            !headers
                .iter()
                .any(|header| header.split(':').next() == defaults.split(':').next())
        });
        let lines: String = kept
            .map(String::as_str)
            .chain(headers.iter().copied())
            .map(|line| format!("{line}\r\n"))
            .collect();
        let head = format!("{method} {}{path} HTTP/1.1\r\n{lines}\r\n", self.path);
        let stream = self.stream.get_mut();
        // A small request goes in one write; a large body is not worth copying.
        if body.len() > 4096 {
            stream.write_all(head.as_bytes()).unwrap();
            stream.write_all(body).unwrap();
        } else {
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    }

    pub fn post(&mut self, path: &str, headers: &[&str], body: &[u8]) -> HttpMessage {
        self.send("POST", path, headers, body);
        HttpMessage::read(&mut self.stream)
    }
}

/// Answers every request on loopback, for as long as the suite runs. Returns its URL.
pub fn serve(handler: impl Fn(HttpMessage, &mut TcpStream) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let handler = std::sync::Arc::new(handler);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handler = handler.clone();
            std::thread::spawn(move || serve_connection(stream, &*handler));
        }
    });
    url
}

fn serve_connection(mut stream: TcpStream, handler: &impl Fn(HttpMessage, &mut TcpStream)) {
    stream.set_nodelay(true).unwrap();
    let mut reader = BufReader::new(stream.try_clone().unwrap());
    loop {
        let request = HttpMessage::read(&mut reader);
        if request.head.is_empty() {
            return;
        }
        handler(request, &mut stream);
    }
}

/// A proxy or a bridge, which has printed its URL.
pub struct ServerProcess {
    pub process: Child,
    pub url: String,
}

impl ServerProcess {
    #[track_caller]
    pub fn start(command: &mut Command) -> ServerProcess {
        let mut process = command.spawn_piped();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let url = line.trim().rsplit(' ').next().unwrap().to_owned();
        if url.is_empty() {
            panic!("{}", super::stderr(&process.wait_with_output().unwrap()));
        }
        ServerProcess { process, url }
    }

    pub fn connect(&self) -> HttpConnection {
        HttpConnection::open(&self.url)
    }

    /// Stops the server, which must exit with 0, and returns its stderr.
    #[track_caller]
    pub fn stop(self) -> String {
        send_signal(self.process.id().into(), libc::SIGTERM);
        let output = self.process.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        super::stderr(&output)
    }
}
