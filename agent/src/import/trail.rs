//! The trail that an import writes to: a new one, or that of an earlier import of the same logs.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};
use foldhash::HashMap;
use serde::Serialize;

use super::ImportDestination;
use super::renumber::Renumbering;
use super::seen_keys::SeenKeys;
use crate::agents::Labeler;
use crate::correlate::Deduplicator;
use crate::data_dir::DataDir;
use crate::event::{Coverage, Event, Kind, Mode, Time};
use crate::model::Overflow;

use crate::sandbox::{User, host};
use crate::source::Claim;
use crate::trail::{TrailHeader, TrailReader, TrailWriter};

/// What an import added to a trail.
#[derive(Debug, Default, Serialize)]
pub struct ImportSummary {
    pub id: String,
    pub name: String,
    pub trail: PathBuf,
    pub events: u64,
    pub calls: u64,
    pub requests: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub decisions: u64,
    pub gaps: u64,
    /// Events that the trail had already, from these logs or from others.
    pub repeats: u64,
    pub mode: Option<Mode>,
}

struct WriteBatch {
    events: Vec<Event>,
    /// Turns with their whole prompts, which are only searched for secrets.
    turns: Vec<Event>,
    /// By `seq`.
    amendments: Vec<(u64, Event)>,
}

/// The `seq` and the output tokens of each reply that was stored as provisional, by its id.
type ProvisionalReplies = HashMap<String, (u64, Option<u64>)>;

pub struct ImportTrail {
    /// To the writer thread. Storing is about half of the work, so it runs in parallel.
    batches: SyncSender<WriteBatch>,
    writer: JoinHandle<Result<()>>,
    started: Time,
    next_seq: u64,
    deduplicator: Deduplicator,
    labeler: Labeler,
    coverage: Coverage,
    pending: Vec<Event>,
    turns: Vec<Event>,
    amendments: Vec<(u64, Event)>,
    provisional: ProvisionalReplies,
    /// Whether the coverage that sandtrail's own lines state applies to the whole trail.
    keeps_coverage: bool,
    /// The time of the latest event, once this import has added any.
    latest: Option<Time>,
    renumbering: Renumbering,
    outcome: ImportSummary,
}

impl ImportTrail {
    pub fn open(
        destination: &ImportDestination,
        identity: &str,
        name: String,
        first: &Event,
        keeps_coverage: bool,
    ) -> Result<ImportTrail> {
        let folder = &destination.folder;
        let user = match User::sudo_caller() {
            Some(user) if folder.is_controlled_by_root() => user,
            _ => User::current(),
        };
        let trails = folder.prepare_trails(&user, None)?;
        let mut deduplicator = Deduplicator::new(Box::new(SeenKeys::new()?));
        deduplicator.keeps_prompts = destination.keeps_prompts;
        let mut provisional = ProvisionalReplies::default();
        let (mut writer, header) = match find_earlier_import(folder, &trails, identity) {
            Some(trail) => {
                // A new checksum must not vouch for old damage.
                let mut reader = TrailReader::open_verified(&trail)?;
                ensure!(
                    !reader.is_live(),
                    "another import is writing to {name}; wait for it, or give another --name"
                );
                let header = reader.header.clone();
                reader.for_each_as_stored(|entry| {
                    track_if_provisional(&mut provisional, entry.seq, &entry.event);
                    deduplicator.restore(entry.event)
                })?;
                drop(reader);
                // The earlier import has reported its own losses.
                deduplicator.overflow = Overflow::default();
                (TrailWriter::resume(&trail, &header, None)?, header)
            }
            None => {
                let header = TrailHeader {
                    identity: Some(identity.to_owned()),
                    has_findings: false,
                    ..TrailHeader::new(name, Some(user.name()), first.time)
                };
                (TrailWriter::create(&trails, &header, None)?, header)
            }
        };
        writer.enable_bulk_mode()?;
        writer.file_bodies = destination.file_bodies;
        let missing = host::missing_kernel_events(
            "this trail was imported from logs".into(),
            Some("record with `sandtrail run`".into()),
        );
        let outcome = ImportSummary {
            id: header.sandbox.id,
            name: header.sandbox.name,
            trail: writer.path().into(),
            ..ImportSummary::default()
        };
        let coverage = Coverage {
            mode: Mode::Logs,
            inference: false,
            missing: vec![missing],
        };
        let started = writer.started();
        let next_seq = writer.next_seq();
        let (batches, to_store) = mpsc::sync_channel(1);
        let writer = thread::Builder::new().spawn(move || write(writer, &to_store))?;
        Ok(ImportTrail {
            batches,
            writer,
            started,
            next_seq,
            deduplicator,
            labeler: Labeler::for_unlabeled_events(),
            coverage,
            pending: Vec::new(),
            turns: Vec::new(),
            amendments: Vec::new(),
            provisional,
            keeps_coverage,
            latest: None,
            renumbering: Renumbering::new(),
            outcome,
        })
    }

