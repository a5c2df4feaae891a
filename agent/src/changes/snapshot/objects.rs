//! Contents, each in a file that is named by its hash. So runs share what they have in common.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::changes::root_folder::RootFolder;
use crate::changes::state::{ContentHash, FileState};
use crate::event::{FileKind, Time};

/// A file up to this size is hashed in memory, and written only if it is new.
const IN_MEMORY_MAX: u64 = 1 << 20;
/// A file of one block saves nothing by sharing it.
const CLONED_MIN: u64 = 4097;
const BLOCK: u64 = 4096;
/// How often a file that changes while it is read is read again.
const ATTEMPTS: usize = 3;

pub struct ObjectStore {
    folder: PathBuf,
    /// Cleared once the file system has refused a reflink.
    can_clone: AtomicBool,
    last_draft: AtomicU64,
    /// How much room the new objects take.
    added_bytes: AtomicU64,
}

/// Why a file's content was not kept.
pub enum KeepError {
    /// The file could not be read.
    Source(io::Error),
    /// The store could not be written.
    Store(io::Error),
}

impl ObjectStore {
    pub fn new(folder: PathBuf) -> ObjectStore {
        ObjectStore {
            folder,
            can_clone: AtomicBool::new(cfg!(target_os = "linux")),
            last_draft: AtomicU64::new(0),
            added_bytes: AtomicU64::new(0),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn take_added_bytes(&self) -> u64 {
        self.added_bytes.swap(0, Ordering::Relaxed)
    }

    pub fn path_of(&self, hash: &ContentHash) -> PathBuf {
        let name = blake3::Hash::from_bytes(*hash).to_hex();
        self.folder.join(&name[..2]).join(&name[2..])
    }

    /// Keeps the file or the link that `listed` tells of, and returns its state with its content.
    pub fn keep(
        &self,
        root: &RootFolder,
        relative: &[u8],
        listed: FileState,
    ) -> Result<FileState, KeepError> {
        if listed.kind == FileKind::Link {
            let target = root.read_link(relative).map_err(KeepError::Source)?;
            let content = self.put_bytes(&target).map_err(KeepError::Store)?;
            return Ok(FileState {
                content: Some(content),
                ..listed
            });
        }
        let mut file = root.open_file(relative).map_err(KeepError::Source)?;
        let mut state = listed;
        for _ in 0..ATTEMPTS {
            let before = state_of(&file)?;
            // What has been appended since is for a later look, so that a limit of size holds.
            let content = self.put_file(
                &mut file,
                before
                    .size
                    .min(listed.size.saturating_mul(2).max(IN_MEMORY_MAX)),
            )?;
            let after = state_of(&file)?;
            state = FileState {
                content: Some(content),
                ..before
            };
            if before.is_same_inode(&after) {
                return Ok(state);
            }
            file.rewind().map_err(KeepError::Source)?;
        }
        // It is being written, so this content must not be taken for that of its later state.
        Ok(FileState {
            changed: None,
            ..state
        })
    }

    /// Reads an object, and checks it against its hash.
    pub fn read(&self, hash: &ContentHash) -> io::Result<Vec<u8>> {
        let bytes = fs::read(self.path_of(hash))?;
        check(blake3::hash(&bytes), hash).map(|()| bytes)
    }

    pub fn verify(&self, hash: &ContentHash) -> io::Result<()> {
        let mut hasher = blake3::Hasher::new();
        check(
            hasher
                .update_reader(File::open(self.path_of(hash))?)?
                .finalize(),
            hash,
        )
    }

    /// Fills an empty file with an object.
    pub fn copy_to(&self, hash: &ContentHash, to: &mut File) -> io::Result<()> {
        let mut object = File::open(self.path_of(hash))?;
        if !self.try_clone(&object, to) {
            io::copy(&mut object, to)?;
        }
        Ok(())
    }

    fn put_file(&self, file: &mut File, len: u64) -> Result<ContentHash, KeepError> {
        if len > IN_MEMORY_MAX || (len >= CLONED_MIN && self.can_clone.load(Ordering::Relaxed)) {
            return self.put_by_copy(file, len).map_err(KeepError::Store);
        }
        let mut bytes = Vec::with_capacity(len as usize);
        file.take(len)
            .read_to_end(&mut bytes)
            .map_err(KeepError::Source)?;
        self.put_bytes(&bytes).map_err(KeepError::Store)
    }

    fn put_bytes(&self, bytes: &[u8]) -> io::Result<ContentHash> {
        let hash = blake3::hash(bytes).into();
        let path = self.path_of(&hash);
        if !has_len(&path, bytes.len() as u64) {
            let mut draft = self.draft(path.parent().unwrap_or(&self.folder))?;
            draft.file.write_all(bytes)?;
            self.publish(draft, &path, bytes.len() as u64)?;
        }
        Ok(hash)
    }

    /// The copy is what is hashed, since the file may change meanwhile.
    fn put_by_copy(&self, file: &mut File, len: u64) -> io::Result<ContentHash> {
        let mut draft = self.draft(&self.folder.join("new"))?;
        if !self.try_clone(file, &draft.file) {
            io::copy(&mut file.take(len), &mut draft.file)?;
            draft.file.rewind()?;
        }
        let mut hasher = blake3::Hasher::new();
        let hash = hasher.update_reader(&draft.file)?.finalize().into();
        let path = self.path_of(&hash);
        if !has_len(&path, hasher.count()) {
            fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
            self.publish(draft, &path, hasher.count())?;
        }
        Ok(hash)
    }

    fn draft(&self, folder: &Path) -> io::Result<DraftObject> {
        let number = self.last_draft.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!(
            "draft-{}-{}-{number}",
            std::process::id(),
            Time::now().0
        ));
        let create = || {
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)
        };
        let file = match create() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(folder).and_then(|()| create())
            }
            created => created,
        }?;
        Ok(DraftObject {
            file,
            path: Some(path),
        })
    }

    /// An object gets its name only once it is whole.
    fn publish(&self, mut draft: DraftObject, path: &Path, len: u64) -> io::Result<()> {
        if let Some(from) = &draft.path {
            fs::rename(from, path)?;
        }
        draft.path = None;
        self.added_bytes.fetch_add(room_for(len), Ordering::Relaxed);
        Ok(())
    }

    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    fn try_clone(&self, from: &File, to: &File) -> bool {
        #[cfg(target_os = "linux")]
        if self.can_clone.load(Ordering::Relaxed) && rustix::fs::ioctl_ficlone(to, from).is_ok() {
            return true;
        }
        self.can_clone.store(false, Ordering::Relaxed);
        false
    }
}

/// A file that is removed unless it becomes an object.
struct DraftObject {
    file: File,
    path: Option<PathBuf>,
}

impl Drop for DraftObject {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

/// How much of a disk a file of this length takes.
pub fn room_for(len: u64) -> u64 {
    len.next_multiple_of(BLOCK)
}

/// A crash of the machine can leave an object empty.
fn has_len(path: &Path, len: u64) -> bool {
    fs::metadata(path).is_ok_and(|status| status.len() == len)
}

fn state_of(file: &File) -> Result<FileState, KeepError> {
    let now = Time::now();
    let status = rustix::fs::fstat(file).map_err(|error| KeepError::Source(error.into()))?;
    let state = FileState::of(&status, now);
    if state.kind != FileKind::File {
        return Err(KeepError::Source(ErrorKind::InvalidInput.into()));
    }
    Ok(state)
}

fn check(actual: blake3::Hash, expected: &ContentHash) -> io::Result<()> {
    if actual != *expected {
        return Err(io::Error::other("its copy in the snapshot is damaged"));
    }
    Ok(())
}
