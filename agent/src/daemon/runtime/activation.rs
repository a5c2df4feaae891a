//! Keeping away from a Docker that has been stopped.
//!
//! systemd listens at Docker's socket, and starts Docker again for anyone who connects to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const DOCKER_SOCKET: &str = "/run/docker.sock";
/// systemd keeps a link here for each active unit, to an id that is new at each start.
const INVOCATIONS: &str = "/run/systemd/units";
/// How long Docker may take to stop, after it has closed our connection.
const STOP_TIMEOUT: Duration = Duration::from_secs(100);

pub struct SocketActivation {
    socket: PathBuf,
    /// The run of Docker that closed our connection, and when.
    closed_by: Option<(PathBuf, Instant)>,
}

impl SocketActivation {
    pub fn new(socket: &Path) -> SocketActivation {
        SocketActivation {
            socket: socket.to_owned(),
            closed_by: None,
        }
    }

    pub fn applies(&self) -> bool {
        invocation("docker.socket").is_some()
            && self
                .socket
                .canonicalize()
                .is_ok_and(|socket| socket == Path::new(DOCKER_SOCKET))
    }

    pub fn current_run(&self) -> Option<PathBuf> {
        invocation("docker.service")
    }

    pub fn note_closed_by(&mut self, run: Option<PathBuf>) {
        self.closed_by = run.map(|run| (run, Instant::now()));
    }

    /// Whether Docker is stopped or stopping, so that a connection would start it.
    pub fn would_start_docker(&self) -> bool {
        if !self.applies() {
            return false;
        }
        match (self.current_run(), &self.closed_by) {
            (None, _) => true,
            (Some(run), Some((closer, when))) => run == *closer && when.elapsed() < STOP_TIMEOUT,
            (Some(_), None) => false,
        }
    }
}

fn invocation(unit: &str) -> Option<PathBuf> {
    fs::read_link(format!("{INVOCATIONS}/invocation:{unit}")).ok()
}
