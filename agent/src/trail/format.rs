//! The tables of a trail, and its versions.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rusqlite_migration::{M, Migrations};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::event::{Event, File, Kind, Sandbox, Source, Time};

/// "sand", so that other SQLite files can be told apart.
pub const APPLICATION_ID: i32 = 0x7361_6e64;

/// One step for each released version. A step never changes once it is released.
///
/// An event is a row of small integers, since most differ only in their time and path. There is no index on `events`:
/// one would cost ten times the insert, and `outlines` serves in its place.
const STEPS: &[M] = &[M::up(
    "CREATE TABLE about (json TEXT NOT NULL);
     CREATE TABLE shapes (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
     CREATE TABLE processes (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
     CREATE TABLE causes (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
     CREATE TABLE paths (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
     CREATE TABLE events (
         seq INTEGER PRIMARY KEY,
         time INTEGER NOT NULL, -- nanoseconds since about.started
         shape INTEGER NOT NULL,
         process INTEGER,
         cause INTEGER,
         path INTEGER,
         to_path INTEGER,
         detail TEXT
     );
     -- The few events that readers need before the rest: calls, replies, gaps, revisions, the start and the stop.
     CREATE TABLE landmarks (seq INTEGER PRIMARY KEY);
     -- Where the front can be cut off: no later event refers to a row with one of these ids or a lower one.
     CREATE TABLE segments (seq INTEGER PRIMARY KEY, time INTEGER, shapes INTEGER, processes INTEGER, causes INTEGER, paths INTEGER);
     -- How far each followed log has been read.
     CREATE TABLE checkpoints (key TEXT PRIMARY KEY, json TEXT NOT NULL);",
), M::up(
    "-- The ids in the rows of a stretch of events from `seq` on, packed. Any stretch may be missing.
     CREATE TABLE outlines (seq INTEGER PRIMARY KEY, ids BLOB NOT NULL);",
)];

pub const VERSION: usize = STEPS.len();
pub const MIGRATIONS: Migrations = Migrations::from_slice(STEPS);

pub fn is_landmark(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::ToolStart
            | Kind::ToolEnd
            | Kind::ToolSeen
            | Kind::InferenceEnd
            | Kind::CauseUpdate
            | Kind::Finding
            | Kind::ProcessLeave
            | Kind::Gap
            | Kind::SandboxStart
            | Kind::SandboxStop
    )
}

/// What is true of the whole trail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About {
    pub sandbox: Sandbox,
    pub host: Arc<str>,
    /// Nanoseconds since 1970.
    pub started: i64,
    /// What the daemon knows the sandbox by, so that it can resume the trail after a restart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// Rules were applied as it was recorded, so its findings are in it.
    #[serde(default, rename = "is_judged")]
    pub is_judged: bool,
}

impl About {
    pub fn new(name: String, user: Option<String>, started: Time) -> About {
        // The time, then 30 random bits: ids sort by age.
        let id = ulid::Ulid::generate().to_string()[..16].to_owned();
        let host = crate::sandbox::host::name().into();
        let sandbox = Sandbox {
            id,
            name,
            user,
            ..Sandbox::default()
        };
        About {
            sandbox,
            host,
            started: started.0,
            identity: None,
            is_judged: true,
        }
    }
}

/// All that many events have in common. Its `file` has empty paths.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EventShape {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub source: Source,
    pub routine: bool,
    pub error: Option<Arc<str>>,
    pub file: Option<File>,
}

impl EventShape {
    pub fn of(event: &Event) -> EventShape {
        let file = event.file.clone().map(|file| File {
            path: Arc::default(),
            to: None,
            ..file
        });
        EventShape {
            kind: event.kind,
            source: event.source,
            routine: event.routine,
            error: event.error.clone(),
            file,
        }
    }

    /// Quicker than making the event's own.
    pub fn matches(&self, event: &Event) -> bool {
        fn flags(file: &File) -> impl PartialEq {
            let File {
                path: _,
                to: _,
                access,
                created,
                emptied,
                symbolic,
                exchanged,
                mode,
                owner,
                truncated,
                escaped,
            } = file;
            (
                access, created, emptied, symbolic, exchanged, mode, owner, truncated, escaped,
            )
        }
        (self.kind, self.source, self.routine, &self.error)
            == (event.kind, event.source, event.routine, &event.error)
            && self.file.as_ref().map(flags) == event.file.as_ref().map(flags)
    }
}

/// By its header alone, so that it holds for a damaged one too.
pub fn is_trail(path: &Path) -> bool {
    const APPLICATION_ID_AT: u64 = 68;
    let mut id = [0; 4];
    path.is_file()
        && std::fs::File::open(path)
            .and_then(|file| file.read_exact_at(&mut id, APPLICATION_ID_AT))
            .is_ok()
        && i32::from_be_bytes(id) == APPLICATION_ID
}

/// For a file that is about to be written.
pub fn ensure_no_trail(path: &Path) -> anyhow::Result<()> {
    anyhow::ensure!(
        !is_trail(path),
        "{} is a trail, which writing there would destroy; name another file",
        path.display()
    );
    Ok(())
}
