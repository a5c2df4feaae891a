//! How a command ended, and the exit statuses that say so.

use std::ffi::OsStr;
use std::io;

pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Exited(u8),
    Killed(i32),
}

impl Ending {
    /// What a shell would report.
    pub fn code(self) -> u8 {
        match self {
            Ending::Exited(code) => code,
            Ending::Killed(signal) => 128 + signal as u8,
        }
    }

    /// Logs why a command did not start, and returns the shell's exit code for that.
    pub fn of_failed_start(program: &OsStr, error: &io::Error) -> Ending {
        let is_absent = error.kind() == io::ErrorKind::NotFound;
        let fix = if is_absent {
            "check its name, PATH and any #! line"
        } else {
            "check that it is an executable file"
        };
        log::error!("cannot run {}: {error}; {fix}", program.display());
        Ending::Exited(if is_absent { NOT_FOUND } else { CANNOT_EXECUTE })
    }
}
