//! Waiting for a signal to shut down.

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::Pid;

/// Lets one of our own servers shut down cleanly on SIGHUP, SIGINT or SIGTERM.
pub struct Termination(SigSet);

impl Termination {
    /// Must come before any thread is started.
    pub fn hold() -> nix::Result<Termination> {
        let signals = SigSet::from_iter([SIGHUP, SIGINT, SIGTERM]);
        signals.thread_block().map(|()| Termination(signals))
    }

    pub fn wait(&self) {
        let _ = self.0.wait();
    }

    /// Ends the wait, from another thread.
    pub fn ask() {
        let _ = kill(Pid::this(), SIGTERM);
    }
}
