//! Finding a run's transcript without probes, by its working folder and its start time.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::launch::AgentLaunch;
use super::locations::{
    is_subagent_transcript, session_id_in_arguments, session_id_in_path, working_folder_in,
};
use super::{LogFormat, file};
use crate::agents::Profiles;

/// How much of a transcript's start is searched for its folder.
const START_MAX: u64 = 1 << 20;

/// Finds the transcripts of the agent that a run starts. It is sent to the collector.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TranscriptSearch {
    pub format: String,
    glob: String,
    folder: PathBuf,
    /// The command may continue an earlier conversation.
    may_resume: bool,
    /// The conversation's id, if the command gives it.
    id: Option<String>,
    #[serde(skip)]
    state: SearchState,
}

#[derive(Clone, Debug, Default)]
struct SearchState {
    /// The size of each transcript when the run began.
    before: Option<BTreeMap<PathBuf, u64>>,
    /// Whether each transcript seen so far belongs to the run.
    decided: BTreeMap<PathBuf, bool>,
    chosen: Option<PathBuf>,
    has_warned: bool,
    warning: Option<String>,
}

impl TranscriptSearch {
    /// `None` unless the command starts a known agent. `home` is the user's home folder.
    pub fn for_command(
        argv: &[OsString],
        home: Option<PathBuf>,
        profiles: &Profiles,
    ) -> Option<TranscriptSearch> {
        let launch = AgentLaunch::parse(argv, profiles)?;
        let folder = launch.working_folder()?;
        Some(TranscriptSearch {
            format: launch.format.into(),
            glob: launch.transcript_glob(&folder, home)?,
            folder,
            may_resume: launch.may_resume(),
            id: session_id_in_arguments(launch.agent, &launch.arguments),
            state: SearchState::default(),
        })
    }

    /// The run's transcripts. The first call only records what existed before the run.
    pub fn paths(&mut self) -> Vec<(PathBuf, LogFormat)> {
        let mut candidates = Vec::new();
        let mut subagents = Vec::new();
        for path in self.new_transcripts() {
            let head = read_head(&path);
            let Some(folder) = working_folder_in(&head) else {
                continue;
            };
            if is_subagent_transcript(&path, &head) {
                subagents.push((path, head));
            } else if folder == self.folder {
                candidates.push(path);
            } else {
                self.state.decided.insert(path, false);
            }
        }
        self.choose(candidates);
        if let Some(chosen) = &self.state.chosen {
            let session = session_id_in_path(chosen);
            for (path, head) in subagents {
                self.state.decided.insert(path, head.contains(&session));
            }
        }
        let Ok(format) = LogFormat::named(&self.format) else {
            return Vec::new();
        };
        let own = self.state.decided.iter().filter(|(_, is_own)| **is_own);
        own.map(|(path, _)| (path.clone(), format)).collect()
    }

    /// The undecided transcripts that have appeared, or have been resumed, since the run began.
    fn new_transcripts(&mut self) -> Vec<PathBuf> {
        let files = glob::glob(&self.glob).into_iter().flatten().flatten();
        let mut sizes: BTreeMap<_, _> = files
            .filter_map(|path| Some((path.clone(), path.metadata().ok()?.len())))
            .collect();
        let before = self.state.before.get_or_insert_with(|| sizes.clone());
        sizes.retain(|path, size| {
            let is_new = before
                .get(path)
                .is_none_or(|old_size| self.may_resume && old_size != size);
            is_new && !self.state.decided.contains_key(path)
        });
        sizes.into_keys().collect()
    }

    fn choose(&mut self, candidates: Vec<PathBuf>) {
        let state = &mut self.state;
        let own = match &self.id {
            Some(id) => candidates
                .iter()
                .find(|path| session_id_in_path(path) == *id),
            None if candidates.len() == 1 && !state.has_warned => candidates.first(),
            None => None,
        };
        state.chosen = state.chosen.take().or(own.cloned());
        let others: Vec<_> = candidates
            .iter()
            .filter(|path| Some(*path) != state.chosen.as_ref())
            .collect();
        if !others.is_empty() && self.id.is_none() {
            let names: Vec<_> = state
                .chosen
                .iter()
                .chain(others)
                .map(|path| path.display().to_string())
                .collect();
            let consequence = if state.chosen.is_some() {
                "only the first is read, and it may be the wrong one"
            } else {
                "none is read"
            };
            state.has_warned = true;
            state.warning = Some(format!(
                "two conversations fit this run's folder and time, so {consequence}: {}. \
                 `sandtrail import` reads the right one",
                names.join(", ")
            ));
        }
        state.decided.extend(
            candidates
                .into_iter()
                .map(|path| (path.clone(), Some(path) == state.chosen)),
        );
    }

    pub fn take_warning(&mut self) -> Option<String> {
        self.state.warning.take()
    }

    /// What to say at the end, if nothing was found.
    pub fn not_found_warning(&self) -> Option<String> {
        if self.state.chosen.is_some() || self.state.has_warned {
            return None;
        }
        Some(format!(
            "no transcript of this run appeared at {}; if it is elsewhere, name it with --log",
            self.glob
        ))
    }
}

fn read_head(path: &Path) -> String {
    let mut start = Vec::new();
    let _ = file::open(path).and_then(|file| file.take(START_MAX).read_to_end(&mut start));
    String::from_utf8_lossy(&start).into_owned()
}
