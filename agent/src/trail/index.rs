//! The row index (the table `outlines`): a packed copy of the ids in each event's row.
//!
//! It is ten times as fast to read as the rows, so a query scans it and fetches only the events
//! that it wants. Each id is stored as a zigzag varint of its difference from the previous row's.

use anyhow::Result;
use prost::encoding::{decode_varint, encode_varint};
use rusqlite::{Connection, OptionalExtension, params};

const BLOCK_ROWS: u64 = 4096;

/// The ids in one event's row. An absent id is 0.
#[derive(Clone, Copy)]
pub struct IndexRow {
    pub seq: u64,
    pub shape: i64,
    pub process: i64,
    pub cause: i64,
    /// Also 0 if the event has a second path or any detail.
    pub path: i64,
}

/// Builds the current block of the index, and stores it when it is full.
#[derive(Default)]
pub struct IndexPacker {
    len: u64,
    last: [i64; 4],
    bytes: Vec<u8>,
}

impl IndexPacker {
    pub fn add(&mut self, row: IndexRow, connection: &Connection) -> Result<()> {
        let ids = [row.shape, row.process, row.cause, row.path];
        for (id, last) in ids.into_iter().zip(&mut self.last) {
            let delta = id - std::mem::replace(last, id);
            encode_varint(((delta << 1) ^ (delta >> 63)) as u64, &mut self.bytes);
        }
        self.len += 1;
        if self.len == BLOCK_ROWS {
            let first = (row.seq + 1 - BLOCK_ROWS) as i64;
            let bytes = std::mem::take(self).bytes;
            connection
                .prepare_cached("INSERT INTO outlines VALUES (?, ?)")?
                .execute(params![first, bytes])?;
        }
        Ok(())
    }
}

/// The next index rows after `cursor`. Events that are in no block are read from `events`.
pub fn read_after(connection: &Connection, has_table: bool, cursor: u64) -> Result<Vec<IndexRow>> {
    let block = if has_table {
        next_block(connection, cursor)?
    } else {
        None
    };
    let (first, bytes) = block.unwrap_or((i64::MAX, Vec::new()));
    let mut statement = connection.prepare_cached(
        "SELECT seq, shape, ifnull(process, 0), ifnull(cause, 0), iif(to_path IS NULL AND detail IS NULL, ifnull(path, 0), 0)
         FROM events WHERE seq > ? AND seq < ? ORDER BY seq LIMIT ?",
    )?;
    let rows = statement.query_map([cursor as i64, first, BLOCK_ROWS as i64], |row| {
        let (seq, shape, process, cause, path): (i64, _, _, _, _) = row.try_into()?;
        Ok(IndexRow {
            seq: seq as u64,
            shape,
            process,
            cause,
            path,
        })
    })?;
    let unpacked = rows.collect::<Result<Vec<_>, _>>()?;
    if unpacked.is_empty() {
        unpack(first as u64, &bytes)
    } else {
        Ok(unpacked)
    }
}

/// The first `seq` and the bytes of the first packed block after `cursor`.
fn next_block(connection: &Connection, cursor: u64) -> Result<Option<(i64, Vec<u8>)>> {
    let mut statement = connection
        .prepare_cached("SELECT seq, ids FROM outlines WHERE seq > ? ORDER BY seq LIMIT 1")?;
    Ok(statement
        .query_row([cursor as i64], |row| row.try_into())
        .optional()?)
}

fn unpack(first: u64, mut bytes: &[u8]) -> Result<Vec<IndexRow>> {
    let mut rows = Vec::with_capacity(BLOCK_ROWS as usize);
    let mut ids = [0_i64; 4];
    while !bytes.is_empty() {
        for id in &mut ids {
            let delta = decode_varint(&mut bytes)?;
            *id = id.wrapping_add((delta >> 1) as i64 ^ -((delta & 1) as i64));
        }
        let [shape, process, cause, path] = ids;
        rows.push(IndexRow {
            seq: first + rows.len() as u64,
            shape,
            process,
            cause,
            path,
        });
    }
    Ok(rows)
}
