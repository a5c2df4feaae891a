//! Replaces the text that a call writes to a file with its size.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::detect::file_bodies_in_script;
use crate::event::{Event, Process, Tool};

/// What becomes of file bodies. A later choice keeps less.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum FileBodies {
    /// Store and export them, with secrets masked
    #[default]
    Keep,
    /// Store them in the trail, but export only their size
    OmitFromExports,
    /// Store only their size
    Omit,
}

/// The names of arguments that hold a file's text. They are compared in lower case and without
/// underscores, and may follow a word such as `new`.
const BODY_ENDINGS: [&str; 12] = [
    "body", "content", "contents", "data", "diff", "edit", "lines", "patch", "source", "str",
    "string", "text",
];
const PATH_ENDINGS: [&str; 3] = ["file", "filename", "path"];
/// These hold what is run, even beside a path.
const SCRIPT_NAMES: [&str; 4] = ["cmd", "code", "command", "script"];
const PATCH_STARTS: [&str; 2] = ["*** Begin Patch", "diff --git "];
/// The lines of a patch that name its files.
const PATCH_HEADERS: [&str; 4] = ["*** ", "diff --git ", "--- a/", "+++ "];

/// A body is in a call's arguments, and again in the argv of the shell that the call starts.
pub fn omit_file_bodies(event: &mut Event) {
    if let Some(tool) = event.detail.as_mut().and_then(|it| it.tool.as_mut()) {
        FileBodies::omit_from_call(tool);
    }
    if let Some(process) = event.process.as_mut().filter(|it| it.argv.is_some()) {
        FileBodies::omit_from_process(Arc::make_mut(process));
    }
}

impl FileBodies {
    pub fn omit_from_call(tool: &mut Tool) {
        if let Some(arguments) = &mut tool.arguments {
            omit_in_json(arguments, "", false);
        }
    }

    pub fn omit_from_process(process: &mut Process) {
        for text in process
            .argv
            .iter_mut()
            .flatten()
            .chain(&mut process.command)
        {
            omit_in_text(text);
        }
    }
}

/// `is_about_file` says that this value or an object around it has a path beside it.
fn omit_in_json(value: &mut Value, key: &str, is_about_file: bool) {
    match value {
        Value::String(text) => {
            let is_body = ends_in(key, &BODY_ENDINGS)
                || (text.contains('\n') && !SCRIPT_NAMES.contains(&key));
            // Beside a destination, a source is where a file comes from.
            let is_path =
                key == "source" && text.contains('/') && !text.contains(char::is_whitespace);
            if is_about_file && is_body && !is_path && !is_size(text) {
                *text = size_of(text);
            } else {
                omit_in_text(text);
            }
        }
        Value::Array(items) => {
            for item in items {
                omit_in_json(item, key, is_about_file);
            }
        }
        Value::Object(members) => {
            let has_path = members.keys().any(|key| ends_in(key, &PATH_ENDINGS));
            for (key, member) in members {
                omit_in_json(member, key, is_about_file || has_path);
            }
        }
        _ => {}
    }
}

fn omit_in_text(text: &mut String) {
    let mut bodies = Vec::new();
    for body in file_bodies_in_script(text) {
        // A patch keeps the names of its files.
        let hunks = hunks_of_patch(&text[body.clone()]);
        let is_patch = patch_start(&text[body.clone()]).is_some();
        bodies.extend(
            hunks
                .into_iter()
                .map(|hunk| body.start + hunk.start..body.start + hunk.end),
        );
        bodies.extend((!is_patch).then_some(body));
    }
    if bodies.is_empty() {
        bodies = hunks_of_patch(text);
    }
    bodies.retain(|body| !is_size(text[body.clone()].trim_end()));
    if bodies.is_empty() {
        return;
    }
    let (mut kept, mut copied) = (String::new(), 0);
    for body in bodies {
        kept += &text[copied..body.start];
        kept += &size_of(&text[body.clone()]);
        // The line break stays, since the next line ends the body.
        copied = body.end - usize::from(text[body].ends_with('\n'));
    }
    *text = kept + &text[copied..];
}

fn patch_start(text: &str) -> Option<usize> {
    let is_whole_line =
        |(at, marker): &(usize, &str)| text[at + marker.len()..].starts_with(['\n', '\r', '\\']);
    let marked = text.match_indices(PATCH_STARTS[0]).find(is_whole_line);
    let is_unified =
        text.starts_with("--- ") && text.lines().nth(1).is_some_and(|it| it.starts_with("+++ "));
    marked
        .map(|(at, _)| at)
        .or((is_unified || text.starts_with(PATCH_STARTS[1])).then_some(0))
}

