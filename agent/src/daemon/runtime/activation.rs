//! Keeping away from a Docker that has been stopped.
//!
//! systemd listens at Docker's socket, and starts Docker again for anyone who connects to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const DOCKER_SOCKET: &str = "/run/docker.sock";
const DOCKER_PID: &str = "/run/docker.pid";
const SOCKET_UNITS: [&str; 3] = [
    "/etc/systemd/system/docker.socket",
    "/lib/systemd/system/docker.socket",
    "/usr/lib/systemd/system/docker.socket",
];
/// systemd keeps a link here for each active service, to an id that is new at each start.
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
        Path::new(INVOCATIONS).exists()
            && SOCKET_UNITS.iter().any(|unit| Path::new(unit).exists())
            && self
                .socket
                .canonicalize()
                .is_ok_and(|socket| socket == Path::new(DOCKER_SOCKET))
    }

    /// What tells this run of Docker from the next. One that was started by hand has only its pid.
    pub fn current_run(&self) -> Option<PathBuf> {
        fs::read_link(format!("{INVOCATIONS}/invocation:docker.service"))
            .or_else(|_| fs::read_to_string(DOCKER_PID).map(PathBuf::from))
            .ok()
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
