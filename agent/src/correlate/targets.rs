//! The paths and hosts that a call names, as they are kept while the call can explain events.

use std::collections::BTreeSet;

use crate::model::paths::is_within;

/// How many paths, and how many hosts, are taken from one call.
const TARGETS_MAX: usize = 256;
const FOLDERS_MAX: usize = 4;
/// Anything longer is no path.
const TARGET_LEN_MAX: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Targets {
    /// What the agent may open for the call in its own process.
    pub paths: BTreeSet<NamedPath>,
    /// The words of its commands. They only tell apart calls that a process is already bound to.
    pub command_paths: BTreeSet<NamedPath>,
    /// Where it says that it works. Its relative paths may start there.
    pub folders: BTreeSet<NamedPath>,
    pub hosts: BTreeSet<String>,
    /// It has a command, or some text that may be one and no path.
    pub may_be_command: bool,
    /// A command of it gets a path from a variable or from another command, so it may touch any.
    pub has_computed_paths: bool,
    /// It named more than can be kept.
    pub is_truncated: bool,
}

/// A path as a call gives it, with its `.` and `..` worked out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamedPath {
    pub start: PathStart,
    /// The rest, with a slash in front of each component.
    pub rest: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathStart {
    Root,
    Home,
    /// This many folders above the working folder.
    Relative(usize),
}

impl NamedPath {
    fn new(text: &str) -> Option<NamedPath> {
        if text.is_empty() || text.len() > TARGET_LEN_MAX || text.contains('\n') {
            return None;
        }
        let (mut start, text) = match text.split_once('/') {
            Some(("", rest)) => (PathStart::Root, rest),
            Some(("~", rest)) => (PathStart::Home, rest),
            _ => (PathStart::Relative(0), text),
        };
        let mut rest = String::new();
        for component in text.split('/') {
            match (component, rest.rfind('/'), &mut start) {
                ("" | ".", ..) => {}
                ("..", Some(last), _) => rest.truncate(last),
                ("..", None, PathStart::Relative(above)) => *above += 1,
                ("..", None, _) => {}
                _ => rest.extend(["/", component]),
            }
        }
        Some(NamedPath { start, rest })
    }

    /// The absolute path, for a tool that works in `folder`. The root itself is empty.
    pub fn resolve(&self, folder: &str) -> String {
        let mut base = folder.trim_end_matches('/');
        match self.start {
            PathStart::Root | PathStart::Home => base = "",
            PathStart::Relative(above) => {
                for _ in 0..above.min(base.len()) {
                    base = base.rsplit_once('/').map_or("", |(parent, _)| parent);
                }
            }
        }
        [base, &self.rest].concat()
    }

    /// Whether `path` is this one, or lies beneath it.
    pub fn contains(&self, path: &str, folder: &str) -> bool {
        self.start != PathStart::Home && is_within(path, &self.resolve(folder))
    }
}

impl Targets {
    /// Adds the paths that a report of the call names. Its hosts are kept as keys.
    pub fn merge(&mut self, other: &Targets) {
        let lists = [
            (&mut self.paths, &other.paths),
            (&mut self.command_paths, &other.command_paths),
            (&mut self.folders, &other.folders),
        ];
        for (own, more) in lists {
            own.extend(
                more.iter()
                    .take((2 * TARGETS_MAX).saturating_sub(own.len()))
                    .cloned(),
            );
        }

        self.may_be_command |= other.may_be_command;
        self.has_computed_paths |= other.has_computed_paths;
    }

    /// How many paths a matcher may have to compare an event with.
    pub fn path_count(&self) -> usize {
        self.paths.len() + self.command_paths.len()
    }

    pub fn add_path(&mut self, path: &str) {
        self.is_truncated |= !insert_bounded(&mut self.paths, NamedPath::new(path), TARGETS_MAX);
    }

    /// Without it, an event of a kept shell is at worst ambiguous, so the limit loses nothing.
    pub fn add_command_path(&mut self, path: &str) {
        insert_bounded(&mut self.command_paths, NamedPath::new(path), TARGETS_MAX);
    }

    pub fn add_folder(&mut self, path: &str) {
        insert_bounded(&mut self.folders, NamedPath::new(path), FOLDERS_MAX);
    }

    pub fn add_host(&mut self, host: &str) {
        let host = host.trim_matches(['[', ']', '.']).to_ascii_lowercase();
        if (1..=TARGET_LEN_MAX).contains(&host.len()) {
            self.is_truncated |= !insert_bounded(&mut self.hosts, Some(host), TARGETS_MAX);
        }
    }
}

/// Returns `false` if there was no room for it.
fn insert_bounded<T: Ord>(targets: &mut BTreeSet<T>, target: Option<T>, limit: usize) -> bool {
    let Some(target) = target.filter(|target| !targets.contains(target)) else {
        return true;
    };
    targets.len() < limit && targets.insert(target)
}
