//! The logs of an import: finding them, and merging their claims in order of time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use serde::Serialize;
use walkdir::WalkDir;

use super::open_input::OpenInput;
use crate::event::Time;
use crate::source::Claim;
use crate::source::logs::stores::{
    EventFiles, OpencodeDatabase, Store, StoreFolder, StoreScope, event_number, is_database,
};
use crate::source::logs::{LineCounts, LogFormat};
use crate::trail::is_trail;

/// Logs whose times overlap are read side by side, up to this many.
const OPEN_MAX: usize = 64;
const BATCH_CLAIMS: usize = 512;
const BATCH_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize)]
pub struct ImportTotals {
    /// How many logs there were of each format.
    pub formats: BTreeMap<&'static str, u64>,
    pub bytes: u64,
    #[serde(flatten)]
    pub counts: LineCounts,
    /// Files in a folder that were skipped because they are not logs of the wanted format.
    pub passed_over: u64,
    /// Why some could not be read to their ends.
    pub failures: Vec<String>,
}

pub struct ImportInputs {
    /// Each with the time of its first event, latest first.
    pending: Vec<(Time, PendingInput)>,
    /// The bytes of all the files, if there is no stream among them.
    pub size: Option<u64>,
    /// The names of OpenHands' event files, by folder. Those of one folder are one log.
    event_files: BTreeMap<PathBuf, Vec<PathBuf>>,
    totals: ImportTotals,
}

enum PendingInput {
    File(PathBuf, LogFormat),
    Database(PathBuf),
    /// A folder, and the names of the files in it that are wanted.
    EventFiles(PathBuf, Vec<PathBuf>),
    /// A pipe, which cannot be opened a second time.
    Stream(Box<OpenInput>),
}

impl PendingInput {
    fn open(self, bar: &ProgressBar) -> Result<OpenInput> {
        let of_store = |store: Box<dyn Store>, path: &Path, format: &str| {
            OpenInput::of_store(store, path, LogFormat::named(format)?)
                .with_context(|| path.display().to_string())
        };
        match self {
            PendingInput::Stream(input) => Ok(*input),
            PendingInput::File(path, format) => OpenInput::of_file(&path, Some(format), bar)
                .with_context(|| path.display().to_string()),
            PendingInput::Database(path) => of_store(database_at(&path), &path, "opencode"),
            PendingInput::EventFiles(path, names) => of_store(
                Box::new(EventFiles::chosen(&path, &names)),
                &path,
                "openhands",
            ),
        }
    }
}

fn database_at(path: &Path) -> Box<dyn Store> {
    let folder = StoreFolder::holding(path);
    Box::new(OpencodeDatabase::new(folder, path, StoreScope::default()))
}

