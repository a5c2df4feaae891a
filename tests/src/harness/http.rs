//! HTTP by hand, so that a test sees and controls every byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use serde_json::Value;

use super::{SpawnExt, signal};

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

/// A request or a response.
#[derive(Debug, Default)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    pub fn read_head(from: &mut impl BufRead) -> Message {
        let mut message = Message::default();
        while from.read_line(&mut message.head).unwrap_or(0) > 2 {}
        message
    }

    pub fn read(from: &mut impl BufRead) -> Message {
        let mut message = Message::read_head(from);
        if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = read_chunk(from) {
                message.body.extend(chunk);
            }
        } else {
            let len = message
                .header("content-length")
                .map_or(0, |len| len.parse().unwrap());
            message.body.reserve(len as usize);
            from.take(len).read_to_end(&mut message.body).unwrap();
        }
        message
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(its, _)| its.eq_ignore_ascii_case(name))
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
pub fn read_chunk(from: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut size = String::new();
    from.read_line(&mut size).ok()?;
    let mut chunk = vec![0; usize::from_str_radix(size.trim(), 16).ok()? + 2];
    from.read_exact(&mut chunk).ok()?;
    chunk.truncate(chunk.len() - 2);
    if chunk.is_empty() { None } else { Some(chunk) }
}

pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

pub const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

pub struct Connection {
    pub line: BufReader<TcpStream>,
    host: String,
    path: String,
}

impl Connection {
    pub fn to(url: &str) -> Connection {
        let rest = url.trim_start_matches("http://");
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let stream = TcpStream::connect(host).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        Connection {
            line: BufReader::new(stream),
            host: host.into(),
            path: path.into(),
        }
    }

    /// `headers` may replace the usual ones.
    pub fn send(&mut self, method: &str, path: &str, headers: &[&str], body: &[u8]) {
        let usual = [
            format!("Host: {}", self.host),
            format!("Content-Length: {}", body.len()),
        ];
        let kept = usual.iter().filter(|usual| {
            !headers
                .iter()
                .any(|given| given.split(':').next() == usual.split(':').next())
        });
        let lines: String = kept
            .map(String::as_str)
            .chain(headers.iter().copied())
            .map(|line| format!("{line}\r\n"))
            .collect();
        let head = format!("{method} {}{path} HTTP/1.1\r\n{lines}\r\n", self.path);
        let stream = self.line.get_mut();
        // A small request goes in one write; a large body is not worth copying.
        if body.len() > 4096 {
            stream.write_all(head.as_bytes()).unwrap();
            stream.write_all(body).unwrap();
        } else {
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    }

    pub fn post(&mut self, path: &str, headers: &[&str], body: &[u8]) -> Message {
        self.send("POST", path, headers, body);
        Message::read(&mut self.line)
    }
}

/// Answers every request on loopback, for as long as the suite runs. Returns its URL.
pub fn serve(answer: impl Fn(Message, &mut TcpStream) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = std::sync::Arc::new(answer);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || serve_connection(stream, &*answer));
        }
    });
    url
}

fn serve_connection(mut stream: TcpStream, handler: &impl Fn(Message, &mut TcpStream)) {
    stream.set_nodelay(true).unwrap();
    let mut reader = BufReader::new(stream.try_clone().unwrap());
    loop {
        let request = Message::read(&mut reader);
        if request.head.is_empty() {
            return;
        }
        handler(request, &mut stream);
    }
}

/// A proxy or a bridge, which has printed its URL.
pub struct Listener {
    pub process: Child,
    pub url: String,
}

impl Listener {
    #[track_caller]
    pub fn start(command: &mut Command) -> Listener {
        let mut process = command.start();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let url = line.trim().rsplit(' ').next().unwrap().to_owned();
        if url.is_empty() {
            panic!("{}", super::stderr(&process.wait_with_output().unwrap()));
        }
        Listener { process, url }
    }

    pub fn connect(&self) -> Connection {
        Connection::to(&self.url)
    }

    /// Returns what it said on stderr.
    #[track_caller]
    pub fn stop(self) -> String {
        signal(self.process.id().into(), libc::SIGTERM);
        let output = self.process.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        super::stderr(&output)
    }
}
