//! sandtrail's own messages: single lines on stderr, with control characters escaped.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::view::text::escape;

struct Logger<F>(F);

impl<F: Fn(String) + Send + Sync> Log for Logger<F> {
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
            self.0(format!("{origin}{}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn to_sink(sink: impl Fn(String) + Send + Sync + 'static, verbose: bool) {
    log::set_max_level(if verbose {
        LevelFilter::Debug
    } else {
        LevelFilter::Info
    });
    let _ = log::set_boxed_logger(Box::new(Logger(sink)));
}

pub fn to_stderr(verbose: bool) {
    to_sink(|line| print(&line), verbose);
}

pub fn print(line: &str) {
    let _ = std::io::stderr().write_all(format!("sandtrail: {}\n", escape(line)).as_bytes());
}
