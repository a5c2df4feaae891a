//! The lock file beside a trail. It tells readers whether the writer is still alive.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Enough for the gap and the stop that end a trail on a full disk.
const RESERVE_LEN: usize = 64 << 10;

/// Held for as long as this process lives. The lock files of many trails can be hard links to one
/// lock, which then costs a single descriptor.
pub struct TrailLock {
    path: PathBuf,
    file: File,
}

impl TrailLock {
    /// Always a new file, since a reader could be holding the old one.
    pub fn acquire(path: PathBuf) -> io::Result<TrailLock> {
        let _ = fs::remove_file(&path);
        let file = File::create_new(&path)?;
        system::lock(&file)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(TrailLock { path, file })
    }

    /// Sets some disk space aside in the lock file, if there is any.
    pub fn reserve_space(&self) {
        let _ = (&self.file).write_all(&vec![0; RESERVE_LEN]);
    }

    pub fn release_reserve(&self) {
        let _ = self.file.set_len(0);
    }

    pub fn link_to(&self, trail: &Path) -> io::Result<()> {
        remove(trail);
        fs::hard_link(&self.path, path_for(trail))
    }
}

pub fn path_for(trail: &Path) -> PathBuf {
    trail.with_extension("lock")
}

pub fn is_held(trail: &Path) -> bool {
    File::open(path_for(trail)).is_ok_and(|lock| system::is_locked(&lock))
}

/// Whether the trail was never finished: it is being written, or its writer died.
pub fn exists(trail: &Path) -> bool {
    path_for(trail).exists()
}

pub fn remove(trail: &Path) {
    let _ = fs::remove_file(path_for(trail));
}

/// Uses open file description locks. Unlike `flock`, they need write access to the file, so a
/// reader cannot pose as the writer.
#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;

    use nix::fcntl::{FcntlArg, fcntl};

    pub fn lock(file: &File) -> nix::Result<()> {
        fcntl(file, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_WRLCK))).map(drop)
    }

    pub fn is_locked(file: &File) -> bool {
        let mut conflict = whole_file(libc::F_RDLCK);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut conflict)).is_ok()
            && i32::from(conflict.l_type) == libc::F_WRLCK
    }

    fn whole_file(kind: i32) -> libc::flock {
        libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::{File, TryLockError};

    pub fn lock(file: &File) -> std::io::Result<()> {
        file.lock()
    }

    pub fn is_locked(file: &File) -> bool {
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }
}
