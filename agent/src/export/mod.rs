//! Sending a trail elsewhere. An exporter is a reader with a cursor, so a dead destination never costs an event.

mod backlog;
mod delivery;
mod otlp;

use std::time::Duration;

pub use backlog::Backlog;
pub use delivery::Delivery;
pub use otlp::Otlp;

/// How long an event waits, at the least, for its cause to be revised before it is exported.
pub const SETTLE: Duration = Duration::from_millis(500);

/// The start of every HTTP client that speaks for sandtrail.
pub fn http_client() -> reqwest::ClientBuilder {
    bare_http_client().user_agent(concat!("sandtrail/", env!("CARGO_PKG_VERSION")))
}

pub fn bare_http_client() -> reqwest::ClientBuilder {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build and cross-build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
}

/// What became of one request.
enum Outcome {
    Accepted,
    /// The receiver took the request, but not this many of its events.
    PartlyRejected(u64, String),
    /// Send the same again, after the wait that the receiver asked for, if any. Dropping events because a token is
    /// wrong would drain the whole trail, so that is held too.
    Hold(Option<Duration>, String),
    TooLarge,
    /// The receiver failed, perhaps over these very events.
    Failed(String),
    Rejected(String),
}
