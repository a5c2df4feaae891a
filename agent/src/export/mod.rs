//! Sending a trail elsewhere. An exporter is a reader with a cursor, so a dead destination never costs an event.

mod backlog;
mod cursors;
mod delivery;
mod destination;
mod file;
mod hec;
mod http;
mod ocsf;
mod otlp;
mod record;
mod severity;
mod status;
mod syslog;
mod target;
mod trace;
mod webhook;

use std::time::Duration;

pub use backlog::Backlog;
pub use cursors::Cursors;
pub use delivery::{Delivery, Patience};
pub use destination::Destination;
pub use otlp::Signal;
pub use target::Target;

use self::record::ExportRecord;
use self::status::SinkStatus;

/// How long an event waits, at the least, for its cause to be revised before it is exported.
pub const SETTLE: Duration = Duration::from_millis(500);

/// What a target opens: one, but for OTLP, which has one for each signal.
type Sinks = Vec<Box<dyn Sink>>;

type Flusher = Box<dyn FnOnce() + Send>;

/// One kind of destination.
trait Sink: Send + Sync {
    /// Sends as many of the entries as fit in one request, and says how many that was.
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome);

    /// Which of OTLP's signals it sends, if any.
    fn signal(&self) -> Option<Signal> {
        None
    }

    /// Tells it of all the destinations, for one that reports on them.
    fn observe(&mut self, _destinations: &[SinkStatus]) {}

    /// For one that sends from time to time: what makes it send now.
    fn flusher(&self) -> Option<Flusher> {
        None
    }
}

/// The first items, up to `max` in size, and always one.
fn fill_batch<T>(
    items: impl Iterator<Item = T>,
    size_of: impl Fn(&T) -> usize,
    max: usize,
) -> Vec<T> {
    let mut batch = Vec::new();
    let mut size = 0;
    for item in items {
        size += size_of(&item);
        if size > max && !batch.is_empty() {
            break;
        }
        batch.push(item);
    }
    batch
}

/// What became of one request.
enum SendOutcome {
    Accepted,
    /// The receiver took the request, but not this many of its events.
    PartlyRejected(u64, String),
    /// Send the same again, after the wait that the receiver asked for, if any. Dropping events because a token is
    /// wrong would drain the whole trail, so that is held too.
    Retry(Option<Duration>, String),
    TooLarge,
    /// The receiver failed, perhaps over these very events.
    Failed(String),
    Rejected(String),
}
