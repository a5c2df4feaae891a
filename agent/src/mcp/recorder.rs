//! The state that the tap's two relay threads share.

use std::sync::{Mutex, PoisonError};

use sandtrail_common::ingest::IngestMessage;

use super::TapReporter;
use crate::clock;
use crate::source::mcp::session::McpSession;

/// One lock covers parsing and sending, so that reports leave in the order in which they arose.
pub struct TapRecorder(Mutex<(McpSession, TapReporter)>);

impl TapRecorder {
    pub fn new(session: McpSession, reporter: TapReporter) -> TapRecorder {
        TapRecorder(Mutex::new((session, reporter)))
    }

    /// Calls `parse` with the session and the current time, and sends the reports that it returns.
    pub fn record(&self, parse: impl FnOnce(&mut McpSession, u64) -> Vec<IngestMessage>) {
        let (session, reporter) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reporter.send(parse(session, clock::since_boot()));
    }

    /// Ends the open calls, and waits for the collector to read the last reports.
    pub fn finish(&self) {
        let (session, reporter) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reporter.send(session.close(clock::since_boot()));
        reporter.finish();
    }
}
