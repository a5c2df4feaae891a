//! Where a sandbox is meant to work, and which paths it has made itself.

use crate::bounded_cache::BoundedCache;
use crate::event::text::{file_name, split_path};
use crate::event::{Event, Kind, Source};
use crate::hash::fingerprint;
use crate::model::paths::{folders, is_within, with_folders};

/// Forgetting that the sandbox made a path can only raise a finding's severity. What is made in a
/// new folder takes no room here.
const CREATED_KEPT: usize = 16 * 1024;
/// These hold no files, or only what a running system keeps for itself.
const VOLATILE: [&str; 8] = [
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/var/cache",
    "/var/lock",
    "/var/log",
    "/var/run",
];

pub struct WorkPlaces {
    /// The first program's folder, and that of `--snapshot`.
    roots: Vec<String>,
    has_first_program: bool,
    home: Option<String>,
    temp: Option<String>,
    /// `run` has listed the folder, and will say what was lost.
    pub is_listed: bool,
    created: BoundedCache<u64, ()>,
}

impl WorkPlaces {
    pub fn new() -> WorkPlaces {
        WorkPlaces {
            roots: Vec::new(),
            has_first_program: false,
            home: None,
            temp: None,
            is_listed: false,
            created: BoundedCache::new(CREATED_KEPT),
        }
    }

    pub fn update(&mut self, event: &Event) {
        if let Some(file) = &event.file {
            let is_new = match event.kind {
                _ if event.error.is_some() => false,
                Kind::FileMkdir | Kind::FileMknod | Kind::FileLink => true,
                Kind::FileRename => file.replaced == Some(false) && self.is_created(&file.path),
                _ => file.created,
            };
            let path = file.to.as_ref().unwrap_or(&file.path);
            if is_new && !self.is_created(path) {
                self.created.insert(fingerprint(&[path.as_bytes()]), ());
            }
        } else if let (Kind::SandboxStart, Source::Sandtrail, Some(workspace)) =
            (event.kind, event.source, &event.detail().workspace)
        {
            self.roots
                .push(workspace.root.trim_end_matches('/').to_owned());
            (self.home, self.temp) = (workspace.home.clone(), workspace.temp.clone());
            self.is_listed = true;
        } else if !self.has_first_program
            && let Some(cwd) = event.start_folder()
        {
            self.roots.push(cwd.trim_end_matches('/').to_owned());
            self.has_first_program = true;
        }
    }

    /// Whether a path is known to be outside the working folder.
    pub fn is_outside(&self, path: &str) -> bool {
        !self.roots.is_empty() && !self.roots.iter().any(|root| is_within(path, root))
    }

    /// Whether the sandbox made a path, or a folder that it is in.
    pub fn is_created(&self, path: &str) -> bool {
        with_folders(path).any(|it| self.created.get(&fingerprint(&[it.as_bytes()])).is_some())
    }

    /// Whether the hidden folder that a path is in, such as `.vscode`, is in a folder that is new.
    pub fn is_in_new_project(&self, path: &str) -> bool {
        let hidden = with_folders(path).find(|it| file_name(it).starts_with('.'));
        hidden.is_some_and(|hidden| {
            self.is_created(split_path(hidden).0) || self.is_temporary(hidden)
        })
    }

    /// Whether it is temporary, a cache, a dependency, or no real file.
    pub fn is_disposable(&self, path: &str) -> bool {
        let is_above_root = |folder: &&str| self.roots.iter().any(|root| is_within(root, folder));
        let mut own_folders = with_folders(path).take_while(|it| !is_above_root(it));
        self.is_temporary(path)
            || path.starts_with("/memfd:")
            || folders::is_by_product(file_name(path).as_bytes())
            || own_folders.any(|it| {
                VOLATILE.contains(&it)
                    || folders::is_generated(it.as_bytes(), file_name(it).as_bytes())
            })
    }

    /// The rest of a path in a home folder.
    pub fn in_home<'a>(&self, path: &'a str) -> Option<&'a str> {
        let named = self
            .home
            .as_ref()
            .and_then(|home| path.strip_prefix(home)?.strip_prefix('/'));
        named
            .or_else(|| path.strip_prefix("/root/"))
            .or_else(|| Some(path.strip_prefix("/home/")?.split_once('/')?.1))
    }

    /// Relative to the working folder, if it is in that.
    pub fn short_name<'a>(&self, path: &'a str) -> &'a str {
        let root = self.roots.first().filter(|root| !root.is_empty());
        root.and_then(|root| path.strip_prefix(root)?.strip_prefix('/'))
            .unwrap_or(path)
    }

    fn is_temporary(&self, path: &str) -> bool {
        let homes: Vec<_> = self
            .roots
            .iter()
            .chain(&self.home)
            .map(String::as_bytes)
            .collect();
        folders::temp_folder_of(
            path.as_bytes(),
            self.temp.as_ref().map(String::as_bytes),
            &homes,
        )
        .is_some()
    }
}
