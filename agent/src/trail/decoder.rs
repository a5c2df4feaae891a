//! Turns a row of ids back into its event.

use std::sync::Arc;

use anyhow::Result;
use rusqlite::Connection;
use serde::de::DeserializeOwned;

use super::format::{EventShape, TrailHeader};
use super::rows::EventRow;
use crate::agents::Labeler;
use crate::bounded_cache::BoundedCache;
use crate::event::{self, Cause, Entry, Event, Kind, Process, Sandbox, Time};

#[cfg(test)]
thread_local! {
    /// Lets tests measure work without a clock.
    pub static ROWS_DECODED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Decodes rows, and caches the values that their ids refer to.
pub struct RowDecoder {
    sandbox: Arc<Sandbox>,
    shapes: BoundedCache<i64, Arc<EventShape>>,
    processes: BoundedCache<i64, Arc<Process>>,
    causes: BoundedCache<i64, Arc<Cause>>,
    paths: BoundedCache<i64, Arc<str>>,
    /// Only for a trail from before events had labels.
    labeler: Option<Labeler>,
}

impl RowDecoder {
    pub fn new(header: &TrailHeader) -> RowDecoder {
        RowDecoder {
            sandbox: Arc::new(Sandbox {
                id: header.sandbox.id.clone(),
                name: header.sandbox.name.clone(),
                ..Sandbox::default()
            }),
            shapes: BoundedCache::new(1024),
            processes: BoundedCache::new(256),
            causes: BoundedCache::new(1024),
            paths: BoundedCache::new(56 * 1024),
            labeler: if header.has_labels {
                None
            } else {
                Some(Labeler::for_unlabeled_events())
            },
        }
    }

    pub fn shape(&mut self, connection: &Connection, id: i64) -> Result<Arc<EventShape>> {
        look_up(
            connection,
            &mut self.shapes,
            "SELECT json FROM shapes WHERE id = ?",
            id,
            parse,
        )
    }

    pub fn process(&mut self, connection: &Connection, id: i64) -> Result<Arc<Process>> {
        look_up(
            connection,
            &mut self.processes,
            "SELECT json FROM processes WHERE id = ?",
            id,
            parse,
        )
    }

    fn cause(&mut self, connection: &Connection, id: i64) -> Result<Arc<Cause>> {
        let query = "SELECT json FROM causes WHERE id = ?";
        look_up(connection, &mut self.causes, query, id, parse)
    }

    fn path(&mut self, connection: &Connection, id: i64) -> Result<Arc<str>> {
        let query = "SELECT text FROM paths WHERE id = ?";
        look_up(connection, &mut self.paths, query, id, |text| {
            Ok(text.into())
        })
    }

    pub fn entry(
        &mut self,
        connection: &Connection,
        header: &TrailHeader,
        row: &EventRow,
    ) -> Result<Entry> {
        #[cfg(test)]
        ROWS_DECODED.set(ROWS_DECODED.get() + 1);
        let shape = self.shape(connection, row.shape)?;
        let process = unless_absent(row.process, |id| self.process(connection, id))?;
        let cause = unless_absent(row.cause, |id| self.cause(connection, id))?;
        let from = unless_absent(row.path, |id| self.path(connection, id))?;
        let to = unless_absent(row.to, |id| self.path(connection, id))?;
        let mut event = Event {
            time: Time(header.started.saturating_add(row.time)),
            kind: shape.kind,
            source: shape.source,
            process,
            file: shape
                .file
                .clone()
                .zip(from)
                .map(|(file, path)| event::File { path, to, ..file }),
            detail: row
                .detail
                .as_deref()
                .map(serde_json::from_str)
                .transpose()?,
            error: shape.error.clone(),
            routine: shape.routine,
            cause,
        };
        if let Some(labeler) = &mut self.labeler {
            labeler.label(&mut event);
        }
        let is_about_sandbox = matches!(
            event.kind,
            Kind::SandboxStart | Kind::SandboxStop | Kind::Finding
        );
        let sandbox = if is_about_sandbox {
            Arc::new(header.sandbox.clone())
        } else {
            self.sandbox.clone()
        };
        Ok(Entry {
            v: event::VERSION,
            seq: row.seq,
            host: header.host.clone(),
            sandbox,
            event,
        })
    }
}

fn unless_absent<T>(id: i64, look_up: impl FnOnce(i64) -> Result<T>) -> Result<Option<T>> {
    (id != 0).then(|| look_up(id)).transpose()
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<Arc<T>> {
    Ok(Arc::new(serde_json::from_str(json)?))
}

fn look_up<T: Clone>(
    connection: &Connection,
    cache: &mut BoundedCache<i64, T>,
    query: &str,
    id: i64,
    build: impl FnOnce(&str) -> Result<T>,
) -> Result<T> {
    cache.get_or_try_insert_with(id, || {
        build(
            &connection
                .prepare_cached(query)?
                .query_row([id], |row| row.get::<_, String>(0))?,
        )
    })
}
