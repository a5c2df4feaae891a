//! The stdio tap: runs an MCP server, and relays this process's stdin and stdout to it.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::TapReporter;
use super::enforce::PolicyEnforcer;
use super::recorder::TapRecorder;
use super::relay::relay;
use crate::source::mcp::ToolPolicy;
use crate::source::mcp::lines::MESSAGE_MAX;
use crate::source::mcp::session::McpSession;
use crate::supervise::{CommandExit, SignalForwarder, program_name};

struct TapPipes {
    from_client: File,
    to_client: File,
    from_server: File,
    to_server: File,
    /// Becomes readable when the server has exited.
    server_exited: PipeReader,
}

/// Runs `server` with this process's stdin and stdout relayed to it, until it ends.
pub fn tap(
    mut server: Command,
    name: Option<String>,
    policy: Option<ToolPolicy>,
    reporter: TapReporter,
    signals: &SignalForwarder,
) -> io::Result<CommandExit> {
    let session = McpSession::new(name, program_name(server.get_program()));
    let recorder = Arc::new(TapRecorder::new(session, reporter));
    let from_client = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let to_client = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (server_exited, exit_notifier) = io::pipe()?;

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
    let (Some(stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(ErrorKind::BrokenPipe.into());
    };
    let pipes = TapPipes {
        from_client,
        to_client,
        from_server: OwnedFd::from(stdout).into(),
        to_server: OwnedFd::from(stdin).into(),
        server_exited,
    };
    let response_relay = match policy {
        Some(policy) => pipes.enforce(policy, recorder.clone()),
        None => pipes.observe(recorder.clone()),
    };

    let exit = signals.wait_for(child.id(), None);
    drop(exit_notifier);
    signals.unblock();
    let _ = response_relay.join();
    recorder.finish();
    Ok(exit)
}

impl TapPipes {
    /// Passes on every byte unchanged. Returns the thread that relays the server's output.
    fn observe(self, recorder: Arc<TapRecorder>) -> JoinHandle<io::Result<()>> {
        let request_recorder = recorder.clone();
        thread::spawn(move || {
            relay(
                self.from_client,
                MESSAGE_MAX,
                Some(self.to_server),
                None,
                |line| {
                    request_recorder.record(|session, time| session.handle_client_line(line, time));
                    Ok(())
                },
            )
        });
        thread::spawn(move || {
            let stop = Some(self.server_exited.as_fd());
            relay(
                self.from_server,
                MESSAGE_MAX,
                Some(self.to_client),
                stop,
                |line| {
                    recorder.record(|session, time| session.handle_server_line(line, time));
                    Ok(())
                },
            )
        })
    }

    /// Passes on only what `policy` allows. Returns the thread that relays the server's output.
    fn enforce(
        mut self,
        policy: ToolPolicy,
        recorder: Arc<TapRecorder>,
    ) -> JoinHandle<io::Result<()>> {
        let enforcer = Arc::new(PolicyEnforcer::new(policy, recorder, self.to_client));
        let request_enforcer = enforcer.clone();
        thread::spawn(move || {
            relay(self.from_client, MESSAGE_MAX, None, None, |line| {
                request_enforcer.handle_client_line(line, &mut self.to_server)
            })
        });
        thread::spawn(move || {
            let stop = Some(self.server_exited.as_fd());
            relay(self.from_server, MESSAGE_MAX, None, stop, |line| {
                enforcer.handle_server_line(line)
            })
        })
    }
}
