//! Waking a loop that waits in `poll`, from another thread.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// A descriptor for the loop to poll. It becomes readable when any of its handles is woken.
pub struct Waker {
    stream: UnixStream,
    pub handle: WakerHandle,
}

/// Wakes the loop from any thread.
#[derive(Clone)]
pub struct WakerHandle(Arc<UnixStream>);

impl Waker {
    pub fn new() -> io::Result<Waker> {
        let (stream, waker) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        waker.set_nonblocking(true)?;
        Ok(Waker {
            stream,
            handle: WakerHandle(Arc::new(waker)),
        })
    }

    /// Clears the wakeups so far. Call it before looking for work, or a wakeup could be missed.
    pub fn reset(&self) {
        let _ = (&self.stream).read(&mut [0; 1024]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl WakerHandle {
    /// A failure needs no handling: either a wakeup is pending already, or the loop has ended.
    pub fn wake(&self) {
        let _ = (&*self.0).write(&[0]);
    }
}
