//! Standing between a command and whoever started it, so that neither can tell: signals, job control, exit status.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, raise, signal};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::sandbox::process;

pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

const FORWARDED: [Signal; 12] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU];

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

    /// Says why a command did not start, and gives the shell's code for it.
    pub fn of_failed_start(program: &OsStr, error: &io::Error) -> Ending {
        let is_absent = error.kind() == io::ErrorKind::NotFound;
        let fix =
            if is_absent { "check its name, PATH and any #! line" } else { "check that it is an executable file" };
        log::error!("cannot run {}: {error}; {fix}", program.display());
        Ending::Exited(if is_absent { NOT_FOUND } else { CANNOT_EXECUTE })
    }
}

pub fn program_name(program: &OsStr) -> String {
    Path::new(program).file_name().map_or("unnamed".into(), |name| name.to_string_lossy().into_owned())
}

/// Signals are blocked and waited for, never handled, so the command inherits exactly the dispositions that we did.
pub struct Signals {
    held: SigSet,
    original_mask: SigSet,
    original_sigchld: SigHandler,
    /// Ctrl-C reached the whole process group.
    was_interrupted: Cell<bool>,
}

/// Rust's runtime ignores SIGPIPE before `main`, so what we inherited is noted earlier still.
static INHERITS_IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[expect(unsafe_code)]
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and the runtime is about to ignore the signal in any case.
        let inherited = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        INHERITS_IGNORED_SIGPIPE.store(inherited == libc::SIG_IGN, Ordering::Relaxed);
    }
    note
};

impl Signals {
    /// Must come before any thread is started.
    pub fn hold() -> nix::Result<Signals> {
        let held: SigSet = FORWARDED.into_iter().chain([SIGCHLD]).collect();
        let original_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        #[expect(unsafe_code)]
        // SAFETY: the default action runs no code of ours. If SIGCHLD stayed ignored, there would be no status to wait for.
        let original_sigchld = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        #[cfg(target_os = "macos")]
        for ignored_by_default in [SIGCHLD, SIGCONT, SIGWINCH] {
            extern "C" fn do_nothing(_: i32) {}
            #[expect(unsafe_code)]
            // SAFETY: the handler does nothing. Without one, macOS drops these signals even while they are blocked.
            unsafe { signal(ignored_by_default, SigHandler::Handler(do_nothing)) }?;
        }
        Ok(Signals { held, original_mask, original_sigchld, was_interrupted: Cell::new(false) })
    }

    /// Makes `command` start with the signals as they were.
    pub fn prepare(&self, command: &mut Command) {
        let (mask, sigchld) = (self.original_mask, self.original_sigchld);
        let sigpipe =
            if INHERITS_IGNORED_SIGPIPE.load(Ordering::Relaxed) { SigHandler::SigIgn } else { SigHandler::SigDfl };
        #[expect(unsafe_code)]
        // SAFETY: these calls are async-signal-safe, and an inherited disposition is never a handler.
        unsafe {
            command.pre_exec(move || {
                Ok(signal(SIGCHLD, sigchld).and(signal(SIGPIPE, sigpipe)).and_then(|_| mask.thread_set_mask())?)
            });
        }
    }

    /// From now on a signal ends this process as it would any other.
    pub fn release(&self) {
        let _ = self.original_mask.thread_set_mask();
    }

    /// A script that Ctrl-C reached too goes on with its next command unless this one dies of it. Anyone else gets
    /// the exit status.
    pub fn die_if_interrupted(&self, ending: Ending) {
        let is_in_a_script = getpgid(Some(nix::unistd::getppid())) == Ok(getpgrp());
        if matches!(ending, Ending::Killed(libc::SIGINT)) && self.was_interrupted.get() && is_in_a_script {
            let _ = raise(SIGINT);
        }
    }

    /// The next signal. A child that ends gives `SIGCHLD`.
    pub fn next(&self) -> Signal {
        self.held.wait().unwrap_or(SIGCHLD)
    }

    /// Passes signals on to `child` until it ends.
    pub fn wait_for(&self, child: u32, mut witness: Option<Witness>) -> Ending {
        let child = Pid::from_raw(child as i32);
        loop {
            while let Some((pid, status)) = reap() {
                if pid != child {
                } else if libc::WIFSTOPPED(status) {
                    stop_as(libc::WSTOPSIG(status));
                } else if libc::WIFSIGNALED(status) {
                    // The command can be gone before we have taken our own copy of the signal.
                    self.was_interrupted
                        .set(self.was_interrupted.get() || witness.is_some_and(|mut witness| witness.saw(SIGINT)));
                    return Ending::Killed(libc::WTERMSIG(status));
                } else {
                    return Ending::Exited(libc::WEXITSTATUS(status) as u8);
                }
            }
            let signal = self.next();
            let went_to_group = signal != SIGCHLD && witness.as_mut().is_some_and(|witness| witness.saw(signal));
            self.was_interrupted.set(self.was_interrupted.get() || (went_to_group && signal == SIGINT));
            if signal != SIGCHLD && !(went_to_group && getpgid(Some(child)) == Ok(getpgrp())) {
                let _ = kill(child, signal);
            }
        }
    }
}

/// Any child that has ended or stopped. The raw status is used because `nix` cannot name real-time signals.
pub fn reap() -> Option<(Pid, i32)> {
    let mut status = 0;
    #[expect(unsafe_code)]
    // SAFETY: the kernel writes one integer to `status`.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
    (pid > 0).then(|| (Pid::from_raw(pid), status))
}

/// Stops as the command did, so that the shell sees its job stop.
fn stop_as(number: i32) {
    let Ok(signal) = Signal::try_from(number) else { return };
    // With no shell to continue the job, whoever stopped the command will continue only the command.
    if signal != SIGSTOP || is_foreground() {
        let only = SigSet::from(signal);
        let _ = raise(signal).and_then(|()| only.thread_unblock()).and_then(|()| only.thread_block());
    }
}

fn is_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|tty| nix::unistd::tcgetpgrp(tty) == Ok(getpgrp()))
}

/// Tells a signal sent to the whole process group, which has reached the command already, from one sent to us alone.
///
/// The kernel does not say which it was, so an idle process stands in the group with those signals blocked: what is
/// pending there went to the group. It is `cat`, so that `pkill sandtrail` passes it by.
pub struct Witness {
    process: Child,
    /// Signals that an earlier witness saw, and that we have yet to take.
    unclaimed: u64,
}

impl Witness {
    /// Inherits the mask of [`Signals::hold`].
    pub fn start() -> Option<Witness> {
        let mut cat = Command::new("cat");
        cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).current_dir("/");
        Some(Witness { process: cat.spawn().ok()?, unclaimed: 0 })
    }

    fn saw(&mut self, signal: Signal) -> bool {
        let Some(pending) = process::pending_signals(self.process.id()) else {
            // These are the ones that a terminal sends to its whole foreground group.
            return matches!(signal, SIGINT | SIGQUIT | SIGTSTP | SIGWINCH) && is_foreground();
        };
        let seen = self.unclaimed | pending;
        // Only a new process has nothing pending.
        if pending != 0
            && let Some(fresh) = Witness::start()
        {
            *self = fresh;
        }
        let bit = 1 << (signal as u32 - 1);
        self.unclaimed = seen & !bit;
        seen & bit != 0
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // Closing its input ends it. It is not killed by pid, which `reap` may have freed.
        let _ = self.process.wait();
    }
}

/// For a server of our own, which ends in order when it is asked to.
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
