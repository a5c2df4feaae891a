//! Writing a trail. Every event passes the redactor on its way in.

use std::fs::{self, File};
use std::hash::Hash;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rusqlite::{Connection, params};
use serde::Serialize;

use super::format::{self, About, Shape};
use super::redact::Redactor;
use crate::event::{Cause, Event, Process};
use crate::recent::Recent;

const COLUMNS: usize = 8;
/// Rows to a statement: more than twice as fast as one.
const ROWS_AT_ONCE: usize = 32;
/// How long closing waits for watchers to let go.
const SEAL_PATIENCE: Duration = Duration::from_millis(300);

pub struct Writer {
    path: PathBuf,
    connection: Connection,
    /// Held while the trail is being written, so that readers can tell a quiet trail from an abandoned one.
    _lock: File,
    started: i64,
    next_seq: u64,
    redactor: Redactor,
    known: Known,
}

/// The rows that recent values already have. One that has been forgotten just gets another.
struct Known {
    shapes: Recent<Shape, i64>,
    causes: Recent<Arc<Cause>, i64>,
    paths: Recent<Arc<str>, i64>,
    /// By address, which the value held beside it keeps from being reused.
    processes: Recent<usize, (Arc<Process>, i64)>,
}

impl Known {
    fn new() -> Known {
        Known {
            shapes: Recent::new(1024),
            causes: Recent::new(1024),
            paths: Recent::new(16 * 1024),
            processes: Recent::new(1024),
        }
    }
}

struct Row {
    seq: i64,
    time: i64,
    references: [Option<i64>; 5],
    detail: Option<String>,
}

impl Writer {
    pub fn create(folder: &Path, about: &About) -> Result<Writer> {
        let path = folder.join(format!("{}.db", about.sandbox.id));
        Writer::create_at(&path, about).with_context(|| format!("cannot create a trail in {}", folder.display()))
    }

