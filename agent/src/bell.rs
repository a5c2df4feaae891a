//! Waking a loop that waits on descriptors, from another thread.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

pub struct Bell {
    stream: UnixStream,
    pub rope: Rope,
}

#[derive(Clone)]
pub struct Rope(Arc<UnixStream>);

impl Bell {
    pub fn new() -> io::Result<Bell> {
        let (stream, rope) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        rope.set_nonblocking(true)?;
        Ok(Bell {
            stream,
            rope: Rope(Arc::new(rope)),
        })
    }

    /// Must come before looking for what it was rung for.
    pub fn silence(&self) {
        let _ = (&self.stream).read(&mut [0; 1024]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Rope {
    /// If this fails, the bell is ringing already, or nobody listens.
    pub fn ring(&self) {
        let _ = (&*self.0).write(&[0]);
    }
}
