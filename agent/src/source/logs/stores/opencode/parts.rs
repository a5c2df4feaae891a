//! Following opencode's table `part`. A row is one piece of a message: a text, a call, or the end
//! of a reply. Rows are added in order of time, and a call's row is updated until the call ends.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Row};
use serde_json::json;
use serde_json::value::RawValue;

use crate::event::Time;
use crate::source::json::LazyObject;
use crate::source::logs::stores::sqlite::has_plain_table;
use crate::source::logs::stores::{StoreBatch, StoreScope};

const BATCH_ROWS: usize = 1024;
const UNFINISHED_MAX: usize = 1024;
const ROW_MAX: usize = 12 << 20;
const ID_MAX: usize = 4096;
/// How many of the parts before a part are searched for a reply's words and calls.
const SIBLINGS_MAX: usize = 256;
/// A call can start before the words that precede it are stored. It waits this long for them.
const WORDS_WAIT_MILLISECONDS: i64 = 1000;

const SELECT_PARTS: &str = "
    SELECT part.rowid, part.id, part.time_created, part.message_id, part.session_id,
           session.parent_id, session.directory,
           CASE WHEN octet_length(part.data) <= ?2 THEN part.data END
    FROM part LEFT JOIN session ON session.id = part.session_id";

#[derive(Clone)]
pub struct PartCursor {
    /// The number and the id of the last row that was read.
    last: Option<(i64, String)>,
    /// Rows that were created before this millisecond have been read.
    next_time: i64,
    unfinished: Vec<UnfinishedPart>,
    /// The message whose text was last taken as a prompt.
    prompt_message: String,
    /// A call is held back for a time, so the next read is due even if nothing changes.
    pub is_waiting: bool,
    /// The first session that was read, and that is not a subagent's.
    pub session: Option<String>,
    pub has_several_sessions: bool,
    pub has_other_folders: bool,
}

#[derive(Clone)]
struct UnfinishedPart {
    id: String,
    created: i64,
    has_started: bool,
}

struct PartRow {
    number: i64,
    id: String,
    created: i64,
    message: String,
    session: String,
    is_subagent: bool,
    folder: PathBuf,
    data: String,
}

/// What came before a part in its message.
#[derive(Default)]
struct EarlierParts {
    words: Option<String>,
    are_words_unfinished: bool,
    calls: Vec<String>,
}

impl PartCursor {
    pub fn new(scope: &StoreScope) -> PartCursor {
        PartCursor {
            last: None,
            next_time: milliseconds(scope.since).max(scope.position.cast_signed()),
            unfinished: Vec::new(),
            prompt_message: String::new(),
            is_waiting: false,
            session: None,
            has_several_sessions: false,
            has_other_folders: false,
        }
    }

    /// The millisecond of the oldest row that may have more to say.
    pub fn position(&self) -> u64 {
        let times = self.unfinished.iter().map(|part| part.created);
        times.fold(self.next_time, i64::min).max(0).cast_unsigned()
    }

    pub fn read(
        &mut self,
        connection: &Connection,
        scope: &StoreScope,
        is_complete: bool,
    ) -> Result<StoreBatch> {
        self.check_schema(connection)?;
        let mut batch = StoreBatch::default();
        self.is_waiting = false;
        let mut by_id = connection.prepare(&format!("{SELECT_PARTS} WHERE part.id = ?1"))?;
        for part in std::mem::take(&mut self.unfinished) {
            if batch.is_full() {
                self.unfinished.push(part);
                continue;
            }
            let row = by_id.query_row((&part.id, ROW_MAX as i64), PartRow::read);
            if let Some(row) = row.optional()? {
                let step = PartStep {
                    has_started: part.has_started,
                    is_complete,
                };
                self.add(connection, scope, &row, step, &mut batch)?;
            }
        }
        let mut added = connection.prepare(&format!(
            "{SELECT_PARTS} WHERE part.rowid > ?1 ORDER BY part.rowid"
        ))?;
        let mut after = self.last_row_number(connection)?;
        let rows = added.query_map((after, ROW_MAX as i64), PartRow::read)?;
        let mut bytes = 0;
        for (index, row) in rows.enumerate() {
            if index >= BATCH_ROWS || bytes >= ROW_MAX || batch.is_full() {
                batch.has_more = true;
                break;
            }
            let row = row?;
            // A damaged table could otherwise be read in a circle.
            ensure!(row.number > after, "its rows are out of order");
            after = row.number;
            bytes += row.data.len();
            self.last = Some((row.number, row.id.clone()));
            self.next_time = row.created.saturating_add(1);
            let step = PartStep {
                has_started: false,
                is_complete,
            };
            self.add(connection, scope, &row, step, &mut batch)?;
        }
        batch.has_more |= batch.is_full();
        Ok(batch)
    }

