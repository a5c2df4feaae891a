//! Notifying systemd of the service's state.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

pub fn is_systemd_service() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Whether this process runs under the unit, which makes most of the file system read-only.
pub fn is_confined() -> bool {
    std::env::var_os("STATE_DIRECTORY").is_some()
}

pub fn notify(state: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => crate::source::socket::abstract_address(name),
        None => SocketAddr::from_pathname(&socket),
    };
    if let Err(error) = address
        .and_then(|address| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address))
    {
        log::warn!("cannot notify systemd: {error}");
    }
}
