//! The user whose sandbox it is.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const ROOT: User = User { uid: 0, gid: 0 };

    pub fn current() -> User {
        User { uid: unistd::getuid().as_raw(), gid: unistd::getgid().as_raw() }
    }

    /// With the user's primary group, or else the group of the same number.
    pub fn with_uid(uid: u32) -> User {
        let user = User { uid, gid: uid };
        user.entry().map_or(user, |entry| User { uid, gid: entry.gid.as_raw() })
    }

    /// The user who typed `sudo sandtrail`.
    pub fn behind_sudo() -> Option<User> {
        let id = |name: &str| std::env::var(name).ok()?.parse().ok();
        let user = User { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? };
        (unistd::getuid().is_root() && user.uid != 0).then_some(user)
    }

    fn entry(self) -> Option<unistd::User> {
        unistd::User::from_uid(Uid::from_raw(self.uid)).ok().flatten()
    }

    pub fn name(self) -> String {
        self.entry().map_or_else(|| self.uid.to_string(), |entry| entry.name)
    }

    /// The variables that sudo set to root's, as this user has them.
    pub fn variables(self) -> Vec<(&'static str, PathBuf)> {
        let Some(entry) = self.entry() else { return Vec::new() };
        vec![
            ("HOME", entry.dir),
            ("SHELL", entry.shell),
            ("USER", entry.name.clone().into()),
            ("LOGNAME", entry.name.into()),
        ]
    }

    /// Gives up root for good.
    pub fn assume(self) -> Result<()> {
        let changed = self
            .join_groups()
            .and_then(|()| unistd::setgid(self.gid.into()))
            .and_then(|()| unistd::setuid(self.uid.into()));
        changed.with_context(|| format!("cannot become the user {}", self.name()))
    }

    pub fn join_groups(self) -> nix::Result<()> {
        let gid = Gid::from_raw(self.gid);
        match self.entry().and_then(|entry| CString::new(entry.name).ok()) {
            Some(name) => unistd::initgroups(&name, gid),
            None => unistd::setgroups(&[gid]),
        }
    }

    /// From now on this thread has this user's rights to files, and makes them as this user.
    pub fn own_files(self) {
        unistd::setfsgid(self.gid.into());
        unistd::setfsuid(self.uid.into());
    }
}
