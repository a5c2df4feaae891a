//! Differences as a patch in git's format, which `git apply` takes.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use foldhash::HashMap;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::history::{PathDifference, SnapshotHistory};
use crate::changes::git_index::{SHA1_LEN, blob_id};
use crate::changes::path;
use crate::changes::state::FileState;
use crate::event::FileKind;

const CONTEXT_LINES: usize = 3;
/// A larger file is given whole, as a binary one is.
const TEXT_MAX: usize = 16 << 20;
/// After this long, a diff is still right, but may be longer than it need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const BINARY_LINE_BYTES: usize = 52;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// One file's part of a patch.
pub struct FilePatch<'a> {
    pub difference: &'a PathDifference,
    /// The lines from `diff --git` on.
    pub header: Vec<u8>,
    pub body: PatchBody,
    /// A hunk may be of the middle of a key, where no pattern would find it.
    pub has_private_key: bool,
}

pub enum PatchBody {
    /// The lines from `---` on. There are none if only a name or a mode has changed.
    Text(Vec<u8>),
    Binary(Vec<u8>),
    /// The content of one side was not kept, so the file must be left out of the patch.
    NotKept,
}

/// One side of a file's patch.
#[derive(Clone, Copy)]
struct PatchSide<'a> {
    path: &'a [u8],
    state: &'a FileState,
}

/// Gives each file's part to `visit`. git takes no patch of its own folder, so that is left out.
pub fn for_each<'a>(
    history: &SnapshotHistory,
    differences: &'a [PathDifference],
    mut visit: impl FnMut(FilePatch<'a>) -> Result<()>,
) -> Result<()> {
    let side = |difference: &'a PathDifference, state: &'a Option<FileState>| {
        let state = state
            .as_ref()
            .filter(|it| it.kind.has_content() && !is_in_git(&difference.path))?;
        Some(PatchSide {
            path: &difference.path,
            state,
        })
    };
    // A file that only moved is one short entry.
    let mut arrivals = HashMap::<_, Vec<usize>>::default();
    for (index, it) in differences.iter().enumerate().rev() {
        if let (None, Some(new)) = (&it.before, side(it, &it.after))
            && let Some(content) = new.state.content.filter(|_| new.state.size > 0)
        {
            arrivals
                .entry((content, git_mode(new.state)))
                .or_default()
                .push(index);
        }
    }
    let mut old_names = HashMap::default();
    let mut moved_away = vec![false; differences.len()];
    for (index, it) in differences.iter().enumerate() {
        if let (Some(old), None) = (side(it, &it.before), &it.after)
            && let Some(content) = old.state.content
            && let Some(arrival) = arrivals
                .get_mut(&(content, git_mode(old.state)))
                .and_then(Vec::pop)
        {
            old_names.insert(arrival, old);
            moved_away[index] = true;
        }
    }
    for (index, difference) in differences
        .iter()
        .enumerate()
        .filter(|(index, _)| !moved_away[*index])
    {
        let old = side(difference, &difference.before).or(old_names.get(&index).copied());
        let new = side(difference, &difference.after);
        let pairs = match (old, new) {
            (None, None) => Vec::new(),
            (Some(old), Some(new)) if old.state.kind != new.state.kind => {
                vec![(Some(old), None), (None, Some(new))]
            }
            pair => vec![pair],
        };
        for (old, new) in pairs {
            let context = || {
                format!(
                    "cannot read the snapshot of {}",
                    path::display(&difference.path)
                )
            };
            if let Some((header, body)) = file_patch(history, old, new).with_context(context)? {
                let has_key = |side: PatchSide| {
                    let content = history
                        .content(side.state)
                        .ok()
                        .flatten()
                        .unwrap_or_default();
                    memchr::memmem::find(&content, b"PRIVATE KEY").is_some()
                        && memchr::memmem::find(&content, b"-----BEGIN ").is_some()
                };
                let has_lines = matches!(&body, PatchBody::Text(lines) if !lines.is_empty());
                let has_private_key = has_lines && old.into_iter().chain(new).any(has_key);
                visit(FilePatch {
                    difference,
                    header,
                    body,
                    has_private_key,
                })?;
            }
        }
    }
    Ok(())
}

pub fn is_in_git(relative: &[u8]) -> bool {
    relative
        .split(|byte| *byte == b'/')
        .any(|part| part == b".git")
}

