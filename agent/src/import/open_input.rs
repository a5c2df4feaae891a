//! One log that is open for import: detecting its format, and reading ahead to its next claim.

use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::event::{Time, Trust};
use crate::source::Claim;
use crate::source::logs::content::{self, TextReader};
use crate::source::logs::stores::{Store, StoreText};
use crate::source::logs::{BANNER_LINES_MAX, LogFormat, LogReader};
use crate::trail::is_trail;

pub struct OpenInput {
    text: Option<TextReader<'static>>,
    pub reader: LogReader,
    pub claims: VecDeque<Claim>,
    pub failure: Option<String>,
}

impl OpenInput {
    pub fn of_file(
        path: &Path,
        format: Option<LogFormat>,
        bar: &ProgressBar,
    ) -> io::Result<OpenInput> {
        let file = File::open(path)?;
        let written = modified(&file.metadata()?)?;
        OpenInput::new(
            bar.wrap_read(file),
            std::path::absolute(path)?.display().to_string(),
            format,
            written,
        )
    }

    pub fn of_store(
        store: Box<dyn Store>,
        path: &Path,
        format: LogFormat,
    ) -> io::Result<OpenInput> {
        let name = path.display().to_string();
        OpenInput::new(
            StoreText::new(store),
            name,
            Some(format),
            modified(&path.metadata()?)?,
        )
    }

    pub fn new(
        bytes: impl Read + Send + 'static,
        name: String,
        format: Option<LogFormat>,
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

    /// Reads up to the first record, and returns the format, or why this is not a log.
    pub fn recognise(&mut self, wanted: Option<LogFormat>) -> Result<LogFormat> {
        let is_unsure = |it: &LogReader| {
            it.progress.counts.records == 0 && it.progress.counts.lines <= BANNER_LINES_MAX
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
            (Some(found), _) if progress.counts.records > 0 || *has_recognised_line => Ok(*found),
            _ if self.failure.is_some() => {
                bail!(io::Error::other(self.failure.clone().unwrap_or_default()))
            }
            _ if progress.counts.lines == 0 => bail!("it is empty"),
            _ if is_trail(Path::new(&self.reader.name)) => {
                bail!("it is a trail already, which `sandtrail events` can show")
            }
            _ if *has_non_utf8_line => {
                bail!(
                    "it is not text in UTF-8, or in UTF-16 with a byte-order mark; if it is \
                     a log, convert it with iconv. The formats are {}",
                    LogFormat::names()
                )
            }
            (_, Some(wanted)) => bail!(
                "it holds no record of {}; the formats are {}",
                wanted.name,
                LogFormat::names()
            ),
            _ => bail!(
                "it is a log of no known format; the formats are {}",
                LogFormat::names()
            ),
        }
    }

    /// The time of the next claim; `None` at the end.
    pub fn next_time(&mut self) -> Option<Time> {
        while self.claims.is_empty() && self.text.is_some() {
            self.read_line();
        }
        self.claims.front().map(|claim| claim.event.time)
    }

    fn read_line(&mut self) {
        let Some(text) = &mut self.text else {
            return;
        };
        let has_line = match self.reader.read_line(text, true) {
            Ok(has_line) => has_line,
            Err(error) => {
                self.failure = Some(format!(
                    "{}: {error}, after {} bytes",
                    self.reader.name, self.reader.progress.offset
                ));
                self.reader.report_unreadable(error.to_string());
                false
            }
        };
        if !has_line {
            self.text = None;
            self.reader.flush(true);
        }
        self.claims.extend(self.reader.take_claims());
    }
}

fn modified(status: &Metadata) -> io::Result<Time> {
    Ok(jiff::Timestamp::try_from(status.modified()?).map_or_else(|_| Time::now(), Time::from))
}
