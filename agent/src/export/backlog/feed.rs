//! Reads the backlog for one destination, a batch at a time, from each trail in turn.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use anyhow::Result;

use super::{BacklogState, TrailProgress};
use crate::bounded_cache::BoundedCache;
use crate::data_dir::trail_id;
use crate::event::Time;
use crate::export::ExportCursors;
use crate::export::record::{ExportRecord, to_records};
use crate::export::trace::SpanBuilder;
use crate::trail::{CauseRevisions, TrailHeader, TrailReader};

/// Up to twice this many readers stay open. The daemon has too few descriptors for one per trail.
const OPEN_READERS: usize = 8;

/// What is kept for a trail between batches, even when its reader is closed. Rebuilding it for
/// each batch would make the export quadratic.
#[derive(Default)]
struct TrailReadState {
    revisions: CauseRevisions,
    span_builder: Option<SpanBuilder>,
}

pub struct BacklogFeed {
    shared: Arc<BacklogState>,
    cursors: ExportCursors,
    readers: BoundedCache<PathBuf, TrailReader>,
    with_routine: bool,
    needs_traces: bool,
    states: BTreeMap<PathBuf, TrailReadState>,
    /// The trail of the last batch, and how far that went.
    last: Option<(PathBuf, u64)>,
}

impl BacklogFeed {
    pub fn new(
        shared: Arc<BacklogState>,
        cursors: ExportCursors,
        with_routine: bool,
        needs_traces: bool,
    ) -> BacklogFeed {
        BacklogFeed {
            shared,
            cursors,
            readers: BoundedCache::new(OPEN_READERS),
            with_routine,
            needs_traces,
            states: BTreeMap::new(),
            last: None,
        }
    }

    /// Waits for the next batch, which acknowledges the previous one. Trails take turns.
    pub fn next(&mut self) -> Vec<ExportRecord> {
        let previous = self.commit_last_batch();
        let (trail, progress) = self.wait_for_trail(&previous);

        let (records, cursor) = self.read(&trail, progress).unwrap_or_else(|error| {
            log::warn!(
                "{error:#}; its events up to seq {} are not exported",
                progress.settled
            );
            // The trail cannot be read, so only its id is known.
            let id = trail_id(&trail);
            let mut header = TrailHeader::new(id.clone(), None, Time::now());
            header.sandbox.id = id;
            (
                vec![ExportRecord::retention_gap(
                    &header,
                    progress.sent,
                    progress.settled,
                )],
                progress.settled,
            )
        });
        self.last = Some((trail, cursor));
        records
    }

    /// Moves the cursor past the last batch, and returns that batch's trail.
    fn commit_last_batch(&mut self) -> PathBuf {
        let (trail, sent) = self.last.take().unwrap_or_default();
        if let Some(progress) = self.shared.trails().get_mut(&trail) {
            progress.sent = sent;
            self.cursors.save(&trail, sent);
        }
        trail
    }

    /// Waits until a trail has settled events to send. Prefers the first one after `previous`.
    fn wait_for_trail(&mut self, previous: &PathBuf) -> (PathBuf, TrailProgress) {
        let mut trails = self.shared.trails();
        loop {
            for (trail, _) in trails.extract_if(.., |_, progress| {
                progress.is_complete && progress.sent >= progress.written
            }) {
                self.cursors.remove(&trail);
                self.states.remove(&trail);
                self.readers.remove(&trail);
            }
            let later = trails.iter().filter(|(trail, _)| *trail > previous);
            let mut in_turn = later.chain(trails.iter());
            if let Some((trail, progress)) = in_turn.find(|(_, it)| it.sent < it.settled) {
                return (trail.clone(), *progress);
            }
            trails = self
                .shared
                .changed
                .wait(trails)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Reads one batch. Also returns the `seq` that it reaches.
    fn read(
        &mut self,
        trail: &PathBuf,
        progress: TrailProgress,
    ) -> Result<(Vec<ExportRecord>, u64)> {
        let mut reader = match self.readers.remove(trail) {
            // A complete trail may have been deleted by retention since the last batch.
            Some(reader) if !progress.is_complete || trail.exists() => reader,
            _ => TrailReader::open(trail)?,
        };
        reader.cursor = progress.sent;
        reader.with_routine = self.with_routine;
        reader.awaits_pending = true;
        let state = self.states.entry(trail.clone()).or_default();
        if self.needs_traces && state.span_builder.is_none() {
            state.span_builder = Some(SpanBuilder::new(reader.header.sandbox.id.clone()));
        }

        reader.swap_revisions(&mut state.revisions);
        let entries = reader.read_up_to(progress.settled);
        reader.swap_revisions(&mut state.revisions);
        let entries = entries?;
        if entries.is_none() {
            reader.cursor = progress.settled;
        }
        let records = to_records(
            entries.unwrap_or_default(),
            progress.sent,
            &mut reader,
            state.span_builder.as_mut(),
        )?;

        let cursor = reader.cursor;
        // An open reader would keep a complete trail from being sealed into one file.
        let awaits_sealing = progress.is_complete && reader.is_unfinished();
        let is_done = progress.is_complete && cursor >= progress.written;
        if !awaits_sealing && !is_done {
            self.readers.insert(trail.clone(), reader);
        }
        Ok((records, cursor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Event, Kind, Source, Tool};
    use crate::trail::{ROWS_DECODED, TrailWriter};

    /// Exports complete trails of `events` events each. Returns how many rows that decoded per
    /// event.
    fn rows_decoded_per_event(trails: u64, events: u64) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        let shared = Arc::new(BacklogState::default());
        let end = |call: u64| {
            let tool = Tool {
                call: call.to_string().into(),
                ..Tool::default()
            };
            Event::new(Time(0), Kind::ToolEnd, Source::Mcp).with(|detail| detail.tool = Some(tool))
        };
        for _ in 0..trails {
            let header = TrailHeader::new("test".into(), None, Time(0));
            let mut writer = TrailWriter::create(folder.path(), &header, None).unwrap();
            writer
                .append(&Vec::from_iter((0..events).map(end)))
                .unwrap();
            let progress = TrailProgress {
                sent: 0,
                settled: events,
                written: events,
                is_complete: true,
            };
            shared.trails().insert(writer.path().to_owned(), progress);
            writer.seal().unwrap();
        }
        let cursors = ExportCursors::new(folder.path().join("cursors"));
        let mut feed = BacklogFeed::new(shared, cursors, false, false);
        ROWS_DECODED.set(0);
        let mut exported = 0;
        while exported < trails * events {
            exported += feed.next().len() as u64;
        }
        ROWS_DECODED.get().div_ceil(exported)
    }

    /// Each event is decoded once for its revisions, and once to be sent.
    #[test]
    fn a_long_backlog_takes_linear_work() {
        assert_eq!(rows_decoded_per_event(1, 10_000), 2);
    }

    #[test]
    fn work_stays_linear_with_more_trails_than_open_readers() {
        assert_eq!(rows_decoded_per_event(2 * OPEN_READERS as u64 + 1, 2100), 2);
    }
}
