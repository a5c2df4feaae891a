//! The tables of a trail, and its versions.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rusqlite::Connection;
use rusqlite_migration::{M, Migrations};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::event::{Event, File, Kind, Sandbox, Source, Time};

/// "sand", so that other SQLite files can be told apart.
pub const APPLICATION_ID: i32 = 0x7361_6e64;

/// One step for each released version. A step never changes once it is released.
///
/// An event is a row of small integers, since most differ only in their time and path. There is no
/// SQL index on `events`: one would cost ten times the insert.
///
/// The table `outlines` of version 2 was an index. It is no longer read or written.
///
/// A trail keeps the version that it was created with, even when it is resumed, because a reader of
/// the earlier release may still be following it.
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
), M::up(
    "DROP TABLE outlines;
     -- The events that have no detail and are no landmarks, packed. They are not in `events`. `seq` is the last one's.
     CREATE TABLE blocks (seq INTEGER PRIMARY KEY, first_seq INTEGER NOT NULL, count INTEGER NOT NULL, events BLOB NOT NULL);",
)];

pub const FIRST_WITH_BLOCKS: usize = 3;

pub const VERSION: usize = STEPS.len();
pub const MIGRATIONS: Migrations = Migrations::from_slice(STEPS);

pub fn version_of(connection: &Connection) -> anyhow::Result<usize> {
    let version: i32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    anyhow::ensure!(
        version as usize <= VERSION,
        "it has format {version}, and this release reads up to {VERSION}; upgrade sandtrail"
    );
    Ok(version as usize)
}

/// The tables whose rows are numbered by the `seq` of an event, or of the last of several.
pub fn tables_by_seq(version: usize) -> &'static [&'static str] {
    match version {
        ..=1 => &["events", "landmarks", "segments"],
        2 => &["events", "landmarks", "outlines", "segments"],
        _ => &["blocks", "events", "landmarks", "segments"],
    }
}

/// Landmarks are the few events that are also listed in a table of their own, so that readers can
/// find them without a scan.
pub fn is_landmark(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::TurnStart
            | Kind::ToolStart
            | Kind::ToolEnd
            | Kind::ToolSeen
            | Kind::InferenceEnd
            | Kind::CauseUpdate
            | Kind::Finding
            | Kind::ProcessLeave
            | Kind::Gap
            | Kind::SandboxStart
            | Kind::ContainerStart
            | Kind::WorkspaceState
            | Kind::SandboxStop
    )
}

/// The header of a trail: what applies to all of its events.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrailHeader {
    pub sandbox: Sandbox,
    pub host: Arc<str>,
    /// Nanoseconds since 1970.
    pub started: i64,
    /// The daemon's key for the sandbox, with which it resumes the trail after a restart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// Whether rules ran while it was recorded, so that the trail holds its own findings.
    #[serde(default, rename = "is_judged")]
    pub has_findings: bool,
    /// Whether its events carry what the agents' profiles say. If not, they get that when read.
    #[serde(default)]
    pub has_labels: bool,
}

impl TrailHeader {
    pub fn new(name: String, user: Option<String>, started: Time) -> TrailHeader {
        // The time, then 30 random bits: ids sort by age.
        let id = ulid::Ulid::generate().to_string()[..16].to_owned();
        let host = crate::sandbox::host::name().into();
        let sandbox = Sandbox {
            id,
            name,
            user,
            ..Sandbox::default()
        };
        TrailHeader {
            sandbox,
            host,
            started: started.0,
            identity: None,
            has_findings: true,
            has_labels: true,
        }
    }
}

/// The fields that many events share, stored once. Its `file` has empty paths.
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

    /// Whether the event has this shape. Faster than building the event's shape to compare.
    pub fn matches(&self, event: &Event) -> bool {
        fn flags(file: &File) -> impl PartialEq {
            let File {
                path: _,
                to: _,
                alias,
                access,
                created,
                emptied,
                symbolic,
                exchanged,
                replaced,
                folder,
                mode,
                owner,
                agent,
                agent_login,
                agent_settings,
                wrapper,
                truncated,
                escaped,
            } = file;
            let labels = (alias, agent, agent_login, agent_settings, wrapper);
            (
                access,
                created,
                emptied,
                symbolic,
                (exchanged, replaced, folder),
                mode,
                owner,
                labels,
                truncated,
                escaped,
            )
        }
        (self.kind, self.source, self.routine, &self.error)
            == (event.kind, event.source, event.routine, &event.error)
            && self.file.as_ref().map(flags) == event.file.as_ref().map(flags)
    }
}

/// Whether a file is a trail. Only the SQLite header is read, so a damaged trail counts too.
pub fn is_trail(path: &Path) -> bool {
    const APPLICATION_ID_AT: u64 = 68;
    let mut id = [0; 4];
    path.is_file()
        && std::fs::File::open(path)
            .and_then(|file| file.read_exact_at(&mut id, APPLICATION_ID_AT))
            .is_ok()
        && i32::from_be_bytes(id) == APPLICATION_ID
}

/// Refuses an output path that would overwrite a trail.
pub fn ensure_not_a_trail(path: &Path) -> anyhow::Result<()> {
    anyhow::ensure!(
        !is_trail(path),
        "{} is a trail, which writing there would destroy; name another file",
        path.display()
    );
    Ok(())
}
