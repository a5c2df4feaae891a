//! Bytes as text, without losing any.

use std::fmt::Write;

/// What stands in place of a secret.
pub const MASK: &str = "[redacted]";

/// How the strings of one object are written. If any of them is not UTF-8, all are escaped, so that one flag on the
/// object tells a reader how to get the bytes back.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub escaped: bool,
}

impl Encoding {
    pub fn for_all<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Encoding {
        Encoding {
            escaped: strings
                .into_iter()
                .any(|bytes| str::from_utf8(bytes).is_err()),
        }
    }

    pub fn text(self, bytes: &[u8]) -> String {
        if !self.escaped {
            return String::from_utf8_lossy(bytes).into_owned();
        }
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(&chunk.valid().replace('\\', r"\\"));
            for byte in chunk.invalid() {
                let _ = write!(text, "\\x{byte:02x}");
            }
        }
        text
    }
}

/// The bytes of a string whose object has `escaped` set.
pub fn unescape(text: &str) -> Vec<u8> {
    let hex = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let Some(first) = rest.first() {
        let (byte, used) = match rest {
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b'x', high, low, ..] => {
                hex(&[*high, *low]).map_or((*first, 1), |byte| (byte, 4))
            }
            _ => (*first, 1),
        };
        bytes.push(byte);
        rest = &rest[used..];
    }
    bytes
}

/// A path's folder and its last component. This is done several times for each event, and `rsplit` is slow at it.
pub fn split_path(path: &str) -> (&str, &str) {
    memchr::memrchr(b'/', path.as_bytes()).map_or(("", path), |at| (&path[..at], &path[at + 1..]))
}

/// The last component of a path.
pub fn file_name(path: &str) -> &str {
    split_path(path).1
}

/// The longest start of `text` that fits in `max` bytes.
pub fn head(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_bytes_can_be_recovered(bytes in prop::collection::vec(prop_oneof![Just(b'\\'), Just(b'x'), any::<u8>()], 0..24)) {
            let encoding = Encoding::for_all([&bytes[..]]);
            let text = encoding.text(&bytes);
            prop_assert_eq!(if encoding.escaped { unescape(&text) } else { text.into_bytes() }, bytes);
        }
    }
}
