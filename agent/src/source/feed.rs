//! The channel between the collector and a thread that follows logs or a proxy. Those can be slow,
//! and the collector must never wait for them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError, TrySendError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::logs::ReadPosition;
use super::logs::discovered::DiscoveredLog;
use crate::event::{Event, GapReason, Source, Time};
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

impl ClaimBatch {
    fn of_gap(reason: GapReason, problem: String) -> ClaimBatch {
        log::warn!("{problem}");
        let gap = Event::gap(Time::now(), Source::Sandtrail, reason, None);
        ClaimBatch {
            claims: vec![Claim::new(gap.with_problem(problem))],
            checkpoint: None,
        }
    }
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
    waker: WakerHandle,
}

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
    /// Runs `follow` on a new thread. If none can be started, the feed yields a gap and ends.
    pub fn start(
        waker: WakerHandle,
        follow: impl FnOnce(FeedSender) -> Result<(), FeedClosed> + Send + 'static,
    ) -> SourceFeed {
        SourceFeed::start_on(thread::Builder::new().name("feed".into()), waker, follow)
    }

    fn start_on(
        thread: thread::Builder,
        waker: WakerHandle,
        follow: impl FnOnce(FeedSender) -> Result<(), FeedClosed> + Send + 'static,
    ) -> SourceFeed {
        let (found, found_receiver) = mpsc::sync_channel(FOUND_MAX);
        let (batch_sender, batches) = mpsc::sync_channel(BATCHES_MAX);
        let sender = FeedSender {
            found: found_receiver,
            batches: batch_sender,
            waker: waker.clone(),
        };
        let gap_sender = sender.batches.clone();
        let follow_or_report = move || {
            // The other sandboxes, and this one's other sources, go on being recorded.
            if panic::catch_unwind(AssertUnwindSafe(|| follow(sender))).is_err() {
                let problem = "a log or a proxy is no longer read, because of a bug in sandtrail";
                let _ = gap_sender.send(ClaimBatch::of_gap(GapReason::LogUnread, problem.into()));
            }
            // The collector must wake to find the channel closed.
            drop(gap_sender);
            waker.wake();
        };
        match thread.spawn(follow_or_report) {
            Ok(_) => SourceFeed {
                found: Some(found),
                batches,
                has_ended: false,
            },
            Err(error) => SourceFeed::failed(format!(
                "a log or a proxy is not read, because its thread could not start: {error}"
            )),
        }
    }

    /// A feed that holds only a gap.
    fn failed(problem: String) -> SourceFeed {
        let (sender, batches) = mpsc::sync_channel(1);
        let _ = sender.send(ClaimBatch::of_gap(GapReason::TableFull, problem));
        SourceFeed {
            found: None,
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
        self.waker.wake();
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::waker::Waker;

    #[test]
    fn a_follower_that_panics_leaves_a_gap() {
        let feed = SourceFeed::start(Waker::new().unwrap().handle, |_| panic!("a bug"));
        let batches = Vec::from_iter(&feed.batches);
        let gap = batches[0].claims[0].event.detail().gap.as_ref().unwrap();
        assert_eq!((batches.len(), gap.reason), (1, GapReason::LogUnread));
    }

    #[test]
    fn a_thread_that_cannot_start_leaves_a_gap() {
        let too_large = thread::Builder::new().stack_size(1 << 60);
        let mut feed = SourceFeed::start_on(too_large, Waker::new().unwrap().handle, |_| Ok(()));
        let claims = feed.try_recv().unwrap().claims;
        assert!(claims[0].event.detail().gap.is_some());
        assert!(feed.try_recv().is_none() && feed.has_ended);
    }
}
