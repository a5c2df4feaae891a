//! Where trails and sockets live, and who owns them.
//!
//! A data folder holds `trails/UID/ID.db` and `sockets/ID.sock`. The folder of each user's trails
//! decides who can read them, since SQLite makes files of its own beside each trail.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use nix::unistd::{getegid, geteuid};

use crate::sandbox::User;

const SYSTEM: &str = "/var/lib/sandtrail";

#[derive(Clone, Debug)]
pub struct DataFolder(pub PathBuf);

impl DataFolder {
    /// Where a privileged collector writes.
    pub fn system() -> DataFolder {
        DataFolder(SYSTEM.into())
    }

    /// Where any other does.
    pub fn of_user() -> Option<DataFolder> {
        let state = env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        Some(DataFolder(
            state
                .or_else(|| Some(env::home_dir()?.join(".local/state")))?
                .join("sandtrail"),
        ))
    }

    /// The one that a trail is in.
    pub fn holding(trail: &Path) -> Option<DataFolder> {
        trail
            .ancestors()
            .nth(3)
            .map(|folder| DataFolder(folder.to_owned()))
    }

    /// Where this process writes.
    pub fn chosen_or_default(chosen: Option<PathBuf>) -> Result<DataFolder> {
        let default = || {
            if geteuid().is_root() {
                Some(DataFolder::system())
            } else {
                DataFolder::of_user()
            }
        };
        chosen
            .map(DataFolder)
            .or_else(default)
            .context("there is no home folder to keep the trail in; pass --data-dir")
    }

    /// Whether only root can have decided what this path leads to. Root must not write through any
    /// other, or a user could aim it with a symbolic link.
    pub fn is_roots_alone(&self) -> bool {
        const STICKY: u32 = 0o1000;
        let path = self.0.join("trails");
        let mut existing = path
            .ancestors()
            .filter_map(|path| Some((path, fs::symlink_metadata(path).ok()?)))
            .enumerate();
        existing.all(|(index, (path, status))| {
            // In a sticky folder, nobody else can replace an entry that is root's; but they can add
            // one that is missing.
            let is_safe = |status: &fs::Metadata| {
                status.mode() & 0o022 == 0 || (index > 0 && status.mode() & STICKY != 0)
            };
            match status.is_symlink() {
                true => {
                    status.uid() == 0
                        && path
                            .canonicalize()
                            .is_ok_and(|target| DataFolder(target).is_roots_alone())
                }
                false => status.uid() == 0 && is_safe(&status),
            }
        })
    }

    /// Makes the folder for `user`'s trails, which only that user, the writer and the group
    /// `readers` can enter.
    pub fn prepare_trails(&self, user: &User, readers: Option<u32>) -> Result<PathBuf> {
        let folder = self.prepare("trails")?.join(user.uid.to_string());
        let made = DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&folder)
            .and_then(|()| {
                chown(&folder, None, readers)?;
                let status = fs::metadata(&folder)?;
                let has_readers =
                    status.gid() != getegid().as_raw() && status.uid() == geteuid().as_raw();
                match status.uid() == user.uid {
                    true if readers.is_some() => fs::set_permissions(
                        &folder,
                        Permissions::from_mode(if has_readers { 0o750 } else { 0o700 }),
                    ),
                    true => Ok(()),
                    false => grant_read(&folder, user, has_readers),
                }
            });
        made.with_context(|| write_error(&folder))?;
        Ok(folder)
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

    pub fn prepare_sockets(&self) -> Result<()> {
        self.prepare("sockets").map(drop)
    }

    /// Where the collector of a run listens.
    pub fn socket_of_run(&self, id: &str) -> PathBuf {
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
pub fn id_of(trail: &Path) -> String {
    trail
        .file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The user in whose folder a trail is.
pub fn owner_of(trail: &Path) -> Option<u32> {
    trail.parent()?.file_name()?.to_str()?.parse().ok()
}

fn write_error(folder: &Path) -> String {
    format!(
        "cannot write to {} (choose another folder with --data-dir)",
        folder.display()
    )
}

/// By an access control list; where the file system has none, by the user's group.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn grant_read(folder: &Path, user: &User, has_readers: bool) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        const NO_ID: u32 = u32::MAX;
        // Tags and permissions: the owner, this user, the group, the mask, and others.
        let entries = [
            (1_u16, 7_u16),
            (2, 5),
            (4, if has_readers { 5 } else { 0 }),
            (16, 5),
            (32, 0),
        ]
        .map(|(tag, permissions)| {
            let id = if tag == 2 { user.uid } else { NO_ID };
            [
                &tag.to_le_bytes()[..],
                &permissions.to_le_bytes(),
                &id.to_le_bytes(),
            ]
            .concat()
        });
        let list = [2_u32.to_le_bytes().to_vec(), entries.concat()].concat();
        if rustix::fs::setxattr(
            folder,
            "system.posix_acl_access",
            &list,
            rustix::fs::XattrFlags::empty(),
        )
        .is_ok()
        {
            return Ok(());
        }
    }
    chown(folder, None, Some(user.gid))?;
    fs::set_permissions(folder, Permissions::from_mode(0o750))
}
