//! The names and states of everything in a folder, without contents.

use std::convert::Infallible;
use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use globset::GlobSet;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, fstat, open, statat};

use super::parallel;
use super::path::{self, FilePath};
use super::root_folder::RootFolder;
use super::state::{CLOCK_TICK, FileState};
use crate::event::{FileKind, Time};
use crate::model::paths::folders;

/// Why the contents of a folder were not listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SkipReason {
    Rebuildable,
    Configured,
    /// It holds sandtrail's own data.
    OwnData,
    OtherFileSystem,
    Unreadable,
    OverLimit,
}

#[derive(Clone, Default)]
pub struct ListingRules {
    /// Relative paths of folders to leave out.
    pub skipped: GlobSet,
    pub data_folders: Vec<FilePath>,
    pub entries_max: usize,
    pub time_max: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct ListingEntry {
    /// Relative to the root.
    pub path: Box<[u8]>,
    pub state: FileState,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub root: FilePath,
    /// In the order of their paths' bytes.
    pub entries: Vec<ListingEntry>,
    /// Whether a path that is not listed, and is in no unlisted folder, did not exist.
    pub is_complete: bool,
    /// The indexes of the files that have several names, by inode.
    links: OnceLock<HashMap<u64, Vec<usize>>>,
}

/// What a listing knows of a path.
pub enum Listed<'a> {
    Present(&'a FileState),
    Absent,
    Unknown,
}

impl Listing {
    pub fn new(root: FilePath, mut entries: Vec<ListingEntry>, is_complete: bool) -> Listing {
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        entries.shrink_to_fit();
        Listing {
            root,
            entries,
            is_complete,
            links: OnceLock::new(),
        }
    }

    /// Lists a folder level by level, so that a limit leaves out the deepest parts. Also returns the
    /// folders that were left out.
    pub fn read(
        root: &FilePath,
        rules: &ListingRules,
    ) -> io::Result<(Listing, Vec<(FilePath, SkipReason)>)> {
        let folder = RootFolder::open(root)?;
        let mut walk = FolderWalk {
            root,
            rules,
            device: rustix::fs::stat(path::to_os(root))?.st_dev as u64,
            started: Instant::now(),
            entries: Mutex::default(),
            skipped: Mutex::default(),
        };
        let mut level = vec![FilePath::from([])];
        while !level.is_empty() {
            let next = Mutex::new(Vec::new());
            let Ok(()) = parallel::try_for_each(level.iter(), |relative| {
                let subfolders = walk.visit(relative);
                lock(&next).extend(subfolders);
                Ok::<(), Infallible>(())
            });
            level = std::mem::take(&mut lock(&next));
        }
        let entries = std::mem::take(
            walk.entries
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner),
        );
        let mut skipped = std::mem::take(&mut *lock(&walk.skipped));
        skipped.sort();
        let is_complete = skipped.first().is_none_or(|(path, _)| !path.is_empty());
        let mut listing = Listing::new(root.clone(), entries, is_complete);
        for (path, _) in &skipped {
            if let Ok(index) = listing.position(path) {
                listing.entries[index].state.kind = FileKind::UnlistedFolder;
            }
        }
        listing.look_again_at_recent_changes(&folder);
        Ok((listing, skipped))
    }

