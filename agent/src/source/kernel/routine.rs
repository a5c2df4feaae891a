//! Which connections to Unix sockets are routine. For files, `PathClass` decides that.

use crate::event::Event;
use crate::source::socket;

pub fn is_routine_socket(path: &str, connect: &Event) -> bool {
    // The C library tries its cache daemon before each look-up, and few systems run one.
    let is_absent_cache =
        connect.error.as_deref() == Some("ENOENT") && path.ends_with("/nscd/socket");
    let is_by_a_tap = connect
        .process
        .as_ref()
        .is_some_and(|process| process.name() == Some("sandtrail"));
    is_absent_cache || (is_by_a_tap && socket::is_collector_socket(path))
}
