//! The descriptors that the caller passed in. They are the command's alone: when it closes one, the other end must see that.

use std::fs::{self, File};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{dup2_stdin, dup2_stdout};

/// Those beyond stdin, stdout and stderr.
pub struct InheritedDescriptors(Vec<RawFd>);

#[expect(unsafe_code)]
impl InheritedDescriptors {
    /// Keeps them from our own helpers. Must come before we open anything that we keep.
    pub fn take() -> InheritedDescriptors {
        let names = fs::read_dir(if cfg!(target_os = "linux") {
            "/proc/self/fd"
        } else {
            "/dev/fd"
        })
        .into_iter()
        .flatten()
        .flatten();
        let open: Vec<RawFd> = names
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        // SAFETY: this changes only a flag, and fails for the listing's own descriptor, which has been closed.
        InheritedDescriptors(
            open.into_iter()
                .filter(|fd| {
                    *fd > 2 && unsafe { libc::fcntl(*fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0
                })
                .collect(),
        )
    }

    pub fn pass_to(&self, command: &mut Command) {
        let descriptors = self.0.clone();
        // SAFETY: `fcntl` is async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                for fd in &descriptors {
                    libc::fcntl(*fd, libc::F_SETFD, 0);
                }
                Ok(())
            });
        }
    }

    /// Gives up all but stderr, which the summary needs.
    pub fn close(self) {
        for fd in self.0 {
            // SAFETY: nothing in this process owns it.
            unsafe { libc::close(fd) };
        }
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ = (dup2_stdin(&null), dup2_stdout(&null));
        }
    }
}
