//! Queries that fetch only some of a trail's events, chosen by their outlines.

use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::failure::unreadable;
use super::outline::{self, Outline};
use super::parts::COLUMNS;
use super::reader::Reader;
use crate::event::{Access, Cause, Entry, Kind};
use crate::recent::Recent;

/// How many different opens are remembered. One that has been forgotten is just read again.
const OPENS_KEPT: usize = 112 * 1024;
/// Stepping over this many rows is quicker than seeking.
const STEPS_MAX: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Routine,
    Read,
    Write,
    /// Any other change to a file, after which the same write can mean something else.
    Upheaval,
    Other,
}

impl Reader {
    /// Each event that is not routine, but for opens that only repeat an earlier one. Returns how many of those each
    /// cause has.
    pub fn for_each_once(
        &mut self,
        visit: impl FnMut(Entry),
    ) -> Result<Vec<(Option<Arc<Cause>>, u64)>> {
        let (mut sorts, mut actors, mut seen) = (
            Recent::new(1024),
            Recent::new(1024),
            Recent::new(OPENS_KEPT),
        );
        let (mut repeats, mut upheavals) = (HashMap::<(i64, u64), (u64, u64)>::default(), 0_u64);
        let hasher = foldhash::quality::RandomState::default();
        let choose = |reader: &mut Reader,
                      Outline {
                          seq,
                          shape,
                          process,
                          cause,
                          path,
                      }| {
            let sort = sorts.get_or_try(shape, || reader.sort_of(shape))?;
            upheavals += u64::from(sort == Sort::Upheaval);
            if !matches!(sort, Sort::Read | Sort::Write)
                || path == 0
                || process == 0
                || reader.hindsight.by_event.contains_key(&seq)
            {
                return Ok(sort != Sort::Routine);
            }
            // Processes of one program are alike, unless one has had its cause revised.
            let actor = actors.get_or_try(process, || {
                let process = reader.parts.process(&reader.connection, process)?;
                let revised = reader
                    .hindsight
                    .by_process
                    .contains_key(&process.id)
                    .then_some(process.id);
                anyhow::Ok(hasher.hash_one((&process.exe, revised)))
            })?;
            let deed = hasher.hash_one((shape, actor, cause, path));
            let (key, state) = if sort == Sort::Read {
                (deed, 0)
            } else {
                (path as u64, deed.wrapping_add(upheavals))
            };
            let is_new = seen.get(&key) != Some(&state);
            if is_new {
                seen.insert(key, state)
            } else {
                repeats.entry((cause, actor)).or_insert((seq, 0)).1 += 1
            }
            Ok(is_new)
        };
        self.sift(self.last_seq()?, choose, visit)?;
        let cause = |(seq, count): (u64, u64)| {
            let mut example = self.at(seq)?;
            if let Some(entry) = &mut example {
                self.hindsight.apply(entry);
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

        let (mut seqs, mut sorts) = (
            [const { std::collections::VecDeque::new() }; 2],
            Recent::new(1024),
        );
        let mut others = Vec::new();
        let note = |reader: &mut Reader,
                    Outline {
                        seq, shape, path, ..
                    }| {
            if path == 0 {
                others.push(seq);
            } else if wanted.contains(&path) {
                let seqs = &mut seqs[usize::from(
                    sorts.get_or_try(shape, || reader.sort_of(shape))? == Sort::Routine,
                )];
                seqs.push_back(seq);
                seqs.drain(..seqs.len().saturating_sub(most as usize));
            }
            Ok(false)
        };
        self.sift(last, note, drop)?;
        others.extend(seqs.into_iter().flatten());
        others.sort_unstable();
        let mut visit = visit;
        others
            .chunks(4096)
            .try_for_each(|seqs| self.at_one_moment(|reader| reader.fetch(seqs, &mut visit)))
    }

    fn sort_of(&mut self, shape: i64) -> Result<Sort> {
        let shape = self.parts.shape(&self.connection, shape)?;
        Ok(match &shape.file {
            _ if shape.routine => Sort::Routine,
            Some(file) if shape.kind != Kind::FileOpen || file.created => Sort::Upheaval,
            Some(file) if file.access == Some(Access::Read) => Sort::Read,
            Some(_) => Sort::Write,
            None => Sort::Other,
        })
    }

    fn sift(
        &mut self,
        last: u64,
        mut choose: impl FnMut(&mut Reader, Outline) -> Result<bool>,
        mut visit: impl FnMut(Entry),
    ) -> Result<()> {
        self.at_one_moment(Reader::look_ahead)?;
        let mut cursor = 0;
        while cursor < last {
            self.at_one_moment(|reader| {
                let (outlines, mut chosen) = (
                    outline::next(&reader.connection, reader.version > 1, cursor)?,
                    Vec::new(),
                );
                cursor = outlines.last().map_or(last, |outline| outline.seq);
                for outline in outlines
                    .into_iter()
                    .take_while(|outline| outline.seq <= last)
                {
                    if choose(reader, outline)? {
                        chosen.push(outline.seq);
                    }
                }
                reader.fetch(&chosen, &mut visit)
            })?;
        }
        Ok(())
    }

    /// So that retention cannot take a row between its outline and its parts.
    fn at_one_moment(&mut self, read: impl FnOnce(&mut Reader) -> Result<()>) -> Result<()> {
        self.connection.execute_batch("BEGIN")?;
        let outcome = read(self);
        self.connection.execute_batch("ROLLBACK")?;
        outcome.map_err(|error| unreadable(error, self.path()))
    }

    fn fetch(&mut self, seqs: &[u64], visit: &mut impl FnMut(Entry)) -> Result<()> {
        let mut statement = self.connection.prepare_cached(&format!(
            "SELECT {COLUMNS} FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq"
        ))?;
        for near in seqs.chunk_by(|seq, next| next - seq <= STEPS_MAX) {
            let mut rows = statement.query([near[0] as i64, near[near.len() - 1] as i64])?;
            while let Some(row) = rows.next()? {
                if near.binary_search(&(row.get::<_, i64>(0)? as u64)).is_ok() {
                    let mut entry = self.parts.entry(&self.connection, &self.about, row)?;
                    self.hindsight.apply(&mut entry);
                    visit(entry);
                }
            }
        }
        Ok(())
    }
}
