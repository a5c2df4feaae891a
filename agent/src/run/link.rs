//! `run`'s end of the line to its collector.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::collector::control::{self, Reply, Request};
use crate::event::Health;

const GONE: &str = "the collector has ended before the run did";
/// How long `run` stays to see its trail sealed.
const SEAL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Link {
    stream: UnixStream,
    replies: Receiver<Reply>,
}

impl Link {
    /// Each reply also raises `SIGCHLD`, so that the main thread can wait for signals and replies at once.
    pub fn new(stream: UnixStream) -> Result<Link> {
        let (sender, replies) = mpsc::channel();
        let incoming = stream.try_clone()?;
        thread::spawn(move || {
            let wake = || kill(Pid::this(), Signal::SIGCHLD);
            while let Some(reply) = control::receive(&incoming) {
                match reply {
                    Reply::Log(line) => log::warn!("{line}"),
                    reply => drop((sender.send(reply), wake())),
                }
            }
            drop(sender);
            wake()
        });
        Ok(Link { stream, replies })
    }

    pub fn tell(&self, request: &Request) {
        // If the collector has gone, waiting for its reply says so.
        let _ = control::send(&self.stream, request);
    }

    /// For other threads.
    pub fn health_teller(&self) -> impl Fn(Health) + Clone + use<> {
        let stream = std::sync::Arc::new(self.stream.try_clone());
        move |health| {
            stream
                .iter()
                .for_each(|stream| drop(control::send(stream, &Request::Health(health.clone()))))
        }
    }

    pub fn ask(&self, request: &Request) -> Result<Reply> {
        self.tell(request);
        unless_failed(self.replies.recv().map_err(|_| anyhow!(GONE))?)
    }

    pub fn poll(&self) -> Result<Option<Reply>> {
        match self.replies.try_recv() {
            Ok(reply) => unless_failed(reply).map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(anyhow!(GONE)),
        }
    }
}

/// Lets the collector seal the trail and clean up, and waits until it has.
impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        loop {
            match self.replies.recv_timeout(SEAL_PATIENCE) {
                Ok(Reply::Failed(reason)) => log::warn!("{reason}"),
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected | RecvTimeoutError::Timeout) => return,
            }
        }
    }
}

fn unless_failed(reply: Reply) -> Result<Reply> {
    match reply {
        Reply::Failed(reason) => Err(anyhow!(reason)),
        reply => Ok(reply),
    }
}
