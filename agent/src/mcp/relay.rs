//! Copies bytes between pipes, and shows each line to a callback.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::source::mcp::lines::{LineSplitter, McpLine};

/// Calls `on_line` for each line of `from`, and copies every byte to `to`, if given. Returns
/// when either side closes, or when `stop` is readable and `from` is not. `stop` is needed
/// because the server's children may hold its output open long after it has exited.
pub fn relay(
    mut from: File,
    line_max: usize,
    mut to: Option<File>,
    stop: Option<BorrowedFd>,
    mut on_line: impl FnMut(McpLine) -> io::Result<()>,
) -> io::Result<()> {
    let mut lines = LineSplitter::with_limit(line_max);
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
        // A call is reported before its last bytes are forwarded, so the collector knows of it
        // before any of its effects.
        let mut result = Ok(());
        lines.feed(chunk, |line| {
            if result.is_ok() {
                result = on_line(line);
            }
        });
        result?;
        if let Some(to) = &mut to {
            write_all(to, chunk)?;
        }
    }
    lines.finish(|line| {
        let _ = on_line(line);
    });
    Ok(())
}

/// Like `Write::write_all`, but also waits on a pipe that the client has made non-blocking.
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
