//! Running a command transparently: its signals, job control and exit status are passed on.

mod ending;
pub mod gate;
mod signals;
mod termination;
mod witness;

use std::ffi::OsStr;
use std::path::Path;

pub use ending::{Ending, OWN_FAILURE};
pub use signals::{Signals, reap};
pub use termination::Termination;
pub use witness::Witness;

pub fn program_name(program: &OsStr) -> String {
    Path::new(program)
        .file_name()
        .map_or("unnamed".into(), |name| name.to_string_lossy().into_owned())
}
