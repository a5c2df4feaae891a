//! Turns events into rows of ids. Every event is redacted on its way in.

use std::hash::Hash;
use std::num::NonZeroI64;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use rusqlite::{Connection, params};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::block::BlockWriter;
use super::format::{self, EventShape};
use super::redact::{MaskScope, Redactor};
use super::rows::{EventRow, EventTables};
use crate::bounded_cache::BoundedCache;
use crate::event::{Cause, Event, Process};

const COLUMNS: usize = 8;
/// Inserting this many rows in one statement is more than twice as fast as one at a time.
const ROWS_PER_INSERT: usize = 32;

/// Inserts events, and caches the row ids of recent values. A value that has left the cache is
/// simply stored again.
pub struct RowEncoder {
    pub tables: EventTables,
    shapes: BoundedCache<EventShape, i64>,
    last_shape: Option<(EventShape, i64)>,
    causes: BoundedCache<Arc<Cause>, i64>,
    last_cause: Option<(Arc<Cause>, i64)>,
    /// Keyed by a hash with a secret seed: the paths would take five times the memory.
    paths: BoundedCache<u64, i64>,
    seed: u64,
    /// Keyed by address. Holding the `Arc` keeps that address from being reused.
    processes: BoundedCache<usize, (Arc<Process>, i64)>,
}

impl RowEncoder {
    pub fn new(tables: EventTables) -> RowEncoder {
        RowEncoder {
            tables,
            shapes: BoundedCache::new(1024),
            last_shape: None,
            causes: BoundedCache::new(1024),
            last_cause: None,
            paths: BoundedCache::new(112 * 1024),
            seed: ulid::Ulid::generate().random() as u64,
            processes: BoundedCache::new(1024),
        }
    }

    /// Call this when a new secret changes how paths are masked.
    pub fn clear_path_cache(&mut self) {
        self.paths.clear();
    }

    /// Numbers the events from `first`, and counts their times from `origin`.
    pub fn insert(
        &mut self,
        connection: &Connection,
        events: &[Event],
        first: u64,
        origin: i64,
        redactor: &Redactor,
    ) -> Result<()> {
        self.prefetch_path_ids(events);
        let mut block = BlockWriter::default();
        let mut rows = Vec::new();
        for (event, seq) in events.iter().zip(first..) {
            let row = self.row(connection, event, seq, origin, redactor)?;
            if format::is_landmark(event.kind) {
                connection
                    .prepare_cached("INSERT INTO landmarks VALUES (?)")?
                    .execute([seq as i64])?;
            } else if self.tables.has_blocks && row.detail.is_none() {
                block.add(&row, connection)?;
                continue;
            }
            rows.push(row);
            if rows.len() == ROWS_PER_INSERT {
                insert(connection, &rows)?;
                rows.clear();
            }
        }
        rows.chunks(1).try_for_each(|row| insert(connection, row))?;
        block.flush(connection)
    }

    /// The cache of paths is larger than the processor's. With no other work between the look-ups,
    /// the processor fetches many entries at once, and has them at hand when they are needed.
    fn prefetch_path_ids(&self, events: &[Event]) {
        let files = events.iter().filter_map(|event| event.file.as_ref());
        let keys = Vec::from_iter(files.map(|file| self.path_key(&file.path)));
        for key in &keys {
            std::hint::black_box(self.paths.get(key).copied());
        }
    }

    fn path_key(&self, path: &str) -> u64 {
        xxh3_64_with_seed(path.as_bytes(), self.seed)
    }

    fn row(
        &mut self,
        connection: &Connection,
        event: &Event,
        seq: u64,
        origin: i64,
        redactor: &Redactor,
    ) -> Result<EventRow> {
        let scope = redactor.scope(event);
        let mut row = EventRow {
            seq,
            time: event.time.0.saturating_sub(origin),
            shape: self.shape_id(connection, event, &scope)?,
            ..EventRow::default()
        };
        if let Some(cause) = &event.cause {
            row.cause = self.cause_id(connection, cause, &scope)?;
        }
        if let Some(file) = &event.file {
            row.path = self.path_id(connection, &file.path, &scope)?;
            if let Some(path) = &file.to {
                row.to = self.path_id(connection, path, &scope)?;
            }
        }
        if let Some(process) = &event.process {
            row.process = self.process_id(connection, process, &scope)?;
        }
        if let Some(detail) = &event.detail {
            row.detail = Some(scope.to_text("", detail)?);
        }
        Ok(row)
    }