/// `None` if git would see no difference.
fn file_patch(
    history: &SnapshotHistory,
    old: Option<PatchSide>,
    new: Option<PatchSide>,
) -> Result<Option<(Vec<u8>, PatchBody)>> {
    let Some((from, to)) = old.or(new).zip(new.or(old)) else {
        return Ok(None);
    };
    let (a, b) = (quoted("a/", from.path), quoted("b/", to.path));
    let mut header = format!("diff --git {a} {b}\n");
    let plain_len = header.len();
    let (old_mode, new_mode) = (git_mode(from.state), git_mode(to.state));
    header += &match (old, new) {
        (None, _) => format!("new file mode {new_mode:o}\n"),
        (_, None) => format!("deleted file mode {old_mode:o}\n"),
        _ if from.path != to.path => {
            let (from, to) = (quoted("", from.path), quoted("", to.path));
            format!("similarity index 100%\nrename from {from}\nrename to {to}\n")
        }
        _ if old_mode != new_mode => format!("old mode {old_mode:o}\nnew mode {new_mode:o}\n"),
        _ => String::new(),
    };
    if old.is_some()
        && new.is_some()
        && from.state.content.is_some()
        && from.state.content == to.state.content
    {
        return Ok((header.len() > plain_len).then(|| (header.into(), PatchBody::Text(Vec::new()))));
    }
    let content =
        |side: Option<PatchSide>| side.map_or(Ok(Some(Vec::new())), |it| history.content(it.state));
    let (Some(before), Some(after)) = (content(old)?, content(new)?) else {
        return Ok(Some((header.into(), PatchBody::NotKept)));
    };
    if [&before, &after]
        .iter()
        .any(|it| it.len() > TEXT_MAX || it.contains(&0))
    {
        let id = |side: Option<PatchSide>, bytes: &[u8]| {
            side.map_or("0".repeat(40), |_| blob_id(bytes, SHA1_LEN))
        };
        header += &format!("index {}..{}\n", id(old, &before), id(new, &after));
        return Ok(Some((
            header.into(),
            PatchBody::Binary(binary_patch(&before, &after)?),
        )));
    }
    let mut body = Vec::new();
    if before != after {
        // A tab ends a name that has a space in it.
        let label = |side: Option<PatchSide>, name: String| match side {
            None => "/dev/null".to_owned(),
            Some(_) if name.contains(' ') => name + "\t",
            Some(_) => name,
        };
        write!(body, "--- {}\n+++ {}\n", label(old, a), label(new, b))?;
        write_hunks(&mut body, &before, &after)?;
    }
    Ok(Some((header.into(), PatchBody::Text(body))))
}

fn write_hunks(out: &mut Vec<u8>, before: &[u8], after: &[u8]) -> Result<()> {
    let [old, new]: [Vec<&[u8]>; 2] =
        [before, after].map(|it| it.split_inclusive(|byte| *byte == b'\n').collect());
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    for hunk in group_diff_ops(operations, CONTEXT_LINES) {
        let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else {
            continue;
        };
        // Lines count from 1, but an empty range names the line before it.
        let range = |start: usize, end: usize| {
            format!("{},{}", start + usize::from(end > start), end - start)
        };
        let old_range = range(first.old_range().start, last.old_range().end);
        let new_range = range(first.new_range().start, last.new_range().end);
        writeln!(out, "@@ -{old_range} +{new_range} @@")?;
        for (tag, old_lines, new_lines) in hunk.iter().map(|it| it.as_tag_tuple()) {
            if tag == DiffTag::Equal {
                write_lines(out, b' ', &old[old_lines]);
            } else {
                write_lines(out, b'-', &old[old_lines]);
                write_lines(out, b'+', &new[new_lines]);
            }
        }
    }
    Ok(())
}

fn write_lines(out: &mut Vec<u8>, mark: u8, lines: &[&[u8]]) {
    for line in lines {
        out.push(mark);
        out.extend(*line);
        if !line.ends_with(b"\n") {
            out.extend(b"\n\\ No newline at end of file\n");
        }
    }
}

/// Both contents, so that the patch can be applied in reverse too.
fn binary_patch(before: &[u8], after: &[u8]) -> Result<Vec<u8>> {
    let mut out = b"GIT binary patch\n".to_vec();
    for content in [after, before] {
        writeln!(out, "literal {}", content.len())?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(content)?;
        for line in encoder.finish()?.chunks(BINARY_LINE_BYTES) {
            // A line starts with its length, as A to Z and then a to z.
            let len = line.len() as u8;
            out.push(if len <= 26 {
                b'A' + len - 1
            } else {
                b'a' + len - 27
            });
            for group in line.chunks(4) {
                let mut word = [0; 4];
                word[..group.len()].copy_from_slice(group);
                let value = u32::from_be_bytes(word);
                out.extend(
                    [4, 3, 2, 1, 0].map(|power| BASE_85[(value / 85_u32.pow(power) % 85) as usize]),
                );
            }
            out.push(b'\n');
        }
        out.push(b'\n');
    }
    Ok(out)
}

fn git_mode(state: &FileState) -> u32 {
    match state.kind {
        FileKind::Link => 0o120_000,
        _ if state.mode & 0o100 != 0 => 0o100_755,
        _ => 0o100_644,
    }
}

/// git puts a name in quotes if it has any but plain ASCII characters.
fn quoted(prefix: &str, path: &[u8]) -> String {
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !b"\"\\".contains(byte);
    let escape = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).to_string()
        } else {
            format!("\\{byte:03o}")
        }
    };
    let name: String = path.iter().map(escape).collect();
    if path.iter().all(is_plain) {
        format!("{prefix}{name}")
    } else {
        format!("\"{prefix}{name}\"")
    }
}
