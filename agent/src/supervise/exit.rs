//! How a command ended, and the exit statuses that say so.

use std::ffi::OsStr;
use std::io;

use nix::sys::signal::SigSet;
use rustix::process::{Resource, Rlimit, setrlimit};

pub const INTERNAL_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy, Debug)]
pub enum CommandExit {
    Exited(u8),
    Killed(i32),
}

impl CommandExit {
    /// What a shell would report.
    pub fn code(self) -> u8 {
        match self {
            CommandExit::Exited(code) => code,
            CommandExit::Killed(signal) => 128 + signal as u8,
        }
    }

    /// If a signal killed the command, ends this process by the same one. A shell stops a list or a
    /// loop for a command that Ctrl-C killed, but not for one that exits with 130.
    pub fn repeat_signal(self) {
        let CommandExit::Killed(number) = self else {
            return;
        };
        // Only the command's core dump is of any use.
        let _ = setrlimit(
            Resource::Core,
            Rlimit {
                current: Some(0),
                maximum: Some(0),
            },
        );
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_dumpable(false);
        let _ = SigSet::empty().thread_set_mask();
        #[expect(unsafe_code)]
        // SAFETY: the default action runs no code of ours. `nix` cannot name real-time signals.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        }
    }

    /// Logs why a command did not start, and returns the shell's exit code for that.
    pub fn from_spawn_error(program: &OsStr, error: &io::Error) -> CommandExit {
        let is_absent = error.kind() == io::ErrorKind::NotFound;
        let fix = if is_absent {
            "check its name, PATH and any #! line"
        } else {
            "check that it is an executable file"
        };
        log::error!("cannot run {}: {error}; {fix}", program.display());
        CommandExit::Exited(if is_absent { NOT_FOUND } else { CANNOT_EXECUTE })
    }
}
