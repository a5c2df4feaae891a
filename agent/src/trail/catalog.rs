//! Finding trails by name, by id or by age.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::{About, Reader};
use crate::event::{Kind, Mode, Time};
use crate::folder::DataFolder;

pub struct Catalog {
    folders: Vec<DataFolder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Stopped,
    /// The collector died before the sandbox ended.
    CutShort,
    /// The daemon is not running, and will go on with this trail when it is.
    Paused,
}

/// One line of `sandtrail sandboxes`.
#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Listing {
    pub id: String,
    pub name: String,
    pub state: State,
    pub mode: Option<Mode>,
    pub started: Time,
    pub stopped: Option<Time>,
    pub events: u64,
    pub calls: u64,
    pub gaps: u64,
    pub trail: String,
}

impl Catalog {
    /// With no folder given, both the system's and the user's.
    pub fn new(folder: Option<PathBuf>) -> Catalog {
        let defaults = || {
            [DataFolder::system()]
                .into_iter()
                .chain(DataFolder::of_user())
                .collect()
        };
        Catalog {
            folders: folder.map_or_else(defaults, |folder| vec![DataFolder(folder)]),
        }
    }

    /// Newest first.
    pub fn trails(&self) -> Vec<PathBuf> {
        let mut trails: Vec<PathBuf> = self.folders.iter().flat_map(DataFolder::trails).collect();
        trails.sort_by(|a, b| b.file_name().cmp(&a.file_name()));
        trails
    }

    /// The trail that a user means by a name, an id or its start, or a path; with none, the newest.
    pub fn find(&self, wanted: Option<&str>) -> Result<Reader> {
        let trails = self.trails();
        let Some(wanted) = wanted else {
            return match trails.first() {
                Some(newest) => Reader::open(newest),
                None => bail!("{}", self.nothing_recorded()),
            };
        };
        if wanted.contains('/') && Path::new(wanted).is_file() {
            return Reader::open(Path::new(wanted));
        }
        let mut names: Vec<String> = Vec::new();
        for reader in trails.iter().filter_map(|path| Reader::open(path).ok()) {
            if reader.about.sandbox.name == wanted {
                return Ok(reader);
            }
            names.push(reader.about.sandbox.name);
        }
        let prefix = wanted.to_ascii_uppercase();
        let has_id = |path: &&PathBuf| {
            path.file_stem()
                .is_some_and(|id| id.to_string_lossy().starts_with(&prefix))
        };
        match trails.iter().filter(has_id).collect::<Vec<_>>()[..] {
            [only] => Reader::open(only),
            _ if Path::new(wanted).is_file() => Reader::open(Path::new(wanted)),
            [] if wanted.contains('/') || wanted.ends_with(".db") => {
                bail!("there is no file or sandbox called {wanted:?}")
            }
            [] if names.is_empty() => bail!(
                "no sandbox is called {wanted:?}: {}",
                self.nothing_recorded()
            ),
            [] => bail!(
                "no sandbox is called {wanted:?}; the nearest names are: {}",
                nearest(wanted, names)
            ),
            ref several => bail!(
                "{} ids start with {wanted:?}; give more of the id",
                several.len()
            ),
        }
    }

    pub fn nothing_recorded(&self) -> String {
        let folders: Vec<_> = self
            .folders
            .iter()
            .map(|folder| folder.0.display().to_string())
            .collect();
        format!(
            "there are no trails in {}; make one with `sandtrail run -- COMMAND`",
            folders.join(" or ")
        )
    }
}

impl State {
    pub fn of(about: &About, has_stopped: bool, is_live: bool) -> State {
        match (has_stopped, is_live) {
            (true, _) => State::Stopped,
            (_, true) => State::Running,
            _ if about.identity.is_some() => State::Paused,
            _ => State::CutShort,
        }
    }
}

impl Listing {
    pub fn of(path: &Path) -> Result<Listing> {
        let mut reader = Reader::open(path)?;
        let is_live = reader.is_live();
        let landmarks = reader.landmarks(0)?;
        let of_kind = |kind: Kind| {
            landmarks
                .iter()
                .map(|entry| &entry.event)
                .filter(move |event| event.kind == kind)
        };
        // A second import into a trail starts it again.
        let last = landmarks
            .iter()
            .map(|entry| &entry.event)
            .rfind(|event| event.kind.family() == "sandbox");
        let stopped = last
            .filter(|last| last.kind == Kind::SandboxStop)
            .map(|stop| stop.time);
        Ok(Listing {
            state: State::of(&reader.about, stopped.is_some(), is_live),
            mode: landmarks
                .iter()
                .find_map(|entry| Some(entry.event.detail().coverage.as_ref()?.mode)),
            started: Time(reader.about.started),
            stopped,
            events: reader.last_seq()?,
            calls: of_kind(Kind::ToolStart).count() as u64,
            gaps: of_kind(Kind::Gap).count() as u64,
            trail: path.display().to_string(),
            id: reader.about.sandbox.id,
            name: reader.about.sandbox.name,
        })
    }
}

fn nearest(wanted: &str, mut names: Vec<String>) -> String {
    names.sort_by_cached_key(|name| (strsim::levenshtein(wanted, name), name.clone()));
    names.dedup();
    names.truncate(5);
    names.join(", ")
}