/// The stretches between the headers of a patch, which may be inside a script's string.
fn hunks_of_patch(text: &str) -> Vec<Range<usize>> {
    let Some(mut at) = patch_start(text) else {
        return Vec::new();
    };
    let is_escaped = text[at..]
        .strip_prefix(PATCH_STARTS[0])
        .is_some_and(|it| it.starts_with('\\'));
    let last_start = text.rfind(PATCH_STARTS[0]);
    let mut hunks: Vec<Range<usize>> = Vec::new();
    for line in text[at..].split_inclusive(if is_escaped { "\\n" } else { "\n" }) {
        let end = at + line.len();
        match hunks.last_mut() {
            _ if line.starts_with("*** End Patch") && last_start < Some(at) => break,
            _ if PATCH_HEADERS.iter().any(|header| line.starts_with(header)) => {}
            Some(hunk) if hunk.end == at => hunk.end = end,
            _ => hunks.push(at..end),
        }
        at = end;
    }
    hunks
}

fn ends_in(key: &str, endings: &[&str]) -> bool {
    let key = key.to_ascii_lowercase().replace('_', "");
    endings.iter().any(|ending| key.ends_with(ending))
}

fn size_of(body: &str) -> String {
    format!("[{} bytes]", body.len())
}

/// A trail that has only sizes keeps them as they are when it is exported.
fn is_size(text: &str) -> bool {
    let number = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(" bytes]"));
    number.is_some_and(|number| number.parse::<u64>().is_ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bodies_become_sizes_and_the_rest_stays() {
        let kept = |value: Value| (value.clone(), value);
        let cases = [
            kept(json!("cat <<'END' | bash\nrm -r data\nEND")),
            kept(json!("sh -c \"$(cat <<END\nrm -r data\nEND\n)\"")),
            kept(json!("grep '*** Begin Patch' log\nrm -r data")),
            kept(json!({"source": "/w/a", "destination_path": "/w/b"})),
            (
                json!("cat <<END | sudo tee a\none\nEND"),
                json!("cat <<END | sudo tee a\n[4 bytes]\nEND"),
            ),
            (
                json!(
                    "apply_patch <<'END'\n*** Begin Patch\n*** Delete File: a\n*** Add File: b\n+x\n*** End Patch\nEND"
                ),
                json!(
                    "apply_patch <<'END'\n*** Begin Patch\n*** Delete File: a\n*** Add File: b\n[3 bytes]\n*** End Patch\nEND"
                ),
            ),
            (
                json!({"patch": "--- /dev/null\n+++ b/a\n+x\n"}),
                json!({"patch": "[14 bytes]\n+++ b/a\n[3 bytes]\n"}),
            ),
            (
                json!({"file_path": "a", "content": "one"}),
                json!({"file_path": "a", "content": "[3 bytes]"}),
            ),
            (
                json!({"path": "a", "edits": [{"oldText": "x", "newText": "yz"}], "command": "edit"}),
                json!({"path": "a", "edits": [{"oldText": "[1 bytes]", "newText": "[2 bytes]"}], "command": "edit"}),
            ),
            (
                json!({"query": "a", "text": "b"}),
                json!({"query": "a", "text": "b"}),
            ),
            (
                json!("cat > a <<'END'\none\nEND\npython3 - <<END\nrun()\nEND"),
                json!("cat > a <<'END'\n[4 bytes]\nEND\npython3 - <<END\nrun()\nEND"),
            ),
            (
                json!("eval 'tee a <<'\"'\"'END'\"'\"'\nit'\"'\"'s\nEND'"),
                json!("eval 'tee a <<'\"'\"'END'\"'\"'\n[9 bytes]\nEND'"),
            ),
            (
                json!({"input": "*** Begin Patch\n*** Add File: a\n+x\n+y\n*** End Patch\n"}),
                json!({"input": "*** Begin Patch\n*** Add File: a\n[6 bytes]\n*** End Patch\n"}),
            ),
        ];
        for (mut arguments, expected) in cases {
            for _ in 0..2 {
                omit_in_json(&mut arguments, "", false);
                assert_eq!(arguments, expected);
            }
        }
    }
}
