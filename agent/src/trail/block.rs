//! Blocks: many events that have no detail, packed into one row of the table `blocks`.
//!
//! Most events are a time and a few ids, and differ little from the one before. A packed event is
//! a byte with one bit for each field that differs, and then each difference as a zigzag varint.
//! That takes a fifth of the space of a row in SQLite, and a tenth of the time.

use anyhow::{Context, Result};
use prost::encoding::{decode_varint, encode_varint};
use rusqlite::{Connection, params};

use super::rows::EventRow;

/// Reading one event unpacks the events before it in its block, so a block must stay small.
const EVENTS_MAX: i64 = 1024;

type Fields = [i64; 7];

fn fields_of(row: &EventRow) -> Fields {
    let seq = row.seq as i64;
    [
        seq,
        row.time,
        row.shape,
        row.process,
        row.cause,
        row.path,
        row.to,
    ]
}

/// The fields of an event that has no differences from the one before: only its `seq` is the next.
fn expected_after(mut last: Fields) -> Fields {
    last[0] = last[0].wrapping_add(1);
    last
}

#[derive(Default)]
pub struct BlockWriter {
    count: i64,
    first_seq: i64,
    last: Fields,
    bytes: Vec<u8>,
}

impl BlockWriter {
    pub fn add(&mut self, row: &EventRow, connection: &Connection) -> Result<()> {
        self.pack(row);
        if self.count == EVENTS_MAX {
            self.flush(connection)?;
        }
        Ok(())
    }

    fn pack(&mut self, row: &EventRow) {
        let (fields, expected) = (fields_of(row), expected_after(self.last));
        let mask_at = self.bytes.len();
        self.bytes.push(0);
        for (index, (field, expected)) in fields.into_iter().zip(expected).enumerate() {
            let delta = field.wrapping_sub(expected);
            if delta != 0 {
                self.bytes[mask_at] |= 1 << index;
                encode_varint(((delta << 1) ^ (delta >> 63)) as u64, &mut self.bytes);
            }
        }
        if self.count == 0 {
            self.first_seq = fields[0];
        }
        self.last = fields;
        self.count += 1;
    }

    /// Stores the events that have been added, if there are any.
    pub fn flush(&mut self, connection: &Connection) -> Result<()> {
        let block = std::mem::take(self);
        if block.count > 0 {
            connection
                .prepare_cached("INSERT INTO blocks VALUES (?, ?, ?, ?)")?
                .execute(params![
                    block.last[0],
                    block.first_seq,
                    block.count,
                    block.bytes
                ])?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct BlockReader {
    bytes: Vec<u8>,
    position: usize,
    last: Fields,
}

impl BlockReader {
    pub fn new(bytes: Vec<u8>) -> BlockReader {
        BlockReader {
            bytes,
            ..BlockReader::default()
        }
    }

    /// `None` at the end of the block.
    pub fn next(&mut self) -> Result<Option<EventRow>> {
        let Some((mask, mut rest)) = self.bytes[self.position..].split_first() else {
            return Ok(None);
        };
        self.last = expected_after(self.last);
        for (index, field) in self.last.iter_mut().enumerate() {
            if mask & (1 << index) != 0 {
                let delta = decode_varint(&mut rest).context("a block of events is damaged")?;
                *field = field.wrapping_add((delta >> 1) as i64 ^ -((delta & 1) as i64));
            }
        }
        self.position = self.bytes.len() - rest.len();
        let [seq, time, shape, process, cause, path, to] = self.last;
        Ok(Some(EventRow {
            seq: seq as u64,
            time,
            shape,
            process,
            cause,
            path,
            to,
            detail: None,
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn any_fields_come_back_as_they_went_in(
            events in prop::collection::vec(prop::array::uniform7(prop_oneof![0..3_i64, any::<i64>()]), 0..20),
        ) {
            let mut writer = BlockWriter::default();
            for &[seq, time, shape, process, cause, path, to] in &events {
                writer.pack(&EventRow { seq: seq as u64, time, shape, process, cause, path, to, detail: None });
            }
            let mut reader = BlockReader::new(writer.bytes);
            let unpacked = std::iter::from_fn(|| reader.next().unwrap());
            prop_assert_eq!(Vec::from_iter(unpacked.map(|row| fields_of(&row))), events);
        }

        #[test]
        fn any_bytes_end_without_a_panic(bytes: Vec<u8>) {
            let most = bytes.len();
            let mut reader = BlockReader::new(bytes);
            prop_assert!(std::iter::from_fn(|| reader.next().ok()?).count() <= most);
        }
    }
}
