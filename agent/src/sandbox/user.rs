//! The user who owns a sandbox, and acting as that user.

#[cfg(target_os = "linux")]
use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::{self, Uid};
use serde::{Deserialize, Serialize};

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
    pub fn behind_sudo() -> Option<User> {
        let id = |name: &str| std::env::var(name).ok()?.parse().ok();
        let user = User {
            uid: id("SUDO_UID")?,
            gid: id("SUDO_GID")?,
        };
        (unistd::getuid().is_root() && user.uid != 0).then_some(user)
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
    pub fn variables(self) -> Vec<(&'static str, PathBuf)> {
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
    pub fn assume(self) -> Result<()> {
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
            self.own_files();
            anyhow::ensure!(
                unistd::setfsuid(self.uid.into()).as_raw() == self.uid,
                "CAP_SETUID is missing"
            );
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

    /// From now on this thread has this user's rights to files, and makes them as this user.
    pub fn own_files(self) {
        #[cfg(target_os = "linux")]
        let _ = (
            unistd::setfsgid(self.gid.into()),
            unistd::setfsuid(self.uid.into()),
        );
    }
}
