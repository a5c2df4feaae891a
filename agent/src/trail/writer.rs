//! Writing a trail.

use std::borrow::Cow;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, params};

use super::checksum;
use super::encoder::{RowEncoder, json};
use super::errors::{explain_open_error, is_busy, is_corrupt};
use super::format::{self, TrailHeader};
use super::lock::{self, TrailLock};
use super::redact::{self, FileBodies, Redactor, omit_file_bodies};
use super::retention;
use super::rows::EventTables;
use crate::data_dir::{DataDir, trail_owner};
use crate::event::{Event, GapReason, Source, Time};
use crate::sandbox::User;
use crate::source::logs::Checkpoint;

/// How often sealing is retried while a reader has the trail locked.
const SEAL_TRIES: usize = 10;
/// How long sealing waits for readers to close the trail.
const SEAL_TIMEOUT: Duration = Duration::from_millis(300);

pub struct TrailWriter {
    path: PathBuf,
    connection: Option<Connection>,
    lock: Option<TrailLock>,
    header: TrailHeader,
    /// Nanoseconds to add to each event's time, to follow steps of the wall clock.
    pub clock_offset: i64,
    pub file_bodies: FileBodies,
    next_seq: u64,
    redactor: Redactor,
    encoder: RowEncoder,
}

impl TrailWriter {
    /// With no `shared` lock, the trail takes one of its own.
    pub fn create(
        folder: &Path,
        header: &TrailHeader,
        shared: Option<&TrailLock>,
    ) -> Result<TrailWriter> {
        let path = folder.join(format!("{}.db", header.sandbox.id));
        let created = TrailWriter::create_at(&path, header, shared)
            .map_err(explain_open_error)
            .inspect_err(|_| retention::delete(&path));
        created.with_context(|| format!("cannot create a trail in {}", folder.display()))
    }

    fn create_at(
        path: &Path,
        header: &TrailHeader,
        shared: Option<&TrailLock>,
    ) -> Result<TrailWriter> {
        let lock = take_lock(path, shared)?;
        // Readers never see a trail without its tables. The folder decides who may read.
        let unfinished = path.with_extension("new");
        File::create_new(&unfinished)?.set_permissions(fs::Permissions::from_mode(0o644))?;
        let mut connection = Connection::open(&unfinished)?;
        connection.execute_batch(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = INCREMENTAL",
        )?;
        connection.pragma_update(None, "application_id", format::APPLICATION_ID)?;
        format::MIGRATIONS.to_latest(&mut connection)?;
        let header = TrailHeader {
            sandbox: redact::sandbox(&header.sandbox)?,
            ..header.clone()
        };
        connection.execute(
            "INSERT INTO about VALUES (?)",
            [serde_json::to_string(&header)?],
        )?;
        connection.execute_batch("PRAGMA journal_mode = WAL")?;
        drop(connection);
        fs::rename(unfinished, path)?;
        TrailWriter::open(path, lock, header.clone())
    }

    /// Continues a trail that another process began.
    pub fn resume(
        path: &Path,
        header: &TrailHeader,
        shared: Option<&TrailLock>,
    ) -> Result<TrailWriter> {
        let resume = || {
            let lock = take_lock(path, shared)?;
            checksum::remove(path)?;
            let connection = connect(path)?;
            // Sealing switched the write-ahead log off.
            connection.busy_timeout(SEAL_TIMEOUT)?;
            connection.execute_batch("PRAGMA journal_mode = WAL")?;
            TrailWriter::open(path, lock, header.clone())
        };
        resume().with_context(|| format!("cannot resume {}", path.display()))
    }

    fn open(path: &Path, lock: Option<TrailLock>, header: TrailHeader) -> Result<TrailWriter> {
        let connection = connect(path)?;
        let tables = EventTables::of_version(format::version_of(&connection)?);
        let next_seq = tables.last_seq(&connection)? + 1;
        Ok(TrailWriter {
            path: path.to_owned(),
            connection: Some(connection),
            lock,
            header,
            clock_offset: 0,
            file_bodies: FileBodies::default(),
            next_seq,
            redactor: Redactor::new(),
            encoder: RowEncoder::new(tables),
        })
    }

