//! opencode's database.

use std::fs;
use std::os::unix::fs::symlink;

use rusqlite::Connection;
use tempfile::TempDir;

use super::*;

/// Plays opencode. Its rows stay in the WAL for as long as it is open.
struct DatabaseWriter {
    connection: Connection,
    path: PathBuf,
    folder: TempDir,
}

impl DatabaseWriter {
    fn new() -> DatabaseWriter {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("opencode.db");
        let connection = Connection::open(&path).unwrap();
        connection
            .execute_batch(
                "PRAGMA page_size = 512; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
                 CREATE TABLE session (id TEXT PRIMARY KEY, parent_id TEXT, directory TEXT);
                 CREATE TABLE message (id TEXT PRIMARY KEY, session_id TEXT, time_created INT, data TEXT);
                 CREATE TABLE part (id TEXT PRIMARY KEY, message_id TEXT, session_id TEXT,
                                    time_created INT, data TEXT);
                 INSERT INTO session VALUES ('main', NULL, '/app'), ('sub', 'main', '/app'),
                                            ('second', NULL, '/app'), ('far', NULL, '/other')",
            )
            .unwrap();
        DatabaseWriter {
            connection,
            path,
            folder,
        }
    }

    /// Adds the part with this time as its id, or updates it. A message's name is its session's
    /// name, a dash and its role.
    fn put(&self, message: &str, time: i64, part: Value) {
        let (session, role) = message.split_once('-').unwrap();
        let prompt = (role == "assistant").then(|| format!("{session}-user"));
        let data = json!({"role": role, "parentID": prompt});
        let add_message = "INSERT OR IGNORE INTO message VALUES (?, ?, ?, ?)";
        self.connection
            .execute(add_message, (message, session, time, data.to_string()))
            .unwrap();
        let add_part = "INSERT INTO part VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET data = excluded.data";
        let row = (
            format!("{time:016}"),
            message,
            session,
            time,
            part.to_string(),
        );
        self.connection.execute(add_part, row).unwrap();
    }

    fn reader(&self, scope: StoreScope) -> StoreReader {
        StoreReader::new("opencode", &self.path, scope)
    }

    fn error(&self) -> String {
        self.reader(StoreScope::default())
            .claims(true)
            .unwrap_err()
            .to_string()
    }
}

fn text(words: &str) -> Value {
    json!({"type": "text", "text": words, "time": {"end": 1}})
}

fn call(id: &str, status: &str) -> Value {
    let state = json!({"status": status, "input": {"command": "ls"}, "time": {"end": 99}});
    json!({"type": "tool", "tool": "bash", "callID": id, "state": state})
}