    pub fn add(&mut self, claim: Claim) {
        if claim.event.kind.family() == "sandbox" {
            self.apply_sandbox_event(claim.event);
            return;
        }
        self.amend_provisional_reply(&claim.event);
        if claim.event.kind == Kind::TurnStart {
            self.turns.push(claim.event.clone());
        }
        let Some(mut event) = self.deduplicator.admit(claim, |_| {}) else {
            self.outcome.repeats += 1;
            return;
        };
        if self.latest.is_none() {
            let time = if self.is_empty() {
                self.started
            } else {
                event.time
            };
            self.mark(Kind::SandboxStart, time);
        }
        self.latest = self.latest.max(Some(event.time));
        let seq = self.next_seq + self.pending.len() as u64;
        self.renumbering.apply(&mut event, seq);
        self.outcome.count(&event);
        track_if_provisional(&mut self.provisional, seq, &event);
        self.labeler.label(&mut event);
        self.pending.push(event);
        self.pending.extend(self.deduplicator.take_parent_links());
    }

    /// Whether nothing has been stored, by this import or an earlier one.
    fn is_empty(&self) -> bool {
        self.next_seq == 1
    }

    /// sandtrail's own start and stop lines are not copied, but give the time span and the
    /// coverage.
    fn apply_sandbox_event(&mut self, event: Event) {
        self.latest = self.latest.map(|latest| latest.max(event.time));
        if self.keeps_coverage
            && let Some(coverage) = event.detail.and_then(|detail| detail.coverage)
        {
            self.coverage = coverage;
        }
    }

    /// Replaces a reply that was stored as provisional, if this event is a fuller version of it.
    fn amend_provisional_reply(&mut self, event: &Event) {
        if event.kind == Kind::InferenceEnd
            && let Some(reply) = &event.detail().inference
            && let Some(&(seq, tokens)) = self.provisional.get(&reply.id)
            && reply.output_tokens >= tokens
        {
            self.provisional.remove(&reply.id);
            track_if_provisional(&mut self.provisional, seq, event);
            let fuller = self.deduplicator.with_call_ids(Claim::new(event.clone()));
            self.amendments.push((seq, fuller));
        }
    }

    /// Sends the pending events to the writer. Returns false if that has failed, and then
    /// [`ImportTrail::close`] says why.
    pub fn flush(&mut self) -> bool {
        self.next_seq += self.pending.len() as u64;
        let batch = WriteBatch {
            events: std::mem::take(&mut self.pending),
            turns: std::mem::take(&mut self.turns),
            amendments: std::mem::take(&mut self.amendments),
        };
        let is_empty =
            batch.events.is_empty() && batch.turns.is_empty() && batch.amendments.is_empty();
        is_empty || self.batches.send(batch).is_ok()
    }

    pub fn close(mut self) -> Result<ImportSummary> {
        if let Some(latest) = self.latest {
            let mut gaps = self.deduplicator.overflow.all_gaps(latest);
            gaps.extend(self.renumbering.gap(latest));
            for gap in gaps {
                self.outcome.count(&gap);
                self.pending.push(gap);
            }
            self.mark(Kind::SandboxStop, latest);
        } else if self.is_empty() {
            self.mark(Kind::SandboxStop, self.started);
        }
        self.flush();
        drop(self.batches);
        self.writer
            .join()
            .map_err(|_| anyhow!("writing the trail failed"))??;
        Ok(ImportSummary {
            mode: Some(self.coverage.mode),
            ..self.outcome
        })
    }

    fn mark(&mut self, kind: Kind, time: Time) {
        self.pending
            .push(Event::lifecycle(time, kind, &self.coverage));
    }
}

fn find_earlier_import(folder: &DataDir, trails: &Path, identity: &str) -> Option<PathBuf> {
    for path in folder.trails() {
        if path.starts_with(trails)
            && let Ok(reader) = TrailReader::open(&path)
            && reader.header.identity.as_deref() == Some(identity)
        {
            return Some(path);
        }
    }
    None
}

fn track_if_provisional(provisional: &mut ProvisionalReplies, seq: u64, event: &Event) {
    if let Some(reply) = &event.detail().inference
        && reply.provisional
    {
        provisional.insert(reply.id.clone(), (seq, reply.output_tokens));
    }
}

fn write(mut writer: TrailWriter, batches: &Receiver<WriteBatch>) -> Result<()> {
    for WriteBatch {
        events,
        turns,
        amendments,
    } in batches
    {
        for event in turns.iter().chain(&events) {
            writer.learn_secrets(event);
        }
        writer.append(&events)?;
        for (seq, event) in &amendments {
            writer.update_detail(*seq, event)?;
        }
    }
    writer.seal()
}

impl ImportSummary {
    fn count(&mut self, event: &Event) {
        self.events += 1;
        match (event.kind, &event.detail().inference) {
            (Kind::ToolStart, _) => self.calls += 1,
            (Kind::PolicyDecision, _) => self.decisions += 1,
            (Kind::Gap, _) => self.gaps += 1,
            (Kind::InferenceEnd, Some(inference)) => {
                self.requests += 1;
                self.input_tokens = self
                    .input_tokens
                    .saturating_add(inference.input_tokens.unwrap_or(0));
                self.output_tokens = self
                    .output_tokens
                    .saturating_add(inference.output_tokens.unwrap_or(0));
            }
            _ => {}
        }
    }
}
