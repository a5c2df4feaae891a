//! The line between the collector and a thread that follows logs or a proxy. Those can be slow, and it cannot wait.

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

/// A follower that has this many batches waiting, waits too. The log keeps the rest.
const BATCHES_MAX: usize = 4;
const FOUND_MAX: usize = 64;

/// Claims of one sandbox, and the checkpoint to store in the same transaction.
#[derive(Default)]
pub struct Batch {
    pub claims: Vec<Claim>,
    pub checkpoint: Option<Checkpoint>,
}

/// Where to go on from after a restart. It holds nothing of the log's text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub key: String,
    /// Of two with one key, the later counts.
    pub made: Time,
    pub format: String,
    pub path: String,
    pub inode: Option<(u64, u64)>,
    pub progress: ReadPosition,
    /// Fingerprints of the first and of the last bytes that were read.
    pub ends: (u64, u64),
    /// The time of the newest record.
    pub latest: Time,
    /// Records from before this time are not wanted.
    pub floor: Time,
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
    // Rung when it is dropped, which must be after `batches`.
    rope: WakeOnDrop,
}

struct WakeOnDrop(Rope);

/// The collector no longer listens.
pub struct Gone;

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
        let ((found, orders), (sender, batches)) = (
            mpsc::sync_channel(FOUND_MAX),
            mpsc::sync_channel(BATCHES_MAX),
        );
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

    /// Gives it back if the follower has no room for it now.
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
        self.batches
            .try_recv()
            .inspect_err(|error| self.has_ended = *error == TryRecvError::Disconnected)
            .ok()
    }
}

impl Outlet {
    pub fn send(&self, batch: Batch) -> Result<(), Gone> {
        self.batches
            .send(batch)
            .map(|()| self.rope.0.ring())
            .map_err(|_| Gone)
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
