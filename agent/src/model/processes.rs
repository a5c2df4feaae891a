//! The process tree of one sandbox. Each user of it keeps data of its own for each process.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};

use foldhash::HashMap;

use crate::event::{Process, ProcessId, Time};

/// How far up the tree anything looks.
const ANCESTORS_MAX: usize = 64;

#[derive(Clone, Copy)]
pub struct ProcessLimits {
    /// How many processes the table holds, living or ended.
    pub total: usize,
    /// How many ended ones it holds.
    pub ended: usize,
}

impl ProcessLimits {
    /// For a query that reads a trail once, and then exits.
    pub const NONE: ProcessLimits = ProcessLimits {
        total: usize::MAX,
        ended: usize::MAX,
    };
}

/// One process. It dereferences to the data that the table's user keeps.
pub struct ProcessRow<T> {
    pub id: ProcessId,
    pub parent: Option<ProcessId>,
    pub born: Time,
    /// Counts up as processes are added, so a parent's is lower than its child's.
    pub serial: u64,
    pub data: T,
    pub ended: Option<Time>,
}

impl<T> Deref for ProcessRow<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data
    }
}

impl<T> DerefMut for ProcessRow<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.data
    }
}

pub struct ProcessTable<T> {
    limits: ProcessLimits,
    rows: HashMap<ProcessId, ProcessRow<T>>,
    /// Pairs of a parent and a child.
    children: BTreeSet<(ProcessId, ProcessId)>,
    ended: VecDeque<(Time, ProcessId)>,
    next_serial: u64,
}

impl<T> ProcessTable<T> {
    pub fn new(limits: ProcessLimits) -> ProcessTable<T> {
        ProcessTable {
            limits,
            rows: HashMap::default(),
            children: BTreeSet::new(),
            ended: VecDeque::new(),
            next_serial: 0,
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&ProcessRow<T>> {
        self.rows.get(&id)
    }

    pub fn get_mut(&mut self, id: ProcessId) -> Option<&mut ProcessRow<T>> {
        self.rows.get_mut(&id)
    }

    /// Adds a process. One that is known already keeps its data, and counts as living again.
    /// Returns `false` if the table is full, which the caller must report as a gap.
    #[must_use]
    pub fn insert(&mut self, process: &Process, born: Time, data: T) -> bool {
        if let Some(known) = self.rows.get_mut(&process.id) {
            known.ended = None;
            return true;
        }
        if self.rows.len() >= self.limits.total {
            return false;
        }
        if let Some(parent) = process.parent {
            self.children.insert((parent, process.id));
        }
        self.next_serial += 1;
        let row = ProcessRow {
            id: process.id,
            parent: process.parent,
            born,
            serial: self.next_serial,
            data,
            ended: None,
        };
        self.rows.insert(process.id, row);
        true
    }

    /// The process stays in the table until [`ProcessTable::pop_expired`] takes it.
    pub fn end(&mut self, id: ProcessId, time: Time) {
        if let Some(row) = self.rows.get_mut(&id) {
            row.ended = Some(time);
            self.ended.push_back((time, id));
        }
    }

    /// Removes a process that ended before `before`, or the oldest ended one if there are too many.
    pub fn pop_expired(&mut self, before: Time) -> Option<ProcessRow<T>> {
        loop {
            let &(ended, id) = self.ended.front()?;
            if ended >= before && self.ended.len() <= self.limits.ended {
                return None;
            }
            self.ended.pop_front();
            // It may have left the sandbox and come back.
            if self.get(id).is_some_and(|row| row.ended == Some(ended)) {
                return self.remove(id);
            }
        }
    }

    pub fn remove(&mut self, id: ProcessId) -> Option<ProcessRow<T>> {
        let row = self.rows.remove(&id)?;
        if let Some(parent) = row.parent {
            self.children.remove(&(parent, id));
        }
        Some(row)
    }

    /// Empties the table, and returns its processes in the order in which they were added.
    pub fn take_all(&mut self) -> Vec<ProcessRow<T>> {
        let old = std::mem::replace(self, ProcessTable::new(self.limits));
        let mut rows: Vec<_> = old.rows.into_values().collect();
        rows.sort_by_key(|row| row.serial);
        rows
    }

    pub fn parent_of(&self, child: &ProcessRow<T>) -> Option<&ProcessRow<T>> {
        // A parent that was added after its child does not count, so the links cannot form a loop.
        self.get(child.parent?)
            .filter(|parent| parent.serial < child.serial)
    }

    /// A process, and then its ancestors as far as they are known.
    pub fn lineage(&self, id: ProcessId) -> impl Iterator<Item = &ProcessRow<T>> {
        std::iter::successors(self.get(id), |row| self.parent_of(row)).take(ANCESTORS_MAX)
    }

    pub fn children(&self, id: ProcessId) -> impl Iterator<Item = &ProcessRow<T>> {
        let pairs = self.children.range((id, ProcessId::default())..);
        pairs
            .take_while(move |(parent, _)| *parent == id)
            .filter_map(|(_, child)| self.get(*child))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(pid: u32) -> ProcessId {
        ProcessId {
            pid,
            start_ticks: 1,
        }
    }

    fn add(table: &mut ProcessTable<()>, pid: u32, parent: u32) -> bool {
        let process = Process {
            id: id(pid),
            parent: Some(id(parent)),
            ..Process::default()
        };
        table.insert(&process, Time(0), ())
    }

    fn pids<'a>(rows: impl Iterator<Item = &'a ProcessRow<()>>) -> Vec<u32> {
        rows.map(|row| row.id.pid).collect()
    }

    #[test]
    fn parents_that_name_each_other_make_no_loop() {
        let mut table = ProcessTable::new(ProcessLimits::NONE);
        assert!(add(&mut table, 1, 2) && add(&mut table, 2, 1) && add(&mut table, 3, 1));
        assert_eq!(pids(table.lineage(id(2))), [2, 1]);
        assert_eq!(pids(table.children(id(1))), [2, 3]);
    }

    #[test]
    fn a_full_table_refuses_until_an_ended_process_expires() {
        let mut table = ProcessTable::new(ProcessLimits { total: 2, ended: 2 });
        assert!(add(&mut table, 1, 0) && add(&mut table, 2, 1) && !add(&mut table, 3, 1));
        table.end(id(1), Time(5));
        table.end(id(2), Time(5));
        assert!(add(&mut table, 1, 0), "it has come back");
        assert!(table.pop_expired(Time(5)).is_none());
        assert_eq!(table.pop_expired(Time(6)).unwrap().id, id(2));
        assert!(table.pop_expired(Time(6)).is_none() && add(&mut table, 3, 1));
    }
}
