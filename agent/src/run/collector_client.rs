//! `run`'s end of the control connection to its collector.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::collector::control::{self, ControlReply, ControlRequest};
use crate::event::Health;

const COLLECTOR_GONE: &str = "the collector has ended before the run did";
/// How long `run` stays to see its trail sealed.
const SEAL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct CollectorClient {
    stream: UnixStream,
    replies: Receiver<ControlReply>,
}

impl CollectorClient {
    /// Each reply also raises `SIGCHLD`, so the main thread can wait for signals and replies at
    /// once.
    pub fn new(stream: UnixStream) -> Result<CollectorClient> {
        let (sender, replies) = mpsc::channel();
        let incoming = stream.try_clone()?;
        thread::spawn(move || {
            let wake = || kill(Pid::this(), Signal::SIGCHLD);
            while let Some(reply) = control::receive(&incoming) {
                match reply {
                    ControlReply::Log(line) => log::warn!("{line}"),
                    reply => {
                        let _ = sender.send(reply);
                        let _ = wake();
                    }
                }
            }
            drop(sender);
            wake()
        });
        Ok(CollectorClient { stream, replies })
    }

    pub fn send(&self, request: &ControlRequest) {
        // If the collector has gone, waiting for its reply says so.
        let _ = control::send(&self.stream, request);
    }

    /// Returns a function with which other threads can report changes in health.
    pub fn health_reporter(&self) -> impl Fn(Health) + Clone + use<> {
        let stream = std::sync::Arc::new(self.stream.try_clone());
        move |health| {
            if let Ok(stream) = &*stream {
                let _ = control::send(stream, &ControlRequest::Health(health));
            }
        }
    }

    pub fn request(&self, request: &ControlRequest) -> Result<ControlReply> {
        self.send(request);
        into_result(self.replies.recv().map_err(|_| anyhow!(COLLECTOR_GONE))?)
    }

    pub fn poll(&self) -> Result<Option<ControlReply>> {
        match self.replies.try_recv() {
            Ok(reply) => into_result(reply).map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(anyhow!(COLLECTOR_GONE)),
        }
    }
}

/// Lets the collector seal the trail and clean up, and waits until it has.
impl Drop for CollectorClient {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        loop {
            match self.replies.recv_timeout(SEAL_TIMEOUT) {
                Ok(ControlReply::Failed(reason)) => log::warn!("{reason}"),
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected | RecvTimeoutError::Timeout) => return,
            }
        }
    }
}

fn into_result(reply: ControlReply) -> Result<ControlReply> {
    match reply {
        ControlReply::Failed(reason) => Err(anyhow!(reason)),
        reply => Ok(reply),
    }
}
