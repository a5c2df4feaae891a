//! What SQLite's errors mean.

use std::fs::File;
use std::path::Path;

use rusqlite::ErrorCode;

fn code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code)
}

/// Whether it means only that a reader has the trail locked for now.
pub fn is_locked_out(error: &anyhow::Error) -> bool {
    code(error) == Some(ErrorCode::DatabaseBusy)
}

pub fn is_damage(error: &anyhow::Error) -> bool {
    matches!(code(error), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// SQLite does not say why it could not open a file. If that was for want of descriptors, this does.
pub fn with_cause(error: anyhow::Error) -> anyhow::Error {
    let shortage = || (0..4).map(|_| File::open("/dev/null")).collect::<Result<Vec<_>, _>>().err();
    match (code(&error) == Some(ErrorCode::CannotOpen)).then(shortage).flatten() {
        Some(shortage) => anyhow::anyhow!("{shortage}; raise the limit with `ulimit -n`"),
        None => error,
    }
}

pub fn unreadable(error: anyhow::Error, path: &Path) -> anyhow::Error {
    let advice = if is_damage(&error) {
        ", which is damaged or is no trail (`sqlite3 FILE .recover` may save some of it)"
    } else {
        ""
    };
    with_cause(error).context(format!("cannot read the trail {}{advice}", path.display()))
}
