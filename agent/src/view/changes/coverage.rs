//! Says what a new snapshot holds, and what it does not.

use crate::changes::listing::SkipReason;
use crate::changes::path::{self, FilePath};
use crate::changes::snapshot::{SnapshotCoverage, SnapshotLimits};
use crate::view::text::{and_more, bytes, clip_middle, count, escape};

const NAMES_SHOWN: usize = 3;
const NAME_WIDTH: usize = 48;

pub fn coverage_lines(
    coverage: &SnapshotCoverage,
    root: &[u8],
    limits: SnapshotLimits,
) -> Vec<String> {
    let (files, size) = (count(coverage.files, "file"), bytes(coverage.bytes));
    let mut lines = vec![format!(
        "kept a snapshot of {}: {files}, {size}",
        escape(&path::display(root))
    )];
    let mut add = |names: Vec<String>, reason: &str| {
        if !names.is_empty() {
            lines.push(format!(
                "not in the snapshot: {} ({reason})",
                first_names(&names)
            ));
        }
    };
    for (wanted, reason) in [
        (SkipReason::Rebuildable, "can be rebuilt"),
        (SkipReason::Configured, "in `snapshot.skip`"),
        (SkipReason::OwnData, "sandtrail's own data"),
        (SkipReason::OtherFileSystem, "on another file system"),
        (SkipReason::Unreadable, "cannot be read"),
        (SkipReason::OverLimit, "too many files"),
    ] {
        let folders = coverage
            .skipped_folders
            .iter()
            .filter(|(_, its)| *its == wanted);
        add(
            folders
                .map(|(folder, _)| path::display(folder) + "/")
                .collect(),
            reason,
        );
    }
    let names = |files: &[FilePath]| files.iter().map(|it| path::display(it)).collect();
    add(
        names(&coverage.too_large),
        &format!("over `snapshot.max_file_size`, {}", bytes(limits.file_size)),
    );
    add(
        names(&coverage.left_over),
        &format!(
            "no room within `snapshot.max_run_size`, {}",
            bytes(limits.run_size.min(limits.total_size))
        ),
    );
    add(names(&coverage.unreadable), "cannot be read");
    lines
}

/// As in "a, b, c and 2 more", escaped.
pub(super) fn first_names(names: &[String]) -> String {
    let shown = names
        .iter()
        .take(NAMES_SHOWN)
        .map(|name| clip_middle(&escape(name), NAME_WIDTH));
    let list = Vec::from_iter(shown).join(", ");
    if names.len() > NAMES_SHOWN {
        format!("{list} {}", and_more(names.len() - NAMES_SHOWN))
    } else {
        list
    }
}
