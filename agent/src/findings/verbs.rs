//! The verbs in findings' summaries. Each pair has one for a success and one for a failed attempt.

use crate::event::{Event, Kind};

/// Picks the first verb if the event succeeded, and the second if it failed.
pub fn for_outcome(event: &Event, [done, attempted]: [&'static str; 2]) -> &'static str {
    if event.error.is_none() && !event.is_denial() {
        done
    } else {
        attempted
    }
}

/// The verbs for an event that changes a file.
pub fn for_change(event: &Event) -> [&'static str; 2] {
    match event.kind {
        Kind::FileDelete => ["deleted", "tried to delete"],
        Kind::FileMkdir => ["made", "tried to make"],
        Kind::FileOpen => WROTE,
        _ => ["changed", "tried to change"],
    }
}

pub const READ: [&str; 2] = ["read", "tried to read"];
pub const WROTE: [&str; 2] = ["wrote", "tried to write"];
pub const RAN: [&str; 2] = ["ran", "tried to run"];
pub const CONNECTED: [&str; 2] = ["connected to", "tried to connect to"];

pub const LOOKED_UP: [&str; 2] = ["looked up"; 2];
