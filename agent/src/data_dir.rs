//! Where trails and sockets live, and who owns them.
//!
//! A data folder holds `trails/UID/ID.db`, `sockets/ID.sock` and `snapshots/UID/`. The folder of each
//! user's trails decides who can read them, since SQLite makes files of its own beside each trail.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use nix::unistd::{getegid, geteuid};

use crate::sandbox::User;

const SYSTEM: &str = "/var/lib/sandtrail";

#[derive(Clone, Debug)]
pub struct DataDir(pub PathBuf);

impl DataDir {
    /// Where a privileged collector writes.
    pub fn system() -> DataDir {
        DataDir(SYSTEM.into())
    }

    /// Where an unprivileged collector writes.
    pub fn user_default() -> Option<DataDir> {
        let state = env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        Some(DataDir(
            state
                .or_else(|| Some(env::home_dir()?.join(".local/state")))?
                .join("sandtrail"),
        ))
    }

    /// Where a user's snapshots may be, in order of preference. They are kept with the user's own
    /// rights, so a folder that only a privileged collector can write to will not do.
    pub fn for_snapshots(chosen: Option<&Path>, sudoer: Option<User>) -> Vec<DataDir> {
        let default = match sudoer {
            Some(user) => user
                .home()
                .map(|home| DataDir(home.join(".local/state/sandtrail"))),
            None => DataDir::chosen_or_default(None).ok(),
        };
        let chosen = chosen.map(|folder| DataDir(folder.to_owned()));
        chosen.into_iter().chain(default).collect()
    }

    /// The data folder that contains a trail.
    pub fn containing(trail: &Path) -> Option<DataDir> {
        trail
            .ancestors()
            .nth(3)
            .map(|folder| DataDir(folder.to_owned()))
    }

    /// The given folder, or else the default one for this process's user.
    pub fn chosen_or_default(chosen: Option<PathBuf>) -> Result<DataDir> {
        let default = || {
            if geteuid().is_root() {
                Some(DataDir::system())
            } else {
                DataDir::user_default()
            }
        };
        chosen
            .map(DataDir)
            .or_else(default)
            .context("there is no home folder to keep the trail in; pass --data-dir")
    }

    /// Whether only root can have decided what this path leads to. Root must not write through any
    /// other path, because a user could redirect it with a symbolic link.
    pub fn is_controlled_by_root(&self) -> bool {
        const STICKY: u32 = 0o1000;
        const WRITABLE_BY_OTHERS: u32 = 0o022;
        let path = self.0.join("trails");
        let mut existing = path
            .ancestors()
            .filter_map(|path| Some((path, fs::symlink_metadata(path).ok()?)))
            .enumerate();
        existing.all(|(index, (path, status))| {
            if status.uid() != 0 {
                return false;
            }
            if status.is_symlink() {
                return path
                    .canonicalize()
                    .is_ok_and(|target| DataDir(target).is_controlled_by_root());
            }
            // In a sticky folder others cannot replace root's entry, but they can add a missing
            // one. So the innermost existing folder must not be writable at all.
            status.mode() & WRITABLE_BY_OTHERS == 0 || (index > 0 && status.mode() & STICKY != 0)
        })
    }

    /// Makes the folder for `user`'s trails, which only that user, the writer and the group
    /// `readers` can enter.
    pub fn prepare_trails(&self, user: &User, readers: Option<u32>) -> Result<PathBuf> {
        let folder = self.prepare("trails")?.join(user.uid.to_string());
        create_private(&folder, user, readers).with_context(|| write_error(&folder))?;
        Ok(folder)
    }

