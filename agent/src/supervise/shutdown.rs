//! Waiting for a signal to shut down.

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::Pid;

/// Lets one of our own servers shut down cleanly on SIGHUP, SIGINT or SIGTERM.
pub struct ShutdownSignals(SigSet);

impl ShutdownSignals {
    /// Must come before any thread is started.
    pub fn block() -> nix::Result<ShutdownSignals> {
        let signals = SigSet::from_iter([SIGHUP, SIGINT, SIGTERM]);
        signals.thread_block().map(|()| ShutdownSignals(signals))
    }

    pub fn wait(&self) {
        let _ = self.0.wait();
    }

    /// Ends the wait, from another thread.
    pub fn request() {
        let _ = kill(Pid::this(), SIGTERM);
    }
}
