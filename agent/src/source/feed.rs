//! The channel between the collector and a thread that follows logs or a proxy. Those can be slow,
//! and the collector must never wait for them.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError, TrySendError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::logs::ReadPosition;
use super::logs::discovered::DiscoveredLog;
use crate::event::{Event, Time};
use crate::source::Claim;
use crate::waker::WakerHandle;

/// A follower blocks once this many batches are queued. Nothing is lost: the rest stays in the log.
const BATCHES_MAX: usize = 4;
const FOUND_MAX: usize = 64;

/// Claims of one sandbox, and the checkpoint to store in the same transaction.
#[derive(Default)]
pub struct ClaimBatch {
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
    pub saved_at: Time,
    pub format: String,
    pub path: String,
    pub inode: Option<(u64, u64)>,
    pub progress: ReadPosition,
    /// Fingerprints of the first and of the last bytes that were read.
    #[serde(rename = "ends")]
    pub head_and_tail_hashes: (u64, u64),
    /// The time of the newest record.
    #[serde(rename = "latest")]
    pub latest_record: Time,
    /// Records from before this time are not wanted.
    #[serde(rename = "floor")]
    pub ignore_before: Time,
    /// The saved state of the log's parser.
    #[serde(rename = "memory")]
    pub parser_state: Value,
}

/// The collector's end.
pub struct SourceFeed {
    found: Option<SyncSender<DiscoveredLog>>,
    batches: Receiver<ClaimBatch>,
    pub has_ended: bool,
}

/// The follower's end.
pub struct FeedSender {
    found: Receiver<DiscoveredLog>,
    batches: SyncSender<ClaimBatch>,
    // Declared after `batches`, so that the collector wakes to find the channel closed.
    waker: WakeOnDrop,
}

/// Wakes the collector when the follower ends.
struct WakeOnDrop(WakerHandle);

/// The collector has closed its end.
pub struct FeedClosed;

/// What the collector wants a follower to do next.
pub enum FeedCommand {
    Follow(DiscoveredLog),
    Continue,
    /// Read what is there, and end.
    Finish,
}

impl SourceFeed {
    pub fn start(
        rope: WakerHandle,
        follow: impl FnOnce(FeedSender) -> Result<(), FeedClosed> + Send + 'static,
    ) -> SourceFeed {
        let (found, orders) = mpsc::sync_channel(FOUND_MAX);
        let (sender, batches) = mpsc::sync_channel(BATCHES_MAX);
        let outlet = FeedSender {
            found: orders,
            batches: sender,
            waker: WakeOnDrop(rope),
        };
        if let Err(error) = thread::Builder::new()
            .name("feed".into())
            .spawn(move || drop(follow(outlet)))
        {
            log::warn!("cannot start a thread for a source: {error}");
        }
        SourceFeed {
            found: Some(found),
            batches,
            has_ended: false,
        }
    }

    /// Hands a log to the follower. Returns it if the follower's queue is full.
    pub fn try_follow(&self, found: DiscoveredLog) -> Option<DiscoveredLog> {
        match self.found.as_ref()?.try_send(found) {
            Err(TrySendError::Full(found)) => Some(found),
            _ => None,
        }
    }

    pub fn finish(&mut self) {
        self.found = None;
    }

    pub fn try_recv(&mut self) -> Option<ClaimBatch> {
        match self.batches.try_recv() {
            Ok(batch) => Some(batch),
            Err(error) => {
                self.has_ended = error == TryRecvError::Disconnected;
                None
            }
        }
    }
}

impl FeedSender {
    pub fn send(&self, batch: ClaimBatch) -> Result<(), FeedClosed> {
        self.batches.send(batch).map_err(|_| FeedClosed)?;
        self.waker.0.wake();
        Ok(())
    }

    pub fn send_event(&self, event: Event) -> Result<(), FeedClosed> {
        self.send(ClaimBatch {
            claims: vec![Claim::new(event)],
            checkpoint: None,
        })
    }

    pub fn wait(&self, pause: Duration) -> FeedCommand {
        match self.found.recv_timeout(pause) {
            Ok(found) => FeedCommand::Follow(found),
            Err(RecvTimeoutError::Timeout) => FeedCommand::Continue,
            Err(RecvTimeoutError::Disconnected) => FeedCommand::Finish,
        }
    }
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}
