//! Holding a child between its fork and its exec, until it is being recorded.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Context, Result};

/// Forks `command`, calls `admit` with its pid, and lets it exec only if that succeeds. The inner
/// result is the exec's.
pub fn spawn<T: Send>(
    mut command: Command,
    admit: impl FnOnce(u32) -> Result<T> + Send,
) -> Result<(io::Result<Child>, T)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let inherited = ours.as_raw_fd();
    #[expect(unsafe_code)]
    // SAFETY: the child only closes, writes and reads, which are async-signal-safe and allocate
    // nothing. The descriptor that it closes is its own copy of our end, which would otherwise keep
    // it waiting if we died.
    unsafe {
        command.pre_exec(move || {
            libc::close(inherited);
            (&theirs).write_all(&std::process::id().to_ne_bytes())?;
            (&theirs)
                .read_exact(&mut [0])
                .map_err(|_| io::Error::from_raw_os_error(libc::ECANCELED))
        });
    }

    thread::scope(|scope| {
        let admitting = scope.spawn(move || {
            let mut pid = [0; 4];
            let admitted = ours
                .read_exact(&mut pid)
                .ok()
                .map(|()| admit(u32::from_ne_bytes(pid)));
            if matches!(admitted, Some(Ok(_))) {
                let _ = ours.write_all(&[1]);
            }
            let _ = ours.shutdown(Shutdown::Write);
            (admitted, ours)
        });
        // `spawn` returns only after the exec. It runs on this thread, because the child may have
        // asked to be killed when the thread that forked it ends.
        let child = command.spawn();
        drop(command);
        match admitting.join().ok().and_then(|(admitted, _)| admitted) {
            Some(admitted) => Ok((child, admitted?)),
            None => Err(child.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))
                .context("cannot fork"),
        }
    })
}
