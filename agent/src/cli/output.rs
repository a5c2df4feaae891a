//! Writing a command's result to stdout or to a file.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::GlobalArgs;
use crate::trail::ensure_not_a_trail;

/// Prints a listener's address: `message` on stderr for a person, and `url` on stdout for a script.
pub(super) fn announce(url: &str, message: &str, global: &GlobalArgs) -> io::Result<()> {
    log::info!("{message}");
    let mut printer = global.printer();
    if global.json {
        printer.object(&serde_json::json!({"url": url}))
    } else if io::stdout().is_terminal() {
        Ok(())
    } else {
        printer.lines([url.to_owned()])
    }
}

/// Prints JSON on one line with `--json`, and otherwise indented.
pub(super) fn print_json(value: &serde_json::Value, global: &GlobalArgs) -> io::Result<()> {
    if global.json {
        writeln!(io::stdout(), "{value}")
    } else {
        writeln!(io::stdout(), "{value:#}")
    }
}

/// Writes a document to its file, which is returned, or else to stdout. With `--json`, the object
/// `json` is printed, with the file's path or the document added.
pub(super) fn write_output<'a>(
    path: Option<&'a Path>,
    text: &str,
    mut json: serde_json::Value,
    global: &GlobalArgs,
) -> Result<Option<&'a Path>> {
    let path = path.filter(|path| *path != "-");
    if let Some(path) = path {
        ensure_not_a_trail(path)?;
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if global.json {
        match path {
            Some(path) => json["path"] = path.to_string_lossy().into(),
            None => json["text"] = text.into(),
        }
        global.printer().object(&json)?;
    } else if path.is_none() {
        io::stdout().write_all(text.as_bytes())?;
    }
    Ok(path)
}

/// Whether stdout's reader has gone, or goes within this time.
pub(super) fn is_stdout_closed(within: Duration) -> bool {
    let stdout = io::stdout();
    let mut closed = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut closed, within.try_into().unwrap_or(PollTimeout::ZERO)) == Ok(1)
}

/// A check must give its exit status even if nobody reads all of its output.
pub(super) fn ignore_broken_pipe(printed: io::Result<()>) -> io::Result<()> {
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
