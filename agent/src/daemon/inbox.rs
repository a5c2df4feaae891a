//! The queue of messages from the daemon's threads to its loop, which can wait for it with `poll`.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use nix::sys::signal::Signal;

use super::clients::ControlClient;
use super::kubernetes::PodContainer;
use super::runtime::RuntimeUpdate;
use crate::collector::control::ControlRequest;
use crate::source::socket::PeerIdentity;

/// A sender blocks while this many messages are waiting.
const MESSAGES_MAX: usize = 64;

pub enum InboxMessage {
    Signal(Signal),
    /// An update from the container runtime at this socket.
    Runtime(PathBuf, RuntimeUpdate),
    /// The containers of all pods, or why the CRI socket did not list them.
    Pods(Result<Vec<PodContainer>, String>),
    Exporter(crate::event::Health),
    /// A client's request, or `None` when it has disconnected.
    Client(ControlClient, Option<ControlRequest>),
    /// A bridge or a proxy that is in no sandbox, with its first message.
    HostSender(
        UnixStream,
        PeerIdentity,
        sandtrail_common::ingest::IngestMessage,
    ),
}

pub struct Inbox {
    messages: Receiver<InboxMessage>,
    /// Holds one byte for each waiting message.
    wakeups: UnixStream,
    sender: InboxSender,
}

#[derive(Clone)]
pub struct InboxSender {
    messages: SyncSender<InboxMessage>,
    wakeups: Arc<UnixStream>,
}

impl Inbox {
    pub fn new() -> io::Result<Inbox> {
        let (sender, messages) = mpsc::sync_channel(MESSAGES_MAX);
        let (wakeups, wakeup_writer) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        Ok(Inbox {
            messages,
            wakeups,
            sender: InboxSender {
                messages: sender,
                wakeups: Arc::new(wakeup_writer),
            },
        })
    }

    pub fn sender(&self) -> InboxSender {
        self.sender.clone()
    }

    /// Takes one message for each byte read, so that the socket stays readable while any are left.
    pub fn take(&self) -> Vec<InboxMessage> {
        let count = (&self.wakeups).read(&mut [0; MESSAGES_MAX]).unwrap_or(0);
        self.messages.try_iter().take(count).collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.as_fd()
    }
}

impl InboxSender {
    /// Returns whether the daemon is still there.
    pub fn send(&self, message: InboxMessage) -> bool {
        self.messages.send(message).is_ok() && (&*self.wakeups).write_all(&[0]).is_ok()
    }
}
