//! The fuzzer's way in.

use super::{Format, LogReader};
use crate::event::{Time, Trust};
use crate::source::Claim;

/// Reads it as an import would, and then as a followed log.
pub fn log(format: &str, bytes: &[u8]) -> Vec<Claim> {
    let read = |is_live: bool| {
        let (mut reader, mut text) = (
            LogReader::new(
                "log".into(),
                Format::named(format).ok(),
                Trust::Sandbox,
                is_live,
                Time(0),
            ),
            bytes,
        );
        while reader.read_line(&mut text, true).unwrap() {}
        reader.flush(true);
        reader.take()
    };
    [read(false), read(true)].concat()
}
