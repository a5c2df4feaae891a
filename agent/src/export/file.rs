//! OCSF as lines of JSON, on stdout or in a file. Only the daemon, which never ends, rotates its file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{ExportRecord, ExportTarget, SendOutcome, Sink, Sinks, fill_batch, ocsf};
use crate::trail::ensure_not_a_trail;

const FILE_MAX: u64 = 128 << 20;
/// How many full files are kept, as `NAME.1` and so on.
const ROTATED_FILES_MAX: usize = 4;
const LINE_MAX: usize = 256 * 1024;
const WRITE_MAX: usize = 1 << 20;

struct FileSink {
    /// With no path, stdout.
    path: Option<PathBuf>,
    rotates: bool,
}

pub fn open(target: &ExportTarget) -> Result<Sinks> {
    if target.is_stdout() {
        return Ok(vec![Box::new(FileSink {
            path: None,
            rotates: false,
        })]);
    }
    let path = std::path::absolute(&target.address)?;
    ensure_not_a_trail(&path)?;
    append_to(&path).with_context(|| format!("cannot write {}", target.address))?;
    Ok(vec![Box::new(FileSink {
        path: Some(path),
        rotates: target.rotates,
    })])
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o640)
        .open(path)
}

/// The file is opened each time, so that others can rotate it too.
fn append(path: &Path, text: &str, rotates: bool) -> io::Result<()> {
    if rotates && fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() >= FILE_MAX) {
        let numbered = |number: usize| path.with_added_extension(number.to_string());
        for number in (1..ROTATED_FILES_MAX).rev() {
            let _ = fs::rename(numbered(number), numbered(number + 1));
        }
        fs::rename(path, numbered(1))?;
    }
    let mut file = append_to(path)?;
    let before = file.metadata()?.len();
    // Half a line would spoil the first of the next try.
    file.write_all(text.as_bytes())
        .inspect_err(|_| _ = file.set_len(before))
}

impl Sink for FileSink {
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome) {
        let lines = fill_batch(
            entries
                .iter()
                .map(|entry| ocsf::line(entry, LINE_MAX) + "\n"),
            String::len,
            WRITE_MAX,
        );
        let outcome = match &self.path {
            Some(path) => append(path, &lines.concat(), self.rotates)
                .map_err(|error| SendOutcome::Retry(None, error.to_string())),
            None => {
                let text = crate::view::escape_json(lines.concat());
                io::stdout()
                    .write_all(text.as_bytes())
                    .map_err(|error| SendOutcome::Rejected(error.to_string()))
            }
        };
        (lines.len(), outcome.err().unwrap_or(SendOutcome::Accepted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_is_rotated_and_the_oldest_goes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        for round in 0..6 {
            append_to(&path).unwrap().set_len(FILE_MAX + round).unwrap();
            append(&path, "line\n", true).unwrap();
        }
        let excess = |name: &str| {
            fs::metadata(folder.path().join(name))
                .map(|found| found.len() - FILE_MAX)
                .ok()
        };
        assert_eq!(
            ["a.json.1", "a.json.4", "a.json.5"].map(excess),
            [Some(5), Some(2), None]
        );
        assert_eq!(fs::read_to_string(&path).unwrap(), "line\n");

        append_to(&path).unwrap().set_len(FILE_MAX).unwrap();
        append(&path, "kept\n", false).unwrap();
        assert_eq!(["a.json", "a.json.1"].map(excess), [Some(5), Some(5)]);
        assert_eq!(excess("a.json.4"), Some(2));
    }
}