    fn check_schema(&self, connection: &Connection) -> Result<()> {
        for table in ["part", "message", "session"] {
            ensure!(
                has_plain_table(connection, table)?,
                "it has no table {table}"
            );
        }
        // opencode has begun to move to this table, whose form is not settled.
        if self.last.is_none() && has_plain_table(connection, "session_message")? {
            let mut only_there = connection.prepare(
                "SELECT 1 FROM session_message WHERE time_created >= ?1 AND type = 'assistant'
                 AND NOT EXISTS (SELECT 1 FROM part WHERE session_id = session_message.session_id)",
            )?;
            let is_only_there = only_there.exists([self.next_time])?;
            if is_only_there && self.last_row_number(connection)? == newest_row(connection)? {
                bail!("its messages are in the table session_message, which is not understood");
            }
        }
        Ok(())
    }

    /// When the newest rows are deleted, their numbers are used again. Then only times can tell.
    fn last_row_number(&self, connection: &Connection) -> Result<i64> {
        if let Some((number, id)) = &self.last {
            let mut same = connection.prepare("SELECT id FROM part WHERE rowid = ?1")?;
            let found = same.query_row([number], |row| text(row, 0, ID_MAX));
            if found.optional()?.as_ref() == Some(id) {
                return Ok(*number);
            }
        }
        if self.next_time == 0 {
            return Ok(0);
        }
        let older = "SELECT rowid FROM part WHERE time_created < ?1 ORDER BY rowid DESC LIMIT 1";
        let number = connection.query_row(older, [self.next_time], |row| row.get(0));
        Ok(number.optional()?.unwrap_or(0))
    }

    fn add(
        &mut self,
        connection: &Connection,
        scope: &StoreScope,
        row: &PartRow,
        step: PartStep,
        batch: &mut StoreBatch,
    ) -> Result<()> {
        if scope
            .folders
            .as_ref()
            .is_some_and(|folders| !folders.contains(&row.folder))
        {
            self.has_other_folders = true;
            return Ok(());
        }
        let Some(part) = LazyObject::parse(&row.data) else {
            batch.push_problem(&row.id, "it is not a JSON object of at most 12 MiB");
            return Ok(());
        };
        let kind = part.text("type").unwrap_or_default();
        if !["text", "tool", "step-finish"].contains(&&*kind) {
            let record = json!({"opencode": row.session, "part": {"type": kind}});
            batch.push(&record.to_string());
            return Ok(());
        }
        let message = message_data(connection, &row.message)?;
        let Some(message) = LazyObject::parse(&message) else {
            batch.push_problem(
                &row.id,
                "its message is not a JSON object of at most 12 MiB",
            );
            return Ok(());
        };
        if scope.is_new_writer && answers_earlier_prompt(connection, &message, scope.since)? {
            return Ok(());
        }
        if !row.is_subagent {
            let first = self.session.get_or_insert_with(|| row.session.clone());
            self.has_several_sessions |= *first != row.session;
        }
        let mut earlier = EarlierParts::default();
        if kind == "text" {
            let is_typed =
                message.has_string("role", "user") && part.get("synthetic") != Some(true);
            if !is_typed || self.prompt_message == row.message {
                return Ok(());
            }
            self.prompt_message.clone_from(&row.message);
        } else if !step.has_started {
            earlier = EarlierParts::read(connection, row)?;
        }
        if kind == "tool" && !self.has_news(row, &part, &earlier, step, batch) {
            return Ok(());
        }
        let head = json!({
            "opencode": row.session,
            "is_subagent": row.is_subagent,
            "has_started": step.has_started,
            "created": row.created,
            "message": row.message,
            "message_time": message.value("time"),
            "provider": message.text("providerID"),
            "model": message.text("modelID"),
            "words": earlier.words,
            "calls": earlier.calls,
        });
        batch.push(&serde_json::to_string(&PartRecord {
            head,
            part: serde_json::from_str(&row.data)?,
        })?);
        Ok(())
    }

