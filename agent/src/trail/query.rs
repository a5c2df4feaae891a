//! Queries that scan the rows of ids, and decode only some of a trail's events.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::errors::explain_read_error;
use super::reader::{ROWS_PER_READ, TrailReader};
use super::rows::EventRow;
use crate::bounded_cache::BoundedCache;
use crate::event::{Access, Cause, Entry, Kind};

/// How many different opens are remembered. One that has been forgotten is just visited again.
const OPENS_CACHED: usize = 112 * 1024;
/// Stepping over this many rows is quicker than seeking.
const SKIPPED_ROWS_MAX: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
enum ShapeClass {
    Routine,
    Read,
    Write,
    /// Any other change to a file, after which the same write can mean something else.
    OtherChange,
    Other,
}

/// The opens that were skipped for one cause and one actor.
struct Repeats {
    example_seq: u64,
    count: u64,
}

/// Picks the events that are not routine and do not repeat an earlier open.
struct RepeatFilter {
    classes: BoundedCache<i64, ShapeClass>,
    /// From a process's row id to its actor: see [`RepeatFilter::actor`].
    actors: BoundedCache<i64, u64>,
    /// For a read, its hash. For a write, its path and the hash of the last write there.
    seen: BoundedCache<u64, u64>,
    /// By the cause's row id and the actor.
    repeats: HashMap<(i64, u64), Repeats>,
    other_changes: u64,
    hasher: foldhash::quality::RandomState,
}

impl RepeatFilter {
    fn new() -> RepeatFilter {
        RepeatFilter {
            classes: BoundedCache::new(1024),
            actors: BoundedCache::new(1024),
            seen: BoundedCache::new(OPENS_CACHED),
            repeats: HashMap::default(),
            other_changes: 0,
            hasher: Default::default(),
        }
    }

    fn accepts(&mut self, reader: &mut TrailReader, row: &EventRow) -> Result<bool> {
        let class = self
            .classes
            .get_or_try_insert_with(row.shape, || reader.class_of(row.shape))?;
        if class == ShapeClass::OtherChange {
            self.other_changes += 1;
        }
        let is_plain_open = matches!(class, ShapeClass::Read | ShapeClass::Write)
            && row.only_path().is_some()
            && row.process != 0;
        if !is_plain_open || reader.revisions.by_event.contains_key(&row.seq) {
            return Ok(class != ShapeClass::Routine);
        }
        let actor = self.actor(reader, row.process)?;
        let operation = self
            .hasher
            .hash_one((row.shape, actor, row.cause, row.path));
        let (key, state) = if class == ShapeClass::Read {
            (operation, 0)
        } else {
            (row.path as u64, operation.wrapping_add(self.other_changes))
        };
        if self.seen.get(&key) != Some(&state) {
            self.seen.insert(key, state);
            return Ok(true);
        }
        let first = Repeats {
            example_seq: row.seq,
            count: 0,
        };
        self.repeats
            .entry((row.cause, actor))
            .or_insert(first)
            .count += 1;
        Ok(false)
    }

    /// A hash that the processes of one program share, unless one has had its cause revised.
    fn actor(&mut self, reader: &mut TrailReader, process_row: i64) -> Result<u64> {
        self.actors.get_or_try_insert_with(process_row, || {
            let process = reader.decoder.process(&reader.connection, process_row)?;
            let is_revised = reader.revisions.by_process.contains_key(&process.id);
            Ok(self
                .hasher
                .hash_one((&process.exe, is_revised.then_some(process.id))))
        })
    }
}

impl TrailReader {
    /// Visits each event that is not routine, skipping opens that only repeat an earlier one.
    /// Returns how many opens were skipped for each cause.
    pub fn for_each_distinct(
        &mut self,
        mut visit: impl FnMut(Entry),
    ) -> Result<Vec<(Option<Arc<Cause>>, u64)>> {
        let mut filter = RepeatFilter::new();
        let last = self.load_all_revisions()?;
        self.for_each_row(last, |reader, row| {
            if filter.accepts(reader, row)? {
                visit(reader.decode_revised(row)?);
            }
            Ok(())
        })?;
        let mut counts = Vec::new();
        for Repeats { example_seq, count } in filter.repeats.into_values() {
            let mut example = self.entry_at(example_seq)?;
            if let Some(entry) = &mut example {
                self.revisions.apply(entry);
            }
            counts.push((example.and_then(|entry| entry.event.cause), count));
        }
        Ok(counts)
    }

