//! Finding the JSON objects in a body: server-sent events, lines, one slowly written array, or one object.

/// How deep in a JSON text its bytes so far have led.
#[derive(Default)]
pub struct JsonNesting {
    depth: u32,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonNesting {
    /// The length of the start of `bytes` that completes an object, if it does.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        let is_last = |byte: &u8| {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'"' => self.is_in_string = !self.is_in_string,
                b'{' if !self.is_in_string => self.depth += 1,
                b'}' if !self.is_in_string && self.depth > 0 => {
                    self.depth -= 1;
                    return self.depth == 0;
                }
                _ => {}
            }
            false
        };
        bytes.iter().position(is_last).map(|last| last + 1)
    }
}

#[derive(Default)]
pub struct JsonFramer {
    /// Unknown until a byte has come that is no space.
    is_sse: Option<bool>,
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
        if self.is_sse.is_none() {
            // The bytes of a byte-order mark are no ASCII.
            bytes = &bytes[bytes
                .iter()
                .position(u8::is_ascii_graphic)
                .unwrap_or(bytes.len())..];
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

    /// A last event may lack its blank line.
    pub fn finish(&mut self, on_object: &mut impl FnMut(&str)) {
        if self.is_sse == Some(true) {
            self.feed(b"\n\n", on_object);
        }
    }

    fn emit_pending(&mut self, on_object: &mut impl FnMut(&str)) {
        let pending = std::mem::take(&mut self.pending);
        if self.is_sse != Some(true) {
            return on_object(&String::from_utf8_lossy(
                &pending[memchr::memchr(b'{', &pending).unwrap_or(0)..],
            ));
        }
        if let Some(data) = pending.strip_prefix(b"data:") {
            self.data.extend(data);
        } else if pending.trim_ascii().is_empty() && !self.data.is_empty() {
            on_object(String::from_utf8_lossy(&std::mem::take(&mut self.data)).trim());
        }
    }
}