#[test]
fn a_call_is_reported_once_as_its_row_changes() {
    let writer = DatabaseWriter::new();
    let mut reader = writer.reader(StoreScope::default());
    writer.put(
        "main-user",
        9,
        json!({"type": "text", "text": "a file", "synthetic": true}),
    );
    writer.put("main-user", 10, text("List"));
    writer.put("main-assistant", 11, text("Looking."));
    writer.put("main-assistant", 12, call("a", "pending"));
    assert_eq!(reader.read(false), ["10 turn.start List"]);
    writer.put("main-assistant", 12, call("a", "running"));
    assert_eq!(reader.read(false), ["12 tool.start a ls Looking."]);
    assert!(reader.read(false).is_empty());
    assert_eq!(reader.store.position(), 12);

    writer
        .connection
        .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
        .unwrap();
    writer.put("main-assistant", 12, call("a", "completed"));
    let tokens = json!({"input": 1, "output": 2, "reasoning": 4, "cache": {"read": 10}});
    writer.put(
        "main-assistant",
        100,
        json!({"type": "step-finish", "tokens": tokens}),
    );
    assert_eq!(
        reader.read(false),
        ["99 tool.end a ok", r#"100 inference.end 11 6 ["a"]"#]
    );
    assert_eq!(reader.store.position(), 101);
}

#[test]
fn a_call_waits_for_the_words_before_it() {
    let writer = DatabaseWriter::new();
    let mut reader = writer.reader(StoreScope::default());
    let now = Time::now().0 / 1_000_000;
    writer.put(
        "main-assistant",
        now - 1,
        json!({"type": "text", "text": ""}),
    );
    writer.put("main-assistant", now, call("a", "running"));
    let early = reader.read(false);
    if Time::now().0 / 1_000_000 - now < 1000 {
        assert!(early.is_empty());
        writer.put("main-assistant", now - 1, text("Looking."));
        assert_eq!(
            reader.read(false),
            [format!("{now} tool.start a ls Looking.")]
        );
    }
}

#[test]
fn statuses_and_subagents_are_read() {
    let writer = DatabaseWriter::new();
    let changes = [
        ("completed", "metadata", json!({"exit": 3}), "error"),
        ("error", "error", json!("No such file"), "error"),
        (
            "error",
            "error",
            json!("The user rejected permission to use it"),
            "denied",
        ),
        (
            "error",
            "metadata",
            json!({"interrupted": true}),
            "cancelled",
        ),
    ];
    let mut reader = writer.reader(StoreScope::default());
    for ((status, key, value, expected), time) in changes.into_iter().zip(1..) {
        let mut part = call("a", status);
        part["state"][key] = value;
        writer.put("main-assistant", time, part);
        assert_eq!(reader.read(false)[1], format!("99 tool.end a {expected}"));
    }
    let mut task = call("task", "running");
    task["tool"] = "task".into();
    task["state"]["metadata"] = json!({"sessionId": "sub"});
    writer.put("main-assistant", 10, task);
    writer.put("sub-user", 11, text("Not typed"));
    writer.put("sub-assistant", 12, call("inner", "running"));
    let [task, inner] = &reader.claims(false).unwrap()[..] else {
        panic!()
    };
    assert!(task.starts_subagent.is_some() && task.starts_subagent == inner.made_by_subagent[0]);
}

#[test]
fn only_this_runs_sessions_are_read() {
    let writer = DatabaseWriter::new();
    writer.put("second-user", 5, text("Before"));
    writer.put("far-user", 10, text("Elsewhere"));
    writer.put("second-assistant", 11, call("outside", "completed"));
    let scope = StoreScope {
        since: Time(10_000_000),
        folders: Some(vec!["/app".into()]),
        is_new_writer: true,
        ..StoreScope::default()
    };
    let mut reader = writer.reader(scope.clone());
    assert!(reader.read(true).is_empty());
    assert!(
        reader
            .store
            .take_warning(true)
            .unwrap()
            .contains("other folders")
    );

    let mut reader = writer.reader(scope);
    writer.put("main-user", 12, text("Mine"));
    assert_eq!(reader.read(false), ["12 turn.start Mine"]);
    assert_eq!(reader.store.take_warning(true), None);
    writer.put("second-user", 13, text("Whose?"));
    reader.read(false);
    assert!(
        reader
            .store
            .take_warning(false)
            .unwrap()
            .contains("more than one")
    );
}

#[test]
fn rows_that_take_the_numbers_of_deleted_ones_are_read() {
    let writer = DatabaseWriter::new();
    let mut reader = writer.reader(StoreScope::default());
    for time in 1..=1500 {
        writer.put("main-assistant", time, json!({"type": "patch"}));
    }
    writer.put("main-user", 1501, text("Undone"));
    assert_eq!(reader.read(false), ["1501 turn.start Undone"]);
    writer
        .connection
        .execute_batch("DELETE FROM part WHERE rowid > 2")
        .unwrap();
    writer.put("second-user", 1502, text("Again"));
    assert_eq!(reader.read(false), ["1502 turn.start Again"]);
}

#[test]
fn the_database_is_neither_changed_nor_locked() {
    let writer = DatabaseWriter::new();
    writer.put("main-user", 1, text("Committed"));
    writer.connection.execute_batch("BEGIN EXCLUSIVE").unwrap();
    writer.put("second-user", 2, text("Not yet"));
    assert_eq!(
        writer.reader(StoreScope::default()).read(true),
        ["1 turn.start Committed"]
    );

    // These are the files that a killed writer leaves.
    let left = tempfile::tempdir().unwrap();
    let names = ["opencode.db", "opencode.db-wal"];
    for name in names {
        fs::copy(writer.folder.path().join(name), left.path().join(name)).unwrap();
    }
    let contents = || names.map(|name| fs::read(left.path().join(name)).unwrap());
    let before = contents();
    let mut reader = StoreReader::new(
        "opencode",
        &left.path().join(names[0]),
        StoreScope::default(),
    );
    assert_eq!(reader.read(true), ["1 turn.start Committed"]);
    assert!(before == contents() && left.path().read_dir().unwrap().count() == 2);
}

#[test]
fn a_link_in_place_of_the_wal_is_refused() {
    let writer = DatabaseWriter::new();
    let (wal, moved) = (
        writer.path.with_extension("db-wal"),
        writer.path.with_extension("moved"),
    );
    fs::rename(&wal, &moved).unwrap();
    symlink(moved, wal).unwrap();
    assert!(writer.error().contains("-wal file"));
}

#[test]
fn a_schema_that_is_not_understood_is_an_error() {
    let endless = "DROP TABLE part; CREATE VIEW part AS
        WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id FROM n) SELECT id FROM n";
    // Written into the schema, since this build of SQLite may lack the module.
    let virtual_table = "DROP TABLE part; PRAGMA writable_schema = ON;
        INSERT INTO sqlite_schema VALUES ('table', 'part', 'part', 0, 'CREATE VIRTUAL TABLE part USING fts5(id, data)')";
    let newer = "CREATE TABLE session_message (session_id, type, time_created);
        INSERT INTO session_message VALUES ('main', 'assistant', 1)";
    for change in [
        "DROP TABLE part",
        "ALTER TABLE part DROP COLUMN data",
        "ALTER TABLE part ADD COLUMN costly AS (zeroblob(1000000))",
        virtual_table,
        endless,
        newer,
    ] {
        let writer = DatabaseWriter::new();
        writer.connection.execute_batch(change).unwrap();
        assert!(
            writer.error().contains("cannot be read as opencode's"),
            "{change}"
        );
    }
}

#[test]
fn a_bad_row_leaves_a_gap() {
    let writer = DatabaseWriter::new();
    writer.put("main-user", 1, "no object".into());
    writer.put(
        "main-user",
        2,
        json!({"type": "tool", "state": {"status": "new"}}),
    );
    writer.put("main-user", 3, text(&"x".repeat(13 << 20)));
    writer.put("main-user", 4, text("Fine"));
    let expected = [
        "0 gap bad_line",
        "2 gap bad_line",
        "2 gap bad_line",
        "4 turn.start Fine",
    ];
    assert_eq!(writer.reader(StoreScope::default()).read(true), expected);
}