    fn cause_id(
        &mut self,
        connection: &Connection,
        cause: &Arc<Cause>,
        scope: &MaskScope,
    ) -> Result<i64> {
        if let Some((last, id)) = &self.last_cause
            && Arc::ptr_eq(last, cause)
        {
            return Ok(*id);
        }
        let insert = "INSERT INTO causes VALUES (NULL, ?)";
        let id = intern(connection, &mut self.causes, insert, cause, |cause| {
            Ok(scope.to_text("cause", cause)?)
        })?;
        self.last_cause = Some((cause.clone(), id));
        Ok(id)
    }

    fn shape_id(
        &mut self,
        connection: &Connection,
        event: &Event,
        scope: &MaskScope,
    ) -> Result<i64> {
        if let Some((shape, id)) = &self.last_shape
            && shape.matches(event)
        {
            return Ok(*id);
        }
        let shape = EventShape::of(event);
        let insert = "INSERT INTO shapes VALUES (NULL, ?)";
        let id = intern(connection, &mut self.shapes, insert, &shape, |shape| {
            Ok(scope.to_text("", shape)?)
        })?;
        self.last_shape = Some((shape, id));
        Ok(id)
    }

    fn path_id(
        &mut self,
        connection: &Connection,
        path: &Arc<str>,
        scope: &MaskScope,
    ) -> Result<i64> {
        let path = scope.mask_call_secrets(path);
        let key = self.path_key(&path);
        let insert = "INSERT INTO paths VALUES (NULL, ?)";
        intern(connection, &mut self.paths, insert, &key, |_| {
            Ok(scope.name(&path).into_owned())
        })
    }

    fn process_id(
        &mut self,
        connection: &Connection,
        process: &Arc<Process>,
        scope: &MaskScope,
    ) -> Result<i64> {
        let address = Arc::as_ptr(process) as usize;
        if let Some((_, id)) = self.processes.get(&address) {
            return Ok(*id);
        }
        let mut insert = connection.prepare_cached("INSERT INTO processes VALUES (NULL, ?)")?;
        let id = insert.insert([json(&scope.process(process))?])?;
        // A process with an argv belongs to one exec event and can be large, so it is not cached.
        if process.argv.is_none() {
            self.processes.insert(address, (process.clone(), id));
        }
        Ok(id)
    }
}

/// Inserts one row, or exactly [`ROWS_PER_INSERT`].
fn insert(connection: &Connection, rows: &[EventRow]) -> Result<()> {
    static QUERIES: LazyLock<[String; 2]> = LazyLock::new(|| {
        [1, ROWS_PER_INSERT].map(|rows| {
            format!(
                "INSERT INTO events VALUES {}",
                vec!["(?,?,?,?,?,?,?,?)"; rows].join(",")
            )
        })
    });
    let mut statement = connection.prepare_cached(&QUERIES[usize::from(rows.len() > 1)])?;
    for (row, first) in rows.iter().zip((1..).step_by(COLUMNS)) {
        let [process, cause, path, to] =
            [row.process, row.cause, row.path, row.to].map(NonZeroI64::new);
        for (value, index) in params![
            row.seq as i64,
            row.time,
            row.shape,
            process,
            cause,
            path,
            to,
            row.detail
        ]
        .iter()
        .zip(first..)
        {
            statement.raw_bind_parameter::<usize, _>(index, value)?;
        }
    }
    statement.raw_execute()?;
    Ok(())
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

fn intern<T: Clone + Eq + Hash>(
    connection: &Connection,
    cache: &mut BoundedCache<T, i64>,
    insert: &str,
    value: &T,
    text: impl FnOnce(&T) -> Result<String>,
) -> Result<i64> {
    if let Some(id) = cache.get(value) {
        return Ok(*id);
    }
    let id = connection.prepare_cached(insert)?.insert([text(value)?])?;
    cache.insert(value.clone(), id);
    Ok(id)
}