impl ImportInputs {
    /// Fails, before anything is written, if a path neither is nor contains a log. `-` is stdin.
    pub fn find(paths: &[PathBuf], format: Option<LogFormat>) -> Result<ImportInputs> {
        let mut inputs = ImportInputs {
            pending: Vec::new(),
            size: Some(0),
            event_files: BTreeMap::new(),
            totals: ImportTotals::default(),
        };
        for path in paths {
            if path == Path::new("-") {
                inputs
                    .add_stream(io::stdin(), "stdin", format)
                    .context("cannot import stdin")?;
            } else {
                inputs
                    .add_path(path, format)
                    .with_context(|| format!("cannot import {}", path.display()))?;
            }
        }
        inputs.add_conversations(format)?;
        inputs.pending.sort_by_key(|(start, _)| *start);
        inputs.pending.reverse();
        Ok(inputs)
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    fn add_path(&mut self, path: &Path, format: Option<LogFormat>) -> Result<()> {
        let status = path.metadata()?;
        if status.is_file() {
            return self.add_file(path, format);
        } else if !status.is_dir() {
            return self.add_stream(File::open(path)?, &path.to_string_lossy(), format);
        }
        self.add_folder(path, format)
    }

    fn add_folder(&mut self, path: &Path, format: Option<LogFormat>) -> Result<()> {
        let mut has_log = false;
        for entry in WalkDir::new(path).sort_by_file_name() {
            let added = match entry {
                Ok(entry) if entry.path().is_file() => self
                    .add_file(entry.path(), format)
                    .with_context(|| entry.path().display().to_string()),
                Ok(_) => continue,
                Err(error) => Err(io::Error::from(error).into()),
            };
            match added {
                Err(error) if error.root_cause().is::<io::Error>() => {
                    self.totals.failures.push(format!("{error:#}"))
                }
                Err(_) => self.totals.passed_over += 1,
                Ok(()) => has_log = true,
            }
        }
        if has_log {
            return Ok(());
        }
        match (self.totals.failures.pop(), format) {
            (Some(failure), _) => bail!("{failure}"),
            (None, Some(format)) => bail!("it holds no log of {}", format.name),
            (None, None) => bail!(
                "it holds no log of any of the formats {}",
                LogFormat::names()
            ),
        }
    }

    fn add_database(&mut self, path: &Path, format: Option<LogFormat>) -> Result<()> {
        let opencode = LogFormat::named("opencode")?;
        if let Some(wanted) = format.filter(|wanted| wanted.name != opencode.name) {
            bail!("it is a SQLite database, not a log of {}", wanted.name);
        }
        let path = path.canonicalize()?;
        let mut input = match OpenInput::of_store(database_at(&path), &path, opencode) {
            // In a folder, another program's database is passed over like any other file.
            Err(error)
                if path
                    .file_name()
                    .is_none_or(|name| !name.as_encoded_bytes().starts_with(b"opencode")) =>
            {
                bail!("{error}")
            }
            input => input?,
        };
        input.recognise(None)?;
        let start = input.next_time().unwrap_or_default();
        self.pending.push((start, PendingInput::Database(path)));
        self.size = None;
        Ok(())
    }

    fn add_conversations(&mut self, format: Option<LogFormat>) -> Result<()> {
        let mut failure = None;
        for (folder, names) in std::mem::take(&mut self.event_files) {
            let conversation = PendingInput::EventFiles(folder.clone(), names.clone());
            let mut input = conversation.open(&ProgressBar::hidden())?;
            if let Err(error) = input.recognise(format) {
                let problem = input
                    .claims
                    .iter()
                    .find_map(|claim| claim.event.detail().gap.as_ref()?.problem.clone());
                let problem = problem.unwrap_or_else(|| error.to_string());
                self.totals
                    .failures
                    .push(format!("{}: {problem}", folder.display()));
                failure = self.totals.failures.last().cloned();
                continue;
            }
            let start = input.next_time().unwrap_or_default();
            self.pending
                .push((start, PendingInput::EventFiles(folder, names)));
            self.size = None;
        }
        match failure {
            Some(failure) if self.pending.is_empty() => bail!("cannot import {failure}"),
            _ => Ok(()),
        }
    }

    fn add_file(&mut self, path: &Path, format: Option<LogFormat>) -> Result<()> {
        if is_database(path) && !is_trail(path) {
            return self.add_database(path, format);
        }
        if format.is_none_or(|format| format.name == "openhands")
            && path.file_name().and_then(event_number).is_some()
            && let Ok(path) = path.canonicalize()
            && let (Some(folder), Some(name)) = (path.parent(), path.file_name())
        {
            let names = self.event_files.entry(folder.to_owned()).or_default();
            names.push(name.into());
            return Ok(());
        }
        let mut input = OpenInput::of_file(path, None, &ProgressBar::hidden())?;
        // A parser accepts more records than detection recognises, so retry with the given format.
        if input.recognise(format).is_err() && format.is_some() && input.reader.format.is_none() {
            input = OpenInput::of_file(path, format, &ProgressBar::hidden())?;
        }
        let format = input.recognise(format)?;
        self.pending.push((
            input.next_time().unwrap_or_default(),
            PendingInput::File(path.to_owned(), format),
        ));
        self.size = self
            .size
            .map(|size| size + path.metadata().map_or(0, |status| status.len()));
        Ok(())
    }

    fn add_stream(
        &mut self,
        stream: impl Read + Send + 'static,
        name: &str,
        format: Option<LogFormat>,
    ) -> Result<()> {
        let mut input = OpenInput::new(stream, name.to_owned(), format, Time::now())?;
        input.recognise(format)?;
        self.pending.push((
            input.next_time().unwrap_or_default(),
            PendingInput::Stream(Box::new(input)),
        ));
        self.size = None;
        Ok(())
    }

    /// Passes every claim to `take` in batches, until that returns false.
    pub fn read(mut self, bar: &ProgressBar, take: impl Fn(Vec<Claim>) -> bool) -> ImportTotals {
        let mut open = Vec::<OpenInput>::new();
        let mut batch = Vec::new();
        let mut bytes = 0;
        let send = |mut batch: Vec<Claim>| {
            batch.sort_by_key(|claim| claim.event.time);
            take(batch)
        };
        loop {
            for finished in open.extract_if(.., |input| input.next_time().is_none()) {
                self.totals.add(finished);
            }
            let next = open
                .iter_mut()
                .enumerate()
                .filter_map(|(index, input)| Some((input.next_time()?, index)))
                .min();
            let is_due = |(start, _): &mut (Time, PendingInput)| {
                open.len() < OPEN_MAX && next.is_none_or(|(time, _)| *start <= time)
            };
            match (self.pending.pop_if(is_due), next) {
                (Some((_, pending)), _) => match pending.open(bar) {
                    Ok(input) => open.push(input),
                    Err(error) => self.totals.failures.push(format!("{error:#}")),
                },
                (None, Some((_, index))) => {
                    let input = &mut open[index];
                    let before = input.reader.progress.offset;
                    batch.extend(input.claims.drain(..));
                    input.next_time();
                    bytes += input.reader.progress.offset - before;
                    if self.size.is_none() {
                        bar.inc(input.reader.progress.offset - before);
                    }
                }
                (None, None) => break,
            }
            if (batch.len() >= BATCH_CLAIMS || bytes >= BATCH_BYTES)
                && !send(std::mem::take(&mut batch))
            {
                break;
            }
            if batch.is_empty() {
                bytes = 0;
            }
        }
        send(batch);
        self.totals
    }
}

impl ImportTotals {
    fn add(&mut self, input: OpenInput) {
        if let Some(format) = &input.reader.format {
            *self.formats.entry(format.name).or_default() += 1;
        }
        self.bytes += input.reader.progress.offset;
        self.counts.add(&input.reader.progress.counts);
        self.failures.extend(input.failure);
    }
}
