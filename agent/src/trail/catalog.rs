//! Finding trails by name, by id or by age.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::checksum;
use super::{TrailHeader, TrailReader};
use crate::data_dir::{DataDir, trail_id};
use crate::event::{Kind, Mode, Time};

pub struct Catalog {
    folders: Vec<DataDir>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TrailState {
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
pub struct TrailListing {
    pub id: String,
    pub name: String,
    /// Of a pod.
    pub namespace: Option<String>,
    pub image: Option<String>,
    pub state: TrailState,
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
            [DataDir::system()]
                .into_iter()
                .chain(DataDir::user_default())
                .collect()
        };
        Catalog {
            folders: folder.map_or_else(defaults, |folder| vec![DataDir(folder)]),
        }
    }

    /// Newest first.
    pub fn trails(&self) -> Vec<PathBuf> {
        let mut trails: Vec<PathBuf> = self.folders.iter().flat_map(DataDir::trails).collect();
        trails.sort_by(|a, b| b.file_name().cmp(&a.file_name()));
        trails
    }

    /// The trail that a user means by a name, an id or its start, or a path; with none, the newest.
    pub fn find(&self, wanted: Option<&str>) -> Result<TrailReader> {
        let trails = self.trails();
        let Some(wanted) = wanted else {
            return match trails.first() {
                Some(newest) => TrailReader::open_verified(newest),
                None => bail!("{}", self.no_trails_message()),
            };
        };
        if wanted.contains('/') && Path::new(wanted).is_file() {
            return TrailReader::open_verified(Path::new(wanted));
        }
        let mut names: Vec<String> = Vec::new();
        // The newest trail whose name cannot be read. No older one may stand in for it.
        let mut nameless: Option<&PathBuf> = None;
        for path in &trails {
            let sandbox = TrailReader::open(path).ok().map(|it| it.header.sandbox);
            let is_called = sandbox.as_ref().is_some_and(|it| it.is_called(wanted));
            let name =
                sandbox.map_or_else(|| TrailReader::name_in_damaged(path), |it| Some(it.name));
            let was_named = checksum::is_named(path, wanted);
            if is_called || name.as_deref() == Some(wanted) || was_named == Some(true) {
                if let Some(newer) = nameless {
                    TrailReader::open(newer).with_context(|| {
                        format!(
                            "a damaged trail may be the newest {wanted:?}; remove it, or name the older one as {}",
                            trail_id(path)
                        )
                    })?;
                }
                return TrailReader::open_verified(path);
            }
            if name.is_none() && was_named.is_none() && path.exists() {
                nameless = nameless.or(Some(path));
            }
            names.extend(name);
        }
        let prefix = wanted.to_ascii_uppercase();
        let has_id = |path: &&PathBuf| {
            path.file_stem()
                .is_some_and(|id| id.to_string_lossy().starts_with(&prefix))
        };
        match trails.iter().filter(has_id).collect::<Vec<_>>()[..] {
            [only] => TrailReader::open_verified(only),
            _ if Path::new(wanted).is_file() => TrailReader::open_verified(Path::new(wanted)),
            [] if let Some(Err(error)) = nameless.map(|path| TrailReader::open(path)) => {
                Err(error.context(format!("no readable sandbox is called {wanted:?}")))
            }
            [] if wanted.contains('/') || wanted.ends_with(".db") => {
                bail!(
                    "there is no file or sandbox called {wanted:?}{}",
                    self.access_hint()
                )
            }
            [] if names.is_empty() => bail!(
                "no sandbox is called {wanted:?}: {}",
                self.no_trails_message()
            ),
            [] => bail!(
                "no sandbox is called {wanted:?}; the nearest names are: {}{}",
                nearest(wanted, names),
                self.access_hint()
            ),
            ref several => bail!(
                "{} ids start with {wanted:?}; give more of the id",
                several.len()
            ),
        }
    }

    pub fn no_trails_message(&self) -> String {
        let folders: Vec<_> = self
            .folders
            .iter()
            .map(|folder| folder.0.display().to_string())
            .collect();
        format!(
            "there are no trails in {}; make one with `sandtrail run -- COMMAND`{}",
            folders.join(" or "),
            self.access_hint()
        )
    }

    /// The end of a message about a missing sandbox, which may only be hidden from this user.
    fn access_hint(&self) -> &'static str {
        if self.folders.iter().any(DataDir::has_unreadable_trails) {
            ". You may not read other users' trails; use sudo, or join the group that `readers` names in the config"
        } else {
            ""
        }
    }
}

impl TrailState {
    pub fn of(header: &TrailHeader, has_stopped: bool, is_live: bool) -> TrailState {
        match (has_stopped, is_live) {
            (true, _) => TrailState::Stopped,
            (_, true) => TrailState::Running,
            _ if header.identity.is_some() => TrailState::Paused,
            _ => TrailState::CutShort,
        }
    }
}

impl TrailListing {
    pub fn of(path: &Path) -> Result<TrailListing> {
        let mut reader = TrailReader::open_for_list(path)?;
        let is_live = reader.is_live();
        let calls = reader.count_landmarks(Kind::ToolStart)?;
        let gaps = reader.count_landmarks(Kind::Gap)?;
        let landmarks = reader.landmarks_of(&[Kind::SandboxStart, Kind::SandboxStop])?;
        // A second import into a trail starts it again.
        let last = landmarks.last().map(|entry| &entry.event);
        let stopped = last
            .filter(|last| last.kind == Kind::SandboxStop)
            .map(|stop| stop.time);
        Ok(TrailListing {
            state: TrailState::of(&reader.header, stopped.is_some(), is_live),
            mode: landmarks
                .iter()
                .find_map(|entry| Some(entry.event.detail().coverage.as_ref()?.mode)),
            started: Time(reader.header.started),
            stopped,
            events: reader.last_seq()?,
            calls,
            gaps,
            trail: path.display().to_string(),
            namespace: reader.header.sandbox.namespace().map(str::to_owned),
            image: reader.header.sandbox.image,
            id: reader.header.sandbox.id,
            name: reader.header.sandbox.name,
        })
    }
}

fn nearest(wanted: &str, mut names: Vec<String>) -> String {
    names.sort_by_cached_key(|name| (strsim::levenshtein(wanted, name), name.clone()));
    names.dedup();
    names.truncate(5);
    names.join(", ")
}
