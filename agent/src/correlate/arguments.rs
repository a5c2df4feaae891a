//! Reads a call's arguments for what may be a command, a path or a host.
//!
//! Any string may be any of those, whatever its key is called. A key that says what its value is
//! makes that value stronger evidence.

use serde_json::Value;
use url::Url;

use super::literals::literal_runs;
use super::targets::Targets;
use crate::event::Tool;
use crate::model::shell::Script;

/// How many strings of one call are tried as commands.
const COMMANDS_MAX: usize = 256;
/// A string whose key does not call it a command is parsed as one only up to this length.
const GUESSED_SCRIPT_LEN_MAX: usize = 16 * 1024;

const SHELL_KEY_PARTS: &[&str] = &["command", "cmd", "argv"];
const CODE_KEYS: &[&str] = &["code", "script"];
/// The keys under which a call can give the arguments of its command apart from the program.
const ARGUMENT_KEYS: &[&str] = &["args", "arguments"];
const FOLDER_KEY_PARTS: &[&str] = &["dir", "folder", "cwd"];
const PATH_KEY_PARTS: &[&str] = &["path", "file"];
const HOST_KEY_PARTS: &[&str] = &["host", "domain", "address"];
/// Such a string is data, if the call has a command or a path besides.
const TEXT_KEY_PARTS: &[&str] = &["content", "text", "str", "body"];
/// The same, and it is never typed into a shell.
const PROSE_KEY_PARTS: &[&str] = &[
    "description",
    "pattern",
    "prompt",
    "query",
    "question",
    "reason",
    "summary",
    "thought",
];
/// How the lines that name a file begin, in the patch format that OpenAI's models write.
const PATCH_LINE_STARTS: &[&str] = &[
    "*** Add File: ",
    "*** Update File: ",
    "*** Delete File: ",
    "*** Move to: ",
];

/// What one source reports of a call's start.
pub struct CallReport<'a> {
    pub tool: &'a Tool,
    pub commands: Vec<CallCommand>,
    pub targets: Targets,
    can_parse: bool,
}

/// Something in the arguments that may be a command.
pub struct CallCommand {
    /// Its key says that it is a command.
    pub is_declared: bool,
    /// As a shell would be given it. `None` for a list of words.
    pub text: Option<String>,
    pub script: Option<Script>,
    /// As a program would be given it.
    pub words: Option<Vec<String>>,
}

/// What a key says of its value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum KeyKind {
    Shell,
    Folder,
    Path,
    Host,
    Code,
    Text,
    Prose,
    Other,
}

impl KeyKind {
    fn of(key: &str) -> KeyKind {
        let key = key.to_ascii_lowercase();
        let has = |parts: &[&str]| parts.iter().any(|part| key.contains(part));
        if has(SHELL_KEY_PARTS) {
            KeyKind::Shell
        } else if CODE_KEYS.contains(&key.as_str()) {
            KeyKind::Code
        } else if has(FOLDER_KEY_PARTS) {
            KeyKind::Folder
        } else if has(PROSE_KEY_PARTS) && !key.contains("path") {
            KeyKind::Prose
        } else if has(TEXT_KEY_PARTS) && !key.contains("path") {
            KeyKind::Text
        } else if has(PATH_KEY_PARTS) {
            KeyKind::Path
        } else if has(HOST_KEY_PARTS) {
            KeyKind::Host
        } else {
            KeyKind::Other
        }
    }
}

