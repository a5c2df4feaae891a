//! The logs that are followed for one sandbox, and the proxies that are listened to.

use std::collections::VecDeque;
use std::path::Path;

use crate::bell::Rope;
use crate::clock::Clock;
use crate::event::{Event, Kind, Time};
use crate::source::ingest::Handover;
use crate::source::listen_to_proxy;
use crate::source::logs::found::Found;
use crate::source::logs::tailer::{self, Task};
use crate::source::logs::{Batch, Checkpoint, Feed, Format, container};

/// The start of the keys of found logs' checkpoints.
const FOUND_KEY_PREFIX: &str = "found:";
const FEEDS_MAX: usize = 16;
const PENDING_MAX: usize = 256;
/// After a restart, this many of the latest logs are looked for in each of this many processes.
const RESUMED_MAX: usize = 8;

pub struct SandboxLogs {
    /// The sandbox has no root of its own, as far as is known.
    pub is_on_host: bool,
    /// Those of an earlier collector.
    checkpoints: Vec<Checkpoint>,
    floor: Time,
    waker: Rope,
    named: Vec<Feed>,
    /// Started when the first is found.
    found: Option<Feed>,
    /// Found logs that their follower has had no room for yet.
    pending: VecDeque<Found>,
    processes_searched: usize,
}

impl SandboxLogs {
    pub fn new(waker: Rope, started: Time, mut checkpoints: Vec<Checkpoint>) -> SandboxLogs {
        checkpoints.sort_by_key(|checkpoint| std::cmp::Reverse(checkpoint.made));
        // SandboxLogs count whole milliseconds.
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
        }
    }

    pub fn follow(&mut self, task: Task) {
        if !task.specs.is_empty() || task.guess.is_some() {
            self.named.push(tailer::start(
                Task {
                    floor: self.floor,
                    ..task
                },
                self.waker.clone(),
            ));
        }
    }

    pub fn follow_container(&mut self, stream: container::Stream) {
        self.named.push(container::follow(
            stream,
            &self.checkpoints,
            self.waker.clone(),
        ));
    }

    /// Returns whether there was room for it.
    pub fn listen_to_proxy(&mut self, line: Handover, clock: Clock) -> bool {
        self.named.retain(|feed| !feed.has_ended);
        let feed = (self.named.len() < FEEDS_MAX)
            .then(|| listen_to_proxy(line, clock, self.waker.clone()))
            .flatten();
        feed.map(|feed| self.named.push(feed)).is_some()
    }

    pub fn is_following(&self) -> bool {
        self.named.iter().any(|feed| !feed.has_ended)
    }

    /// Looks for a log in what the kernel has seen.
    pub fn discover(&mut self, event: &Event) {
        let mut logs = Found::shown_by(event);
        if let Some(resident) = event
            .process
            .as_ref()
            .filter(|_| event.kind == Kind::ProcessJoin && self.processes_searched < RESUMED_MAX)
        {
            self.processes_searched += 1;
            let hunch = |at: &Checkpoint| {
                Some(Found::hunch(
                    Path::new(&at.path),
                    Format::named(&at.format).ok()?,
                    resident,
                ))
            };
            logs.extend(
                self.checkpoints
                    .iter()
                    .filter(|at| at.key.starts_with(FOUND_KEY_PREFIX))
                    .take(RESUMED_MAX)
                    .filter_map(hunch),
            );
        }
        for mut log in logs {
            log.is_on_host = self.is_on_host;
            self.pending
                .retain(|earlier| earlier.path != log.path || log.is_a_hunch);
            self.pending
                .extend((self.pending.len() < PENDING_MAX).then_some(log));
        }
    }

    /// At most one batch from each follower.
    pub fn take(&mut self) -> Vec<Batch> {
        while let Some(log) = self.pending.pop_front() {
            let task = || Task {
                owner: FOUND_KEY_PREFIX,
                floor: self.floor,
                checkpoints: self.checkpoints.clone(),
                ..Task::default()
            };
            let feed = self
                .found
                .get_or_insert_with(|| tailer::start(task(), self.waker.clone()));
            if let Some(log) = feed.offer(log) {
                self.pending.push_front(log);
                break;
            }
        }
        self.named
            .iter_mut()
            .chain(&mut self.found)
            .filter_map(Feed::take)
            .collect()
    }

    /// Has every follower read what is left. Returns whether they all have.
    pub fn finish(&mut self) -> bool {
        let is_ready = self.pending.is_empty();
        self.named
            .iter_mut()
            .chain(self.found.iter_mut().filter(|_| is_ready))
            .for_each(Feed::finish);
        is_ready
            && self
                .named
                .iter()
                .chain(&self.found)
                .all(|feed| feed.has_ended)
    }
}
