//! The logs of an import: finding them, telling their formats, and reading them all in the order of time.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use walkdir::WalkDir;

use crate::event::{Time, Trust};
use crate::source::Claim;
use crate::source::logs::content::{self, TextReader};
use crate::source::logs::{BANNER_LINES_MAX, Format, LineCounts, LogReader};
use crate::trail::is_trail;

/// Logs whose times overlap are read side by side, up to this many.
const OPEN_MAX: usize = 64;
const BATCH_CLAIMS: usize = 512;
const BATCH_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    /// How many logs there were of each format.
    pub formats: BTreeMap<&'static str, u64>,
    pub bytes: u64,
    #[serde(flatten)]
    pub tally: LineCounts,
    /// Files in a folder that are no logs of the format.
    pub passed_over: u64,
    /// Why some could not be read to their ends.
    pub failures: Vec<String>,
}

pub struct Inputs {
    /// Each with the time of its first event, latest first.
    pending: Vec<(Time, PendingInput)>,
    /// The bytes of all the files, if there is no stream among them.
    pub size: Option<u64>,
    totals: Totals,
}

enum PendingInput {
    File(PathBuf, Format),
    /// What cannot be opened twice.
    Stream(Box<OpenInput>),
}

struct OpenInput {
    text: Option<TextReader<'static>>,
    reader: LogReader,
    claims: VecDeque<Claim>,
    failure: Option<String>,
}

