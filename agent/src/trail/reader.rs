//! Reading a trail from a cursor, with the latest cause of each event.

use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags, OptionalExtension};

use super::checksum::{self, ChecksumVerdict};
use super::decoder::RowDecoder;
use super::errors::{damage_error, explain_read_error};
use super::format::{self, TrailHeader};
use super::lock;
use super::revisions::CauseRevisions;
use super::rows::{COLUMNS, EventRow, EventTables};
use crate::event::{Entry, Kind, Mode, Reason, Source, Workspace};
use crate::source::logs::Checkpoint;

/// The most rows that one read scans. No transaction stays open between reads, so a slow reader
/// never holds up the writer.
pub(super) const ROWS_PER_READ: usize = 2048;
const VERIFIED_IN_LISTS_MAX: u64 = 64 << 20;
const LANDMARKS_PER_READ: u32 = 256;
const LAST_LANDMARKS: usize = 4 * Workspace::PARTS_MAX;
const PENDING_PAUSE: Duration = Duration::from_millis(50);

pub struct TrailReader {
    path: PathBuf,
    pub(super) connection: Connection,
    pub(super) tables: EventTables,
    /// The inode of the open file. A collector replaces a trail that is deleted or damaged.
    inode: u64,
    pub header: TrailHeader,
    /// Every event up to this one has been read.
    pub cursor: u64,
    /// If false, routine events are skipped without being decoded.
    pub with_routine: bool,
    /// If true, reading stops before an event whose cause is `pending`, until that is resolved.
    pub awaits_pending: bool,
    pub(super) decoder: RowDecoder,
    pub(super) revisions: CauseRevisions,
}

impl TrailReader {
    pub fn open(path: &Path) -> Result<TrailReader> {
        TrailReader::connect(path).map_err(|error| explain_read_error(error, path))
    }

    /// Opens a trail, and checks all of it for damage unless it is being written.
    pub fn open_verified(path: &Path) -> Result<TrailReader> {
        // Closing a file releases SQLite's locks on it, so this comes before the connection.
        let verdict = checksum::verify(path);
        let reader = TrailReader::open(path)?;
        if reader.is_live() {
            return Ok(reader);
        }
        let problem = match verdict.map_err(|error| explain_read_error(error.into(), path))? {
            ChecksumVerdict::Matches => None,
            ChecksumVerdict::Differs => Some("it was cut or changed after it was finished".into()),
            ChecksumVerdict::Absent => reader
                .structural_problem()
                .map_err(|error| explain_read_error(error, path))?,
        };
        match problem {
            Some(problem) => Err(damage_error(path, &problem)),
            None => Ok(reader),
        }
    }

    /// For a list of many trails, which must stay quick: only a small one is verified.
    pub fn open_for_list(path: &Path) -> Result<TrailReader> {
        if super::size_on_disk(path) <= VERIFIED_IN_LISTS_MAX {
            TrailReader::open_verified(path)
        } else {
            TrailReader::open(path)
        }
    }

    /// What can be found without a checksum.
    fn structural_problem(&self) -> Result<Option<String>> {
        let verdict: String = self
            .connection
            .query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        let in_pages = (verdict != "ok").then(|| "its pages are inconsistent".to_owned());
        let (first, last) = (self.first_seq()?, self.last_seq()?);
        let count = self.tables.count_up_to(&self.connection, last)?;
        let in_rows = (last > 0 && count <= last.saturating_sub(first))
            .then(|| "some of its events are missing".to_owned());
        Ok(in_pages.or(in_rows))
    }

    /// The sandbox's name in a trail that cannot be opened, if its first pages are whole.
    pub(super) fn name_in_damaged(path: &Path) -> Option<String> {
        let connection =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
        // This makes SQLite accept a file that is shorter than its header says.
        connection
            .execute_batch("PRAGMA writable_schema = ON")
            .ok()?;
        let query = "SELECT json_extract(json, '$.sandbox.name') FROM about";
        connection.query_row(query, [], |row| row.get(0)).ok()
    }

