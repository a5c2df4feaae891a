//! Asks git about a repository's objects, after the run.
//!
//! git gets a repository of our own making, which shares only the objects. So no setting, hook or
//! remote of the real one can make it run anything.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use tempfile::TempDir;

use super::repository::{self, Repository};
use crate::changes::path::{self, FilePath};

/// Not the user's `PATH`, which may have folders that the sandbox has written to.
const SYSTEM_PATH: &str =
    "/usr/bin:/bin:/usr/local/bin:/opt/homebrew/bin:/run/current-system/sw/bin";
const GIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A repository before and after a run. Each answer is `None` if git could not give it.
pub struct RepositoryEnd<'a> {
    pub before: &'a Repository,
    now: OnceCell<Option<Repository>>,
    own_folder: OnceCell<Option<TempDir>>,
    committed: OnceCell<Option<HashMap<FilePath, String>>>,
    saved: OnceCell<Option<SavedContents>>,
}

/// What git can give back now, of what a working folder is likely to have held.
#[derive(Default)]
pub struct SavedContents {
    pub ids: HashSet<String>,
    /// The absolute paths of which the run has committed or stashed a version.
    pub new_paths: HashSet<FilePath>,
}

impl<'a> RepositoryEnd<'a> {
    pub fn new(before: &'a Repository) -> RepositoryEnd<'a> {
        RepositoryEnd {
            before,
            now: OnceCell::new(),
            own_folder: OnceCell::new(),
            committed: OnceCell::new(),
            saved: OnceCell::new(),
        }
    }

    pub fn now(&self) -> Option<&Repository> {
        self.now.get_or_init(|| self.before.read_again()).as_ref()
    }

    /// The id of each file in the commit that was checked out before the run, by absolute path.
    pub fn committed(&self) -> Option<&HashMap<FilePath, String>> {
        let read = || {
            self.before
                .head
                .as_ref()
                .map_or(Some(HashMap::default()), |head| self.tree(head))
        };
        self.committed.get_or_init(read).as_ref()
    }

    pub fn saved(&self) -> Option<&SavedContents> {
        let read = || {
            let now = self.now()?;
            let mut saved = SavedContents::default();
            saved
                .ids
                .extend(self.committed()?.values().cloned().chain(now.staged_ids()));
            for (id, path) in self.blobs(now.tips(), self.before.tips())? {
                saved.ids.insert(id);
                saved.new_paths.insert(path);
            }
            Some(saved)
        };
        self.saved.get_or_init(read).as_ref()
    }

    pub fn tree(&self, commit: &str) -> Option<HashMap<FilePath, String>> {
        let listing = self.git(&["ls-tree", "-r", "-z", commit], "")?;
        let entry = |line: &[u8]| {
            let (about, name) = line.split_at(memchr::memchr(b'\t', line)?);
            let id = str::from_utf8(about).ok()?.rsplit(' ').next()?;
            Some((
                path::join(&self.before.work_tree, &name[1..]),
                id.to_owned(),
            ))
        };
        Some(listing.split(|byte| *byte == 0).filter_map(entry).collect())
    }

    /// The id and the absolute path of each content that `tips` lead to, and `known` do not.
    pub fn blobs<'t>(
        &self,
        tips: impl Iterator<Item = &'t String>,
        known: impl Iterator<Item = &'t String>,
    ) -> Option<Vec<(String, FilePath)>> {
        let listing = self.list(&["--objects", "--filter=object:type=blob"], tips, known)?;
        let blob = |line: &[u8]| {
            let (id, name) = line.split_at(memchr::memchr(b' ', line)?);
            Some((
                String::from_utf8_lossy(id).into_owned(),
                path::join(&self.before.work_tree, &name[1..]),
            ))
        };
        Some(
            listing
                .split(|byte| *byte == b'\n')
                .filter_map(blob)
                .collect(),
        )
    }

    /// The author's time and address of each commit that `tips` lead to, and `known` do not.
    /// They stay the same when a commit is amended or rebased.
    pub fn authorships<'t>(
        &self,
        tips: impl Iterator<Item = &'t String>,
        known: impl Iterator<Item = &'t String>,
    ) -> Option<Vec<String>> {
        let listing =
            String::from_utf8_lossy(&self.list(&["--format=%at %ae"], tips, known)?).into_owned();
        Some(
            listing
                .lines()
                .filter(|line| !line.starts_with("commit "))
                .map(str::to_owned)
                .collect(),
        )
    }

    pub fn has_object(&self, id: &str) -> Option<bool> {
        Some(
            !self
                .git(&["cat-file", "--batch-check"], &format!("{id}\n"))?
                .ends_with(b" missing\n"),
        )
    }

    fn list<'t>(
        &self,
        options: &[&str],
        tips: impl Iterator<Item = &'t String>,
        known: impl Iterator<Item = &'t String>,
    ) -> Option<Vec<u8>> {
        let input: String = tips
            .map(|id| format!("{id}\n"))
            .chain(known.map(|id| format!("^{id}\n")))
            .collect();
        self.git(
            &[
                &["rev-list", "--ignore-missing", "--missing=allow-any"],
                options,
                &["--stdin"],
            ]
            .concat(),
            &input,
        )
    }

    fn git(&self, arguments: &[&str], input: &str) -> Option<Vec<u8>> {
        let folder = self
            .own_folder
            .get_or_init(|| self.make_own_folder().ok())
            .as_ref()?
            .path();
        // With files for its input and output, no pipe can fill up while this waits.
        fs::write(folder.join("input"), input).ok()?;
        let mut git = Command::new("git");
        git.args(arguments).current_dir(folder).env_clear();
        git.envs([
            ("PATH", SYSTEM_PATH),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_DIR", "."),
        ]);
        git.env(
            "GIT_OBJECT_DIRECTORY",
            self.before.common_folder.join("objects"),
        );
        git.stdin(File::open(folder.join("input")).ok()?)
            .stdout(File::create(folder.join("output")).ok()?);
        let mut child = git.stderr(Stdio::null()).spawn().ok()?;
        let deadline = Instant::now() + GIT_TIMEOUT;
        loop {
            if let Some(status) = child.try_wait().ok()? {
                return repository::read(&folder.join("output")).filter(|_| status.success());
            }
            if Instant::now() > deadline {
                let _ = child.kill();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn make_own_folder(&self) -> std::io::Result<TempDir> {
        let folder = tempfile::tempdir()?;
        fs::create_dir(folder.path().join("refs"))?;
        fs::write(folder.path().join("HEAD"), "ref: refs/heads/main\n")?;
        if self.before.id_len != crate::changes::git_index::SHA1_LEN {
            fs::write(
                folder.path().join("config"),
                "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n",
            )?;
        }
        if let Some(shallow) = repository::read(&self.before.common_folder.join("shallow")) {
            fs::write(folder.path().join("shallow"), shallow)?;
        }
        Ok(folder)
    }
}
