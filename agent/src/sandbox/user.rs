//! The user who owns a sandbox, and acting as that user.

#[cfg(target_os = "linux")]
use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::{self, Uid};
use serde::{Deserialize, Serialize};

/// The exit code for sandtrail's own failures.
const SWITCH_FAILED: i32 = 125;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const ROOT: User = User { uid: 0, gid: 0 };

    pub fn current() -> User {
        User {
            uid: unistd::getuid().as_raw(),
            gid: unistd::getgid().as_raw(),
        }
    }

    /// With the user's primary group, or else the group of the same number.
    pub fn with_uid(uid: u32) -> User {
        let user = User { uid, gid: uid };
        user.entry().map_or(user, |entry| User {
            uid,
            gid: entry.gid.as_raw(),
        })
    }

    /// The user who typed `sudo sandtrail`.
    pub fn sudo_caller() -> Option<User> {
        let id = |name: &str| std::env::var(name).ok()?.parse().ok();
        let user = User {
            uid: id("SUDO_UID")?,
            gid: id("SUDO_GID")?,
        };
        if !unistd::getuid().is_root() || user.uid == 0 {
            return None;
        }
        Some(user)
    }

    fn entry(self) -> Option<unistd::User> {
        unistd::User::from_uid(Uid::from_raw(self.uid))
            .ok()
            .flatten()
    }

    pub fn name(self) -> String {
        self.entry()
            .map_or_else(|| self.uid.to_string(), |entry| entry.name)
    }

    pub fn home(self) -> Option<PathBuf> {
        self.entry().map(|entry| entry.dir)
    }

    /// The variables that sudo set to root's, as this user has them.
    pub fn login_variables(self) -> Vec<(&'static str, PathBuf)> {
        let Some(entry) = self.entry() else {
            return Vec::new();
        };
        vec![
            ("HOME", entry.dir),
            ("SHELL", entry.shell),
            ("USER", entry.name.clone().into()),
            ("LOGNAME", entry.name.into()),
        ]
    }

    /// Becomes this user, and gives up root permanently.
    pub fn become_permanently(self) -> Result<()> {
        let changed = self
            .join_groups()
            .and_then(|()| unistd::setgid(self.gid.into()))
            .and_then(|()| unistd::setuid(self.uid.into()));
        changed.with_context(|| {
            format!(
                "cannot become the user {}; run sandtrail without sudo",
                self.name()
            )
        })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn join_groups(self) -> nix::Result<()> {
        Err(nix::Error::ENOTSUP)
    }

    #[cfg(target_os = "linux")]
    pub fn join_groups(self) -> nix::Result<()> {
        let gid = self.gid.into();
        match self.entry().and_then(|entry| CString::new(entry.name).ok()) {
            Some(name) => unistd::initgroups(&name, gid),
            None => unistd::setgroups(&[gid]),
        }
    }

    /// Permanently restricts this thread to this user's file access. Its real uid stays the
    /// collector's, so that the user cannot signal it.
    #[cfg(target_os = "linux")]
    pub fn restrict_thread(self) -> Result<()> {
        use rustix::thread::{
            CapabilitySet, CapabilitySets, Gid as Group, set_capabilities, set_thread_groups,
        };
        if self.uid != unistd::geteuid().as_raw() {
            let name = self.entry().and_then(|entry| CString::new(entry.name).ok());
            let groups = name
                .and_then(|name| unistd::getgrouplist(&name, self.gid.into()).ok())
                .unwrap_or_default();
            set_thread_groups(
                &groups
                    .into_iter()
                    .map(|group| Group::from_raw(group.as_raw()))
                    .collect::<Vec<_>>(),
            )?;
            self.switch_file_identity()?;
        }
        let none = CapabilitySet::empty();
        if self.uid != 0 {
            set_capabilities(
                None,
                CapabilitySets {
                    effective: none,
                    permitted: none,
                    inheritable: none,
                },
            )?;
        }
        Ok(())
    }

    /// Only Linux has a privileged collector.
    #[cfg(not(target_os = "linux"))]
    pub fn restrict_thread(self) -> Result<()> {
        anyhow::ensure!(
            self.uid == unistd::geteuid().as_raw(),
            "run sandtrail without sudo"
        );
        Ok(())
    }

    /// From now on this thread accesses and creates files as this user. If it cannot, this returns
    /// an error, and the work that needed the switch must not be done.
    #[cfg(target_os = "linux")]
    pub fn switch_file_identity(self) -> Result<()> {
        // Neither call reports failure: each returns the previous id, so the ids are read back.
        let previous_gid = unistd::setfsgid(self.gid.into());
        let (_, gid) = file_identity();
        anyhow::ensure!(
            gid == self.gid,
            "cannot access files as the group {}; sandtrail needs CAP_SETGID for that",
            self.gid
        );
        unistd::setfsuid(self.uid.into());
        let (uid, _) = file_identity();
        if uid != self.uid {
            unistd::setfsgid(previous_gid);
            anyhow::ensure!(
                file_identity().1 == previous_gid.as_raw(),
                "cannot access files as the user {}, nor return to the group {previous_gid}",
                self.name()
            );
            anyhow::bail!(
                "cannot access files as the user {}; sandtrail needs CAP_SETUID for that",
                self.name()
            );
        }
        Ok(())
    }

    /// Only Linux has a privileged collector.
    #[cfg(not(target_os = "linux"))]
    pub fn switch_file_identity(self) -> Result<()> {
        self.restrict_thread()
    }

    /// [`User::switch_file_identity`] for a caller that cannot return an error. On failure it ends
    /// the process, because going on would access files with another user's rights.
    pub fn switch_file_identity_or_exit(self) {
        if let Err(error) = self.switch_file_identity() {
            log::error!("{error:#}");
            std::process::exit(SWITCH_FAILED);
        }
    }
}

/// The uid and the gid with which this thread accesses files.
#[cfg(target_os = "linux")]
fn file_identity() -> (u32, u32) {
    // An invalid id changes nothing, and the call returns the current one.
    let uid = unistd::setfsuid(u32::MAX.into());
    let gid = unistd::setfsgid(u32::MAX.into());
    (uid.as_raw(), gid.as_raw())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    use super::*;

    const OTHER: User = User {
        uid: 54_321,
        gid: 54_322,
    };

    /// Capabilities and the file identity belong to one thread, so other tests are unaffected.
    fn in_thread_without(dropped: CapabilitySet, test: fn()) {
        let thread = std::thread::spawn(move || {
            let mut held = capabilities(None).unwrap();
            held.effective.remove(dropped);
            set_capabilities(None, held).unwrap();
            test();
        });
        thread.join().unwrap();
    }

    #[test]
    fn a_refused_group_is_an_error_and_changes_nothing() {
        in_thread_without(CapabilitySet::SETGID, || {
            let before = file_identity();
            let error = OTHER.switch_file_identity().unwrap_err();
            assert!(error.to_string().contains("CAP_SETGID"), "{error}");
            assert_eq!(file_identity(), before);
        });
    }

    #[test]
    fn a_refused_user_is_an_error_and_restores_the_group() {
        in_thread_without(CapabilitySet::SETUID, || {
            let before = file_identity();
            // Without privileges, only the thread's own group gets as far as the uid.
            let gid = if before.0 == 0 { OTHER.gid } else { before.1 };
            let error = User { gid, ..OTHER }.switch_file_identity().unwrap_err();
            assert!(error.to_string().contains("CAP_SETUID"), "{error}");
            assert_eq!(file_identity(), before);
            User::current().switch_file_identity().unwrap();
        });
    }
}
