//! An OpenHands conversation: `events/event-NUMBER-ID.json` for each event, and beside that folder
//! `base_state.json`, which has the token counts.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use serde_json::{Value, json};

use super::folder::{nanoseconds, settled_version};
use super::{Store, StoreBatch, StoreFolder};
use crate::event::Time;
use crate::source::json::{LazyObject, to_standard_json};
use crate::source::logs::content;
use crate::source::logs::file::FileVersion;

const FILE_MAX: usize = 15 << 20;
const ENTRIES_MAX: usize = 200_000;
const BATCH_FILES: usize = 256;
/// The counts of a reply are looked for until this many later replies have come.
const REPLIES_MAX: usize = 16;
const ID_MAX: usize = 256;

pub struct EventFiles {
    /// The conversation's folder, and the name of the events' folder in it.
    folder: StoreFolder,
    name: PathBuf,
    conversation: String,
    is_subagent: bool,
    /// The files that are known, and have not been read.
    queue: BTreeSet<(u64, PathBuf)>,
    /// The user chose the files, so no others are looked for.
    is_fixed: bool,
    next_number: u64,
    /// The version of the events' folder when it was last listed.
    listed: Option<FileVersion>,
    /// The replies whose counts have not been reported.
    replies: VecDeque<String>,
    /// The reply that may yet turn out to have more calls.
    open_reply: Option<String>,
    usage: HashMap<String, Value>,
    usage_version: Option<FileVersion>,
}

/// The number in the name of an event's file.
pub fn event_number(name: &OsStr) -> Option<u64> {
    let name = name.to_str()?.strip_prefix("event-")?;
    let (number, _) = name.strip_suffix(".json")?.split_once('-')?;
    number.parse::<u32>().ok().map(u64::from)
}

impl EventFiles {
    pub fn new(folder: StoreFolder, path: &Path, next_number: u64) -> EventFiles {
        let mut names = path.iter().rev();
        EventFiles {
            folder,
            name: names.next().unwrap_or_default().into(),
            conversation: names.next().unwrap_or_default().to_string_lossy().into(),
            is_subagent: names.next().is_some_and(|name| name == "subagents"),
            queue: BTreeSet::new(),
            is_fixed: false,
            next_number,
            listed: None,
            replies: VecDeque::new(),
            open_reply: None,
            usage: HashMap::default(),
            usage_version: None,
        }
    }

    /// Only the files of these names, in the folder `path`.
    pub fn chosen(path: &Path, names: &[PathBuf]) -> EventFiles {
        let numbered = |name: &PathBuf| Some((event_number(name.as_os_str())?, name.clone()));
        EventFiles {
            queue: names.iter().filter_map(numbered).collect(),
            is_fixed: true,
            ..EventFiles::new(StoreFolder::holding(path), path, 0)
        }
    }

    fn list(&mut self) -> io::Result<()> {
        let (version, entries) = self.folder.list(&self.name)?;
        if version.is_some() && version == self.listed {
            return Ok(());
        }
        let mut queue = BTreeSet::new();
        for (index, entry) in entries.enumerate() {
            if index >= ENTRIES_MAX {
                return Err(io::Error::other(format!("it has over {ENTRIES_MAX} files")));
            }
            let name = entry?.file_name();
            if let Some(number) = event_number(&name).filter(|it| *it >= self.next_number) {
                queue.insert((number, name.into()));
            }
        }
        self.queue = queue;
        self.listed = version;
        Ok(())
    }

