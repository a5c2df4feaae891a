//! The trail that an import writes to: a new one, or that of an earlier import of the same logs.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};
use foldhash::HashMap;
use serde::Serialize;

use super::seen_keys::SeenKeys;
use crate::correlate::Ledger;
use crate::event::{Coverage, Event, Kind, Mode, Time};
use crate::folder::DataFolder;
use crate::recent::Recent;
use crate::sandbox::{User, host};
use crate::source::Claim;
use crate::trail::{About, Reader, Writer};

/// What an import added to a trail.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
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
    /// By `seq`.
    amendments: Vec<(u64, Event)>,
}

/// The `seq` and the output tokens of each reply that was stored as provisional, by its id.
type ProvisionalReplies = HashMap<String, (u64, Option<u64>)>;

pub struct ImportTrail {
    /// To a thread of its own, since storing is half of the work.
    batches: SyncSender<WriteBatch>,
    writer: JoinHandle<Result<()>>,
    started: Time,
    next_seq: u64,
    ledger: Ledger,
    coverage: Coverage,
    pending: Vec<Event>,
    amendments: Vec<(u64, Event)>,
    provisional: ProvisionalReplies,
    /// Whether what sandtrail's own lines say was observed holds for the whole trail.
    keeps_coverage: bool,
    /// The time of the latest event, once this import has added any.
    latest: Option<Time>,
    /// The `seq` that each of sandtrail's own events has now, by its `log.id`.
    renumbered: Recent<String, u64>,
    outcome: Outcome,
}

impl ImportTrail {
    pub fn open(
        folder: &DataFolder,
        identity: &str,
        name: String,
        first: &Event,
        keeps_coverage: bool,
    ) -> Result<ImportTrail> {
        let mut provisional = ProvisionalReplies::default();
        let user = User::behind_sudo()
            .filter(|_| folder.is_roots_alone())
            .unwrap_or_else(User::current);
        let (trails, mut ledger) = (
            folder.prepare_trails(&user, None)?,
            Ledger::new(Box::new(SeenKeys::new()?)),
        );
        let own = folder
            .trails()
            .into_iter()
            .filter(|trail| trail.starts_with(&trails));
        let earlier = own.filter_map(|trail| Some((Reader::open(&trail).ok()?, trail)));
        let (mut writer, about) = match earlier
            .into_iter()
            .find(|(it, _)| it.about.identity.as_deref() == Some(identity))
        {
            Some((mut reader, trail)) => {
                ensure!(
                    !reader.is_live(),
                    "another import is writing to {name}; wait for it, or give another --name"
                );
                let about = reader.about.clone();
                reader.for_each_as_stored(|entry| {
                    track_if_provisional(&mut provisional, entry.seq, &entry.event);
                    ledger.recall(entry.event)
                })?;
                drop(reader);
                (Writer::resume(&trail, &about, None)?, about)
            }
            None => {
                let about = About {
                    identity: Some(identity.to_owned()),
                    is_judged: false,
                    ..About::new(name, Some(user.name()), first.time)
                };
                (Writer::create(&trails, &about, None)?, about)
            }
        };
        writer.expect_bulk()?;
        let missing = host::no_kernel(
            "this trail was imported from logs".into(),
            Some("record with `sandtrail run`".into()),
        );
        let outcome = Outcome {
            id: about.sandbox.id,
            name: about.sandbox.name,
            trail: writer.path().into(),
            ..Outcome::default()
        };
        let (coverage, renumbered) = (
            Coverage {
                mode: Mode::Logs,
                missing: vec![missing],
            },
            Recent::new(32 * 1024),
        );
        let (started, next_seq, (batches, to_store)) =
            (writer.started(), writer.next_seq(), mpsc::sync_channel(1));
        let writer = thread::Builder::new().spawn(move || write(writer, &to_store))?;
        Ok(ImportTrail {
            batches,
            writer,
            started,
            next_seq,
            ledger,
            coverage,
            pending: Vec::new(),
            amendments: Vec::new(),
            provisional,
            keeps_coverage,
            latest: None,
            renumbered,
            outcome,
        })
    }

