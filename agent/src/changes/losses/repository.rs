//! A repository's refs, stashes and index, read from its files. Its config is never read, so
//! nothing that it names is run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use crate::changes::git_index::{self, CheckedStatus, SHA1_LEN};
use crate::changes::path::{self, FilePath};
use crate::changes::state::FileState;

const FILE_SIZE_MAX: u64 = 256 << 20;
const LOOSE_REFS_MAX: usize = 10_000;
pub const STASH: &str = "refs/stash";

/// The staged id, and when it was checked.
type IndexEntry = (Box<[u8]>, CheckedStatus);

pub struct Repository {
    pub work_tree: FilePath,
    /// The folder that has the objects and the refs. A linked work tree shares it with others.
    pub common_folder: PathBuf,
    pub id_len: usize,
    /// The commit that was checked out.
    pub head: Option<String>,
    /// Each ref's commit. A detached `HEAD` counts as a ref.
    pub refs: BTreeMap<String, String>,
    /// The commit and the message of each stash.
    pub stashes: Vec<(String, String)>,
    /// By path relative to the work tree.
    index: HashMap<Box<[u8]>, IndexEntry>,
    /// A file that was written in the same second as the index may differ from it unnoticed.
    index_seconds: u32,
    /// Its index or its refs are in a form that this cannot read.
    pub is_opaque: bool,
}

impl Repository {
    /// `dot_git` is the `.git` folder, or the file that says where that is.
    pub fn read(dot_git: &[u8]) -> Option<Repository> {
        let work_tree = path::ancestors(dot_git).next()?;
        let named = |file: &Path, lead: &str| {
            Some(
                file.parent()?
                    .join(read_text(file)?.strip_prefix(lead)?.trim_end()),
            )
        };
        let folder = named(path::to_os(dot_git), "gitdir: ").unwrap_or(path::to_os(dot_git).into());
        let common_folder = named(&folder.join("commondir"), "")
            .unwrap_or(folder.clone())
            .canonicalize()
            .ok()?;
        let head = read_text(&folder.join("HEAD"))?;

        let mut refs = read_refs(&common_folder);
        let head = match head.trim_end().strip_prefix("ref: ") {
            Some(branch) => refs.get(branch).cloned(),
            None => as_id(&head).inspect(|id| drop(refs.insert("HEAD".into(), id.clone()))),
        };
        let stash_log = read_text(&common_folder.join("logs").join(STASH)).unwrap_or_default();
        let stash = |line: &str| {
            Some((
                as_id(line.split(' ').nth(1)?)?,
                line.split_once('\t').unwrap_or_default().1.to_owned(),
            ))
        };
        let bytes = read(&folder.join("index"));
        let staged = bytes.as_deref().map(git_index::parse_with_status);
        let is_split = fs::read_dir(&folder).ok()?.flatten().any(|it| {
            it.file_name()
                .as_encoded_bytes()
                .starts_with(b"sharedindex.")
        });
        let is_opaque =
            matches!(staged, Some(None)) || is_split || common_folder.join("reftable").exists();
        let staged = staged.flatten().unwrap_or_default();
        let index_status = rustix::fs::stat(folder.join("index"));
        Some(Repository {
            work_tree: work_tree.into(),
            id_len: staged
                .first()
                .map(|(it, _)| it.id.len())
                .or(head.as_ref().map(|it| it.len() / 2))
                .unwrap_or(SHA1_LEN),
            index: staged
                .into_iter()
                .map(|(it, status)| (it.path.into(), (it.id.into(), status)))
                .collect(),
            index_seconds: index_status.map_or(0, |it| it.st_mtime as u32),
            stashes: stash_log.lines().filter_map(stash).collect(),
            common_folder,
            head,
            refs,
            is_opaque,
        })
    }

    /// The same repository as it is now. `None` if it has gone.
    pub fn read_again(&self) -> Option<Repository> {
        Repository::read(&path::join(&self.work_tree, b".git"))
    }

    /// The id of what is staged for an absolute path.
    pub fn staged(&self, file: &[u8]) -> Option<String> {
        Some(git_index::to_hex(
            &self.index.get(path::relative(file, &self.work_tree)?)?.0,
        ))
    }

    pub fn staged_ids(&self) -> impl Iterator<Item = String> {
        self.index.values().map(|(id, _)| git_index::to_hex(id))
    }

    /// Whether a file is surely what is staged, as git tells that without reading it.
    pub fn is_as_staged(&self, file: &[u8], state: &FileState) -> bool {
        const SECOND: i64 = 1_000_000_000;
        let status = CheckedStatus {
            size: state.size as u32,
            seconds: (state.modified.0 / SECOND) as u32,
            nanoseconds: (state.modified.0 % SECOND) as u32,
        };
        let entry = path::relative(file, &self.work_tree).and_then(|it| self.index.get(it));
        entry.is_some_and(|(_, checked)| *checked == status) && status.seconds < self.index_seconds
    }

    /// As [`Repository::tips`], without the stashes.
    pub fn branch_tips(&self) -> impl Iterator<Item = &String> {
        self.refs
            .iter()
            .filter(|(name, _)| *name != STASH)
            .map(|(_, id)| id)
    }

    /// Every commit that a ref or a stash names.
    pub fn tips(&self) -> impl Iterator<Item = &String> {
        self.refs
            .values()
            .chain(self.stashes.iter().map(|(id, _)| id))
    }
}

fn read_refs(folder: &Path) -> BTreeMap<String, String> {
    let packed = read_text(&folder.join("packed-refs")).unwrap_or_default();
    let packed_ref = |line: &str| {
        line.split_once(' ')
            .and_then(|(id, name)| Some((name.to_owned(), as_id(id)?)))
    };
    let mut refs: BTreeMap<_, _> = packed.lines().filter_map(packed_ref).collect();
    for entry in walkdir::WalkDir::new(folder.join("refs"))
        .into_iter()
        .flatten()
        .take(LOOSE_REFS_MAX)
    {
        if let Some(id) = read_text(entry.path()).as_deref().and_then(as_id)
            && let Ok(name) = entry.path().strip_prefix(folder)
        {
            refs.insert(name.to_string_lossy().into_owned(), id);
        }
    }
    refs
}

/// Only an id is ever passed to git, so that nothing in a repository can become an option.
fn as_id(text: &str) -> Option<String> {
    let id = text.trim_end();
    (matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| id.to_owned())
}

/// It does not wait, even if a pipe has taken the file's place.
pub fn read(file: &Path) -> Option<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(file)
        .ok()?;
    let status = file
        .metadata()
        .ok()
        .filter(|it| it.is_file() && it.len() <= FILE_SIZE_MAX)?;
    let mut bytes = Vec::new();
    file.take(status.len()).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn read_text(file: &Path) -> Option<String> {
    read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}
