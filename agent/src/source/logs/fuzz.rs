//! The fuzzer's entry point for logs.

use super::stores::{OpencodeDatabase, Store, StoreFolder, StoreScope};
use super::{LogFormat, LogReader};
use crate::event::{Time, Trust};
use crate::source::Claim;

/// Reads it as an import would, and then as a followed log.
pub fn log(format: &str, bytes: &[u8]) -> Vec<Claim> {
    let read = |is_live: bool| {
        let format = LogFormat::named(format).ok();
        let mut reader = LogReader::new("log".into(), format, Trust::Sandbox, is_live, Time(0));
        let mut text = bytes;
        while reader.read_line(&mut text, true).unwrap() {}
        reader.flush(true);
        reader.take_claims()
    };
    [read(false), read(true)].concat()
}

/// Reads the bytes as opencode's database.
pub fn database(bytes: &[u8]) -> Vec<Claim> {
    let path = std::env::temp_dir().join(format!("sandtrail-fuzz-{}.db", ulid::Ulid::generate()));
    std::fs::write(&path, bytes).unwrap();
    let mut store =
        OpencodeDatabase::new(StoreFolder::holding(&path), &path, StoreScope::default());
    let batch = store.read(true).unwrap_or_default();
    std::fs::remove_file(&path).unwrap();
    log("opencode", &batch.lines)
}
