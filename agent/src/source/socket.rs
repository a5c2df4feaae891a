//! The collector's sockets: how they are named, and how a tap finds them.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, getsockopt, recv, sockopt};
use nix::unistd::{AccessFlags, access, geteuid};
use sandtrail_common::ingest::SOCKET_VARIABLE;

use crate::data_dir::DataDir;
use crate::sandbox::{User, process};

/// The longest path that a socket address holds.
const PATH_MAX: usize = 107;
const SYSTEM_FOLDER: &str = "/run/sandtrail";
const ABSTRACT_PREFIX: &str = "sandtrail-run-";

pub fn listen_at(path: &Path) -> io::Result<UnixListener> {
    through_short_path(path, |path| UnixListener::bind(path))
}

/// Listens at an abstract name derived from the `run` process, for taps whose client does not pass
/// the environment on.
pub fn listen_for_descendants(of: u32) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&run_address(of)?)
}

pub fn connect_to(path: &Path) -> io::Result<UnixStream> {
    through_short_path(path, |path| UnixStream::connect(path))
}

/// Closes the sending side and waits until the collector has read everything. The collector
/// identifies a sender by its process, so that must stay alive until then. `WouldBlock` means that
/// the deadline passed.
pub fn close_and_wait(stream: &UnixStream, deadline: Instant) -> io::Result<()> {
    stream.shutdown(Shutdown::Write)?;
    let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()));
    let _ = poll(
        &mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)],
        left.unwrap_or(PollTimeout::ZERO),
    );
    recv(stream.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT)?;
    Ok(())
}

/// Where a daemon listens. The ingest socket is alone in its folder, so that the folder can be
/// mounted into containers.
pub struct DaemonPaths {
    /// The topmost folder that is sandtrail's own.
    pub root: PathBuf,
    pub control: PathBuf,
    pub ingest: PathBuf,
}

impl DaemonPaths {
    /// For a daemon that is about to listen. If it cannot write to the system folder, it uses its
    /// user's data folder.
    pub fn for_daemon(data_folder: Option<&Path>) -> DaemonPaths {
        let may_use_system = cfg!(target_os = "linux")
            && (geteuid().is_root() || access(SYSTEM_FOLDER, AccessFlags::W_OK).is_ok());
        if may_use_system {
            return DaemonPaths::in_folder(data_folder);
        }
        let own = DataDir::chosen_or_default(None).ok().map(|folder| folder.0);
        DaemonPaths::in_folder(data_folder.or(own.as_deref()))
    }

    /// For a caller: the system's daemon if there is one, else the user's own.
    pub fn for_client(data_folder: Option<&Path>) -> DaemonPaths {
        let usual = DaemonPaths::in_folder(data_folder);
        if usual.ingest.exists() {
            usual
        } else {
            DaemonPaths::for_daemon(data_folder)
        }
    }

    fn in_folder(data_folder: Option<&Path>) -> DaemonPaths {
        // To name the default folder must not move the sockets that containers have mounted.
        let data_folder = data_folder.filter(|folder| *folder != DataDir::system().0);
        let top = data_folder.unwrap_or(Path::new(SYSTEM_FOLDER)).to_owned();
        let folder = if data_folder.is_some() {
            top.join("sockets")
        } else {
            top.clone()
        };
        DaemonPaths {
            root: top,
            control: folder.join("control.sock"),
            ingest: folder.join("ingest/ingest.sock"),
        }
    }
}

/// The collector of the run that this process is in, if there is one.
pub fn connect_to_run() -> Option<UnixStream> {
    let at_path = |path: PathBuf| connect_to(&path).ok();
    let by_abstract_name = |ancestor: u32| {
        let stream = UnixStream::connect_addr(&run_address(ancestor).ok()?).ok()?;
        // Anyone can bind an abstract name, and calls hold secrets, so check who is listening.
        let listener = peer(&stream).ok()?.uid;
        if listener != 0 && listener != User::current().uid {
            return None;
        }
        Some(stream)
    };
    // Abstract names do not cross network namespaces, but paths do.
    let by_environment =
        |ancestor: u32| at_path(process::variable(ancestor, SOCKET_VARIABLE)?.into());
    let ancestors = || process::ancestors(std::process::id());
    // Checking that a name exists before connecting keeps failed connects out of the trail.
    let sockets = std::cell::LazyCell::new(|| {
        String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap_or_default()).into_owned()
    });
    let is_listed = |ancestor: &u32| sockets.contains(&format!("@{ABSTRACT_PREFIX}{ancestor}-"));
    std::env::var_os(SOCKET_VARIABLE)
        .and_then(|path| at_path(path.into()))
        .or_else(|| ancestors().filter(is_listed).find_map(by_abstract_name))
        .or_else(|| ancestors().find_map(by_environment))
}

/// Whether a socket's name looks like one that a collector listens at.
pub fn is_collector_socket(path: &str) -> bool {
    let is_of_a_run = path
        .rsplit_once("/sockets/")
        .is_some_and(|(_, name)| name.starts_with("01") && name.ends_with(".sock"));
    is_of_a_run
        || path.starts_with(&format!("@{ABSTRACT_PREFIX}"))
        || path.ends_with("/ingest/ingest.sock")
}

pub struct PeerIdentity {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

#[cfg(target_os = "linux")]
pub fn peer(stream: &UnixStream) -> io::Result<PeerIdentity> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?;
    Ok(PeerIdentity {
        pid: peer.pid() as u32,
        uid: peer.uid(),
        gid: peer.gid(),
    })
}

#[cfg(not(target_os = "linux"))]
pub fn peer(stream: &UnixStream) -> io::Result<PeerIdentity> {
    let (uid, gid) = nix::unistd::getpeereid(stream)?;
    Ok(PeerIdentity {
        pid: getsockopt(stream, sockopt::LocalPeerPid)? as u32,
        uid: uid.as_raw(),
        gid: gid.as_raw(),
    })
}

fn run_address(pid: u32) -> io::Result<SocketAddr> {
    abstract_address(
        format!(
            "{ABSTRACT_PREFIX}{}",
            process::id(pid).ok_or(io::ErrorKind::NotFound)?
        )
        .as_bytes(),
    )
}

#[cfg(target_os = "linux")]
pub fn abstract_address(name: &[u8]) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(name)
}

#[cfg(not(target_os = "linux"))]
pub fn abstract_address(_name: &[u8]) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

/// A path too long for a socket address is reached through a descriptor of its folder.
fn through_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name))
            if cfg!(target_os = "linux") && path.as_os_str().len() > PATH_MAX =>
        {
            let folder = File::open(folder)?;
            act(&Path::new("/proc/self/fd")
                .join(folder.as_raw_fd().to_string())
                .join(name))
        }
        _ => act(path),
    }
}
