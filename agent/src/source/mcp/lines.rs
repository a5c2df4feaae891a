//! Reassembles lines from a stream's chunks, in bounded memory.

/// The longest message that is parsed. Longer ones are passed on all the same.
pub const MESSAGE_MAX: usize = 16 << 20;
/// How much of each end of a longer message is kept, to find its id in.
const END_LEN: usize = 512;

#[derive(Debug, PartialEq)]
pub enum McpLine<'a> {
    Whole(&'a [u8]),
    TooLong { head: &'a [u8], tail: &'a [u8] },
}

pub struct LineSplitter {
    limit: usize,
    pending: Vec<u8>,
    is_too_long: bool,
}

impl LineSplitter {
    pub fn with_limit(limit: usize) -> LineSplitter {
        LineSplitter {
            limit,
            pending: Vec::new(),
            is_too_long: false,
        }
    }

    /// Calls `on_line` for each line that `chunk` completes.
    pub fn feed(&mut self, chunk: &[u8], mut on_line: impl FnMut(McpLine)) {
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend(piece);
            if self.pending.len() > self.limit {
                self.pending.drain(END_LEN..self.pending.len() - END_LEN);
                self.is_too_long = true;
            }
            if piece.ends_with(b"\n") {
                self.finish(&mut on_line);
            }
        }
    }

    /// Calls `on_line` with any incomplete line, as at the end of the stream.
    pub fn finish(&mut self, mut on_line: impl FnMut(McpLine)) {
        let line = std::mem::take(&mut self.pending);
        if std::mem::take(&mut self.is_too_long) {
            on_line(McpLine::TooLong {
                head: &line[..END_LEN],
                tail: &line[line.len() - END_LEN..],
            });
        } else if !line.is_empty() {
            on_line(McpLine::Whole(&line));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn lines_do_not_depend_on_the_chunks(text in "[ab\r\n]{0,40}", size in 1..10_usize) {
            let mut lines = LineSplitter::with_limit(MESSAGE_MAX);
            let mut found = Vec::new();
            let mut on_line = |line: McpLine| found.push(format!("{line:?}"));
            for chunk in text.as_bytes().chunks(size) {
                lines.feed(chunk, &mut on_line);
            }
            lines.finish(&mut on_line);
            let describe = |line: &str| format!("{:?}", McpLine::Whole(line.as_bytes()));
            let expected: Vec<_> = text.split_inclusive('\n').map(describe).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
