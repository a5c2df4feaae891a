//! Sorts changes into the user's own files, those outside the working folder, and groups that are
//! worth one line each.

use foldhash::{HashMap, HashSet};

use super::facts::WorkspaceFacts;
use super::net::{ChangeKind, FileChange};
use super::path::{self, FilePath};
use crate::model::paths::folders;

/// A few edits in a folder such as `build` are likely to be of sources, and are not folded.
const EDITS_IN_OUTPUT_MAX: usize = 5;
/// The files whose arrival shows that their folder is a cache, or a Python environment.
const MARKERS: [&str; 2] = [folders::CACHE_TAG, "pyvenv.cfg"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FoldKind {
    /// The internals of the repository in this `.git` folder.
    Git(FilePath),
    /// Dependencies, caches or build output in this folder.
    Generated(FilePath),
    Temporary(FilePath),
    /// An agent's own state, by the agent's name.
    Agent(String),
    /// What a sandbox program made to set itself up.
    SetUp,
}

pub struct ChangeFold<'a> {
    pub kind: FoldKind,
    pub changes: Vec<&'a FileChange>,
}

/// A folder is listed only if it was renamed, or if none of the changes is beneath it.
#[derive(Default)]
pub struct SortedChanges<'a> {
    pub own: Vec<&'a FileChange>,
    pub outside: Vec<&'a FileChange>,
    pub folds: Vec<ChangeFold<'a>>,
}

impl<'a> SortedChanges<'a> {
    pub fn new(changes: &'a [FileChange], facts: &WorkspaceFacts) -> SortedChanges<'a> {
        let folder_of = FoldFinder::new(changes, facts);
        let paths = changes
            .iter()
            .flat_map(|it| it.from.iter().chain([&it.path]));
        let holders: HashSet<&[u8]> = paths.flat_map(|it| path::ancestors(it)).collect();
        let mut sorted = SortedChanges::default();
        let mut folds = HashMap::<FoldKind, Vec<&FileChange>>::default();
        for change in changes {
            if change.is_folder
                && change.kind != ChangeKind::Renamed
                && holders.contains(&*change.path)
            {
                continue;
            }
            let mut names = change.from.iter().chain([&change.path]);
            match folder_of.fold_of(change) {
                Some(_) if change.is_folder => {}
                Some(kind) => folds.entry(kind).or_default().push(change),
                None if names.all(|name| facts.relative(name).is_some()) => sorted.own.push(change),
                None => sorted.outside.push(change),
            }
        }
        sorted.folds = folds
            .into_iter()
            .map(|(kind, changes)| ChangeFold { kind, changes })
            .collect();
        sorted.folds.sort_by(|a, b| a.kind.cmp(&b.kind));
        sorted
    }
}

/// Decides which group a change belongs to. That can depend on the other changes.
pub struct FoldFinder<'a> {
    facts: &'a WorkspaceFacts,
    /// Folders that a marker shows to be generated.
    marked: HashSet<&'a [u8]>,
    /// For each folder such as `build`, how many of its earlier files were changed.
    edits_in_output: HashMap<&'a [u8], usize>,
    /// The `.git` folders that the run made.
    new_repositories: HashSet<&'a [u8]>,
}

impl<'a> FoldFinder<'a> {
    pub fn new(changes: &'a [FileChange], facts: &'a WorkspaceFacts) -> FoldFinder<'a> {
        let mut finder = FoldFinder {
            facts,
            marked: HashSet::default(),
            edits_in_output: HashMap::default(),
            new_repositories: HashSet::default(),
        };
        let whole_folders: HashSet<&[u8]> = changes
            .iter()
            .filter(|it| it.is_folder)
            .map(|it| &*it.path)
            .collect();
        for change in changes {
            let parent = path::ancestors(&change.path).next().unwrap_or_default();
            // A marker that is added to a folder of the user's does not make that a cache.
            if MARKERS
                .iter()
                .any(|it| it.as_bytes() == path::name(&change.path))
                && whole_folders.contains(parent)
            {
                finder.marked.insert(parent);
            }
            if change.kind != ChangeKind::Modified && change.path.ends_with(b"/.git/HEAD") {
                finder.new_repositories.insert(parent);
            }
            if change.kind != ChangeKind::Created
                && !change.is_folder
                && let Some(output) = finder
                    .folders_above(&change.path)
                    .into_iter()
                    .find(|it| folders::may_be_output(path::name(it)))
            {
                *finder.edits_in_output.entry(output).or_default() += 1;
            }
        }
        finder
    }

    /// A rename is folded only if both of its names are.
    pub fn fold_of(&self, change: &FileChange) -> Option<FoldKind> {
        if let Some(owner) = change.owner() {
            return Some(FoldKind::Agent(owner.to_string()));
        }
        if change.is_by_wrapper() {
            return Some(FoldKind::SetUp);
        }
        if let Some(from) = &change.from {
            self.fold_at(from, change)?;
        }
        self.fold_at(&change.path, change)
    }

    fn fold_at(&self, file: &[u8], change: &FileChange) -> Option<FoldKind> {
        let mut folders = self.folders_above(file);
        if change.is_folder && change.kind != ChangeKind::Renamed {
            folders.push(file);
        }
        for folder in folders {
            let name = path::name(folder);
            if name == b".git" {
                let is_shown = runs_later(file, folder) && !self.new_repositories.contains(folder);
                return (!is_shown).then(|| FoldKind::Git(folder.into()));
            }
            let edits = self.edits_in_output.get(folder).copied().unwrap_or(0);
            let is_output = folders::may_be_output(name)
                && self.facts.relative(folder).is_some()
                && (change.kind == ChangeKind::Created || edits > EDITS_IN_OUTPUT_MAX);
            if is_output || folders::is_generated(folder, name) || self.marked.contains(folder) {
                return Some(FoldKind::Generated(folder.into()));
            }
        }
        temp_folder_of(file, self.facts).map(FoldKind::Temporary)
    }

    /// From the outermost in. The working folder, and the folders above it, are never folded.
    fn folders_above<'p>(&self, file: &'p [u8]) -> Vec<&'p [u8]> {
        let root = self.facts.root.as_deref().unwrap_or_default();
        let mut folders: Vec<_> = path::ancestors(file)
            .take_while(|it| !path::is_within(root, it))
            .collect();
        folders.reverse();
        folders
    }
}

/// git's hooks and settings are the user's business, since git runs what they say.
fn runs_later(file: &[u8], git_folder: &[u8]) -> bool {
    let relative = path::relative(file, git_folder).unwrap_or_default();
    relative == b"config" || (relative.starts_with(b"hooks/") && !relative.ends_with(b".sample"))
}

fn temp_folder_of(file: &[u8], facts: &WorkspaceFacts) -> Option<FilePath> {
    if facts
        .root
        .as_ref()
        .is_some_and(|root| !root.is_empty() && path::is_within(file, root))
    {
        return None;
    }
    let homes: Vec<&[u8]> = facts
        .root
        .iter()
        .chain(&facts.home)
        .map(|it| &**it)
        .collect();
    folders::temp_folder_of(file, facts.temp.as_deref(), &homes).map(FilePath::from)
}
