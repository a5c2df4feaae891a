//! A file's patch as people may see it: escaped, and with its secrets masked.

use std::sync::Arc;

use crate::changes::path;
use crate::changes::snapshot::patch::{FilePatch, PatchBody};
use crate::model::paths::Credential;
use crate::trail::mask_lines;
use crate::view::style::{CALL, CHANGE, ERROR, PLAIN, PROGRAM, STRONG, paint};
use crate::view::text::escape;

#[derive(Clone, Copy, PartialEq)]
pub enum DiffLineKind {
    Header,
    Hunk,
    Context,
    Added,
    Removed,
    Remark,
}

pub struct DiffLine {
    pub kind: DiffLineKind,
    pub text: String,
}

impl DiffLine {
    pub fn remark(text: &str) -> DiffLine {
        DiffLine {
            kind: DiffLineKind::Remark,
            text: format!("({})", escape(text)),
        }
    }

    pub fn painted(&self) -> String {
        let style = match self.kind {
            DiffLineKind::Header => STRONG,
            DiffLineKind::Hunk => CALL,
            DiffLineKind::Context => PLAIN,
            DiffLineKind::Added => PROGRAM,
            DiffLineKind::Removed => ERROR,
            DiffLineKind::Remark => CHANGE,
        };
        paint(style, &self.text)
    }
}

/// `root` is the snapshot's folder.
pub fn diff_lines(patch: &FilePatch, root: &[u8]) -> Vec<DiffLine> {
    let header = String::from_utf8_lossy(&patch.header);
    let header = mask_lines(&Vec::from_iter(header.lines()));
    let mut lines: Vec<_> = header
        .iter()
        .map(|text| DiffLine {
            kind: DiffLineKind::Header,
            text: escape(text),
        })
        .collect();
    lines.extend(remark_on(patch).map(|remark| DiffLine::remark(&remark)));
    let is_credential =
        Credential::at(&path::display(&path::join(root, &patch.difference.path))).is_some();
    match &patch.body {
        PatchBody::NotKept => {}
        PatchBody::Binary(_) => lines.push(DiffLine::remark("a binary or very large file")),
        PatchBody::Text(body) if body.is_empty() => {}
        PatchBody::Text(_) if is_credential || patch.has_private_key => lines.push(
            DiffLine::remark("it holds credentials, so its lines are not shown"),
        ),
        PatchBody::Text(body) => lines.extend(body_lines(&String::from_utf8_lossy(body))),
    }
    lines
}

/// What a reader must know about a file's patch. It is not yet escaped.
pub fn remark_on(patch: &FilePatch) -> Option<String> {
    if matches!(patch.body, PatchBody::NotKept) {
        return Some("left out, because its content was not kept".into());
    }
    let others: Vec<Arc<str>> = [
        &patch.difference.with_earlier[..],
        &patch.difference.with_later,
    ]
    .concat();
    (!others.is_empty()).then(|| {
        format!(
            "this includes changes by {}, since no copy was made in between",
            others.join(", ")
        )
    })
}

fn body_lines(body: &str) -> Vec<DiffLine> {
    // The first two lines repeat the file's names.
    let marked = body
        .split_terminator('\n')
        .skip(2)
        .map(|line| line.split_at_checked(1).unwrap_or(("", line)));
    let (marks, texts): (Vec<_>, Vec<_>) = marked.unzip();
    let line = |(mark, text): (&str, String)| DiffLine {
        kind: match mark {
            "@" => DiffLineKind::Hunk,
            "+" => DiffLineKind::Added,
            "-" => DiffLineKind::Removed,
            _ => DiffLineKind::Context,
        },
        text: format!("{mark}{}", escape(&text.replace('\t', "    "))),
    };
    marks
        .into_iter()
        .zip(mask_lines(&texts))
        .map(line)
        .collect()
}
