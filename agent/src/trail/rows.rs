//! A trail's events as rows of ids, whether they are stored in `events` or packed in `blocks`.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use rusqlite::{Connection, Row, Rows};

use super::block::BlockReader;
use super::format;

/// The columns that [`EventRow::read`] reads, in order.
pub const COLUMNS: &str = "seq, time, shape, process, cause, path, to_path, detail";

/// One detail can be large, so a read ends once it has this many bytes of them.
const DETAIL_BYTES_PER_READ: usize = 1 << 20;

/// One event as it is stored. An absent id is 0.
#[derive(Default)]
pub struct EventRow {
    pub seq: u64,
    pub time: i64,
    pub shape: i64,
    pub process: i64,
    pub cause: i64,
    pub path: i64,
    pub to: i64,
    pub detail: Option<String>,
}

impl EventRow {
    pub fn read(row: &Row) -> Result<EventRow> {
        let id = |column: usize| row.get(column).map(Option::unwrap_or_default);
        Ok(EventRow {
            seq: row.get::<_, i64>(0)? as u64,
            time: row.get(1)?,
            shape: row.get(2)?,
            process: id(3)?,
            cause: id(4)?,
            path: id(5)?,
            to: id(6)?,
            detail: row.get(7)?,
        })
    }

    /// Its path, unless it also has a second path or any detail.
    pub fn only_path(&self) -> Option<i64> {
        (self.path != 0 && self.to == 0 && self.detail.is_none()).then_some(self.path)
    }
}

/// The tables that hold a trail's events. They depend on its format.
#[derive(Clone, Copy)]
pub struct EventTables {
    pub has_blocks: bool,
}

impl EventTables {
    pub fn of_version(version: usize) -> EventTables {
        EventTables {
            has_blocks: version >= format::FIRST_WITH_BLOCKS,
        }
    }

    /// The `seq` of the oldest event, or 0.
    pub fn first_seq(self, connection: &Connection) -> Result<u64> {
        let in_blocks = "SELECT * FROM (SELECT first_seq FROM blocks ORDER BY seq LIMIT 1)";
        self.aggregate(
            connection,
            "min",
            "SELECT min(seq) AS n FROM events",
            in_blocks,
        )
    }

    /// The `seq` of the newest event, or 0.
    pub fn last_seq(self, connection: &Connection) -> Result<u64> {
        let in_blocks = "SELECT max(seq) FROM blocks";
        self.aggregate(
            connection,
            "max",
            "SELECT max(seq) AS n FROM events",
            in_blocks,
        )
    }

    /// How many events there are up to `last`, which must not be in the middle of a block.
    pub fn count_up_to(self, connection: &Connection, last: u64) -> Result<u64> {
        let in_events = format!("SELECT count(*) AS n FROM events WHERE seq <= {last}");
        let in_blocks = format!("SELECT sum(count) FROM blocks WHERE seq <= {last}");
        self.aggregate(connection, "sum", &in_events, &in_blocks)
    }

    /// Combines a number from each table. One statement sees both at the same instant.
    fn aggregate(
        self,
        connection: &Connection,
        function: &str,
        in_events: &str,
        in_blocks: &str,
    ) -> Result<u64> {
        let query = if self.has_blocks {
            format!("SELECT ifnull({function}(n), 0) FROM ({in_events} UNION ALL {in_blocks})")
        } else {
            format!("SELECT ifnull(n, 0) FROM ({in_events})")
        };
        let mut statement = connection.prepare_cached(&query)?;
        Ok(statement.query_row([], |row| row.get::<_, i64>(0))? as u64)
    }

    /// The first events in a range, in order, and at most `most`. Call it in a transaction, or the
    /// writer could commit between the reads of the two tables.
    pub fn read(
        self,
        connection: &Connection,
        seqs: RangeInclusive<u64>,
        most: usize,
    ) -> Result<Vec<EventRow>> {
        let [first, last] =
            [seqs.start(), seqs.end()].map(|it| i64::try_from(*it).unwrap_or(i64::MAX));
        let mut from_events = connection.prepare_cached(&format!(
            "SELECT {COLUMNS} FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq"
        ))?;
        let mut plain = from_events.query_and_then([first, last], EventRow::read)?;
        let query = "SELECT seq, first_seq, count, events FROM blocks WHERE seq >= ? ORDER BY seq";
        let mut from_blocks;
        let mut packed = PackedRows {
            blocks: None,
            block: BlockReader::default(),
            seqs,
        };
        if self.has_blocks {
            from_blocks = connection.prepare_cached(query)?;
            packed.blocks = Some(from_blocks.query([first])?);
        }

        let mut detail_bytes = 0;
        let mut rows: Vec<EventRow> = Vec::new();
        let (mut next_plain, mut next_packed) = (plain.next().transpose()?, packed.next()?);
        while rows.len() < most && detail_bytes < DETAIL_BYTES_PER_READ {
            let packed_seq = next_packed.as_ref().map_or(u64::MAX, |row| row.seq);
            let row = if let Some(row) = next_plain.take_if(|row| row.seq < packed_seq) {
                next_plain = plain.next().transpose()?;
                row
            } else if let Some(row) = next_packed {
                next_packed = packed.next()?;
                row
            } else {
                break;
            };
            let is_in_order = rows.last().is_none_or(|before| before.seq < row.seq);
            ensure!(is_in_order, "its events are damaged, and out of order");
            detail_bytes += row.detail.as_ref().map_or(0, String::len);
            rows.push(row);
        }
        Ok(rows)
    }
}

/// The events in a range, from one block after another.
struct PackedRows<'a> {
    /// `None` for a trail that has no such table.
    blocks: Option<Rows<'a>>,
    block: BlockReader,
    seqs: RangeInclusive<u64>,
}

impl PackedRows<'_> {
    fn next(&mut self) -> Result<Option<EventRow>> {
        loop {
            if let Some(row) = self.block.next()? {
                if row.seq >= *self.seqs.start() {
                    return Ok((row.seq <= *self.seqs.end()).then_some(row));
                }
            } else if let Some(blocks) = &mut self.blocks
                && let Some(block) = blocks.next()?
            {
                self.block = BlockReader::new(block)?;
            } else {
                return Ok(None);
            }
        }
    }
}
