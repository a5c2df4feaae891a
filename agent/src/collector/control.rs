//! The control protocol between commands and collectors: one JSON value on each line.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::agents::Profile;
use crate::event::{Coverage, Health, MissingCoverage, Mode, Workspace};
use crate::findings::FindingsSettings;
use crate::findings::baseline::Baseline;
use crate::sandbox::User;
use crate::sandbox::process::SurvivingProcess;
use crate::source::logs::tailer::TailTask;
use crate::source::logs::{LogSpec, MovedAgentHome, TranscriptSearch};
use crate::source::socket::{self, DaemonPaths};
use crate::trail::FileBodies;

/// Increase this when `run` and a daemon of another release would misunderstand each other.
pub const PROTOCOL: u32 = 3;
pub const LINE_MAX: usize = 256 * 1024;
const DAEMON_REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// What `run` asks its collector to record.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunPlan {
    pub name: String,
    /// Used only if the caller is root. Any other caller is recorded as itself.
    pub user: User,
    pub data_folder: Option<PathBuf>,
    /// If set, the probes are not loaded, for this reason.
    pub without_probes: Option<MissingCoverage>,
    pub require_kernel: bool,
    pub ring_bytes: u32,
    pub verbose: bool,
    #[serde(default)]
    pub logs: Vec<LogSpec>,
    /// Where the agent's transcript is likely to be. Used only when there are no probes to find it.
    pub guess: Option<TranscriptSearch>,
    #[serde(default)]
    pub findings: FindingsSettings,
    pub baseline: Option<Baseline>,
    /// The agent profiles that the run's config adds.
    #[serde(default)]
    pub profiles: Vec<Profile>,
    #[serde(default)]
    pub without_built_in_profiles: bool,
    pub moved_home: Option<MovedAgentHome>,
    #[serde(default)]
    pub keeps_prompts: bool,
    pub file_bodies: FileBodies,
    /// The most bytes that the trail may take. A daemon applies its own limit instead.
    pub size_limit: u64,
    /// The command is pointed at a proxy for its model requests.
    #[serde(default)]
    pub has_proxy: bool,
    /// The ports on which that proxy listens.
    #[serde(default)]
    pub proxy_ports: Vec<u16>,
    /// That proxy's process, which is a child of `run` but no part of the sandbox.
    pub proxy_pid: Option<u32>,
    /// The folders that the command works in.
    pub workspace: Option<Workspace>,
}

impl RunPlan {
    /// The logs are read with the rights of the run's user, whoever the collector is.
    pub fn log_task(&self, user: User, mode: Mode) -> TailTask {
        let guess = if mode == Mode::Logs {
            self.guess.clone()
        } else {
            None
        };
        TailTask {
            key_prefix: "run:",
            specs: self.logs.clone(),
            transcript_search: guess,
            user: Some(user),
            from_now: true,
            ..TailTask::default()
        }
    }
}

/// A message to a collector. `run` sends those from `Prepare` on in order, then closes the socket,
/// which lets the collector seal the trail.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    Status,
    /// Whether the caller is in one of the daemon's sandboxes.
    AmIRecorded,
    /// Whether the daemon will record a run.
    Offer {
        protocol: u32,
    },
    Prepare(Box<RunPlan>),
    /// This child of `run` is about to become the command.
    Admit(u32),
    /// One of the run's exporters has changed its state.
    Health(Health),
    /// The command could not be started, so its trail is to be deleted.
    Discard,
    /// The command has ended. May come again, to stop waiting.
    Finish {
        wait: bool,
    },
    /// After `Ending`: a part of what `run` has seen of its folder.
    Workspace(Box<Workspace>),
    /// There are no more such parts.
    Concluded,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ControlReply {
    Status(Box<DaemonStatus>),
    Answer(bool),
    Prepared {
        socket: PathBuf,
    },
    Recording {
        trail: PathBuf,
        coverage: Coverage,
    },
    /// Every event of the command is stored. The trail stops after `Concluded`.
    Ending,
    Stopped {
        survivors: Vec<SurvivingProcess>,
    },
    Failed(String),
    /// A message for the user's terminal, which the collector cannot write to.
    Log(String),
}

/// What `sandtrail status` prints.
#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    /// Every source of sandboxes is working, and trails can be written.
    pub ready: bool,
    pub version: String,
    pub pid: u32,
    pub uptime_s: u64,
    pub sandboxes: u64,
    /// How many events have been stored since the daemon started.
    pub events: u64,
    /// How many events have been lost since the daemon started.
    pub lost: u64,
    pub parts: Vec<Health>,
    pub missing: Vec<MissingCoverage>,
    /// Stored events that the exporter has yet to deal with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exporter_lag: Option<u64>,
    pub disk: DiskUsage,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskUsage {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
}

/// Connects to the collector of the run that this process is in, or else to the daemon if that
/// records this process.
pub fn find_collector(data_folder: Option<&Path>) -> Option<UnixStream> {
    if let Some(stream) = socket::connect_to_run() {
        return Some(stream);
    }
    let DaemonPaths {
        control, ingest, ..
    } = DaemonPaths::for_client(data_folder);
    if !ingest.exists() {
        return None;
    }
    // A container has only the ingest socket, so it cannot ask whether it is recorded.
    if control.exists() && !is_recorded_by_daemon(&control) {
        return None;
    }
    socket::connect_to(&ingest).ok()
}

fn is_recorded_by_daemon(control: &Path) -> bool {
    matches!(
        call_daemon(control, &ControlRequest::AmIRecorded),
        Ok((_, ControlReply::Answer(true)))
    )
}

/// Sends one request to the daemon. Returns the connection, still open, and the reply.
pub fn call_daemon(
    socket: &Path,
    request: &ControlRequest,
) -> io::Result<(UnixStream, ControlReply)> {
    let stream = socket::connect_to(socket)?;
    stream.set_read_timeout(Some(DAEMON_REPLY_TIMEOUT))?;
    // A daemon that refuses the connection may have closed it already, but its reason can be read.
    let _ = send(&stream, request);
    let reply = receive(&stream).ok_or(io::ErrorKind::TimedOut)?;
    stream.set_read_timeout(None)?;
    Ok((stream, reply))
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, vec![b'\n']].concat())
}

/// Reads one message, or returns `None` if the other end has closed. It takes nothing past the
/// message's end, because `poll` would not see messages that were left in a buffer.
pub fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> Option<T> {
    let mut line = Vec::new();
    let mut buffer = [0; 8192];
    while !line.ends_with(b"\n") && line.len() < LINE_MAX {
        let waiting = match recv(stream, &mut buffer[..], RecvFlags::PEEK) {
            Err(Errno::INTR) => continue,
            Ok((0, _)) | Err(_) => break,
            Ok((waiting, _)) => waiting,
        };
        let len = memchr::memchr(b'\n', &buffer[..waiting]).map_or(waiting, |end| end + 1);
        stream.read_exact(&mut buffer[..len]).ok()?;
        line.extend(&buffer[..len]);
    }
    serde_json::from_slice(&line).ok()
}