impl Inputs {
    /// Refuses, before anything is written, if any of the paths is no log and holds none. `-` is stdin.
    pub fn find(paths: &[PathBuf], format: Option<Format>) -> Result<Inputs> {
        let mut inputs = Inputs {
            pending: Vec::new(),
            size: Some(0),
            totals: Totals::default(),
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

    fn add_path(&mut self, path: &Path, format: Option<Format>) -> Result<()> {
        let status = path.metadata()?;
        if status.is_file() {
            return self.add_file(path, format);
        } else if !status.is_dir() {
            return self.add_stream(File::open(path)?, &path.to_string_lossy(), format);
        }
        let before = self.pending.len();
        for entry in WalkDir::new(path).sort_by_file_name() {
            let added = entry
                .map_err(|error| io::Error::from(error).into())
                .and_then(|entry| match entry.path() {
                    file if file.is_file() => self
                        .add_file(file, format)
                        .with_context(|| file.display().to_string()),
                    _ => Ok(()),
                });
            match added {
                Err(error) if error.root_cause().is::<io::Error>() => {
                    self.totals.failures.push(format!("{error:#}"))
                }
                Err(_) => self.totals.passed_over += 1,
                Ok(()) => {}
            }
        }
        let wanted = format.map_or_else(
            || format!("any of the formats {}", Format::names()),
            |format| format.name.into(),
        );
        ensure!(
            self.pending.len() > before,
            "{}",
            self.totals
                .failures
                .pop()
                .unwrap_or(format!("it holds no log of {wanted}"))
        );
        Ok(())
    }

    fn add_file(&mut self, path: &Path, format: Option<Format>) -> Result<()> {
        let mut input = OpenInput::of_file(path, None, &ProgressBar::hidden())?;
        // A record that its format's reader takes need not be one that gives the format away.
        if let (None, Some(format)) = (
            input.recognise(format).ok(),
            format.filter(|_| input.reader.format.is_none()),
        ) {
            input = OpenInput::of_file(path, Some(format), &ProgressBar::hidden())?;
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
        format: Option<Format>,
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

    /// Hands over every claim in batches, for as long as `take` wants more.
    pub fn read(mut self, bar: &ProgressBar, take: impl Fn(Vec<Claim>) -> bool) -> Totals {
        let (mut open, mut batch, mut bytes) = (Vec::<OpenInput>::new(), Vec::new(), 0);
        let send = |mut batch: Vec<Claim>| {
            batch.sort_by_key(|claim| claim.event.time);
            take(batch)
        };
        loop {
            open.extract_if(.., |input| input.next_time().is_none())
                .for_each(|input| self.totals.add(input));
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
            bytes *= u64::from(!batch.is_empty());
        }
        send(batch);
        self.totals
    }
}

impl Totals {
    fn add(&mut self, input: OpenInput) {
        if let Some(format) = &input.reader.format {
            *self.formats.entry(format.name).or_default() += 1;
        }
        self.bytes += input.reader.progress.offset;
        self.tally.add(&input.reader.progress.tally);
        self.failures.extend(input.failure);
    }
}

impl OpenInput {
    fn of_file(path: &Path, format: Option<Format>, bar: &ProgressBar) -> io::Result<OpenInput> {
        let file = File::open(path)?;
        let written = jiff::Timestamp::try_from(file.metadata()?.modified()?)
            .map_or_else(|_| Time::now(), Time::from);
        OpenInput::new(
            bar.wrap_read(file),
            std::path::absolute(path)?.display().to_string(),
            format,
            written,
        )
    }

    fn new(
        bytes: impl Read + Send + 'static,
        name: String,
        format: Option<Format>,
        written: Time,
    ) -> io::Result<OpenInput> {
        let reader = LogReader::new(name, format, Trust::Host, false, written);
        Ok(OpenInput {
            text: Some(content::text(bytes)?),
            reader,
            claims: VecDeque::new(),
            failure: None,
        })
    }

    /// Reads up to the first record.
    fn recognise(&mut self, wanted: Option<Format>) -> Result<Format> {
        let is_unsure = |it: &LogReader| {
            it.progress.tally.records == 0 && it.progress.tally.lines <= BANNER_LINES_MAX
        };
        while self.text.is_some() && is_unsure(&self.reader) {
            self.read_line();
        }
        let LogReader {
            format,
            progress,
            has_non_utf8_line,
            has_recognised_line,
            ..
        } = &self.reader;
        match (format, wanted) {
            (Some(found), Some(wanted)) if found.name != wanted.name => {
                bail!(
                    "it is a log of {}, not of {}; leave --format out",
                    found.name,
                    wanted.name
                )
            }
            (Some(found), _) if progress.tally.records > 0 || *has_recognised_line => Ok(*found),
            _ if self.failure.is_some() => {
                bail!(io::Error::other(self.failure.clone().unwrap_or_default()))
            }
            _ if progress.tally.lines == 0 => bail!("it is empty"),
            _ if is_trail(Path::new(&self.reader.name)) => {
                bail!("it is a trail already, which `sandtrail events` can show")
            }
            _ if *has_non_utf8_line => {
                bail!(
                    "it is not text in UTF-8, or in UTF-16 with a byte-order mark; if it is a log, convert it with iconv. The formats are {}",
                    Format::names()
                )
            }
            (_, Some(wanted)) => bail!(
                "it holds no record of {}; the formats are {}",
                wanted.name,
                Format::names()
            ),
            _ => bail!(
                "it is a log of no known format; the formats are {}",
                Format::names()
            ),
        }
    }

    /// The time of the next claim; `None` at the end.
    fn next_time(&mut self) -> Option<Time> {
        while self.claims.is_empty() && self.text.is_some() {
            self.read_line();
        }
        self.claims.front().map(|claim| claim.event.time)
    }

    fn read_line(&mut self) {
        let read = self
            .text
            .as_mut()
            .map_or(Ok(false), |text| self.reader.read_line(text, true));
        if let Err(error) = &read {
            self.failure = Some(format!(
                "{}: {error}, after {} bytes",
                self.reader.name, self.reader.progress.offset
            ));
            self.reader.report_unreadable(error.to_string());
        }
        if !read.unwrap_or(false) {
            self.text = None;
            self.reader.flush(true);
        }
        self.claims.extend(self.reader.take());
    }
}
