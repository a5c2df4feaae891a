//! Queries that fetch only some of a trail's events, chosen by their outlines.

use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::decoder::COLUMNS;
use super::errors::explain_read_error;
use super::index::{self, IndexRow};
use super::reader::Reader;
use crate::event::{Access, Cause, Entry, Kind};
use crate::recent::Recent;

/// How many different opens are remembered. One that has been forgotten is just read again.
const OPENS_CACHED: usize = 112 * 1024;
/// Stepping over this many rows is quicker than seeking.
const SKIPPED_ROWS_MAX: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum ShapeClass {
    Routine,
    Read,
    Write,
    /// Any other change to a file, after which the same write can mean something else.
    OtherChange,
    Other,
}

impl Reader {
    /// Each event that is not routine, but for opens that only repeat an earlier one. Returns how many of those each
    /// cause has.
    pub fn for_each_once(
        &mut self,
        visit: impl FnMut(Entry),
    ) -> Result<Vec<(Option<Arc<Cause>>, u64)>> {
        let (mut classes, mut actors, mut seen) = (
            Recent::new(1024),
            Recent::new(1024),
            Recent::new(OPENS_CACHED),
        );
        let (mut repeats, mut other_changes) =
            (HashMap::<(i64, u64), (u64, u64)>::default(), 0_u64);
        let hasher = foldhash::quality::RandomState::default();
        let choose = |reader: &mut Reader,
                      IndexRow {
                          seq,
                          shape,
                          process,
                          cause,
                          path,
                      }| {
            let class = classes.get_or_try(shape, || reader.class_of(shape))?;
            other_changes += u64::from(class == ShapeClass::OtherChange);
            if !matches!(class, ShapeClass::Read | ShapeClass::Write)
                || path == 0
                || process == 0
                || reader.revisions.by_event.contains_key(&seq)
            {
                return Ok(class != ShapeClass::Routine);
            }
            // Processes of one program are alike, unless one has had its cause revised.
            let actor = actors.get_or_try(process, || {
                let process = reader.decoder.process(&reader.connection, process)?;
                let revised = reader
                    .revisions
                    .by_process
                    .contains_key(&process.id)
                    .then_some(process.id);
                anyhow::Ok(hasher.hash_one((&process.exe, revised)))
            })?;
            let operation = hasher.hash_one((shape, actor, cause, path));
            let (key, state) = if class == ShapeClass::Read {
                (operation, 0)
            } else {
                (path as u64, operation.wrapping_add(other_changes))
            };
            let is_new = seen.get(&key) != Some(&state);
            if is_new {
                seen.insert(key, state)
            } else {
                repeats.entry((cause, actor)).or_insert((seq, 0)).1 += 1
            }
            Ok(is_new)
        };
        self.scan_index(self.last_seq()?, choose, visit)?;
        let cause = |(seq, count): (u64, u64)| {
            let mut example = self.at(seq)?;
            if let Some(entry) = &mut example {
                self.revisions.apply(entry);
            }
            Ok((example.and_then(|entry| entry.event.cause), count))
        };
        repeats.into_values().map(cause).collect()
    }

    /// Each event, but for those that are only about a path that is not wanted. Of those that are only about one that
    /// is, the last `most` that are routine and the last `most` that are not.
    pub fn for_each_near(
        &mut self,
        is_wanted: impl Fn(&str) -> bool,
        most: u64,
        visit: impl FnMut(Entry),
    ) -> Result<()> {
        let (last, mut wanted) = (self.last_seq()?, HashSet::<i64>::default());
        let mut statement = self.connection.prepare("SELECT id, text FROM paths")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            wanted.extend(
                is_wanted(row.get_ref(1)?.as_str()?)
                    .then(|| row.get::<_, i64>(0))
                    .transpose()?,
            );
        }
        drop(rows);
        drop(statement);

        let (mut seqs, mut classes) = (
            [const { std::collections::VecDeque::new() }; 2],
            Recent::new(1024),
        );
        let mut others = Vec::new();
        let note = |reader: &mut Reader,
                    IndexRow {
                        seq, shape, path, ..
                    }| {
            if path == 0 {
                others.push(seq);
            } else if wanted.contains(&path) {
                let seqs = &mut seqs[usize::from(
                    classes.get_or_try(shape, || reader.class_of(shape))? == ShapeClass::Routine,
                )];
                seqs.push_back(seq);
                seqs.drain(..seqs.len().saturating_sub(most as usize));
            }
            Ok(false)
        };
        self.scan_index(last, note, drop)?;
        others.extend(seqs.into_iter().flatten());
        others.sort_unstable();
        let mut visit = visit;
        others
            .chunks(4096)
            .try_for_each(|seqs| self.in_transaction(|reader| reader.fetch(seqs, &mut visit)))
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

    fn scan_index(
        &mut self,
        last: u64,
        mut choose: impl FnMut(&mut Reader, IndexRow) -> Result<bool>,
        mut visit: impl FnMut(Entry),
    ) -> Result<()> {
        self.in_transaction(Reader::load_revisions)?;
        let mut cursor = 0;
        while cursor < last {
            self.in_transaction(|reader| {
                let (index_rows, mut chosen) = (
                    index::read_after(&reader.connection, reader.version > 1, cursor)?,
                    Vec::new(),
                );
                cursor = index_rows.last().map_or(last, |row| row.seq);
                for row in index_rows.into_iter().take_while(|row| row.seq <= last) {
                    if choose(reader, row)? {
                        chosen.push(row.seq);
                    }
                }
                reader.fetch(&chosen, &mut visit)
            })?;
        }
        Ok(())
    }

    /// So that retention cannot take a row between its outline and its parts.
    fn in_transaction(&mut self, read: impl FnOnce(&mut Reader) -> Result<()>) -> Result<()> {
        self.connection.execute_batch("BEGIN")?;
        let outcome = read(self);
        self.connection.execute_batch("ROLLBACK")?;
        outcome.map_err(|error| explain_read_error(error, self.path()))
    }

    fn fetch(&mut self, seqs: &[u64], visit: &mut impl FnMut(Entry)) -> Result<()> {
        let mut statement = self.connection.prepare_cached(&format!(
            "SELECT {COLUMNS} FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq"
        ))?;
        for near in seqs.chunk_by(|seq, next| next - seq <= SKIPPED_ROWS_MAX) {
            let mut rows = statement.query([near[0] as i64, near[near.len() - 1] as i64])?;
            while let Some(row) = rows.next()? {
                if near.binary_search(&(row.get::<_, i64>(0)? as u64)).is_ok() {
                    let mut entry = self.decoder.entry(&self.connection, &self.about, row)?;
                    self.revisions.apply(&mut entry);
                    visit(entry);
                }
            }
        }
        Ok(())
    }
}