    /// Visits every event, except plain file events on paths that are not wanted. Of the plain
    /// file events on wanted paths, visits the last `most` each of routine ones, reads and changes.
    /// The events in `also` are visited whatever their paths.
    pub fn for_each_on_paths(
        &mut self,
        is_wanted: impl Fn(&str) -> bool,
        also: &HashSet<u64>,
        most: u64,
        mut visit: impl FnMut(Entry),
    ) -> Result<()> {
        let last = self.load_all_revisions()?;
        let wanted = self.path_ids(is_wanted)?;
        let mut classes = BoundedCache::new(1024);
        let mut routine = VecDeque::new();
        let mut reads = VecDeque::new();
        let mut changes = VecDeque::new();
        let mut chosen = Vec::new();
        // Nothing is decoded yet: which events are the latest is known only at the end.
        self.for_each_row(last, |reader, row| {
            if row.only_path().is_none() {
                chosen.push(row.seq);
            } else if wanted.contains(&row.path) || also.contains(&row.seq) {
                let class =
                    classes.get_or_try_insert_with(row.shape, || reader.class_of(row.shape))?;
                let latest = match class {
                    ShapeClass::Routine => &mut routine,
                    ShapeClass::Read => &mut reads,
                    _ => &mut changes,
                };
                latest.push_back(row.seq);
                if latest.len() as u64 > most {
                    latest.pop_front();
                }
            }
            Ok(())
        })?;
        chosen.extend(routine);
        chosen.extend(reads);
        chosen.extend(changes);
        chosen.sort_unstable();
        for seqs in chosen.chunks(ROWS_PER_READ) {
            self.in_transaction(|reader| reader.fetch(seqs, &mut visit))
                .map_err(|error| explain_read_error(error, self.path()))?;
        }
        Ok(())
    }

    /// Whether any file may have had a second name.
    pub fn has_renames(&self) -> Result<bool> {
        let query =
            "SELECT EXISTS (SELECT 1 FROM shapes WHERE json_extract(json, '$.type') IN (?, ?))";
        let kinds = [Kind::FileRename.name(), Kind::FileLink.name()];
        Ok(self.connection.query_row(query, kinds, |row| row.get(0))?)
    }

    fn path_ids(&self, is_wanted: impl Fn(&str) -> bool) -> Result<HashSet<i64>> {
        let mut ids = HashSet::default();
        let mut statement = self.connection.prepare("SELECT id, text FROM paths")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            if is_wanted(row.get_ref(1)?.as_str()?) {
                ids.insert(row.get(0)?);
            }
        }
        Ok(ids)
    }

    fn class_of(&mut self, shape: i64) -> Result<ShapeClass> {
        let shape = self.decoder.shape(&self.connection, shape)?;
        Ok(match &shape.file {
            _ if shape.routine => ShapeClass::Routine,
            Some(file) if shape.kind != Kind::FileOpen || file.created => ShapeClass::OtherChange,
            Some(file) if file.access == Some(Access::Read) => ShapeClass::Read,
            Some(_) => ShapeClass::Write,
            None => ShapeClass::Other,
        })
    }

    /// Returns the `seq` of the last event that they are complete for.
    fn load_all_revisions(&mut self) -> Result<u64> {
        self.in_transaction(|reader| {
            reader.load_revisions(0)?;
            reader.last_seq()
        })
        .map_err(|error| explain_read_error(error, self.path()))
    }

    fn decode_revised(&mut self, row: &EventRow) -> Result<Entry> {
        let mut entry = self.decode(row)?;
        self.revisions.apply(&mut entry);
        Ok(entry)
    }

    fn fetch(&mut self, seqs: &[u64], visit: &mut impl FnMut(Entry)) -> Result<()> {
        for near in seqs.chunk_by(|seq, next| next - seq <= SKIPPED_ROWS_MAX) {
            let (mut next, last) = (near[0], near[near.len() - 1]);
            while next <= last {
                let rows = self.rows(next..=last)?;
                next = rows.last().map_or(last, |row| row.seq) + 1;
                for row in rows.iter().filter(|it| near.binary_search(&it.seq).is_ok()) {
                    visit(self.decode_revised(row)?);
                }
            }
        }
        Ok(())
    }
}