    /// Returns why the file is not an event, if it is not.
    fn add_event(&mut self, name: &Path, batch: &mut StoreBatch) -> io::Result<()> {
        let file = self.folder.open(&self.name.join(name))?;
        let status = file.metadata()?;
        let text = read_json(file)?;
        let event =
            LazyObject::parse(&text).ok_or_else(|| io::Error::other("it is not a JSON object"))?;
        let reply = event
            .text("llm_response_id")
            .filter(|id| id.len() <= ID_MAX);
        if reply != self.open_reply {
            self.open_reply = None;
            self.add_usage(batch);
            self.replies.extend(reply.clone());
            if self.replies.len() > REPLIES_MAX {
                self.replies.pop_front();
            }
        }
        self.open_reply = reply.filter(|_| event.has_string("kind", "ActionEvent"));
        let written = Time(nanoseconds(status.mtime(), status.mtime_nsec()));
        batch.push(&format!(
            r#"{{"openhands":{},"is_subagent":{},"written":"{written}","event":{text}}}"#,
            json!(self.conversation),
            self.is_subagent
        ));
        Ok(())
    }

    /// Reports the counts of the replies that are whole, as far as they have been saved.
    fn add_usage(&mut self, batch: &mut StoreBatch) {
        if self.replies.iter().any(|id| !self.usage.contains_key(id)) {
            // A conversation is whole without its counts.
            let _ = self.load_usage();
        }
        for id in std::mem::take(&mut self.replies) {
            match self.usage.get(&id) {
                Some(usage) if self.open_reply.as_ref() != Some(&id) => {
                    batch.push(&json!({"openhands": self.conversation, "usage": usage}).to_string())
                }
                _ => self.replies.push_back(id),
            }
        }
    }

    fn load_usage(&mut self) -> io::Result<()> {
        let file = self.folder.open(Path::new("base_state.json"))?;
        let version = settled_version(&file.metadata()?);
        if version.is_some() && version == self.usage_version {
            return Ok(());
        }
        self.usage_version = version;
        let text = read_json(file)?;
        let state = LazyObject::parse(&text).unwrap_or_default();
        let models = state.object("stats").object("usage_to_metrics");
        self.usage.clear();
        for name in models.keys().take(REPLIES_MAX) {
            for usage in models.object(name).objects("token_usages") {
                let Some(id) = usage.text("response_id") else {
                    continue;
                };
                let count = |key: &str| usage.get::<u64>(key);
                let counts = json!({
                    "id": id,
                    "model": usage.text("model"),
                    "input": count("prompt_tokens"),
                    "output": count("completion_tokens"),
                    "cache_read": count("cache_read_tokens"),
                    "cache_write": count("cache_write_tokens"),
                });
                self.usage.insert(id, counts);
            }
        }
        Ok(())
    }
}

impl Store for EventFiles {
    fn read(&mut self, is_complete: bool) -> io::Result<StoreBatch> {
        if !self.is_fixed && self.queue.len() <= 1 {
            self.list()?;
        }
        let mut batch = StoreBatch::default();
        for _ in 0..BATCH_FILES {
            let Some((number, name)) = self.queue.first().cloned() else {
                break;
            };
            // A listing can miss a file that arrives meanwhile, and yet show the next one.
            if number > self.next_number && !self.is_fixed && self.listed.is_none() && !is_complete
            {
                self.queue.clear();
                return Ok(batch);
            }
            if let Err(error) = self.add_event(&name, &mut batch) {
                // Older versions write in place, so the last file may not be whole yet.
                if self.queue.len() == 1 && !is_complete {
                    return Ok(batch);
                }
                batch.push_problem(&name.to_string_lossy(), &error.to_string());
            }
            self.queue.pop_first();
            self.next_number = number + 1;
            // One more read follows, in case files have come since the folder was listed.
            batch.has_more = true;
            if batch.is_full() {
                break;
            }
        }
        if is_complete && self.queue.is_empty() {
            self.open_reply = None;
        }
        self.add_usage(&mut batch);
        Ok(batch)
    }

    fn position(&self) -> u64 {
        self.next_number
    }
}

fn read_json(file: File) -> io::Result<String> {
    let mut text = String::new();
    content::text(file)?
        .take(FILE_MAX as u64 + 1)
        .read_to_string(&mut text)?;
    if text.len() > FILE_MAX {
        return Err(io::Error::other("it is larger than 15 MiB"));
    }
    Ok(to_standard_json(text.trim_start_matches('\u{feff}').into()).into_owned())
}
