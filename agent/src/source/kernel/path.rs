//! Absolute paths, from the kernel's walks and from the names that programs pass.

use sandtrail_common::kernel::{Tag, part};

use super::record::{ProbeRecord, RecordPart};

/// Replaces the leading folders of a path that was too deep to record.
const ELLIPSIS: &[u8] = "/…".as_bytes();

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawPath {
    pub bytes: Vec<u8>,
    pub truncated: bool,
}

impl RawPath {
    pub fn root() -> RawPath {
        RawPath::default().or_root()
    }

    /// Builds a path from the components that the probes collected, leaf first.
    pub fn from_walk(walk: RecordPart) -> RawPath {
        let mut components = walk.bytes.rsplit(|byte| *byte == 0).skip(1).peekable();
        let mut path = RawPath {
            bytes: Vec::with_capacity(walk.bytes.len() + 1),
            truncated: walk.has(part::TRUNCATED),
        };
        if walk.has(part::DETACHED) {
            match components.peek() {
                Some([]) => path.bytes.extend(b"/pipe:"),
                // The kernel knows the object, but none of its names.
                Some([b'/']) => path.truncated = true,
                _ => {}
            }
            components.next_if(|name| matches!(name, [] | [b'/']));
        }
        if path.truncated {
            path.bytes.extend(ELLIPSIS);
        }
        for component in components {
            path.push(component);
        }
        path.or_root()
    }

    pub fn push(&mut self, component: &[u8]) {
        if self.bytes != b"/" {
            self.bytes.push(b'/');
        }
        self.bytes.extend_from_slice(component);
    }

    pub fn pop(&mut self) {
        let last_slash = self.bytes.iter().rposition(|byte| *byte == b'/');
        self.bytes.truncate(last_slash.unwrap_or(0).max(1));
    }

    fn or_root(mut self) -> RawPath {
        if self.bytes.is_empty() {
            self.bytes.push(b'/');
        }
        self
    }

    /// Follows `name` from here as if nothing on the way were a symbolic link.
    pub fn join(mut self, name: &[u8]) -> RawPath {
        if name.starts_with(b"/") {
            self = RawPath::root();
        }
        for component in components(name) {
            if component == b".." {
                self.pop()
            } else {
                self.push(component)
            }
        }
        self
    }
}

pub fn components(name: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    name.split(|byte| *byte == b'/')
        .filter(|component| !matches!(component, [] | [b'.']))
}

/// A name as a program gave it: a folder that the kernel resolved, and the components that remain.
pub struct UnresolvedPath<'a> {
    pub base: RawPath,
    pub rest: Vec<&'a [u8]>,
}

impl<'a> UnresolvedPath<'a> {
    /// `None` if the probe could not read a piece of it.
    pub fn from_record(
        record: &ProbeRecord<'a>,
        name: Tag,
        base: Tag,
    ) -> Option<UnresolvedPath<'a>> {
        let name = record.part(name);
        let base = record.part(base);
        if name.is_none() && base.is_none() {
            return None;
        }
        let mut rest: Vec<&[u8]> = match name {
            Some(name) => components(name.readable()?.bytes).collect(),
            None => Vec::new(),
        };
        let mut start = RawPath::root();
        match base {
            // The link's target is unknown, so the path keeps the link's own name.
            Some(base) if base.has(part::SELF_LINK) && base.has(part::UNREADABLE) => {}
            Some(base) => {
                start = RawPath::from_walk(base.readable()?);
                if base.has(part::SELF_LINK) {
                    // `/proc/self/fd/N` has one component more than the others, and `/dev/stdin`
                    // one fewer.
                    let link_len = if rest.starts_with(&[b"proc"])
                        && rest.get(2).is_some_and(|c| c == b"fd")
                    {
                        4
                    } else {
                        3
                    };
                    rest.drain(..link_len.min(rest.len()));
                }
            }
            None => {}
        }
        start.truncated |= name.is_some_and(|name| name.has(part::TRUNCATED));
        Some(UnresolvedPath { base: start, rest })
    }

    pub fn lexical(&self) -> RawPath {
        let len: usize = self.rest.iter().map(|component| component.len() + 1).sum();
        let mut base = RawPath {
            bytes: Vec::with_capacity(self.base.bytes.len() + len),
            truncated: self.base.truncated,
        };
        base.bytes.extend(&self.base.bytes);
        self.rest.iter().copied().fold(base, RawPath::join)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walked(bytes: &[u8], flags: u8) -> (String, bool) {
        let path = RawPath::from_walk(RecordPart { bytes, flags });
        (String::from_utf8(path.bytes).unwrap(), path.truncated)
    }

    #[test]
    fn walks_are_reversed() {
        assert_eq!(walked(b"c\0b\0a\0", 0), ("/a/b/c".into(), false));
        assert_eq!(walked(b"", 0), ("/".into(), false));
        assert_eq!(walked(b"c\0b\0", part::TRUNCATED), ("/…/b/c".into(), true));
        assert_eq!(
            walked(b"memfd:x\0", part::DETACHED),
            ("/memfd:x".into(), false)
        );
        assert_eq!(walked(b"\0", part::DETACHED), ("/pipe:".into(), false));
        assert_eq!(walked(b"c\0/\0", part::DETACHED), ("/…/c".into(), true));
    }

    #[test]
    fn join_normalises_the_path() {
        let join = |name: &str| {
            String::from_utf8(RawPath::default().join(b"/a/b").join(name.as_bytes()).bytes).unwrap()
        };
        assert_eq!(
            [
                join("./c//d/"),
                join("../c"),
                join("../../../.."),
                join("/x/./y")
            ],
            ["/a/b/c/d", "/a/c", "/", "/x/y"]
        );
    }
}