    /// Whether a call has a start or an end to report. It is looked at again until it has ended.
    fn has_news(
        &mut self,
        row: &PartRow,
        part: &LazyObject,
        earlier: &EarlierParts,
        step: PartStep,
        batch: &mut StoreBatch,
    ) -> bool {
        let state = part.object("state");
        let age = milliseconds(Time::now()).saturating_sub(row.created);
        let awaits_words = earlier.are_words_unfinished
            && !step.is_complete
            && (0..WORDS_WAIT_MILLISECONDS).contains(&age);
        self.is_waiting |= awaits_words;
        let is_held = awaits_words || state.has_string("status", "pending");
        if !is_held && !state.has_string("status", "running") {
            return true;
        }
        if self.unfinished.len() >= UNFINISHED_MAX {
            let oldest = self.unfinished.remove(0);
            batch.push_problem(
                &format!("the end of {}", oldest.id),
                "too many calls are open",
            );
        }
        self.unfinished.push(UnfinishedPart {
            id: row.id.clone(),
            created: row.created,
            has_started: step.has_started || !is_held,
        });
        !is_held && !step.has_started
    }
}

#[derive(Clone, Copy)]
struct PartStep {
    /// The start of the part's call has been reported.
    has_started: bool,
    is_complete: bool,
}

#[derive(serde::Serialize)]
struct PartRecord<'a> {
    #[serde(flatten)]
    head: serde_json::Value,
    part: &'a RawValue,
}

impl PartRow {
    fn read(row: &Row) -> rusqlite::Result<PartRow> {
        Ok(PartRow {
            number: row.get(0)?,
            id: text(row, 1, ID_MAX)?,
            created: row.get(2)?,
            message: text(row, 3, ID_MAX)?,
            session: text(row, 4, ID_MAX)?,
            is_subagent: !text(row, 5, ID_MAX)?.is_empty(),
            folder: text(row, 6, ID_MAX)?.into(),
            data: text(row, 7, ROW_MAX)?,
        })
    }
}

impl EarlierParts {
    fn read(connection: &Connection, row: &PartRow) -> Result<EarlierParts> {
        let mut query = connection.prepare_cached(
            "SELECT CASE WHEN octet_length(data) <= ?3 THEN data END FROM part
             WHERE message_id = ?1 AND id < ?2 ORDER BY id DESC",
        )?;
        let parts = query.query_map((&row.message, &row.id, ROW_MAX as i64), |row| {
            text(row, 0, ROW_MAX)
        })?;
        let mut earlier = EarlierParts::default();
        for data in parts.take(SIBLINGS_MAX) {
            let data = data?;
            let part = LazyObject::parse(&data).unwrap_or_default();
            if let Some(call) = part.text("callID").filter(|id| id.len() <= ID_MAX) {
                earlier.calls.insert(0, call);
            } else if part.has_string("type", "text") && earlier.words.is_none() {
                earlier.words = part.text("text");
                earlier.are_words_unfinished = part.object("time").raw("end").is_none();
            }
        }
        Ok(earlier)
    }
}

fn newest_row(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_row("SELECT coalesce(max(rowid), 0) FROM part", [], |row| {
        row.get(0)
    })
}

fn message_data(connection: &Connection, id: &str) -> Result<String> {
    let mut query = connection.prepare_cached(
        "SELECT CASE WHEN octet_length(data) <= ?2 THEN data END FROM message WHERE id = ?1",
    )?;
    let data = query.query_row((id, ROW_MAX as i64), |row| text(row, 0, ROW_MAX));
    Ok(data.optional()?.unwrap_or_default())
}

fn answers_earlier_prompt(
    connection: &Connection,
    reply: &LazyObject,
    since: Time,
) -> Result<bool> {
    let mut query =
        connection.prepare_cached("SELECT 1 FROM message WHERE id = ?1 AND time_created < ?2")?;
    Ok(query.exists((reply.text("parentID"), milliseconds(since)))?)
}

/// A column's text. It is empty if the column holds anything else, or more than `len_max` bytes.
fn text(row: &Row, column: usize, len_max: usize) -> rusqlite::Result<String> {
    Ok(match row.get_ref(column)? {
        ValueRef::Text(bytes) if bytes.len() <= len_max => String::from_utf8_lossy(bytes).into(),
        _ => String::new(),
    })
}

fn milliseconds(time: Time) -> i64 {
    time.0 / 1_000_000
}