    /// By an absolute path.
    pub fn at(&self, path: &[u8]) -> Listed<'_> {
        let Some(relative) = path::relative(path, &self.root) else {
            return Listed::Unknown;
        };
        if let Some(state) = self.get(relative) {
            return Listed::Present(state);
        }
        if self.is_complete
            && self.unlisted_folder_above(relative).is_none()
            && path::before_mask(path).is_none()
        {
            Listed::Absent
        } else {
            Listed::Unknown
        }
    }

    pub fn get(&self, relative: &[u8]) -> Option<&FileState> {
        Some(&self.entries[self.position(relative).ok()?].state)
    }

    pub fn unlisted_folder_above<'a>(&self, relative: &'a [u8]) -> Option<&'a [u8]> {
        let (folder, state) = path::ancestors(relative).find_map(|it| Some((it, self.get(it)?)))?;
        (state.kind == FileKind::UnlistedFolder).then_some(folder)
    }

    /// The absolute paths of all that lay within a folder.
    pub fn paths_within(&self, folder: &[u8]) -> impl Iterator<Item = FilePath> {
        let entries = match path::relative(folder, &self.root) {
            Some(relative) => {
                let range = path::beneath(relative);
                let index = |bound: &[u8]| self.position(bound).unwrap_or_else(|next| next);
                &self.entries[index(&range.start)..index(&range.end)]
            }
            None if path::is_within(&self.root, folder) => &self.entries[..],
            None => &[],
        };
        entries
            .iter()
            .map(|entry| path::join(&self.root, &entry.path))
    }

    /// The absolute paths of all the listed names of a file that has several.
    pub fn names_of(&self, state: &FileState) -> Vec<FilePath> {
        let links = self.links.get_or_init(|| {
            let mut links = HashMap::<u64, Vec<usize>>::default();
            for (index, entry) in self.entries.iter().enumerate() {
                if entry.state.is_linked {
                    links.entry(entry.state.inode).or_default().push(index);
                }
            }
            links
        });
        let indexes = links.get(&state.inode).into_iter().flatten();
        indexes
            .map(|index| path::join(&self.root, &self.entries[*index].path))
            .collect()
    }

    fn position(&self, relative: &[u8]) -> Result<usize, usize> {
        self.entries
            .binary_search_by(|entry| (*entry.path).cmp(relative))
    }

    /// Waits out the clock's tick, so that any later change to a file shows in its times.
    fn look_again_at_recent_changes(&mut self, folder: &RootFolder) {
        let is_recent =
            |entry: &ListingEntry| entry.state.kind.has_content() && entry.state.changed.is_none();
        if !self.entries.iter().any(is_recent) {
            return;
        }
        std::thread::sleep(CLOCK_TICK);
        for entry in self.entries.iter_mut().filter(|entry| is_recent(entry)) {
            if let Ok(Some(state)) = folder.state(&entry.path)
                && state.kind.has_content()
            {
                entry.state = state;
            }
        }
    }
}

struct FolderWalk<'a> {
    root: &'a [u8],
    rules: &'a ListingRules,
    device: u64,
    started: Instant,
    entries: Mutex<Vec<ListingEntry>>,
    skipped: Mutex<Vec<(FilePath, SkipReason)>>,
}

impl FolderWalk<'_> {
    /// Lists one folder, and returns the folders in it.
    fn visit(&self, relative: &FilePath) -> Vec<FilePath> {
        match self.read_folder(relative) {
            Ok(entries) => {
                let subfolders = entries.iter().filter(|entry| entry.state.kind.is_folder());
                let subfolders = subfolders
                    .map(|entry| FilePath::from(&*entry.path))
                    .collect();
                lock(&self.entries).extend(entries);
                subfolders
            }
            Err(reason) => {
                lock(&self.skipped).push((relative.clone(), reason));
                Vec::new()
            }
        }
    }

    fn read_folder(&self, relative: &[u8]) -> Result<Vec<ListingEntry>, SkipReason> {
        let is_root = relative.is_empty();
        let absolute = if is_root {
            self.root.into()
        } else {
            path::join(self.root, relative)
        };
        if !is_root && let Some(reason) = self.rules.reason_to_skip(&absolute, relative) {
            return Err(reason);
        }
        let room = self
            .rules
            .entries_max
            .saturating_sub(lock(&self.entries).len());
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let unreadable = |_| SkipReason::Unreadable;
        let folder = open(path::to_os(&absolute), flags, Mode::empty()).map_err(unreadable)?;
        if fstat(&folder).map_err(unreadable)?.st_dev as u64 != self.device {
            return Err(SkipReason::OtherFileSystem);
        }
        let now = Time::now();
        let mut entries = Vec::new();
        for entry in Dir::read_from(&folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            if !is_root && name == folders::CACHE_TAG.as_bytes() {
                return Err(SkipReason::Rebuildable);
            }
            let is_late = self
                .rules
                .time_max
                .is_some_and(|max| self.started.elapsed() > max);
            if entries.len() >= room || is_late {
                return Err(SkipReason::OverLimit);
            }
            let status = match statat(&folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW) {
                Err(rustix::io::Errno::NOENT) => continue,
                status => status.map_err(unreadable)?,
            };
            let path = if is_root {
                name.into()
            } else {
                [relative, b"/", name].concat().into()
            };
            entries.push(ListingEntry {
                path,
                state: FileState::of(&status, now),
            });
        }
        Ok(entries)
    }
}

impl ListingRules {
    /// What a folder's path alone says.
    pub fn reason_to_skip(&self, absolute: &[u8], relative: &[u8]) -> Option<SkipReason> {
        // A branch may have the name of a build folder.
        let is_in_git = relative
            .split(|byte| *byte == b'/')
            .any(|part| part == b".git");
        if self.data_folders.iter().any(|folder| **folder == *absolute) {
            Some(SkipReason::OwnData)
        } else if self.skipped.is_match(path::to_os(relative)) {
            Some(SkipReason::Configured)
        } else if !is_in_git && folders::is_rebuildable(path::name(relative)) {
            Some(SkipReason::Rebuildable)
        } else {
            None
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