    fn connect(path: &Path) -> Result<TrailReader> {
        let connection = Connection::open_with_flags(
            path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        connection.busy_timeout(Duration::from_secs(5))?;
        let application: i32 =
            connection.pragma_query_value(None, "application_id", |row| row.get(0))?;
        ensure!(
            application == format::APPLICATION_ID,
            "it is not a sandtrail trail"
        );
        let tables = EventTables::of_version(format::version_of(&connection)?);
        let header: String =
            connection.query_row("SELECT json FROM about", [], |row| row.get(0))?;
        let header: TrailHeader = serde_json::from_str(&header)?;
        let decoder = RowDecoder::new(&header);
        Ok(TrailReader {
            path: path.to_owned(),
            connection,
            tables,
            inode: std::fs::metadata(path)?.ino(),
            header,
            cursor: 0,
            with_routine: true,
            awaits_pending: false,
            decoder,
            revisions: CauseRevisions::default(),
        })
    }

    /// The `seq` of the newest event, or 0.
    pub fn last_seq(&self) -> Result<u64> {
        self.tables.last_seq(&self.connection)
    }

    /// The `seq` of the oldest event that retention has left, or 0.
    pub fn first_seq(&self) -> Result<u64> {
        self.tables.first_seq(&self.connection)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The newest event.
    pub fn last(&mut self) -> Result<Option<Entry>> {
        self.in_transaction(|reader| reader.entry_at(reader.last_seq()?))
    }

    /// Whether a collector is still writing. Once it is not, one more pass reads everything.
    pub fn is_live(&self) -> bool {
        lock::is_held(&self.path)
    }

    /// Whether the trail is being written, or its writer died.
    pub fn is_unfinished(&self) -> bool {
        lock::exists(&self.path)
    }

    /// Whether the trail ends before its sandbox did, and nothing is writing to it.
    pub fn is_cut_short(&self) -> Result<bool> {
        if self.is_live() {
            return Ok(false);
        }
        let query = "SELECT json_extract(json, '$.type') AS type
            FROM landmarks CROSS JOIN events USING (seq) CROSS JOIN shapes ON shapes.id = shape
            WHERE type LIKE 'sandbox.%' ORDER BY landmarks.seq DESC LIMIT 1";
        let last: Option<String> = self
            .connection
            .query_row(query, [], |row| row.get(0))
            .optional()?;
        Ok(last.as_deref() != Some(Kind::SandboxStop.name()))
    }

    /// The next events after the cursor, as far as `last`; `None` if there are none for now.
    pub fn read_up_to(&mut self, last: u64) -> Result<Option<Vec<Entry>>> {
        let rows = self.read_rows(last);
        if !matches!(rows, Ok(Some(_))) && self.reopen_if_replaced() {
            return self.read_up_to(last);
        }
        rows.map_err(|error| explain_read_error(error, &self.path))
    }

    pub(super) fn reopen_if_replaced(&mut self) -> bool {
        let is_replaced = std::fs::metadata(&self.path).is_ok_and(|now| now.ino() != self.inode);
        if !is_replaced {
            return false;
        }
        let Ok(reopened) = TrailReader::open(&self.path) else {
            return false;
        };
        self.connection = reopened.connection;
        self.tables = reopened.tables;
        self.inode = reopened.inode;
        self.decoder = reopened.decoder;
        true
    }

    /// Reads to the end of what is there now.
    pub fn for_each(&mut self, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let last = self.last_seq()?;
        while let Some(entries) = self.read_up_to(last)? {
            entries.into_iter().try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Visits every event as it was stored, without revisions. This takes constant memory.
    pub fn for_each_as_stored(&mut self, mut visit: impl FnMut(Entry)) -> Result<()> {
        self.for_each_row(self.last_seq()?, |reader, row| {
            reader.decode(row).map(&mut visit)
        })
    }

    /// Visits the rows up to `last`, from the first.
    pub(super) fn for_each_row(
        &mut self,
        last: u64,
        mut visit: impl FnMut(&mut TrailReader, &EventRow) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = 0;
        while cursor < last {
            let page = self.in_transaction(|reader| {
                let rows = reader.rows(cursor + 1..=last)?;
                cursor = rows.last().map_or(last, |row| row.seq);
                rows.iter().try_for_each(|row| visit(reader, row))
            });
            page.map_err(|error| explain_read_error(error, &self.path))?;
        }
        Ok(())
    }

    /// Reads from one snapshot, so that retention cannot delete what a row refers to meanwhile.
    pub(super) fn in_transaction<T>(
        &mut self,
        read: impl FnOnce(&mut TrailReader) -> Result<T>,
    ) -> Result<T> {
        if !self.connection.is_autocommit() {
            return read(self);
        }
        self.connection.prepare_cached("BEGIN")?.execute([])?;
        let outcome = read(self);
        // After some errors, SQLite has ended the transaction already.
        if !self.connection.is_autocommit() {
            self.connection.prepare_cached("ROLLBACK")?.execute([])?;
        }
        outcome
    }

    /// At most [`ROWS_PER_READ`] rows. Call it in a transaction.
    pub(super) fn rows(&self, seqs: RangeInclusive<u64>) -> Result<Vec<EventRow>> {
        self.tables.read(&self.connection, seqs, ROWS_PER_READ)
    }

    pub(super) fn decode(&mut self, row: &EventRow) -> Result<Entry> {
        self.decoder.entry(&self.connection, &self.header, row)
    }

    /// Visits the calls, replies, gaps, revisions, starts and stops, which are found without a scan.
    pub fn for_each_landmark(&mut self, mut visit: impl FnMut(Entry)) -> Result<()> {
        let mut after = 0;
        loop {
            let page = self.landmarks_page(after, LANDMARKS_PER_READ);
            let page = page.map_err(|error| explain_read_error(error, &self.path))?;
            let Some(last) = page.last() else {
                return Ok(());
            };
            after = last.seq;
            page.into_iter().for_each(&mut visit);
        }
    }

    /// The landmarks of some kinds. Only those are decoded.
    pub fn landmarks_of(&mut self, kinds: &[Kind]) -> Result<Vec<Entry>> {
        let query =
            format!("SELECT {COLUMNS} FROM landmarks CROSS JOIN events USING (seq) ORDER BY seq");
        let mut read = || -> Result<Vec<Entry>> {
            let mut statement = self.connection.prepare_cached(&query)?;
            let mut rows = statement.query([])?;
            let mut entries = Vec::new();
            while let Some(row) = rows.next()? {
                if kinds.contains(&self.decoder.shape(&self.connection, row.get(2)?)?.kind) {
                    let row = EventRow::read(row)?;
                    entries.push(self.decoder.entry(&self.connection, &self.header, &row)?);
                }
            }
            Ok(entries)
        };
        read().map_err(|error| explain_read_error(error, &self.path))
    }

    pub fn count_landmarks(&self, kind: Kind) -> Result<u64> {
        let query = "SELECT count(*) FROM landmarks CROSS JOIN events USING (seq)
            WHERE shape IN (SELECT id FROM shapes WHERE json_extract(json, '$.type') = ?)";
        let count: i64 = self
            .connection
            .query_row(query, [kind.name()], |row| row.get(0))?;
        Ok(count as u64)
    }

    pub fn landmarks_page(&mut self, after: u64, most: u32) -> Result<Vec<Entry>> {
        let query = format!(
            "SELECT {COLUMNS} FROM landmarks CROSS JOIN events USING (seq) WHERE seq > ? ORDER BY seq LIMIT ?"
        );
        let mut statement = self.connection.prepare_cached(&query)?;
        let entries = statement.query_and_then([after as i64, most.into()], |row| {
            self.decoder
                .entry(&self.connection, &self.header, &EventRow::read(row)?)
        })?;
        entries.collect()
    }

    /// What `run` saw of its folder. That is stored at the end, so only the end is searched.
    pub fn workspace_parts(&mut self) -> Result<Vec<Workspace>> {
        let query = format!(
            "SELECT {COLUMNS} FROM landmarks CROSS JOIN events USING (seq) ORDER BY seq DESC LIMIT {LAST_LANDMARKS}"
        );
        let mut statement = self.connection.prepare(&query)?;
        let mut parts = Vec::new();
        for entry in statement.query_and_then([], |row| {
            self.decoder
                .entry(&self.connection, &self.header, &EventRow::read(row)?)
        })? {
            let event = entry?.event;
            if (event.kind, event.source) == (Kind::WorkspaceState, Source::Sandtrail) {
                parts.extend(event.detail.and_then(|detail| detail.workspace));
            }
        }
        parts.reverse();
        Ok(parts)
    }

    /// The folders that `run` named at the start.
    pub fn workspace_at_start(&mut self) -> Result<Option<Workspace>> {
        let first = self.landmarks_page(0, 1)?.pop();
        Ok(first.and_then(|entry| entry.event.detail?.workspace))
    }

    /// One event, as it was stored.
    pub fn entry_at(&mut self, seq: u64) -> Result<Option<Entry>> {
        self.first_entry_in(seq..=seq)
    }

    fn first_entry_in(&mut self, seqs: RangeInclusive<u64>) -> Result<Option<Entry>> {
        self.in_transaction(|reader| {
            let rows = reader.tables.read(&reader.connection, seqs, 1)?;
            rows.first().map(|row| reader.decode(row)).transpose()
        })
    }

    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let mut statement = self.connection.prepare("SELECT json FROM checkpoints")?;
        let rows = statement.query_map([], |row| row.get::<_, String>(0))?;
        Ok(rows
            .flatten()
            .filter_map(|json| serde_json::from_str(&json).ok())
            .collect())
    }

    /// The trail's own id for a call that has a matching alias.
    pub fn call_with_alias(&mut self, is_wanted: impl Fn(&str) -> bool) -> Option<Arc<str>> {
        let mut found = None;
        let visit = |entry: Entry| {
            let tool = entry.event.detail.and_then(|detail| detail.tool);
            if let Some(tool) = tool.filter(|it| it.alias.as_deref().is_some_and(&is_wanted)) {
                found.get_or_insert(tool.call);
            }
        };
        self.for_each_landmark(visit).ok()?;
        found
    }

    /// The recording mode, from the `sandbox.start` event.
    pub fn mode(&mut self) -> Option<Mode> {
        let first = self.first_entry_in(0..=u64::MAX).ok()??;
        Some(first.event.detail?.coverage?.mode)
    }

    pub fn has_call(&mut self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let mut has_call = false;
        let visit = |entry: Entry| has_call |= entry.event.calls().any(|call| is_wanted(call));
        self.for_each_landmark(visit).is_ok() && has_call
    }

    /// Writes a copy that is one file.
    pub fn copy_to(&self, path: &Path) -> Result<()> {
        self.connection
            .backup(rusqlite::MAIN_DB, path, None::<fn(_)>)?;
        Connection::open(path)?.execute_batch("PRAGMA journal_mode = DELETE")?;
        Ok(checksum::append(path, &self.header.sandbox.name)?)
    }

    /// Exchanges the reader's revisions with saved ones. Whoever closes and reopens a trail between
    /// reads keeps them this way, and so does not load them again.
    pub fn swap_revisions(&mut self, saved: &mut CauseRevisions) {
        std::mem::swap(&mut self.revisions, saved);
    }

    /// Loads the revisions for the events after `cursor`.
    pub(super) fn load_revisions(&mut self, cursor: u64) -> Result<()> {
        self.revisions.rewind(cursor);
        loop {
            self.revisions.prune(cursor);
            let landmarks = self.landmarks_page(self.revisions.read_up_to, LANDMARKS_PER_READ)?;
            if landmarks.is_empty() {
                return Ok(());
            }
            for landmark in &landmarks {
                self.revisions.record(landmark);
            }
        }
    }

    /// Gives the events that follow the cursor their latest causes.
    fn revise(&mut self, entries: &mut [Entry]) -> Result<()> {
        self.load_revisions(self.cursor)?;
        for entry in &mut *entries {
            self.revisions.apply_updates(entry);
        }
        self.reload_pruned_calls(entries)?;
        for entry in entries {
            self.revisions.mark_after_return(entry);
        }
        Ok(())
    }

    /// Scans the landmarks for the ends of pruned calls. Only a process that acts after a long
    /// silence, during which over a thousand other calls were made, needs this.
    fn reload_pruned_calls(&mut self, entries: &[Entry]) -> Result<()> {
        let wanted = self.revisions.pruned_calls(entries);
        if wanted.is_empty() {
            return Ok(());
        }
        let mut ends = foldhash::HashMap::default();
        self.for_each_landmark(|Entry { event, .. }| {
            if let Some(tool) = event.tool_of(Kind::ToolEnd)
                && wanted.contains(&tool.call)
            {
                ends.insert(tool.call.clone(), event.time);
            }
        })?;
        for call in wanted {
            let end = ends.get(&call).copied();
            self.revisions.set_call_end(call, end, self.cursor);
        }
        Ok(())
    }

    fn read_rows(&mut self, last: u64) -> Result<Option<Vec<Entry>>> {
        let mut entries = Vec::new();
        let mut cursor = self.cursor;
        self.in_transaction(|reader| {
            let rows = reader.rows(cursor.saturating_add(1)..=last)?;
            entries.reserve(rows.len());
            for row in rows {
                cursor = row.seq;
                if reader.with_routine
                    || !reader.decoder.shape(&reader.connection, row.shape)?.routine
                {
                    entries.push(reader.decode(&row)?);
                }
            }
            Ok(())
        })?;
        if cursor == self.cursor {
            return Ok(None);
        }
        self.revise(&mut entries)?;
        if self.awaits_pending
            && let Some(first) = entries.iter().position(has_pending_cause)
            && self.is_live()
        {
            cursor = entries[first].seq - 1;
            entries.truncate(first);
            std::thread::sleep(PENDING_PAUSE);
        }
        self.cursor = cursor;
        Ok(Some(entries))
    }
}

fn has_pending_cause(entry: &Entry) -> bool {
    let cause = entry.event.cause.as_ref();
    cause.is_some_and(|cause| cause.reason == Some(Reason::Pending))
}
