//! What a run destroyed that git cannot give back.
//!
//! Before the command starts, [`UnsavedWork`] notes each repository's refs and index, and hashes the
//! files that differ from that index. It only reads files. After the run, and only if something was
//! deleted or rolled back, [`objects`] asks git which contents its commits hold.

mod files;
mod history;
mod objects;
mod repository;

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;

use self::repository::Repository;
use super::conclusion::TouchedPaths;
use super::git_index::blob_id;
use super::listing::{Listing, ListingEntry};
use super::path::{self, FilePath};
use super::root_folder::RootFolder;
use super::tracked_file::ChangeStamp;
use crate::event::{Destruction, FileKind, Loss, LostWork};
use crate::model::paths::folders;
use crate::trail::TrailReader;

/// The smallest files are hashed first, for at most this long.
const HASHING_TIMEOUT: Duration = Duration::from_millis(500);
const HASHED_SIZE_MAX: u64 = 16 << 20;
const REPOSITORIES_MAX: usize = 64;
/// A finding names only a few, and all of them must fit into one event.
const LOSSES_PER_CAUSE_MAX: usize = 32;
const LOSSES_SIZE_MAX: usize = 120 << 10;
const PROGRAM_MAGIC: [&[u8]; 3] = [b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"];

#[derive(Default)]
pub struct UnsavedWork {
    /// The deepest come first.
    repositories: Vec<Repository>,
    /// git's id for the content of each hashed file, by its absolute path.
    contents: HashMap<FilePath, String>,
    /// The files that a compiler made.
    programs: foldhash::HashSet<FilePath>,
}

/// A loss, before the trail has been asked which program caused it.
struct FoundLoss {
    path: FilePath,
    name: Option<String>,
    what: LostWork,
    how: Destruction,
    stamp: ChangeStamp,
}

impl UnsavedWork {
    pub fn read(start: &Listing) -> UnsavedWork {
        let listed = start
            .entries
            .iter()
            .filter(|it| path::name(&it.path) == b".git");
        let nested = listed.map(|it| path::join(&start.root, &it.path));
        let above = path::ancestors(&start.root)
            .map(|it| path::join(it, b".git"))
            .find(|it| path::to_os(it).exists());
        let mut work = UnsavedWork::default();
        work.repositories.extend(
            above
                .into_iter()
                .chain(nested)
                .take(REPOSITORIES_MAX)
                .filter_map(|it| Repository::read(&it)),
        );
        work.repositories
            .sort_by_key(|it| std::cmp::Reverse(it.work_tree.len()));
        if let Ok(folder) = RootFolder::open(&start.root) {
            work.hash_files(start, &folder);
        }
        work
    }

    fn repository_of(&self, file: &[u8]) -> Option<&Repository> {
        self.repositories
            .iter()
            .find(|it| path::is_within(file, &it.work_tree))
    }

    fn hash_files(&mut self, start: &Listing, folder: &RootFolder) {
        let deadline = Instant::now() + HASHING_TIMEOUT;
        let mut files: Vec<_> = start
            .entries
            .iter()
            .filter(|it| it.state.kind == FileKind::File)
            .collect();
        files.sort_by_key(|it| it.state.size);
        for ListingEntry {
            path: relative,
            state,
        } in files
        {
            if Instant::now() > deadline {
                return;
            }
            let file = path::join(&start.root, relative);
            let repository = self.repository_of(&file);
            let is_tracked = repository.is_some_and(|it| it.staged(&file).is_some());
            if repository.is_some_and(|it| it.is_as_staged(&file, state))
                || is_generated(relative, is_tracked)
            {
                continue;
            }
            // Outside a repository, the folder may be a whole home, whose files are not to be read.
            let id_len = repository
                .map(|it| it.id_len)
                .filter(|_| state.size <= HASHED_SIZE_MAX);
            let wanted = if id_len.is_some() {
                HASHED_SIZE_MAX
            } else if state.mode & 0o100 != 0 {
                4
            } else {
                continue;
            };
            let mut content = Vec::new();
            if folder
                .open_file(relative)
                .and_then(|it| it.take(wanted).read_to_end(&mut content))
                .is_err()
            {
                continue;
            }
            if PROGRAM_MAGIC.iter().any(|magic| content.starts_with(magic)) {
                self.programs.insert(file);
            } else if let Some(id_len) = id_len {
                self.contents.insert(file, blob_id(&content, id_len));
            }
        }
    }

    /// The gravest come first.
    pub fn losses(&self, touched: &TouchedPaths, reader: &mut TrailReader) -> Result<Vec<Loss>> {
        let mut changes = touched.changes.of_run();
        changes.retain(|it| !it.stamps.is_empty());
        let ends: Vec<_> = self
            .repositories
            .iter()
            .map(objects::RepositoryEnd::new)
            .collect();
        let mut found: Vec<_> = ends
            .iter()
            .flat_map(|end| history::losses(end, &changes))
            .collect();
        found.extend(files::FileJudge::new(self, &touched.start, &ends, &changes).losses(reader)?);
        history::blame_dropped_stashes(&mut found, reader)?;
        found.sort_by_key(|it| it.what);

        let mut losses = Vec::new();
        let mut counts = HashMap::<_, usize>::default();
        let mut size = 0;
        for FoundLoss {
            path,
            name,
            what,
            how,
            stamp,
        } in found
        {
            let count = counts.entry(stamp.cause.clone()).or_default();
            *count += 1;
            if *count > LOSSES_PER_CAUSE_MAX {
                continue;
            }
            let state =
                path::relative(&path, &touched.start.root).and_then(|it| touched.start.get(it));
            let loss = Loss {
                kept: state.is_some_and(|it| it.content.is_some() || it.kind == FileKind::Folder),
                path: path::display(&path),
                name,
                what,
                how,
                seq: stamp.seq,
                time: stamp.time,
                program: program_of(stamp.seq, reader)?,
                cause: stamp.cause.as_deref().cloned(),
            };
            size += serde_json::to_vec(&loss)?.len();
            if size > LOSSES_SIZE_MAX {
                break;
            }
            losses.push(loss);
        }
        Ok(losses)
    }
}

/// Whether a relative path is git's own, or is one that a tool makes again.
fn is_generated(relative: &[u8], is_tracked: bool) -> bool {
    let in_folder = |test: &dyn Fn(&[u8]) -> bool| path::ancestors(relative).any(test);
    let is_output = |folder: &[u8]| {
        folders::is_generated(folder, path::name(folder))
            || folders::may_be_output(path::name(folder))
    };
    path::name(relative) == b".git"
        || in_folder(&|folder| path::name(folder) == b".git")
        || (!is_tracked && (in_folder(&is_output) || folders::is_by_product(path::name(relative))))
}

fn program_of(seq: u64, reader: &mut TrailReader) -> Result<Option<String>> {
    let process = reader.entry_at(seq)?.and_then(|entry| entry.event.process);
    Ok(process.and_then(|it| it.name().map(str::to_owned)))
}
