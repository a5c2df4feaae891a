//! The fuzzer's entry point for logs.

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
