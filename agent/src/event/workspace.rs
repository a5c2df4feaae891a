//! What `run` saw of its working folder, which the probes cannot tell.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Cause, Time, is_false};

/// `run` lists its folder before the command starts, and looks again at the paths that changed.
/// A long list is spread over several events. On `sandbox.start`, it only names the folders.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workspace {
    /// The working folder, or the folder of `--snapshot`.
    pub root: String,
    /// The user's home folder, and the one that `TMPDIR` names.
    pub home: Option<String>,
    pub temp: Option<String>,
    /// The folder's contents were kept.
    #[serde(default, skip_serializing_if = "is_false")]
    pub snapshot: bool,
    /// On `sandbox.start`: symbolic links that may give a credential or a start-up file another name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<KnownLink>,
    /// What the run destroyed that git cannot give back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<Loss>,
    /// The command that undoes the run, if there is a snapshot.
    pub undo: Option<String>,
    /// Any other path in the folder that the run changed did not exist before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileFact>,
    /// There were too many files to tell of, so a path that is left out may have existed.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in `root`, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

impl Workspace {
    /// How many such events a trail may have.
    pub const PARTS_MAX: usize = 256;
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileFact {
    /// Relative to the root.
    pub path: String,
    /// What was there before the run.
    pub before: Option<FileKind>,
    /// Given for a file that had several names.
    pub inode: Option<u64>,
    /// How it ended, if the events suggest otherwise.
    pub end: Option<FileEnd>,
    /// Some bytes were not UTF-8: in `path`, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    #[default]
    File,
    Link,
    Folder,
    /// A folder whose contents were not listed.
    UnlistedFolder,
    /// A socket, a pipe or a device.
    Special,
}

impl FileKind {
    pub fn is_folder(self) -> bool {
        matches!(self, FileKind::Folder | FileKind::UnlistedFolder)
    }

    pub fn has_content(self) -> bool {
        matches!(self, FileKind::File | FileKind::Link)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileEnd {
    /// Nothing ever changed it, although it may have been opened for writing.
    Untouched,
    /// It ended as it began.
    Same,
    /// It ended as a file or a link that is new, or that differs from the one before.
    File,
    Folder,
    Absent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KnownLink {
    pub path: String,
    /// Absolute, with every link resolved.
    pub target: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Loss {
    /// Absolute, as it was before the run. For what a repository has lost, its `.git`.
    pub path: String,
    /// The branch, or the stash's message.
    pub name: Option<String>,
    pub what: LostWork,
    pub how: Destruction,
    /// The snapshot has a copy.
    #[serde(default, skip_serializing_if = "is_false")]
    pub kept: bool,
    /// These four are of the event that destroyed it.
    pub seq: u64,
    pub time: Time,
    pub program: Option<String>,
    pub cause: Option<Cause>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum LostWork {
    Repository,
    /// Commits that no branch or tag leads to any more.
    Commits,
    Stash,
    /// Edits to a tracked file, staged or not.
    Uncommitted,
    /// A file that is in no repository, or that its repository does not track.
    Untracked,
    /// It could not be found out whether git has the file.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Destruction {
    Deleted,
    Emptied,
    RolledBack,
    /// Another file was moved over it.
    Replaced,
}
