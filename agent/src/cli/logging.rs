//! sandtrail's own messages: single lines on stderr, with control characters escaped.

use std::io::Write;
use std::sync::LazyLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::view::text::escape;

struct Logger<F>(F);

impl<F: Fn(Level, String) + Send + Sync> Log for Logger<F> {
    /// Libraries' messages would mean nothing to a user, so only their warnings are shown, and only
    /// with `--verbose`. The target `probes` is the eBPF crate.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_ours =
            metadata.target().starts_with("sandtrail") || metadata.target().starts_with("probes");
        is_ours || (metadata.level() <= Level::Warn && log::max_level() >= Level::Debug)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let origin = if record.target().starts_with("probes") {
                "probe: "
            } else {
                ""
            };
            self.0(record.level(), format!("{origin}{}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn to_sink(sink: impl Fn(Level, String) + Send + Sync + 'static, verbose: bool) {
    log::set_max_level(if verbose {
        LevelFilter::Debug
    } else {
        LevelFilter::Info
    });
    let _ = log::set_boxed_logger(Box::new(Logger(sink)));
}

pub fn to_stderr(verbose: bool) {
    to_sink(|level, line| print(level, &line), verbose);
}

pub fn print(level: Level, line: &str) {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(is_stderr_the_journal);
    let prefix = match level {
        _ if !*IS_JOURNAL => "sandtrail: ",
        Level::Error => "<3>",
        Level::Warn => "<4>",
        Level::Info => "<6>",
        Level::Debug | Level::Trace => "<7>",
    };
    let _ = std::io::stderr().write_all(format!("{prefix}{}\n", escape(line)).as_bytes());
}

/// The journal takes a line's priority from a prefix. A service's children inherit the variable,
/// so it must also name this very stream.
fn is_stderr_the_journal() -> bool {
    let (Ok(named), Ok(stream)) = (
        std::env::var("JOURNAL_STREAM"),
        rustix::fs::fstat(std::io::stderr()),
    ) else {
        return false;
    };
    named == format!("{}:{}", stream.st_dev, stream.st_ino)
}
