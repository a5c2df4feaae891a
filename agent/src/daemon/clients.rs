//! Clients of the control socket.
//!
//! Any user may connect, so each client is read on its own thread, where it cannot stall the loop.

use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::inbox::{InboxMessage, InboxSender};
use crate::collector::control::{self, ControlReply, ControlRequest};
use crate::sandbox::User;
use crate::source::socket;

const CLIENTS_MAX: usize = 96;
const CLIENTS_PER_USER_MAX: usize = 32;
/// A run makes four or five requests.
const REQUESTS_MAX: usize = 32;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_millis(20);

/// A connection to the control socket. Its pid and user come from the kernel, not from the client.
#[derive(Clone)]
pub struct ControlClient {
    pub number: u64,
    pub pid: u32,
    pub user: User,
    stream: Arc<UnixStream>,
}

impl ControlClient {
    pub fn reply(&self, reply: &ControlReply) {
        if control::send(&self.stream, reply).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }
}

/// Accepts clients for ever, and passes their requests to the daemon's loop.
pub fn serve(listener: UnixListener, sender: InboxSender) {
    let mut connected: Vec<(u32, Weak<UnixStream>)> = Vec::new();
    for (number, stream) in (1..).zip(listener.incoming()) {
        let Ok((peer, stream)) =
            stream.and_then(|stream| Ok((socket::peer(&stream)?, Arc::new(stream))))
        else {
            // Probably out of descriptors.
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        let _ = stream.set_write_timeout(Some(REPLY_TIMEOUT));
        let _ = stream.set_read_timeout(Some(FIRST_REQUEST_TIMEOUT));
        let client = ControlClient {
            number,
            pid: peer.pid,
            user: User {
                uid: peer.uid,
                gid: peer.gid,
            },
            stream,
        };
        connected.retain(|(_, stream)| stream.strong_count() > 0);
        let of_this_user = connected.iter().filter(|(uid, _)| *uid == peer.uid).count();
        // The host is trusted, and root must always be able to ask for the status.
        if peer.uid != 0 && (connected.len() >= CLIENTS_MAX || of_this_user >= CLIENTS_PER_USER_MAX)
        {
            client.reply(&ControlReply::Failed(
                "the daemon has too many clients; try again later".into(),
            ));
            continue;
        }
        connected.push((peer.uid, Arc::downgrade(&client.stream)));
        let sender = sender.clone();
        let _ = thread::Builder::new().spawn(move || relay(client, &sender));
    }
}

fn relay(client: ControlClient, sender: &InboxSender) {
    for _ in 0..REQUESTS_MAX {
        let Some(request) = control::receive::<ControlRequest>(&client.stream) else {
            break;
        };
        let _ = client.stream.set_read_timeout(None);
        sender.send(InboxMessage::Client(client.clone(), Some(request)));
    }
    sender.send(InboxMessage::Client(client, None));
}
