//! Passing signals on to a command, and stopping when it does.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, raise, signal};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::{CommandExit, GroupSignalDetector};

const FORWARDED: [Signal; 12] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT, SIGTSTP,
    SIGTTIN, SIGTTOU,
];

/// Signals are blocked and waited for, never handled, so the command inherits exactly the
/// dispositions that we did.
pub struct SignalForwarder {
    blocked: SigSet,
    original_mask: SigSet,
    original_sigchld: SigHandler,
}

/// Rust's runtime ignores SIGPIPE before `main`, so the inherited disposition is recorded before
/// that.
static INHERITS_IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[expect(unsafe_code)]
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
static RECORD_INHERITED_SIGPIPE: extern "C" fn() = {
    extern "C" fn record() {
        // SAFETY: no handler is installed, and the runtime is about to ignore the signal in any
        // case.
        let inherited = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        INHERITS_IGNORED_SIGPIPE.store(inherited == libc::SIG_IGN, Ordering::Relaxed);
    }
    record
};

impl SignalForwarder {
    /// Must come before any thread is started.
    pub fn block() -> nix::Result<SignalForwarder> {
        let blocked: SigSet = FORWARDED.into_iter().chain([SIGCHLD]).collect();
        let original_mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        #[expect(unsafe_code)]
        // SAFETY: the default action runs no code of ours. If SIGCHLD stayed ignored, there would
        // be no status to wait for.
        let original_sigchld = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        #[cfg(target_os = "macos")]
        for ignored_by_default in [SIGCHLD, SIGCONT, SIGWINCH] {
            extern "C" fn do_nothing(_: i32) {}
            #[expect(unsafe_code)]
            // SAFETY: the handler does nothing. Without one, macOS drops these signals even while
            // they are blocked.
            unsafe { signal(ignored_by_default, SigHandler::Handler(do_nothing)) }?;
        }
        Ok(SignalForwarder {
            blocked,
            original_mask,
            original_sigchld,
        })
    }

    /// Makes `command` start with the signals, and the setting for huge pages, as they were.
    pub fn prepare(&self, command: &mut Command) {
        let (mask, sigchld) = (self.original_mask, self.original_sigchld);
        let sigpipe = if INHERITS_IGNORED_SIGPIPE.load(Ordering::Relaxed) {
            SigHandler::SigIgn
        } else {
            SigHandler::SigDfl
        };
        #[expect(unsafe_code)]
        // SAFETY: these calls are async-signal-safe, and an inherited disposition is never a
        // handler.
        unsafe {
            command.pre_exec(move || {
                crate::allocator::restore_huge_pages();
                Ok(signal(SIGCHLD, sigchld)
                    .and(signal(SIGPIPE, sigpipe))
                    .and_then(|_| mask.thread_set_mask())?)
            });
        }
    }

    /// From now on a signal ends this process as it would any other.
    pub fn unblock(&self) {
        let _ = self.original_mask.thread_set_mask();
    }

    /// The next signal. A child that ends gives `SIGCHLD`.
    pub fn next(&self) -> Signal {
        self.blocked.wait().unwrap_or(SIGCHLD)
    }

    /// Passes signals on to `child` until it ends.
    pub fn wait_for(&self, child: u32, mut detector: Option<GroupSignalDetector>) -> CommandExit {
        let child = Pid::from_raw(child as i32);
        let mut was_sent_to_group = |signal| {
            detector
                .as_mut()
                .is_some_and(|detector| detector.was_sent_to_group(signal))
        };
        loop {
            if let Some(exit) = check_child(child) {
                return exit;
            }
            let signal = self.next();
            if signal == SIGCHLD {
                continue;
            }
            let went_to_group = was_sent_to_group(signal);

            let has_reached_child = went_to_group && getpgid(Some(child)) == Ok(getpgrp());
            if !has_reached_child {
                let _ = kill(child, signal);
            }
        }
    }
}

/// Reaps children, and returns how `child` ended if it has. If it has stopped, so do we.
fn check_child(child: Pid) -> Option<CommandExit> {
    while let Some((pid, status)) = reap() {
        if pid != child {
            continue;
        }
        if libc::WIFSTOPPED(status) {
            stop_as(libc::WSTOPSIG(status));
        } else if libc::WIFSIGNALED(status) {
            return Some(CommandExit::Killed(libc::WTERMSIG(status)));
        } else {
            return Some(CommandExit::Exited(libc::WEXITSTATUS(status) as u8));
        }
    }
    None
}

/// Any child that has ended or stopped. The raw status is used because `nix` cannot name real-time
/// signals.
pub fn reap() -> Option<(Pid, i32)> {
    let mut status = 0;
    #[expect(unsafe_code)]
    // SAFETY: the kernel writes one integer to `status`.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
    if pid <= 0 {
        return None;
    }
    Some((Pid::from_raw(pid), status))
}

/// Stops as the command did, so that the shell sees its job stop.
fn stop_as(number: i32) {
    let Ok(signal) = Signal::try_from(number) else {
        return;
    };
    // With no shell to continue the job, whoever stopped the command will continue only the
    // command.
    if signal != SIGSTOP || is_foreground() {
        let only = SigSet::from(signal);
        let _ = raise(signal)
            .and_then(|()| only.thread_unblock())
            .and_then(|()| only.thread_block());
    }
}

pub fn is_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|tty| nix::unistd::tcgetpgrp(tty) == Ok(getpgrp()))
}
