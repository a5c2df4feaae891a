//! Waking a loop that waits in `poll`, from another thread.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// A descriptor for the loop to poll. It becomes readable when any of its handles is woken.
pub struct Bell {
    stream: UnixStream,
    pub rope: Rope,
}

/// Wakes the loop from any thread.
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

    /// Clears the wakeups so far. Call it before looking for work, or a wakeup could be missed.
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
    /// A failure needs no handling: either a wakeup is pending already, or the loop has ended.
    pub fn ring(&self) {
        let _ = (&*self.0).write(&[0]);
    }
}
