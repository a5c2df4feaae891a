//! Taps and hooks that exited before the daemon accepted their connections.
//!
//! Such a process can no longer be looked up. What it sent is still in the socket, and the probes
//! saw which sandbox it connected from.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::collector::Collector;
use crate::event::{Time, Trust};

const HELD_MAX: usize = 256;
/// A sandbox's records are held back until its name is known.
const HOLD_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ExitedSenders {
    /// Each connection with its pid, and when it was accepted.
    held: Vec<(UnixStream, u32, Time)>,
}

impl ExitedSenders {
    /// A sender that finds no room becomes a gap when its sandbox ends.
    pub fn add(&mut self, stream: UnixStream, pid: u32, now: Time) {
        if self.held.len() < HELD_MAX {
            self.held.push((stream, pid, now));
        }
    }

    /// Gives each sender to the recording that expects it. One that none expects was on the host.
    pub fn tick(&mut self, collector: &mut Collector) {
        for (stream, pid, accepted) in std::mem::take(&mut self.held) {
            let mut recordings = collector.recordings.iter();
            match recordings.find(|(_, recording)| recording.ingest.expected.has(pid)) {
                Some((key, _)) => collector.add_tap(*key, stream, pid, Trust::Sandbox, None),
                None if collector.drained_up_to < accepted + HOLD_TIME => {
                    self.held.push((stream, pid, accepted))
                }
                None => {}
            }
        }
    }
}