    fn create_at(path: &Path, about: &About) -> Result<Writer> {
        // The folder decides who may read.
        let create = |path: &Path| {
            let file = File::create_new(path)?;
            file.set_permissions(fs::Permissions::from_mode(0o644)).map(|()| file)
        };
        let lock = create(&lock_path(path))?;
        lock.lock()?;

        // Readers never see a trail without its tables.
        let unfinished = path.with_extension("new");
        create(&unfinished)?;
        let mut connection = Connection::open(&unfinished)?;
        connection.execute_batch("PRAGMA synchronous = OFF")?;
        connection.pragma_update(None, "application_id", format::APPLICATION_ID)?;
        format::MIGRATIONS.to_latest(&mut connection)?;
        connection.execute("INSERT INTO about VALUES (?)", [serde_json::to_string(about)?])?;
        drop(connection);
        fs::rename(unfinished, path)?;

        let connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
        // This makes the log's files, which a reader who cannot write here needs to find.
        connection.query_row("SELECT count(*) FROM about", [], |_| Ok(()))?;

        let (path, started, redactor) = (path.to_owned(), about.started, Redactor::new());
        Ok(Writer { path, connection, _lock: lock, started, next_seq: 1, redactor, known: Known::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// Takes note of the secrets in an event, ahead of any that repeats them.
    pub fn foresee(&mut self, event: &Event) {
        if self.redactor.learn(event) {
            self.known.paths.clear();
        }
    }

    /// Stores all of the events or, on an error, none.
    pub fn append(&mut self, events: &[Event]) -> Result<()> {
        let stored = self.transact(events);
        match stored {
            Ok(()) => self.next_seq += events.len() as u64,
            Err(_) => {
                let _ = self.connection.execute_batch("ROLLBACK");
                self.known = Known::new();
            }
        }
        stored.with_context(|| format!("cannot write to {}", self.path.display()))
    }

    fn transact(&mut self, events: &[Event]) -> Result<()> {
        self.connection.prepare_cached("BEGIN")?.execute([])?;
        let mut rows = Vec::with_capacity(ROWS_AT_ONCE);
        for (event, seq) in events.iter().zip(self.next_seq as i64..) {
            rows.push(self.row(event, seq)?);
            if rows.len() == ROWS_AT_ONCE {
                self.insert(&rows)?;
                rows.clear();
            }
        }
        rows.chunks(1).try_for_each(|row| self.insert(row))?;
        self.connection.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }

    fn row(&mut self, event: &Event, seq: i64) -> Result<Row> {
        let Writer { connection, redactor, known, .. } = self;
        let scope = redactor.scope(event);
        if format::is_landmark(event.kind) {
            connection.prepare_cached("INSERT INTO landmarks VALUES (?)")?.execute([seq])?;
        }

        let file = event.file.clone().map(|file| crate::event::File { path: Arc::default(), to: None, ..file });
        let shape =
            Shape { kind: event.kind, source: event.source, routine: event.routine, error: event.error.clone(), file };
        let shape = intern(connection, &mut known.shapes, "INSERT INTO shapes VALUES (NULL, ?)", &shape, json)?;

        let insert_cause = "INSERT INTO causes VALUES (NULL, ?)";
        let cause = event.cause.as_ref().map(|cause| intern(connection, &mut known.causes, insert_cause, cause, json));

        let mut path = |path: &Arc<str>| {
            let insert = "INSERT INTO paths VALUES (NULL, ?)";
            let path = scope.name_for_this_call(path);
            intern(connection, &mut known.paths, insert, &path, |path| Ok(scope.name(path).into_owned()))
        };
        let file = event.file.as_ref();
        let (from, to) = (file.map(|file| path(&file.path)), file.and_then(|file| file.to.as_ref()).map(path));

        let process = event.process.as_ref().map(|process| -> Result<i64> {
            let address = Arc::as_ptr(process) as usize;
            if let Some((_, id)) = known.processes.get(&address) {
                return Ok(*id);
            }
            let mut insert = connection.prepare_cached("INSERT INTO processes VALUES (NULL, ?)")?;
            let id = insert.insert([json(&scope.process(process))?])?;
            // An exec's is used once, and can be large.
            if process.argv.is_none() {
                known.processes.insert(address, (process.clone(), id));
            }
            Ok(id)
        });

        Ok(Row {
            seq,
            time: event.time.0.saturating_sub(self.started),
            references: [Some(shape), process.transpose()?, cause.transpose()?, from.transpose()?, to.transpose()?],
            detail: event.detail.as_ref().map(|detail| json(&scope.detail(detail))).transpose()?,
        })
    }

    fn insert(&self, rows: &[Row]) -> Result<()> {
        let values = vec!["(?,?,?,?,?,?,?,?)"; rows.len()].join(",");
        let mut statement = self.connection.prepare_cached(&format!("INSERT INTO events VALUES {values}"))?;
        for (row, first) in rows.iter().zip((1..).step_by(COLUMNS)) {
            let [shape, process, cause, path, to] = row.references;
            for (value, index) in
                params![row.seq, row.time, shape, process, cause, path, to, row.detail].iter().zip(first..)
            {
                statement.raw_bind_parameter::<usize, _>(index, value)?;
            }
        }
        statement.raw_execute()?;
        Ok(())
    }

    /// Folds the log into the trail, which then is one file that can be copied, and read without write access.
    pub fn seal(self) -> Result<()> {
        self.connection.busy_timeout(Duration::ZERO)?;
        let deadline = Instant::now() + SEAL_PATIENCE;
        while self.connection.execute_batch("PRAGMA journal_mode = DELETE").is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        if self.connection.query_row("PRAGMA journal_mode", [], |row| row.get::<_, String>(0))? == "wal" {
            // A watcher still has it open. The trail is made whole, and keeps its empty log for readers to find.
            self.connection.busy_timeout(SEAL_PATIENCE)?;
            self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
            self.connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        }
        Ok(fs::remove_file(lock_path(&self.path))?)
    }
}

pub fn lock_path(trail: &Path) -> PathBuf {
    trail.with_extension("lock")
}

fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

fn intern<T: Clone + Eq + Hash>(
    connection: &Connection,
    known: &mut Recent<T, i64>,
    insert: &str,
    value: &T,
    text: impl FnOnce(&T) -> Result<String>,
) -> Result<i64> {
    if let Some(id) = known.get(value) {
        return Ok(*id);
    }
    let id = connection.prepare_cached(insert)?.insert([text(value)?])?;
    known.insert(value.clone(), id);
    Ok(id)
}
