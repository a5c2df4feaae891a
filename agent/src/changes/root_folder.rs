//! Reaches the files beneath a folder without following any link, so never a file outside it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags, open, openat, readlinkat, statat};
use rustix::io::Errno;

use super::path;
use super::state::FileState;
use crate::event::Time;

const FOLDER: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

pub struct RootFolder(OwnedFd);

/// A name in an open folder.
pub struct FolderEntry<'a> {
    pub folder: OwnedFd,
    pub name: &'a [u8],
}

impl RootFolder {
    /// `root` is absolute, and none of its components may be a link.
    pub fn open(root: &[u8]) -> io::Result<RootFolder> {
        let os_path = path::to_os(root);
        if os_path.canonicalize()? != os_path {
            return Err(io::Error::other("a symbolic link has taken its place"));
        }
        Ok(RootFolder(open(os_path, FOLDER, Mode::empty())?))
    }

    /// Opens the folder that a relative path is in.
    pub fn entry<'a>(&self, relative: &'a [u8]) -> Result<FolderEntry<'a>, Errno> {
        let mut components = relative.split(|byte| *byte == b'/');
        // A snapshot is a file that could have been edited.
        if components
            .clone()
            .any(|it| matches!(it, b"" | b"." | b".."))
        {
            return Err(Errno::INVAL);
        }
        let name = components.next_back().unwrap_or_default();
        let mut folder = openat(
            &self.0,
            components.next().unwrap_or(b"."),
            FOLDER,
            Mode::empty(),
        )?;
        for component in components {
            folder = openat(&folder, component, FOLDER, Mode::empty())?;
        }
        Ok(FolderEntry { folder, name })
    }

    /// `None` if there is nothing at that path, or if a link or a file stands in the way to it.
    pub fn state(&self, relative: &[u8]) -> io::Result<Option<FileState>> {
        let now = Time::now();
        let entry = self.entry(relative);
        match entry.and_then(|it| statat(&it.folder, it.name, AtFlags::SYMLINK_NOFOLLOW)) {
            Ok(status) => Ok(Some(FileState::of(&status, now))),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Opening does not wait, even if a pipe has taken the file's place.
    pub fn open_file(&self, relative: &[u8]) -> io::Result<File> {
        let FolderEntry { folder, name } = self.entry(relative)?;
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(openat(folder, name, flags, Mode::empty())?.into())
    }

    pub fn open_folder(&self, relative: &[u8]) -> io::Result<OwnedFd> {
        let FolderEntry { folder, name } = self.entry(relative)?;
        Ok(openat(folder, name, FOLDER, Mode::empty())?)
    }

    pub fn read_link(&self, relative: &[u8]) -> io::Result<Vec<u8>> {
        let FolderEntry { folder, name } = self.entry(relative)?;
        Ok(readlinkat(folder, name, Vec::new())?.into_bytes())
    }
}
