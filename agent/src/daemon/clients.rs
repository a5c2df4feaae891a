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
/// A run makes five or six requests, not counting its reports of health and of its folder.
const REQUESTS_MAX: usize = 32;
/// There can be any number of reports, so a pause after each keeps a client from flooding the
/// daemon's loop.
const REPORT_PAUSE: Duration = Duration::from_millis(10);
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
    let mut requests = 0;
    while requests < REQUESTS_MAX {
        let Some(request) = control::receive::<ControlRequest>(&client.stream) else {
            break;
        };
        let _ = client.stream.set_read_timeout(None);
        let is_report = matches!(
            request,
            ControlRequest::Health(_) | ControlRequest::Workspace(_)
        );
        sender.send(InboxMessage::Client(client.clone(), Some(request)));
        if is_report {
            thread::sleep(REPORT_PAUSE);
        } else {
            requests += 1;
        }
    }
    sender.send(InboxMessage::Client(client, None));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::inbox::Inbox;
    use crate::event::Health;

    #[test]
    fn finish_is_read_after_many_changes_of_health() {
        let (stream, run) = UnixStream::pair().unwrap();
        let health = ControlRequest::Health(Health::new("otlp".into(), None));
        for _ in 0..=REQUESTS_MAX {
            control::send(&run, &health).unwrap();
        }
        control::send(&run, &ControlRequest::Finish { wait: true }).unwrap();
        run.shutdown(Shutdown::Write).unwrap();
        let client = ControlClient {
            number: 1,
            pid: std::process::id(),
            user: User::current(),
            stream: Arc::new(stream),
        };
        let inbox = Inbox::new().unwrap();
        relay(client, &inbox.sender());
        assert!(inbox.take().iter().any(|message| matches!(
            message,
            InboxMessage::Client(_, Some(ControlRequest::Finish { .. }))
        )));
    }
}