    /// Returns "deleted" or "damaged" if the trail can no longer be written.
    pub fn check_damage(&self) -> Option<&'static str> {
        if self.path.try_exists().is_ok_and(|exists| !exists) {
            return Some("deleted");
        }
        // Damage shows only on a new connection: the open one has the first pages cached.
        if self.is_open() && connect(&self.path).is_err_and(|error| is_corrupt(&error)) {
            return Some("damaged");
        }
        None
    }

    /// Starts an empty trail from the next `seq`. The remains of the old one are kept beside it.
    pub fn replace(&mut self) -> Result<()> {
        self.close_connection();
        let is_folder_gone = self.path.parent().is_some_and(|folder| !folder.exists());
        if is_folder_gone
            && let Some((folder, user)) =
                DataDir::containing(&self.path).zip(trail_owner(&self.path))
        {
            folder.prepare_trails(&User::with_uid(user), None)?;
        }
        let _ = fs::rename(&self.path, self.path.with_extension("damaged"));
        for extension in ["db-wal", "db-shm", "new"] {
            let _ = fs::remove_file(self.path.with_extension(extension));
        }
        let fresh = TrailWriter::create_at(&self.path, &self.header, None)?;
        self.connection = fresh.connection;
        self.lock = fresh.lock;
        self.encoder = fresh.encoder;
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.connection.is_some()
    }

    /// Closes the connection, to free its descriptors and memory. The next write reopens it.
    pub fn close_connection(&mut self) {
        self.connection = None;
    }

    /// Syncs to disk less often. For imports, where latency does not matter.
    pub fn enable_bulk_mode(&mut self) -> Result<()> {
        let settings = "PRAGMA wal_autocheckpoint = 16384; PRAGMA journal_size_limit = -1";
        self.with_connection(|_, connection| Ok(connection.execute_batch(settings)?))
    }

    /// Clears the caches of row ids, to free their memory.
    pub fn clear_caches(&mut self) {
        self.encoder = RowEncoder::new(self.encoder.tables);
    }

    fn take_connection(&mut self) -> Result<Connection> {
        match self.connection.take() {
            Some(connection) => Ok(connection),
            None => connect(&self.path),
        }
    }

    fn with_connection<T>(
        &mut self,
        work: impl FnOnce(&mut TrailWriter, &Connection) -> Result<T>,
    ) -> Result<T> {
        let connection = self.take_connection()?;
        let outcome = work(self, &connection);
        if outcome.is_err() {
            let _ = connection.execute_batch("ROLLBACK");
            self.clear_caches();
        }
        self.connection = Some(connection);
        outcome
    }

    /// The bytes that the trail's rows take.
    pub fn size(&mut self) -> Result<u64> {
        self.with_connection(|_, connection| retention::size(connection))
    }

    /// Marks a place where the front can later be cut off.
    pub fn end_segment(&mut self, now: Time) -> Result<()> {
        self.clear_caches();
        self.with_connection(|writer, connection| {
            retention::end_segment(connection, writer.next_seq - 1, now)
        })
    }

    /// Removes the oldest segment if it ended before `before`, and stores a gap that says so.
    /// Returns whether it did.
    pub fn trim(&mut self, before: Time, now: Time) -> Result<bool> {
        self.with_connection(|writer, connection| {
            connection.execute_batch("BEGIN")?;
            let Some(count) = retention::remove_oldest_segment(connection, before)? else {
                connection.execute_batch("ROLLBACK")?;
                return Ok(false);
            };
            writer.store(
                connection,
                &[Event::gap(
                    now,
                    Source::Sandtrail,
                    GapReason::Retention,
                    Some(count),
                )],
            )?;
            Ok(true)
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn started(&self) -> Time {
        Time(self.header.started)
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// Learns the secrets in an event. Call it before storing any event that may repeat them.
    pub fn learn_secrets(&mut self, event: &Event) {
        if self.redactor.learn(event) {
            self.encoder.clear_path_cache();
        }
    }

    /// Stores all of the events or, on an error, none.
    pub fn append(&mut self, events: &[Event]) -> Result<()> {
        self.append_with_checkpoints(events, &[])
    }

    /// Like `append`, and stores the checkpoints of followed logs in the same transaction.
    pub fn append_with_checkpoints(
        &mut self,
        events: &[Event],
        checkpoints: &[Checkpoint],
    ) -> Result<()> {
        let stored = self.with_connection(|writer, connection| {
            connection.prepare_cached("BEGIN")?.execute([])?;
            for checkpoint in checkpoints {
                let mut replace =
                    connection.prepare_cached("REPLACE INTO checkpoints VALUES (?, ?)")?;
                replace.execute([&checkpoint.key, &json(checkpoint)?])?;
            }
            writer.store(connection, events)
        });
        stored
            .map_err(explain_open_error)
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Replaces the detail of a stored event. Only for a trail that is not being watched.
    pub fn update_detail(&mut self, seq: u64, event: &Event) -> Result<()> {
        let detail = self.redactor.scope(event).to_text("", event.detail())?;
        self.with_connection(|_, connection| {
            let changed = connection.execute(
                "UPDATE events SET detail = ? WHERE seq = ?",
                params![detail, seq as i64],
            )?;
            ensure!(changed == 1, "event {seq} has no detail to replace");
            Ok(())
        })
    }

    /// Adds events to the open transaction, and commits it.
    fn store(&mut self, connection: &Connection, events: &[Event]) -> Result<()> {
        let origin = self.header.started.saturating_sub(self.clock_offset);
        let mut events = Cow::Borrowed(events);
        if self.file_bodies == FileBodies::Omit {
            events.to_mut().iter_mut().for_each(omit_file_bodies);
        }
        self.encoder
            .insert(connection, &events, self.next_seq, origin, &self.redactor)?;
        connection.prepare_cached("COMMIT")?.execute([])?;
        self.next_seq += events.len() as u64;
        Ok(())
    }

    /// Frees the disk space that was set aside for the trail's last events.
    pub fn release_reserve(&self) {
        if let Some(lock) = &self.lock {
            lock.release_reserve();
        }
    }

    /// Deletes the trail, in place of sealing it.
    pub fn discard(self) {
        retention::delete(&self.path);
    }

    /// Merges the write-ahead log into the trail. The trail is then a single file that can be
    /// copied, and read without write access.
    pub fn seal(mut self) -> Result<()> {
        let mut outcome = self.merge_wal();
        // A reader that opens a closed trail locks it for a moment, to recover the log.
        for _ in 0..SEAL_TRIES {
            if outcome.as_ref().is_err_and(is_busy) {
                std::thread::sleep(Duration::from_millis(20));
                outcome = self.merge_wal();
            }
        }
        outcome?;
        if !self
            .path
            .with_extension("db-wal")
            .metadata()
            .is_ok_and(|log| log.len() > 0)
        {
            checksum::append(&self.path, &self.header.sandbox.name)?;
        }
        lock::remove(&self.path);
        Ok(())
    }

    fn merge_wal(&mut self) -> Result<()> {
        let connection = self.take_connection()?;
        let deadline = Instant::now() + SEAL_TIMEOUT;
        while connection
            .execute_batch("PRAGMA journal_mode = DELETE")
            .is_err()
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        if connection.query_row("PRAGMA journal_mode", [], |row| row.get::<_, String>(0))? == "wal"
        {
            // A reader still has it open. Merge the log, and leave its empty file for readers.
            connection.busy_timeout(SEAL_TIMEOUT)?;
            connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        }
        Ok(())
    }
}

fn take_lock(path: &Path, shared: Option<&TrailLock>) -> std::io::Result<Option<TrailLock>> {
    // A link cannot cross into another file system.
    if shared.is_some_and(|shared| shared.link_to(path).is_ok()) {
        return Ok(None);
    }
    let lock = TrailLock::acquire(lock::path_for(path))?;
    lock.reserve_space();
    Ok(Some(lock))
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    // A reader without write access needs the log's files to exist. This setting keeps them, and
    // the query below creates them.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // Never wait: a reader can hold a lock for ever, and the collector serves other sandboxes.
    connection.busy_timeout(Duration::ZERO)?;
    connection.execute_batch(
        "PRAGMA synchronous = NORMAL; PRAGMA cache_size = 48; PRAGMA journal_size_limit = 4194304",
    )?;
    connection.query_row("SELECT count(*) FROM about", [], |_| Ok(()))?;
    Ok(connection)
}
