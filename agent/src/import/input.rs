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
use crate::source::logs::{LineCounts, LogFormat};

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
    totals: ImportTotals,
}

enum PendingInput {
    File(PathBuf, LogFormat),
    /// A pipe, which cannot be opened a second time.
    Stream(Box<OpenInput>),
}

impl ImportInputs {
    /// Fails, before anything is written, if a path neither is nor contains a log. `-` is stdin.
    pub fn find(paths: &[PathBuf], format: Option<LogFormat>) -> Result<ImportInputs> {
        let mut inputs = ImportInputs {
            pending: Vec::new(),
            size: Some(0),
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
        let before = self.pending.len();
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
                Ok(()) => {}
            }
        }
        if self.pending.len() > before {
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

    fn add_file(&mut self, path: &Path, format: Option<LogFormat>) -> Result<()> {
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
                (Some((_, PendingInput::Stream(input))), _) => open.push(*input),
                (Some((_, PendingInput::File(path, format))), _) => {
                    match OpenInput::of_file(&path, Some(format), bar) {
                        Ok(input) => open.push(input),
                        Err(error) => self
                            .totals
                            .failures
                            .push(format!("{}: {error}", path.display())),
                    }
                }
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
