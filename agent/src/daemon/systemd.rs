//! Telling systemd how the service is.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

pub fn notify(state: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let address = socket.as_bytes().strip_prefix(b"@").map_or_else(
        || SocketAddr::from_pathname(&socket),
        crate::source::socket::abstract_address,
    );
    if let Err(error) = address
        .and_then(|address| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address))
    {
        log::warn!("cannot notify systemd: {error}");
    }
}
