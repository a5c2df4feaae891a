//! The channel between the collector and a thread that follows logs or a proxy. Those can be slow,
//! and the collector must never wait for them.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError, TrySendError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::logs::ReadPosition;
use super::logs::found::Found;
use crate::bell::Rope;
use crate::event::{Event, Time};
use crate::source::Claim;

/// A follower blocks once this many batches are queued. Nothing is lost: the rest stays in the log.
const BATCHES_MAX: usize = 4;
const FOUND_MAX: usize = 64;

/// Claims of one sandbox, and the checkpoint to store in the same transaction.
#[derive(Default)]
pub struct Batch {
    pub claims: Vec<Claim>,
    pub checkpoint: Option<Checkpoint>,
}

/// Where to resume a log after a restart. It holds none of the log's text. It is stored in trails,
/// so its serialised names must not change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub key: String,
    /// When it was made. Of two checkpoints with the same key, the later one counts.
    #[serde(rename = "made")]
    pub made: Time,
    pub format: String,
    pub path: String,
    pub inode: Option<(u64, u64)>,
    pub progress: ReadPosition,
    /// Fingerprints of the first and of the last bytes that were read.
    #[serde(rename = "ends")]
    pub ends: (u64, u64),
    /// The time of the newest record.
    #[serde(rename = "latest")]
    pub latest: Time,
    /// Records from before this time are not wanted.
    #[serde(rename = "floor")]
    pub floor: Time,
    /// The saved state of the log's parser.
    #[serde(rename = "memory")]
    pub memory: Value,
}

/// The collector's end.
pub struct Feed {
    found: Option<SyncSender<Found>>,
    batches: Receiver<Batch>,
    pub has_ended: bool,
}

/// The follower's end.
pub struct Outlet {
    found: Receiver<Found>,
    batches: SyncSender<Batch>,
    // Declared after `batches`, so that the collector wakes to find the channel closed.
    rope: WakeOnDrop,
}

/// Wakes the collector when the follower ends.
struct WakeOnDrop(Rope);

/// The collector has closed its end.
pub struct Gone;

/// What the collector wants a follower to do next.
pub enum Order {
    Follow(Found),
    GoOn,
    /// Read what is there, and end.
    Finish,
}

impl Feed {
    pub fn start(
        rope: Rope,
        follow: impl FnOnce(Outlet) -> Result<(), Gone> + Send + 'static,
    ) -> Feed {
        let (found, orders) = mpsc::sync_channel(FOUND_MAX);
        let (sender, batches) = mpsc::sync_channel(BATCHES_MAX);
        let outlet = Outlet {
            found: orders,
            batches: sender,
            rope: WakeOnDrop(rope),
        };
        if let Err(error) = thread::Builder::new()
            .name("feed".into())
            .spawn(move || drop(follow(outlet)))
        {
            log::warn!("cannot start a thread for a source: {error}");
        }
        Feed {
            found: Some(found),
            batches,
            has_ended: false,
        }
    }

    /// Hands a log to the follower. Returns it if the follower's queue is full.
    pub fn offer(&self, found: Found) -> Option<Found> {
        match self.found.as_ref()?.try_send(found) {
            Err(TrySendError::Full(found)) => Some(found),
            _ => None,
        }
    }

    pub fn finish(&mut self) {
        self.found = None;
    }

    pub fn take(&mut self) -> Option<Batch> {
        match self.batches.try_recv() {
            Ok(batch) => Some(batch),
            Err(error) => {
                self.has_ended = error == TryRecvError::Disconnected;
                None
            }
        }
    }
}

impl Outlet {
    pub fn send(&self, batch: Batch) -> Result<(), Gone> {
        self.batches.send(batch).map_err(|_| Gone)?;
        self.rope.0.ring();
        Ok(())
    }

    pub fn tell(&self, event: Event) -> Result<(), Gone> {
        self.send(Batch {
            claims: vec![Claim::new(event)],
            checkpoint: None,
        })
    }

    pub fn wait(&self, pause: Duration) -> Order {
        match self.found.recv_timeout(pause) {
            Ok(found) => Order::Follow(found),
            Err(RecvTimeoutError::Timeout) => Order::GoOn,
            Err(RecvTimeoutError::Disconnected) => Order::Finish,
        }
    }
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.ring();
    }
}