impl<'a> CallReport<'a> {
    /// Without `can_parse`, commands are taken only as text.
    pub fn new(tool: &'a Tool, can_parse: bool) -> CallReport<'a> {
        let mut report = CallReport {
            tool,
            commands: Vec::new(),
            targets: Targets::default(),
            can_parse,
        };
        let Some(arguments) = &tool.arguments else {
            return report;
        };
        let mut values = Vec::new();
        collect_values(KeyKind::Other, arguments, &mut values);
        let has = |wanted: &[KeyKind]| values.iter().any(|(kind, _)| wanted.contains(kind));
        let has_command = has(&[KeyKind::Shell, KeyKind::Code]);
        let has_purpose = has_command || has(&[KeyKind::Path]);
        report.targets.may_be_command =
            has_command || (!has_purpose && values.iter().any(may_be_typed));
        report.add_keys_that_are_paths(arguments);

        // Those whose keys say what they are come first, so that a limit drops only guesses.
        values.sort_by_key(|(kind, _)| *kind);
        let more = ARGUMENT_KEYS
            .iter()
            .find_map(|key| strings(arguments.get(key)?));
        for (kind, value) in values {
            let Some(text) = value.as_str() else {
                report.add_words(strings(value), kind == KeyKind::Shell, more.as_deref());
                continue;
            };
            report.add_patch(text);
            let was_truncated = report.targets.is_truncated;
            match kind {
                KeyKind::Shell | KeyKind::Code => {
                    report.add_declared_command(text, kind, more.as_deref())
                }
                KeyKind::Folder => {
                    report.targets.add_folder(text);
                    // The agent looks at a command's working folder for its own reasons too.
                    if has_command {
                        report.targets.add_command_path(text);
                    } else {
                        report.add_name(text);
                    }
                }
                KeyKind::Path => report.add_name(text),
                KeyKind::Host => {
                    report.add_name(text);
                    report.targets.add_host(text);
                }
                KeyKind::Text | KeyKind::Prose if has_purpose => {}
                KeyKind::Text | KeyKind::Prose | KeyKind::Other => {
                    report.add_unknown(text, has_purpose)
                }
            }
            // Data can hold any number of strings, and few of them are paths.
            if kind >= KeyKind::Code {
                report.targets.is_truncated = was_truncated;
            }
        }
        report
    }

    /// How many bytes [`CallReport::new`] would parse, at the most.
    pub fn cost(tool: &Tool) -> usize {
        let mut values = Vec::new();
        collect_values(
            KeyKind::Other,
            tool.arguments.as_ref().unwrap_or_default(),
            &mut values,
        );
        let has_path = values.iter().any(|(kind, _)| *kind == KeyKind::Path);
        values.retain(|(kind, _)| !has_path || !matches!(kind, KeyKind::Text | KeyKind::Prose));
        values
            .iter()
            .filter_map(|(_, value)| value.as_str())
            .map(str::len)
            .sum()
    }

    /// As in `{"files": {"a.txt": "…"}}`.
    fn add_keys_that_are_paths(&mut self, arguments: &Value) {
        for (key, value) in arguments.as_object().into_iter().flatten() {
            if let Value::Object(files) = value
                && KeyKind::of(key) == KeyKind::Path
            {
                for path in files.keys() {
                    self.targets.add_path(path);
                }
            }
        }
    }

    fn add_declared_command(&mut self, text: &str, kind: KeyKind, more: Option<&[String]>) {
        if more.is_some_and(|more| !more.is_empty()) {
            self.add_words(Some(vec![text.to_owned()]), true, more);
        }
        self.add_script(text, true);
        if kind == KeyKind::Code {
            self.add_literals(text);
        }
    }

    fn add_unknown(&mut self, text: &str, has_purpose: bool) {
        self.add_name(text);
        self.add_script(text, false);
        if !has_purpose {
            self.add_literals(text);
        }
    }

    fn add_literals(&mut self, code: &str) {
        if !self.can_parse {
            return;
        }
        for run in literal_runs(code) {
            for literal in &run {
                self.add_patch(literal);
                self.add_name(literal);
                self.add_script(literal, false);
            }
            if run.len() > 1 {
                self.add_words(Some(run), false, None);
            }
        }
    }

    fn add_script(&mut self, text: &str, is_declared: bool) {
        if text.trim().is_empty() || !self.has_room(is_declared) {
            return;
        }
        let mut script = None;
        if self.can_parse && (is_declared || text.len() <= GUESSED_SCRIPT_LEN_MAX) {
            script = Script::parse(text);
        }
        for command in script.iter().flat_map(|script| &script.commands) {
            let words = command.words.iter().skip(1).chain(&command.files);
            for word in words.filter(|word| word.is_literal && !word.text.starts_with('-')) {
                self.targets.add_command_path(&word.text);
            }
            self.targets.has_computed_paths |= command.computes_a_path();
        }
        self.commands.push(CallCommand {
            is_declared,
            text: Some(text.to_owned()),
            script,
            words: shlex::split(text),
        });
    }

    fn add_words(
        &mut self,
        words: Option<Vec<String>>,
        is_declared: bool,
        more: Option<&[String]>,
    ) {
        let Some(mut words) = words.filter(|words| !words.is_empty()) else {
            return;
        };
        if is_declared {
            words.extend_from_slice(more.unwrap_or_default());
        }
        if self.has_room(is_declared) {
            self.commands.push(CallCommand {
                is_declared,
                text: None,
                script: None,
                words: Some(words),
            });
        }
    }

    fn has_room(&mut self, is_declared: bool) -> bool {
        let same_kind = self
            .commands
            .iter()
            .filter(|it| it.is_declared == is_declared);
        let has_room = same_kind.count() < COMMANDS_MAX;
        self.targets.is_truncated |= !has_room;
        has_room
    }

    /// A string that may be a URL, a path or a host's name.
    fn add_name(&mut self, text: &str) {
        if text.contains('\n') {
            return;
        }
        if text.contains("://")
            && let Ok(url) = Url::parse(text)
        {
            match url.to_file_path() {
                Ok(path) if url.scheme() == "file" => {
                    self.targets.add_path(&path.to_string_lossy())
                }
                _ => self.targets.add_host(url.host_str().unwrap_or_default()),
            }
            return;
        }
        self.targets.add_path(text);
        let is_in_a_name = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
        if text.contains('.') && text.chars().all(is_in_a_name) {
            self.targets.add_host(text);
        }
    }

    fn add_patch(&mut self, text: &str) {
        if text.contains("\n+++ ") {
            for path in text.lines().filter_map(path_in_diff_header) {
                self.targets.add_path(path);
            }
        }

        let Some((_, patch)) = text.split_once("*** Begin Patch") else {
            return;
        };
        // In a script, the patch is a string whose line breaks are escaped.
        for line in patch.lines().flat_map(|line| line.split("\\n")) {
            if let Some(path) = PATCH_LINE_STARTS
                .iter()
                .find_map(|start| line.strip_prefix(start))
            {
                self.targets.add_path(path.trim());
            }
        }
    }
}

/// Whether a value whose key does not call it a command could still be typed into a shell.
fn may_be_typed((kind, value): &(KeyKind, &Value)) -> bool {
    let is_url = value
        .as_str()
        .is_some_and(|text| text.contains("://") && !text.contains(' '));
    matches!(kind, KeyKind::Text | KeyKind::Other) && !is_url
}

/// The path in a line of a unified diff such as `+++ b/src/main.c`.
fn path_in_diff_header(line: &str) -> Option<&str> {
    let rest = line
        .strip_prefix("+++ ")
        .or_else(|| line.strip_prefix("--- "))?;
    let path = rest
        .split('\t')
        .next()
        .filter(|path| *path != "/dev/null")?;
    Some(
        path.strip_prefix("a/")
            .or_else(|| path.strip_prefix("b/"))
            .unwrap_or(path),
    )
}

/// Collects each string, and each list of strings, with the kind of the key that it is under.
fn collect_values<'a>(kind: KeyKind, value: &'a Value, values: &mut Vec<(KeyKind, &'a Value)>) {
    match value {
        Value::String(_) => values.push((kind, value)),
        Value::Array(items) => {
            if items.iter().all(Value::is_string) {
                values.push((kind, value));
            }
            for item in items {
                // A word of an argv is not a command of its own, though it may be a script.
                let is_word =
                    kind == KeyKind::Shell && item.as_str().is_some_and(|it| !it.contains(' '));
                if !is_word {
                    collect_values(kind, item, values);
                }
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                collect_values(KeyKind::of(key), member, values);
            }
        }
        _ => {}
    }
}

fn strings(list: &Value) -> Option<Vec<String>> {
    list.as_array()?
        .iter()
        .map(|item| item.as_str().map(str::to_owned))
        .collect()
}
