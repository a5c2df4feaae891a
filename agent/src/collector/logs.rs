//! The logs that are followed for one sandbox, and the proxies that are listened to.

use std::collections::VecDeque;
use std::path::Path;

use crate::agents::Profiles;
use crate::clock::Clock;
use crate::event::{Event, GapReason, Kind, Process, Source, Time};
use crate::source::ingest::HookConnection;
use crate::source::listen_to_proxy;
use crate::source::logs::discovered::DiscoveredLog;
use crate::source::logs::tailer::{self, TailTask};
use crate::source::logs::{Checkpoint, ClaimBatch, LogFormat, SourceFeed, container};
use crate::waker::WakerHandle;

/// The prefix of the checkpoint keys of logs that were discovered, not named by the user.
const FOUND_KEY_PREFIX: &str = "found:";
const FEEDS_MAX: usize = 16;
const PENDING_MAX: usize = 256;
/// After a restart, this many of the latest logs are looked for in each of this many processes.
const RESUMED_MAX: usize = 8;

pub struct SandboxLogs {
    /// The sandbox has no root of its own, as far as is known.
    pub is_on_host: bool,
    /// Where an earlier collector stopped reading each log, newest first.
    checkpoints: Vec<Checkpoint>,
    /// Records older than this are from before the sandbox started.
    floor: Time,
    waker: WakerHandle,
    /// The feeds of the logs that the user named, of containers' output, and of proxies.
    named: Vec<SourceFeed>,
    /// The feed of all discovered logs. It starts when the first one is discovered.
    found: Option<SourceFeed>,
    /// Discovered logs that their feed has had no room for yet.
    pending: VecDeque<DiscoveredLog>,
    processes_searched: usize,
    profiles: Profiles,
}

impl SandboxLogs {
    pub fn new(
        waker: WakerHandle,
        started: Time,
        mut checkpoints: Vec<Checkpoint>,
        profiles: Profiles,
    ) -> SandboxLogs {
        checkpoints.sort_by_key(|checkpoint| std::cmp::Reverse(checkpoint.saved_at));
        // Logs count whole milliseconds.
        let floor = Time(started.0 - started.0 % 1_000_000);
        SandboxLogs {
            is_on_host: true,
            checkpoints,
            floor,
            waker,
            named: Vec::new(),
            found: None,
            pending: VecDeque::new(),
            processes_searched: 0,
            profiles,
        }
    }

    pub fn follow(&mut self, task: TailTask) {
        if !task.specs.is_empty() || task.transcript_search.is_some() {
            self.named.push(tailer::start(
                TailTask {
                    ignore_before: self.floor,
                    ..task
                },
                self.waker.clone(),
            ));
        }
    }

    pub fn follow_container(&mut self, stream: container::ContainerLogStream) {
        self.named.push(container::follow(
            stream,
            &self.checkpoints,
            self.waker.clone(),
        ));
    }

    /// Starts reading a proxy's reports. Returns false if that could not be done.
    pub fn listen_to_proxy(&mut self, connection: HookConnection, clock: Clock) -> bool {
        self.named.retain(|feed| !feed.has_ended);
        if self.named.len() >= FEEDS_MAX {
            return false;
        }
        let Some(feed) = listen_to_proxy(connection, clock, self.waker.clone()) else {
            return false;
        };
        self.named.push(feed);
        true
    }

    pub fn is_following(&self) -> bool {
        self.named.iter().any(|feed| !feed.has_ended)
    }

    /// Queues the logs that a kernel event shows the sandbox to be writing.
    /// Returns a gap if some did not fit in the queue.
    pub fn discover(&mut self, event: &Event) -> Option<Event> {
        let mut logs = DiscoveredLog::in_event(event, &self.profiles);
        if event.kind == Kind::ProcessJoin
            && self.processes_searched < RESUMED_MAX
            && let Some(process) = &event.process
        {
            self.processes_searched += 1;
            logs.extend(self.earlier_logs(process));
        }
        let mut dropped = 0;
        for mut log in logs {
            log.is_on_host = self.is_on_host;
            if !log.is_speculative {
                self.pending.retain(|earlier| earlier.path != log.path);
            }
            if self.pending.len() < PENDING_MAX {
                self.pending.push_back(log);
            } else {
                dropped += 1;
            }
        }
        if dropped == 0 {
            return None;
        }
        let gap = Event::gap(
            event.time,
            Source::Sandtrail,
            GapReason::TableFull,
            Some(dropped),
        );
        Some(gap.with_problem(format!(
            "a log is not read, because {PENDING_MAX} others are waiting to be opened"
        )))
    }

    /// The latest logs that an earlier collector discovered, which `process` may still be writing.
    fn earlier_logs(&self, process: &Process) -> impl Iterator<Item = DiscoveredLog> {
        self.checkpoints
            .iter()
            .filter(|checkpoint| checkpoint.key.starts_with(FOUND_KEY_PREFIX))
            .take(RESUMED_MAX)
            .filter_map(|checkpoint| {
                let format = LogFormat::named(&checkpoint.format).ok()?;
                Some(DiscoveredLog::from_checkpoint(
                    Path::new(&checkpoint.path),
                    format,
                    process,
                ))
            })
    }

    /// Takes at most one batch from each feed.
    pub fn take(&mut self) -> Vec<ClaimBatch> {
        while let Some(log) = self.pending.pop_front() {
            let task = || TailTask {
                key_prefix: FOUND_KEY_PREFIX,
                ignore_before: self.floor,
                checkpoints: self.checkpoints.clone(),
                ..TailTask::default()
            };
            let feed = self
                .found
                .get_or_insert_with(|| tailer::start(task(), self.waker.clone()));
            if let Some(log) = feed.try_follow(log) {
                self.pending.push_front(log);
                break;
            }
        }
        self.named
            .iter_mut()
            .chain(&mut self.found)
            .filter_map(SourceFeed::try_recv)
            .collect()
    }

    /// Asks every feed to read what is left and end. Returns whether they all have ended.
    pub fn finish(&mut self) -> bool {
        for feed in &mut self.named {
            feed.finish();
        }
        // The feed of discovered logs must stay open until it has been given them all.
        if !self.pending.is_empty() {
            return false;
        }
        if let Some(feed) = &mut self.found {
            feed.finish();
        }
        self.named
            .iter()
            .chain(&self.found)
            .all(|feed| feed.has_ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Access, File};
    use crate::waker::Waker;

    fn transcript_opened(number: usize) -> Event {
        let path = format!("/h/.claude/projects/p/00000000-0000-0000-0000-{number:012}.jsonl");
        Event {
            process: Some(Process::default().into()),
            file: Some(File {
                path: path.into(),
                access: Some(Access::Write),
                ..File::default()
            }),
            ..Event::new(Time(1), Kind::FileOpen, Source::Kernel)
        }
    }

    #[test]
    fn a_log_that_does_not_fit_in_the_queue_leaves_a_gap() {
        let mut logs = SandboxLogs::new(
            Waker::new().unwrap().handle,
            Time(0),
            Vec::new(),
            Profiles::default(),
        );
        for number in 0..PENDING_MAX {
            assert!(logs.discover(&transcript_opened(number)).is_none());
        }
        assert_eq!(logs.pending.len(), PENDING_MAX);

        let event = logs.discover(&transcript_opened(PENDING_MAX)).unwrap();
        let gap = event.detail().gap.as_ref().unwrap();
        assert_eq!((gap.reason, gap.count), (GapReason::TableFull, Some(1)));
        // Opening a queued log again loses nothing.
        assert!(logs.discover(&transcript_opened(0)).is_none());
    }
}
