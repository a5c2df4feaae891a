//! Frees disk space: removes a trail's oldest events, or deletes a whole trail.
//!
//! Finding which paths and processes are still referred to would take a scan. Instead the writer
//! clears its caches at the end of each segment, so a segment's rows can be deleted by id range.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension};

use super::format;
use super::rows::EventTables;
use crate::event::Time;

const TABLES: [&str; 4] = ["shapes", "processes", "causes", "paths"];

pub fn size(connection: &Connection) -> Result<u64> {
    let mut statement = connection
        .prepare_cached("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")?;
    Ok(statement.query_row([], |row| row.get::<_, i64>(0))? as u64)
}

pub fn end_segment(connection: &Connection, last_seq: u64, now: Time) -> Result<()> {
    let last_ids = TABLES
        .map(|table| format!("(SELECT max(id) FROM {table})"))
        .join(", ");
    connection.execute(
        &format!("INSERT OR IGNORE INTO segments VALUES (?, ?, {last_ids})"),
        [last_seq as i64, now.0],
    )?;
    Ok(())
}

/// Removes the oldest segment if it ended before `before`. Returns how many events it held.
pub fn remove_oldest_segment(connection: &Connection, before: Time) -> Result<Option<u64>> {
    let oldest = "SELECT seq FROM (SELECT * FROM segments ORDER BY seq LIMIT 1) WHERE time < ?";
    let Some(seq) = connection
        .query_row(oldest, [before.0], |row| row.get::<_, i64>(0))
        .optional()?
    else {
        return Ok(None);
    };
    let version = format::version_of(connection)?;
    let count = EventTables::of_version(version).count_up_to(connection, seq as u64)?;
    for table in TABLES {
        // The last row stays, or SQLite could reuse its id while a reader has it cached.
        connection.execute(
            &format!("DELETE FROM {table} WHERE id < (SELECT {table} FROM segments WHERE seq = ?)"),
            [seq],
        )?;
    }
    for table in format::tables_by_seq(version) {
        connection.execute(&format!("DELETE FROM {table} WHERE seq <= ?"), [seq])?;
    }
    // Each step of this frees one page.
    connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
    Ok(Some(count))
}

fn files_of(trail: &Path) -> [PathBuf; 6] {
    ["db", "db-wal", "db-shm", "lock", "new", "damaged"]
        .map(|extension| trail.with_extension(extension))
}

/// The bytes that a trail takes on disk, its log included.
pub fn size_on_disk(trail: &Path) -> u64 {
    files_of(trail)[..2]
        .iter()
        .filter_map(|file| fs::metadata(file).ok())
        .map(|status| status.len())
        .sum()
}

pub fn delete(trail: &Path) {
    for file in files_of(trail) {
        let _ = fs::remove_file(file);
    }
}
