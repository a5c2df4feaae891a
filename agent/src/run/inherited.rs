//! The descriptors that `run` inherited. Only the command may hold them, so that when it closes
//! one, the other end sees that.

use std::fs::{self, File};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{dup2_stdin, dup2_stdout};

/// The descriptors other than stdin, stdout and stderr.
pub struct InheritedDescriptors(Vec<RawFd>);

#[expect(unsafe_code)]
impl InheritedDescriptors {
    /// Marks them close-on-exec, so that helper processes do not get them. It must be called before
    /// this process opens anything that it keeps.
    pub fn take() -> InheritedDescriptors {
        let folder = if cfg!(target_os = "linux") {
            "/proc/self/fd"
        } else {
            "/dev/fd"
        };
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let open: Vec<RawFd> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        let mut inherited = Vec::new();
        for fd in open {
            // SAFETY: this only changes a flag. It fails for the listing's own descriptor, which is
            // closed by now.
            if fd > 2 && unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0 {
                inherited.push(fd);
            }
        }
        InheritedDescriptors(inherited)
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

    /// Closes them, and replaces stdin and stdout too. The summary needs stderr.
    pub fn close(self) {
        for fd in self.0 {
            // SAFETY: nothing in this process owns it.
            unsafe { libc::close(fd) };
        }
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ = dup2_stdin(&null);
            let _ = dup2_stdout(&null);
        }
    }
}