    pub fn take(&mut self, claim: Claim) {
        if claim.event.kind.family() == "sandbox" {
            // sandtrail's own lines say when they were recorded, and what was observed then.
            self.latest = self.latest.map(|latest| latest.max(claim.event.time));
            let stated = claim
                .event
                .detail
                .and_then(|detail| detail.coverage)
                .filter(|_| self.keeps_coverage);
            return self.coverage = stated.unwrap_or(self.coverage.clone());
        }
        let reply = claim
            .event
            .detail()
            .inference
            .as_ref()
            .filter(|_| claim.event.kind == Kind::InferenceEnd);
        if let Some((reply, (seq, tokens))) =
            reply.and_then(|it| Some((it, *self.provisional.get(&it.id)?)))
            && reply.output_tokens >= tokens
        {
            self.provisional.remove(&reply.id);
            track_if_provisional(&mut self.provisional, seq, &claim.event);
            self.amendments.push((seq, claim.event.clone()));
        }
        let Some(mut event) = self.ledger.enter(claim, |_, _| {}) else {
            return self.outcome.repeats += 1;
        };
        if self.latest.is_none() {
            self.mark(
                Kind::SandboxStart,
                if self.next_seq == 1 {
                    self.started
                } else {
                    event.time
                },
            );
        }
        self.latest = self.latest.max(Some(event.time));
        self.renumber(&mut event);
        self.outcome.count(&event);
        track_if_provisional(
            &mut self.provisional,
            self.next_seq + self.pending.len() as u64,
            &event,
        );
        self.pending.push(event);
        self.pending.append(&mut self.ledger.adoptions);
    }

    /// Returns whether the trail is still being written. If not, [`ImportTrail::close`] says why.
    pub fn store(&mut self) -> bool {
        self.next_seq += self.pending.len() as u64;
        let batch = WriteBatch {
            events: std::mem::take(&mut self.pending),
            amendments: std::mem::take(&mut self.amendments),
        };
        (batch.events.is_empty() && batch.amendments.is_empty()) || self.batches.send(batch).is_ok()
    }

    pub fn close(mut self) -> Result<Outcome> {
        if let Some(time) = self.latest.or((self.next_seq == 1).then_some(self.started)) {
            self.mark(Kind::SandboxStop, time);
        }
        self.store();
        drop(self.batches);
        self.writer
            .join()
            .map_err(|_| anyhow!("writing the trail failed"))??;
        Ok(Outcome {
            mode: Some(self.coverage.mode),
            ..self.outcome
        })
    }

    fn mark(&mut self, kind: Kind, time: Time) {
        self.pending.push(Event::mark(time, kind, &self.coverage));
    }

    /// A revision or a finding names events by their numbers in the trail that it came from.
    fn renumber(&mut self, event: &mut Event) {
        let Some(detail) = event
            .detail
            .as_mut()
            .filter(|it| event.cause.is_some() || it.finding.is_some())
        else {
            return;
        };
        let Some((id, sandbox)) = detail
            .log
            .as_ref()
            .and_then(|log| Some((&log.id, log.id.rsplit_once('-')?.0)))
        else {
            return;
        };
        self.renumbered
            .insert(id.clone(), self.next_seq + self.pending.len() as u64);
        let of_finding = detail.finding.iter_mut().map(|finding| &mut finding.events);
        for events in detail
            .update
            .iter_mut()
            .map(|update| &mut update.events)
            .chain(of_finding)
        {
            *events = events
                .iter()
                .filter_map(|seq| self.renumbered.get(&format!("{sandbox}-{seq}")).copied())
                .collect();
        }
    }
}

fn track_if_provisional(provisional: &mut ProvisionalReplies, seq: u64, event: &Event) {
    let reply = event
        .detail()
        .inference
        .as_ref()
        .filter(|reply| reply.provisional);
    provisional.extend(reply.map(|reply| (reply.id.clone(), (seq, reply.output_tokens))));
}

fn write(mut writer: Writer, batches: &Receiver<WriteBatch>) -> Result<()> {
    for WriteBatch { events, amendments } in batches {
        for event in &events {
            writer.foresee(event);
        }
        writer.append(&events)?;
        amendments
            .iter()
            .try_for_each(|(seq, event)| writer.amend(*seq, event))?;
    }
    writer.seal()
}

impl Outcome {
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
