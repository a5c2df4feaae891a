//! Sends trails to other systems. An exporter is a reader with a cursor, so a destination that is
//! down never loses an event.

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

pub use backlog::ExportBacklog;
pub use cursors::ExportCursors;
pub use delivery::{Delivery, FinishTimeout};
pub use destination::ExportDestination;
pub use otlp::OtlpSignal;
pub use target::ExportTarget;

use self::record::ExportRecord;
use self::status::SinkStatus;

/// How long an event waits, at the least, for its cause to be revised before it is exported.
pub const SETTLE_DELAY: Duration = Duration::from_millis(500);

/// The sinks of one target. OTLP has one for each signal, and the other kinds have just one.
type Sinks = Vec<Box<dyn Sink>>;

type Flusher = Box<dyn FnOnce() + Send>;

/// One kind of destination.
trait Sink: Send + Sync {
    /// Sends as many of the entries as fit in one request, and says how many that was.
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome);

    /// Which of OTLP's signals it sends, if any.
    fn signal(&self) -> Option<OtlpSignal> {
        None
    }

    /// Gives a sink that reports metrics the status of the other destinations.
    fn observe(&mut self, _destinations: &[SinkStatus]) {}

    /// For a sink that sends periodically: a function that makes it send at once.
    fn flusher(&self) -> Option<Flusher> {
        None
    }
}

/// Takes items while their total size is within `max`. The first item is always taken.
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

/// The result of one request.
enum SendOutcome {
    Accepted,
    /// The receiver took the request, but not this many of its events.
    PartlyRejected(u64, String),
    /// Send the same events again, after the delay that the receiver asked for, if any. A wrong
    /// token counts as this too: treating it as a rejection would discard the whole trail.
    Retry(Option<Duration>, String),
    /// The receiver asks us to hold back. Smaller batches may pass, but nothing is given up.
    Throttled(String),
    TooLarge,
    /// The receiver failed, perhaps because of these events.
    Failed(String),
    Rejected(String),
}
