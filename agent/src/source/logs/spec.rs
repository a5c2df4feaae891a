//! `FORMAT:GLOB`: logs that the user has named.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::LogFormat;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LogSpec {
    pub format: LogFormat,
    /// Absolute.
    pub glob: String,
}

impl LogSpec {
    /// Every file with this ending in a folder.
    pub fn in_folder(format: &str, folder: &Path, ending: &str) -> Result<LogSpec> {
        Ok(LogSpec {
            format: LogFormat::named(format)?,
            glob: format!("{}/*{ending}", escape(folder)),
        })
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        glob::glob(&self.glob).into_iter().flatten().flatten()
    }
}

pub fn escape(path: &Path) -> String {
    Pattern::escape(&path.to_string_lossy())
}

impl FromStr for LogSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<LogSpec> {
        let usage = || {
            format!(
                "give FORMAT:GLOB, as in 'codex:logs/*.jsonl'; the formats are {}",
                LogFormat::names()
            )
        };
        let (format, glob) = text
            .split_once(':')
            .filter(|(_, glob)| !glob.is_empty())
            .with_context(usage)?;
        let format = LogFormat::named(format)?;
        // No shell expands a tilde after a colon.
        let (base, rest) = match glob.strip_prefix("~/") {
            Some(rest) => (
                std::env::home_dir().context("there is no home folder")?,
                rest,
            ),
            None if glob.starts_with('/') => (PathBuf::new(), &glob[1..]),
            None => (std::env::current_dir()?, glob),
        };
        let literal = Path::new("/").join(&base).join(rest);
        ensure!(
            !literal.is_dir(),
            "{glob} is a folder; name the logs in it, as in '{}/**/*.jsonl'",
            glob.trim_end_matches('/')
        );
        let glob = if literal.exists() {
            escape(&literal)
        } else {
            format!("{}/{rest}", escape(&base).trim_end_matches('/'))
        };
        Pattern::new(&glob)
            .map_err(|error| anyhow::anyhow!("{rest} is not a valid glob: {}", error.msg))?;
        Ok(LogSpec { format, glob })
    }
}

impl TryFrom<String> for LogSpec {
    type Error = Error;

    fn try_from(text: String) -> Result<LogSpec> {
        let (format, glob) = text
            .split_once(":/")
            .context("give FORMAT:GLOB, with a glob that starts at /")?;
        Pattern::new(glob)
            .map_err(|error| anyhow::anyhow!("/{glob} is not a valid glob: {}", error.msg))?;
        Ok(LogSpec {
            format: LogFormat::named(format)?,
            glob: format!("/{glob}"),
        })
    }
}

impl From<LogSpec> for String {
    fn from(spec: LogSpec) -> String {
        format!("{}:{}", spec.format.name, spec.glob)
    }
}
