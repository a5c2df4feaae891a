//! What a trail's `workspace.state` events say, in the form that the model uses.

use anyhow::Result;
use foldhash::HashMap;

use super::listing::{Listing, ListingEntry};
use super::path::{self, FilePath};
use super::state::FileState;
use crate::event::text::unescape;
use crate::event::{Event, FileEnd, Workspace};
use crate::trail::TrailReader;

/// A sandbox that `run` did not start has none of these. One that is still running has only the folders.
#[derive(Debug, Default)]
pub struct WorkspaceFacts {
    /// The working folder. If `run` did not say, it is that of the sandbox's first program.
    pub root: Option<FilePath>,
    pub home: Option<FilePath>,
    pub temp: Option<FilePath>,
    pub had_snapshot: bool,
    /// What was there before the run, of the paths that it changed.
    pub start: std::sync::Arc<Listing>,
    /// By absolute path.
    pub ends: HashMap<FilePath, FileEnd>,
}

impl WorkspaceFacts {
    pub fn read(reader: &mut TrailReader) -> Result<WorkspaceFacts> {
        let mut parts = reader.workspace_parts()?;
        if parts.is_empty() {
            let start = reader.workspace_at_start()?;
            parts.extend(start.map(|it| Workspace {
                truncated: true,
                ..it
            }));
        }
        Ok(WorkspaceFacts::from_parts(&parts))
    }

    pub fn from_parts(parts: &[Workspace]) -> WorkspaceFacts {
        let Some(first) = parts.first() else {
            return WorkspaceFacts::default();
        };
        let bytes = |text: &str, is_escaped: bool| {
            if is_escaped {
                unescape(text)
            } else {
                text.into()
            }
        };
        let root = FilePath::from(bytes(first.root.trim_end_matches('/'), first.escaped));
        let mut entries = Vec::new();
        let mut ends = HashMap::default();
        for fact in parts.iter().flat_map(|part| &part.files) {
            let relative = bytes(&fact.path, fact.escaped);
            if let Some(end) = fact.end {
                ends.insert(path::join(&root, &relative), end);
            }
            if let Some(kind) = fact.before {
                let state = FileState {
                    kind,
                    is_linked: fact.inode.is_some(),
                    inode: fact.inode.unwrap_or(0),
                    ..FileState::default()
                };
                entries.push(ListingEntry {
                    path: relative.into(),
                    state,
                });
            }
        }
        let is_complete = parts.iter().all(|part| !part.truncated);
        WorkspaceFacts {
            home: first.home.as_ref().map(|it| it.as_bytes().into()),
            temp: first.temp.as_ref().map(|it| it.as_bytes().into()),
            had_snapshot: first.snapshot,
            start: Listing::new(root.clone(), entries, is_complete).into(),
            root: Some(root),
            ends,
        }
    }

    pub fn learn_root(&mut self, event: &Event) {
        if self.root.is_none()
            && let Some(cwd) = event.start_folder()
        {
            self.root = Some(cwd.trim_end_matches('/').as_bytes().into());
        }
    }

    /// The rest of a path that is in the working folder. If that is `/`, every path is in it.
    pub fn relative<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        path::relative(path, self.root.as_deref().unwrap_or_default())
    }

    /// A path as people would write it: relative to the working folder or the home folder.
    pub fn short_name(&self, path: &[u8]) -> String {
        let has_root = self.root.as_ref().is_some_and(|root| !root.is_empty());
        if has_root && let Some(relative) = self.relative(path) {
            return path::display(relative);
        }
        match self
            .home
            .as_ref()
            .filter(|home| !home.is_empty())
            .and_then(|home| path::relative(path, home))
        {
            Some(relative) => format!("~/{}", path::display(relative)),
            None => path::display(path),
        }
    }
}
