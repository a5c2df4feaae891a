//! Moving bytes between pipes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::source::mcp::lines::{LineSplitter, McpLine};

/// Hands over each line, and copies every byte `to` a file if there is one. It goes on until either side closes, or until
/// `stop` is readable and there is nothing more: the server's children may hold its output open for long after it has gone.
pub fn relay(
    mut from: File,
    mut lines: LineSplitter,
    mut to: Option<File>,
    stop: Option<BorrowedFd>,
    mut on_line: impl FnMut(McpLine) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    while wait_ready(from.as_fd(), PollFlags::POLLIN, stop) {
        let chunk = match from.read(&mut buffer) {
            Ok(0) => break,
            Ok(len) => &buffer[..len],
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                continue;
            }
            Err(error) => return Err(error),
        };
        // A call is reported before its last bytes go on, so the collector knows it before any of its effects.
        let mut taken = Ok(());
        lines.feed(chunk, |line| {
            taken = std::mem::replace(&mut taken, Ok(())).and_then(|()| on_line(line))
        });
        taken.and_then(|()| to.as_mut().map_or(Ok(()), |to| write_all(to, chunk)))?;
    }
    lines.finish(|line| drop(on_line(line)));
    Ok(())
}

/// The client may have made its end of the pipe non-blocking.
pub fn write_all(to: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                wait_ready(to.as_fd(), PollFlags::POLLOUT, None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Waits for `file`. False if `stop` became readable while `file` was not ready.
fn wait_ready(file: BorrowedFd, wanted: PollFlags, stop: Option<BorrowedFd>) -> bool {
    let mut watched = vec![PollFd::new(file, wanted)];
    watched.extend(stop.map(|stop| PollFd::new(stop, PollFlags::POLLIN)));
    while poll(&mut watched, PollTimeout::NONE) == Err(nix::Error::EINTR) {}
    watched[0].any() != Some(false)
}
