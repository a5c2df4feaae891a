//! The keys of the events that an import has seen. They are kept on disk, so that a duplicate is
//! detected at any distance without memory growing.

use anyhow::Result;
use rusqlite::Connection;

use crate::correlate::FactStore;

pub struct SeenKeys(Connection);

impl SeenKeys {
    pub fn new() -> Result<SeenKeys> {
        // With no name, SQLite makes a temporary file once its cache is full, and removes it.
        let connection = Connection::open("")?;
        connection.execute_batch(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -2048;
             CREATE TABLE facts (fact TEXT PRIMARY KEY) WITHOUT ROWID; BEGIN",
        )?;
        Ok(SeenKeys(connection))
    }
}

/// If the database fails, a key counts as new: a duplicate is better than a loss.
impl FactStore for SeenKeys {
    fn has(&self, key: &str) -> bool {
        self.0
            .prepare_cached("SELECT 1 FROM facts WHERE fact = ?")
            .and_then(|mut query| query.exists([key]))
            == Ok(true)
    }

    fn add(&mut self, key: &str) -> bool {
        self.0
            .prepare_cached("INSERT OR IGNORE INTO facts VALUES (?)")
            .and_then(|mut insert| insert.execute([key]))
            != Ok(0)
    }
}
