//! Moving the bytes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandtrail_common::ingest::Message;

use super::Reporter;
use super::lines::{Line, Lines};
use super::session::Session;
use crate::clock;
use crate::supervise::{Ending, Signals, program_name};

type Shared = Arc<Mutex<(Session, Reporter)>>;

/// Runs `server` with this process's stdin and stdout relayed to it, until it ends.
pub fn tap(mut server: Command, name: Option<String>, reporter: Reporter, signals: &Signals) -> io::Result<Ending> {
    let shared: Shared = Arc::new(Mutex::new((Session::new(name, program_name(server.get_program())), reporter)));
    let client_out = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let client_in = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (has_ended, announce_end) = io::pipe()?;

    signals.prepare(&mut server);
    #[expect(unsafe_code)]
    // SAFETY: it is async-signal-safe. A client that kills the tap means to kill the server.
    unsafe {
        server.pre_exec(|| Ok(crate::sandbox::process::end_with_parent()?));
    }
    let mut child = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let pipes = child.stdin.take().map(OwnedFd::from).zip(child.stdout.take().map(OwnedFd::from));
    let (server_in, server_out) = pipes.ok_or(ErrorKind::BrokenPipe)?;

    let (requests, answers) = (shared.clone(), shared.clone());
    thread::spawn(move || relay(client_out, server_in.into(), None, &requests, Session::client_said));
    let answering = thread::spawn(move || {
        relay(server_out.into(), client_in, Some(has_ended.as_fd()), &answers, Session::server_said)
    });

    let ending = signals.wait_for(child.id(), None);
    drop(announce_end);
    signals.release();
    let _ = answering.join();
    let (session, reporter) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
    reporter.send(session.close(clock::since_boot()));
    reporter.finish();
    Ok(ending)
}

/// Copies until either side closes, or until `stop` is readable and there is nothing more to copy: the server's
/// children may hold its output open for long after it has gone.
fn relay(
    mut from: File,
    mut to: File,
    stop: Option<BorrowedFd>,
    shared: &Shared,
    parse: fn(&mut Session, Line, u64) -> Vec<Message>,
) -> io::Result<()> {
    let (mut lines, mut buffer) = (Lines::default(), vec![0; 64 * 1024]);
    let report = |line: Line| {
        let (session, reporter) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        reporter.send(parse(session, line, clock::since_boot()));
    };
    while is_ready(from.as_fd(), PollFlags::POLLIN, stop) {
        let chunk = match from.read(&mut buffer) {
            Ok(0) => break,
            Ok(len) => &buffer[..len],
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => continue,
            Err(error) => return Err(error),
        };
        // A call is reported before its last bytes go on, so the collector knows it before any of its effects.
        lines.feed(chunk, report);
        write_all(&mut to, chunk)?;
    }
    lines.finish(report);
    Ok(())
}

/// The client may have made its end of the pipe non-blocking.
fn write_all(to: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {
                is_ready(to.as_fd(), PollFlags::POLLOUT, None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Waits for `file`. False if `stop` became readable while `file` was not ready.
fn is_ready(file: BorrowedFd, wanted: PollFlags, stop: Option<BorrowedFd>) -> bool {
    let mut watched = vec![PollFd::new(file, wanted)];
    watched.extend(stop.map(|stop| PollFd::new(stop, PollFlags::POLLIN)));
    while poll(&mut watched, PollTimeout::NONE) == Err(nix::Error::EINTR) {}
    watched[0].any() != Some(false)
}
