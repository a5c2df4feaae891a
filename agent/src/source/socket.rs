//! The collector's sockets: how they are named, and how a tap finds them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use sandtrail_common::ingest::SOCKET_VARIABLE;

use crate::sandbox::{User, process};

/// The longest path that a socket address holds.
const PATH_MAX: usize = 107;

pub fn listen_at(path: &Path) -> io::Result<UnixListener> {
    through_short_path(path, |path| UnixListener::bind(path))
}

/// A second way in, named after the `run` process, for a tap whose client passes it no environment.
pub fn listen_for_descendants(of: u32) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&beacon(of)?)
}

/// The collector of the run that this process is in, if there is one.
pub fn find_collector() -> Option<UnixStream> {
    let at_path = |path: PathBuf| through_short_path(&path, |path| UnixStream::connect(path)).ok();
    let by_beacon = |ancestor: u32| {
        let stream = UnixStream::connect_addr(&beacon(ancestor).ok()?).ok()?;
        // Anyone can take an abstract name, and calls hold secrets.
        [0, User::current().uid].contains(&peer(&stream).ok()?.uid()).then_some(stream)
    };
    // Abstract names do not cross network namespaces, but paths do.
    let by_environment = |ancestor: u32| {
        let mut variables = procfs::process::Process::new(ancestor as i32).ok()?.environ().ok()?;
        at_path(variables.remove(std::ffi::OsStr::new(SOCKET_VARIABLE))?.into())
    };
    let ancestors = || process::ancestors(std::process::id());
    std::env::var_os(SOCKET_VARIABLE)
        .and_then(|path| at_path(path.into()))
        .or_else(|| ancestors().find_map(by_beacon))
        .or_else(|| ancestors().find_map(by_environment))
}

pub fn peer(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?)
}

fn beacon(pid: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("sandtrail-run-{}", process::id(pid).ok_or(io::ErrorKind::NotFound)?))
}

/// A path too long for a socket address is reached through a descriptor of its folder.
fn through_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > PATH_MAX => {
            let folder = File::open(folder)?;
            act(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
        }
        _ => act(path),
    }
}
