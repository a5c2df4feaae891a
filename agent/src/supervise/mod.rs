//! Running a command transparently: its signals, job control and exit status are passed on.

mod exit;
pub mod gate;
mod group_signals;
mod shutdown;
mod signals;

use std::ffi::OsStr;
use std::path::Path;

pub use exit::{CommandExit, INTERNAL_FAILURE};
pub use group_signals::GroupSignalDetector;
pub use shutdown::ShutdownSignals;
pub use signals::{SignalForwarder, reap};

pub fn program_name(program: &OsStr) -> String {
    Path::new(program)
        .file_name()
        .map_or("unnamed".into(), |name| name.to_string_lossy().into_owned())
}
