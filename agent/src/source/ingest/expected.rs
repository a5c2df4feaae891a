//! The senders that the probes saw connect to the collector's socket.
//!
//! A sender is placed by its process, which may have exited by the time its connection is
//! accepted. What the probes saw then says where it was, and shows if it never arrives.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::Path;

use sandtrail_common::ingest::DAEMON_SOCKET;

use crate::event::{Event, Kind};

const SENDERS_MAX: usize = 1024;

pub struct ExpectedSenders {
    /// A container can have the socket in any folder, so only its name is compared.
    socket_name: Option<OsString>,
    awaited: VecDeque<u32>,
    /// Senders that were accepted before the probes' record of them was read.
    early: VecDeque<u32>,
    /// Senders that were awaited for too long to be remembered.
    forgotten: u64,
}

impl Default for ExpectedSenders {
    fn default() -> ExpectedSenders {
        ExpectedSenders {
            socket_name: Path::new(DAEMON_SOCKET).file_name().map(Into::into),
            awaited: VecDeque::new(),
            early: VecDeque::new(),
            forgotten: 0,
        }
    }
}

impl ExpectedSenders {
    pub fn listen_at(&mut self, socket: &Path) {
        self.socket_name = socket.file_name().map(Into::into);
    }

    pub fn observe(&mut self, event: &Event) {
        if event.kind != Kind::NetConnect || event.error.is_some() {
            return;
        }
        let path = event
            .detail()
            .net
            .as_ref()
            .and_then(|net| net.path.as_deref());
        let (Some(path), Some(process)) = (path, &event.process) else {
            return;
        };
        if Path::new(path).file_name() == self.socket_name.as_deref()
            && !remove(&mut self.early, process.pid)
        {
            self.forgotten += u64::from(push(&mut self.awaited, process.pid));
        }
    }

    pub fn has(&self, pid: u32) -> bool {
        self.awaited.contains(&pid)
    }

    pub fn mark_arrived(&mut self, pid: u32) {
        if !remove(&mut self.awaited, pid) {
            push(&mut self.early, pid);
        }
    }

    /// How many have connected, and have not been accepted.
    pub fn missing(&self) -> u64 {
        self.awaited.len() as u64 + self.forgotten
    }
}

fn remove(pids: &mut VecDeque<u32>, pid: u32) -> bool {
    let position = pids.iter().position(|known| *known == pid);
    position.and_then(|at| pids.remove(at)).is_some()
}

/// Returns whether the oldest had to go.
fn push(pids: &mut VecDeque<u32>, pid: u32) -> bool {
    pids.push_back(pid);
    pids.len() > SENDERS_MAX && pids.pop_front().is_some()
}