    /// Tries to write where this user's trails would go, and leaves nothing behind.
    pub fn check_writable(&self) -> Result<()> {
        let trails = self.0.join(format!("trails/{}", geteuid()));
        let folder = trails
            .ancestors()
            .find(|path| path.exists())
            .unwrap_or(&trails);
        // Another user's folder may be a daemon's or sudo's to write to.
        let is_privileged =
            !geteuid().is_root() && self.0.join("trails").exists() && self.is_controlled_by_root();
        match tempfile::tempfile_in(folder).and_then(|mut file| file.write_all(&[0; 4096])) {
            Err(error) if is_privileged && error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(())
            }
            // The error's own text names the temporary file.
            written => written
                .map_err(|error| anyhow!("cannot write to {}: {}", folder.display(), error.kind())),
        }
    }

    /// The users that have trails here.
    pub fn users(&self) -> Vec<User> {
        let entries = fs::read_dir(self.0.join("trails"))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .map(User::with_uid)
            .collect()
    }

    /// Whether some user's folder of trails is closed to the caller.
    pub fn has_unreadable_trails(&self) -> bool {
        let folders = fs::read_dir(self.0.join("trails")).into_iter().flatten();
        folders
            .flatten()
            .filter(|entry| entry.path().is_dir())
            .any(|entry| {
                fs::read_dir(entry.path())
                    .is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
            })
    }

    pub fn prepare_sockets(&self) -> Result<()> {
        self.prepare("sockets").map(drop)
    }

    /// Where the collector of a run listens.
    pub fn run_socket(&self, id: &str) -> PathBuf {
        self.0.join(format!("sockets/{id}.sock"))
    }

    /// Where `hook` keeps its log when it finds no collector.
    pub fn hooks(&self) -> PathBuf {
        self.0.join("hooks")
    }

    /// Makes a folder in here that anyone may enter.
    pub fn prepare(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.0.join(name);
        let missing: Vec<&Path> = folder
            .ancestors()
            .take_while(|path| !path.exists())
            .collect();
        fs::create_dir_all(&folder).with_context(|| write_error(&self.0))?;
        // A strict umask must not shut a user out of the trail that root keeps for them.
        for made in missing.into_iter().filter(|path| path.starts_with(&self.0)) {
            fs::set_permissions(made, Permissions::from_mode(0o755))
                .with_context(|| write_error(made))?;
        }
        Ok(folder)
    }

    /// Every trail here that the caller may see.
    pub fn trails(&self) -> Vec<PathBuf> {
        let entries = |folder: PathBuf| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let files = entries(self.0.join("trails")).flat_map(entries);
        files
            .filter(|path| path.extension().is_some_and(|extension| extension == "db"))
            .collect()
    }
}

/// The id of the sandbox whose trail this is.
pub fn trail_id(trail: &Path) -> String {
    trail
        .file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The user in whose folder a trail is.
pub fn trail_owner(trail: &Path) -> Option<u32> {
    trail.parent()?.file_name()?.to_str()?.parse().ok()
}

fn create_private(folder: &Path, user: &User, readers: Option<u32>) -> io::Result<()> {
    DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(folder)?;
    chown(folder, None, readers)?;
    let status = fs::metadata(folder)?;
    let has_readers = status.gid() != getegid().as_raw() && status.uid() == geteuid().as_raw();
    if status.uid() != user.uid {
        return grant_read(folder, user, has_readers);
    }
    if readers.is_some() {
        let mode = if has_readers { 0o750 } else { 0o700 };
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    Ok(())
}

fn write_error(folder: &Path) -> String {
    format!(
        "cannot write to {} (choose another folder with --data-dir)",
        folder.display()
    )
}

/// Lets `user` read a folder: by an ACL, or by the user's group where the file system has no ACLs.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn grant_read(folder: &Path, user: &User, has_readers: bool) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if set_read_acl(folder, user, has_readers).is_ok() {
        return Ok(());
    }
    chown(folder, None, Some(user.gid))?;
    fs::set_permissions(folder, Permissions::from_mode(0o750))
}

/// Writes the folder's access ACL in the kernel's format (`posix_acl_xattr.h`).
#[cfg(target_os = "linux")]
fn set_read_acl(folder: &Path, user: &User, has_readers: bool) -> rustix::io::Result<()> {
    const VERSION: u32 = 2;
    const USER_OBJ: u16 = 0x01;
    const USER: u16 = 0x02;
    const GROUP_OBJ: u16 = 0x04;
    const MASK: u16 = 0x10;
    const OTHER: u16 = 0x20;
    const NO_ID: u32 = u32::MAX;
    let entries: [(u16, u16, u32); 5] = [
        (USER_OBJ, 0o7, NO_ID),
        (USER, 0o5, user.uid),
        (GROUP_OBJ, if has_readers { 0o5 } else { 0 }, NO_ID),
        (MASK, 0o5, NO_ID),
        (OTHER, 0, NO_ID),
    ];
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        acl.extend(tag.to_le_bytes());
        acl.extend(permissions.to_le_bytes());
        acl.extend(id.to_le_bytes());
    }
    let flags = rustix::fs::XattrFlags::empty();
    rustix::fs::setxattr(folder, "system.posix_acl_access", &acl, flags)
}
