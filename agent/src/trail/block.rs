//! Blocks: many events that have no detail, packed into one row of the table `blocks`.
//!
//! Most events are a time and a few ids, and differ little from the one before. A packed event is
//! a byte with one bit for each field that differs, and then each difference as a zigzag varint.
//! That takes about a quarter of the space of a row in SQLite, and needs no insert of its own.

use anyhow::{Context, Result, ensure};
use prost::encoding::{decode_varint, encode_varint};
use rusqlite::{Connection, Row, params};

use super::rows::EventRow;

/// Reading one event unpacks the events before it in its block, so a block must stay small.
const EVENTS_MAX: i64 = 1024;

const DAMAGED: &str = "a block of its events is damaged";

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
    /// The `seq` of its first and of its last event, and how many are still to come.
    first_seq: i64,
    last_seq: i64,
    remaining: i64,
}

impl BlockReader {
    /// From all the columns of a row in `blocks`.
    pub fn new(row: &Row) -> Result<BlockReader> {
        let (last_seq, first_seq, remaining, bytes) = row.try_into()?;
        Ok(BlockReader {
            bytes,
            first_seq,
            last_seq,
            remaining,
            ..BlockReader::default()
        })
    }

    /// `None` at the end of the block.
    pub fn next(&mut self) -> Result<Option<EventRow>> {
        let Some((mask, mut rest)) = self.bytes[self.position..].split_first() else {
            ensure!(
                self.remaining == 0 && self.last[0] == self.last_seq,
                DAMAGED
            );
            return Ok(None);
        };
        self.last = expected_after(self.last);
        for (index, field) in self.last.iter_mut().enumerate() {
            if mask & (1 << index) != 0 {
                let delta = decode_varint(&mut rest).context(DAMAGED)?;
                *field = field.wrapping_add((delta >> 1) as i64 ^ -((delta & 1) as i64));
            }
        }
        self.position = self.bytes.len() - rest.len();
        let [seq, time, shape, process, cause, path, to] = self.last;
        ensure!((self.first_seq..=self.last_seq).contains(&seq), DAMAGED);
        self.remaining = self.remaining.wrapping_sub(1);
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

    fn packed(events: &[Fields]) -> BlockReader {
        let mut writer = BlockWriter::default();
        for &[seq, time, shape, process, cause, path, to] in events {
            let seq = seq as u64;
            writer.pack(&EventRow {
                seq,
                time,
                shape,
                process,
                cause,
                path,
                to,
                detail: None,
            });
        }
        BlockReader {
            bytes: writer.bytes,
            first_seq: writer.first_seq,
            last_seq: writer.last[0],
            remaining: writer.count,
            ..BlockReader::default()
        }
    }

    fn unpacked(mut reader: BlockReader) -> Result<Vec<Fields>> {
        let rows = std::iter::from_fn(|| reader.next().transpose());
        rows.map(|row| Ok(fields_of(&row?))).collect()
    }

    fn events() -> impl Strategy<Value = Vec<Fields>> {
        let fields = prop::array::uniform7(prop_oneof![0..3_i64, any::<i64>()]);
        prop::collection::vec(fields, 1..20).prop_map(|mut events| {
            events.sort();
            events
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn any_fields_come_back_as_they_went_in(events in events()) {
            prop_assert_eq!(unpacked(packed(&events)).unwrap(), events);
        }

        #[test]
        fn a_block_that_is_cut_is_refused(events in events(), at: prop::sample::Index) {
            let mut reader = packed(&events);
            reader.bytes.truncate(at.index(reader.bytes.len()));
            prop_assert!(unpacked(reader).is_err());
        }

        #[test]
        fn a_changed_byte_loses_no_event_in_silence(events in events(), at: prop::sample::Index, byte: u8) {
            let mut reader = packed(&events);
            *at.get_mut(&mut reader.bytes) = byte;
            if let Ok(found) = unpacked(reader) {
                prop_assert_eq!(found.len(), events.len());
            }
        }
    }
}
