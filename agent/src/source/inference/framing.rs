//! Splits a streamed body into JSON objects. The body may be server-sent events, JSON lines, an
//! array, a single object, or an AWS event stream.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::source::json::LazyObject;

/// Tracks the nesting depth of JSON text that arrives in pieces.
#[derive(Default)]
pub struct JsonNesting {
    depth: u32,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonNesting {
    /// If `bytes` completes an object, returns how many of them belong to it.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, byte) in bytes.iter().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'"' => self.is_in_string = !self.is_in_string,
                b'{' if !self.is_in_string => self.depth += 1,
                b'}' if !self.is_in_string && self.depth > 0 => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Some(index + 1);
                    }
                }
                _ => {}
            }
        }
        None
    }
}

#[derive(Default)]
pub struct JsonFramer {
    /// Whether the body is server-sent events. Unknown until its first printable byte.
    is_sse: Option<bool>,
    is_aws_stream: bool,
    nesting: JsonNesting,
    /// The line or the object so far.
    pending: Vec<u8>,
    /// The event's data so far.
    data: Vec<u8>,
}

impl JsonFramer {
    pub fn len(&self) -> usize {
        self.pending.len() + self.data.len()
    }

    pub fn feed(&mut self, mut bytes: &[u8], on_object: &mut impl FnMut(&str)) {
        // Such a stream starts with a length, whose first byte is 0.
        self.is_aws_stream |= self.is_sse.is_none() && bytes.first() == Some(&0);
        if self.is_aws_stream {
            return self.feed_aws_stream(bytes, on_object);
        }
        if self.is_sse.is_none() {
            // Skips whitespace and any byte-order mark.
            let start = bytes.iter().position(u8::is_ascii_graphic);
            bytes = &bytes[start.unwrap_or(bytes.len())..];
            self.is_sse = bytes.first().map(|first| !matches!(first, b'{' | b'['));
        }
        while !bytes.is_empty() {
            let end = match self.is_sse {
                Some(true) => memchr::memchr(b'\n', bytes).map(|at| at + 1),
                _ => self.nesting.feed(bytes),
            };
            let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
            self.pending.extend(piece);
            bytes = rest;
            if end.is_some() {
                self.emit_pending(on_object);
            }
        }
    }

    /// A message is its length, its headers' length, a checksum, the headers, JSON and a checksum.
    fn feed_aws_stream(&mut self, bytes: &[u8], on_object: &mut impl FnMut(&str)) {
        const PRELUDE_LEN: usize = 12;
        self.pending.extend(bytes);
        let mut rest = &self.pending[..];
        while let ([total, headers, ..], _) = rest.as_chunks() {
            let [total, headers] = [total, headers].map(|it| u32::from_be_bytes(*it) as usize);
            let Some((message, later)) = rest.split_at_checked(total.max(PRELUDE_LEN)) else {
                break;
            };
            rest = later;
            let payload = message.get(PRELUDE_LEN + headers..message.len() - 4);
            let payload = String::from_utf8_lossy(payload.unwrap_or_default());
            match LazyObject::parse(&payload).and_then(|it| it.text("bytes")) {
                Some(event) => on_object(&String::from_utf8_lossy(
                    &BASE64_STANDARD.decode(event).unwrap_or_default(),
                )),
                None => on_object(r#"{"type":"error"}"#),
            }
        }
        self.pending.drain(..self.pending.len() - rest.len());
    }

    /// A last event may lack its blank line.
    pub fn finish(&mut self, on_object: &mut impl FnMut(&str)) {
        if self.is_sse == Some(true) {
            self.feed(b"\n\n", on_object);
        }
    }

    fn emit_pending(&mut self, on_object: &mut impl FnMut(&str)) {
        let pending = std::mem::take(&mut self.pending);
        if self.is_sse != Some(true) {
            let start = memchr::memchr(b'{', &pending).unwrap_or(0);
            on_object(&String::from_utf8_lossy(&pending[start..]));
            return;
        }
        if let Some(data) = pending.strip_prefix(b"data:") {
            self.data.extend(data);
        } else if pending.trim_ascii().is_empty() && !self.data.is_empty() {
            on_object(String::from_utf8_lossy(&std::mem::take(&mut self.data)).trim());
        }
    }
}
