//! How the daemon's threads reach its loop.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use nix::sys::signal::Signal;

use super::clients::Client;
use super::runtime::News;
use crate::collector::control::Request;
use crate::source::socket::Peer;

/// A thread that has more to say than this waits.
const MESSAGES_MAX: usize = 64;

pub enum Message {
    Signal(Signal),
    Runtime(PathBuf, News),
    Exporter(crate::event::Health),
    /// With no request, the client has gone.
    Client(Client, Option<Request>),
    /// A sender that is in no sandbox, with its first message.
    Outsider(UnixStream, Peer, sandtrail_common::ingest::Message),
}

pub struct Inbox {
    messages: Receiver<Message>,
    bell: UnixStream,
    post: Post,
}

#[derive(Clone)]
pub struct Post {
    messages: SyncSender<Message>,
    bell: Arc<UnixStream>,
}

impl Inbox {
    pub fn new() -> io::Result<Inbox> {
        let ((sender, messages), (bell, rope)) =
            (mpsc::sync_channel(MESSAGES_MAX), UnixStream::pair()?);
        bell.set_nonblocking(true)?;
        Ok(Inbox {
            messages,
            bell,
            post: Post {
                messages: sender,
                bell: Arc::new(rope),
            },
        })
    }

    pub fn post(&self) -> Post {
        self.post.clone()
    }

    /// One message for each ring of the bell, so that the bell is readable for as long as any are left.
    pub fn take(&self) -> Vec<Message> {
        let rings = (&self.bell).read(&mut [0; MESSAGES_MAX]).unwrap_or(0);
        self.messages.try_iter().take(rings).collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Post {
    /// Returns whether the daemon is still there.
    pub fn send(&self, message: Message) -> bool {
        self.messages.send(message).is_ok() && (&*self.bell).write_all(&[0]).is_ok()
    }
}
