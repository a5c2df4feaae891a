//! Detecting whether a signal was sent to the whole process group.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal::{self, SIGINT, SIGQUIT, SIGTSTP, SIGWINCH};

use super::signals::is_foreground;
use crate::sandbox::process;

/// Distinguishes a signal sent to the whole process group, which has already reached the command,
/// from one sent only to us. The kernel does not say which it was, so an idle process waits in the
/// group with the signals blocked: whatever is pending there went to the group. It is `cat`, so
/// that `pkill sandtrail` does not hit it.
pub struct GroupSignalDetector {
    process: Child,
    /// A bit for each signal that an earlier `cat` received, and that we have not yet handled.
    unhandled: u64,
}

impl GroupSignalDetector {
    /// Inherits the mask of [`super::SignalForwarder::block`].
    pub fn start() -> Option<GroupSignalDetector> {
        let mut cat = Command::new("cat");
        cat.stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .current_dir("/");
        Some(GroupSignalDetector {
            process: cat.spawn().ok()?,
            unhandled: 0,
        })
    }

    pub(super) fn was_sent_to_group(&mut self, signal: Signal) -> bool {
        let Some(pending) = process::pending_signals(self.process.id()) else {
            // These are the ones that a terminal sends to its whole foreground group.
            return matches!(signal, SIGINT | SIGQUIT | SIGTSTP | SIGWINCH) && is_foreground();
        };
        let seen = self.unhandled | pending;
        // A pending signal cannot be cleared from outside, so replace the process.
        if pending != 0
            && let Some(fresh) = GroupSignalDetector::start()
        {
            *self = fresh;
        }
        let bit = 1 << (signal as u32 - 1);
        self.unhandled = seen & !bit;
        seen & bit != 0
    }
}

impl Drop for GroupSignalDetector {
    fn drop(&mut self) {
        // Closing its input ends it. It is not killed by pid, which `reap` may have freed.
        let _ = self.process.wait();
    }
}
