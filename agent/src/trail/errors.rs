//! Classifies SQLite's errors, and explains them to the user.

use std::fmt;
use std::fs::File;
use std::path::Path;

use anyhow::anyhow;
use rusqlite::ErrorCode;

use super::format::is_trail;

/// The message of an error that is about a trail's file, and not about how it was named.
#[derive(Debug)]
struct UnreadableTrail(String);

impl fmt::Display for UnreadableTrail {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub fn is_unreadable(error: &anyhow::Error) -> bool {
    error.is::<UnreadableTrail>()
}

fn code(error: &anyhow::Error) -> Option<ErrorCode> {
    error
        .downcast_ref()
        .and_then(rusqlite::Error::sqlite_error_code)
}

/// Whether the error only means that a reader has the trail locked for a moment.
pub fn is_busy(error: &anyhow::Error) -> bool {
    code(error) == Some(ErrorCode::DatabaseBusy)
}

pub fn is_corrupt(error: &anyhow::Error) -> bool {
    matches!(
        code(error),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
    )
}

/// SQLite does not say why it could not open a file. This checks whether the process has run out
/// of file descriptors, and if so says that instead.
pub fn explain_open_error(error: anyhow::Error) -> anyhow::Error {
    if code(&error) != Some(ErrorCode::CannotOpen) {
        return error;
    }
    let probes: Result<Vec<_>, _> = (0..4).map(|_| File::open("/dev/null")).collect();
    match probes {
        Ok(_) => error,
        Err(shortage) => anyhow!("{shortage}; raise the limit with `ulimit -n`"),
    }
}

pub fn explain_read_error(error: anyhow::Error, path: &Path) -> anyhow::Error {
    if is_corrupt(&error) && !is_trail(path) && path.extension().is_none_or(|it| it != "db") {
        return anyhow!(
            "{} is not a trail; give a sandbox's name, or make a trail of a log with `sandtrail import`",
            path.display()
        );
    }
    let advice = if is_corrupt(&error) {
        ", which is damaged or is not a trail (`sqlite3 FILE .recover` may save some of it)"
    } else {
        ""
    };
    let message = format!("cannot read the trail {}{advice}", path.display());
    explain_open_error(error).context(UnreadableTrail(message))
}

pub fn damage_error(path: &Path, problem: &str) -> anyhow::Error {
    anyhow::Error::msg(UnreadableTrail(format!(
        "cannot read the trail {}, which is damaged: {problem}. `sqlite3 FILE '.backup COPY'` or \
         `sqlite3 FILE .recover` may save some of it, but the result may be wrong",
        path.display()
    )))
}
