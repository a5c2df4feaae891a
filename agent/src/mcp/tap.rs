//! The stdio tap.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use sandtrail_common::ingest::Message;

use super::Reporter;
use super::enforce::PolicyEnforcer;
use super::relay::relay;
use crate::clock;
use crate::source::mcp::Policy;
use crate::source::mcp::lines::{LineSplitter, MESSAGE_MAX, McpLine};
use crate::source::mcp::session::McpSession;
use crate::supervise::{Ending, Signals, program_name};

pub(super) type SharedTapState = Arc<Mutex<(McpSession, Reporter)>>;

/// Runs `server` with this process's stdin and stdout relayed to it, until it ends.
pub fn tap(
    mut server: Command,
    name: Option<String>,
    policy: Option<Policy>,
    reporter: Reporter,
    signals: &Signals,
) -> io::Result<Ending> {
    let shared: SharedTapState = Arc::new(Mutex::new((
        McpSession::new(name, program_name(server.get_program())),
        reporter,
    )));
    let client_out = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let client_in = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (has_ended, announce_end) = io::pipe()?;

    signals.prepare(&mut server);
    #[expect(unsafe_code)]
    // SAFETY: it is async-signal-safe. A client that kills the tap means to kill the server.
    unsafe {
        server.pre_exec(|| Ok(crate::sandbox::process::end_with_parent()?));
    }
    let mut child = server
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let pipes = child
        .stdin
        .take()
        .map(OwnedFd::from)
        .zip(child.stdout.take().map(OwnedFd::from));
    let (server_in, server_out) = pipes.ok_or(ErrorKind::BrokenPipe)?;

    let (requests, answers, mut server_in) =
        (shared.clone(), shared.clone(), File::from(server_in));
    let lines = || LineSplitter::with_limit(MESSAGE_MAX);
    let answering = match policy {
        Some(policy) => {
            let enforcer = Arc::new(PolicyEnforcer {
                policy,
                to_client: Mutex::new(client_in),
            });
            let judge = enforcer.clone();
            thread::spawn(move || {
                relay(client_out, lines(), None, None, |line| {
                    judge.handle_client_line(line, &mut server_in, &requests)
                })
            });
            thread::spawn(move || {
                relay(
                    server_out.into(),
                    lines(),
                    None,
                    Some(has_ended.as_fd()),
                    |line| enforcer.handle_server_line(line, &answers),
                )
            })
        }
        None => {
            let note =
                |shared: &SharedTapState,
                 line: McpLine,
                 parse: fn(&mut McpSession, McpLine, u64) -> Vec<Message>| {
                    report(shared, |session, time| parse(session, line, time));
                    Ok(())
                };
            thread::spawn(move || {
                relay(client_out, lines(), Some(server_in), None, |line| {
                    note(&requests, line, McpSession::handle_client_line)
                })
            });
            thread::spawn(move || {
                relay(
                    server_out.into(),
                    lines(),
                    Some(client_in),
                    Some(has_ended.as_fd()),
                    |line| note(&answers, line, McpSession::handle_server_line),
                )
            })
        }
    };

    let ending = signals.wait_for(child.id(), None);
    drop(announce_end);
    signals.release();
    let _ = answering.join();
    let (session, reporter) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
    reporter.send(session.close(clock::since_boot()));
    reporter.finish();
    Ok(ending)
}

pub(super) fn report(
    shared: &SharedTapState,
    parse: impl FnOnce(&mut McpSession, u64) -> Vec<Message>,
) {
    let (session, reporter) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
    reporter.send(parse(session, clock::since_boot()));
}
