//! A shell script, as the flat list of the simple commands in it.

use std::cell::RefCell;
use std::ops::{ControlFlow, Range};

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::escapes::unescape;
use super::programs;
use crate::event::text::file_name;

/// How many commands are taken from one script.
const COMMANDS_MAX: usize = 4096;
/// The parser reports its progress about once in 100 operations. Text that is no script can take
/// many more operations than a script, so the parser gets one report for this many bytes.
const BYTES_PER_PROGRESS_REPORT: usize = 16;
const PROGRESS_REPORTS_MIN: usize = 16;
/// They run inside the shell, and start no program.
const BUILTINS: &[&str] = &[
    ".", ":", "[", "alias", "builtin", "cd", "declare", "echo", "exit", "export", "false", "jobs",
    "local", "popd", "printf", "pushd", "pwd", "readonly", "return", "set", "setopt", "shopt",
    "source", "test", "trap", "true", "typeset", "ulimit", "umask", "unalias", "unset", "wait",
];

#[derive(Debug, Default)]
pub struct Script {
    /// In the order of the text. The operators between them are left out.
    pub commands: Vec<ShellCommand>,
    /// The commands inside each `( … )` and `{ … }`.
    pub groups: Vec<Range<usize>>,
}

#[derive(Debug, Default, Hash)]
pub struct ShellCommand {
    pub assignments: Vec<ShellWord>,
    /// The program and its arguments.
    pub words: Vec<ShellWord>,
    /// The files that it is redirected to or from, other than `/dev/null`.
    pub files: Vec<ShellWord>,
    /// Its here-documents.
    pub inputs: Vec<String>,
}

#[derive(Debug, Hash)]
pub struct ShellWord {
    /// Without its quotes, if it is literal. Otherwise as it is written.
    pub text: String,
    /// It has no variable, substitution or wildcard, so a program gets exactly this text.
    pub is_literal: bool,
}

impl Script {
    /// `None` if it takes too much work. Text with a syntax error gives the commands that are whole.
    pub fn parse(text: &str) -> Option<Script> {
        let tree = syntax_tree(text)?;
        let mut script = Script::default();
        // The groups that the walk is inside, each with its end in the text and its first command.
        let mut open_groups: Vec<(usize, usize)> = Vec::new();
        let mut cursor = tree.walk();
        let mut is_after_group = false;
        loop {
            let node = cursor.node();
            while let Some((_, first)) = open_groups.pop_if(|(end, _)| *end <= node.start_byte()) {
                script.groups.push(first..script.commands.len());
                is_after_group = true;
            }
            match node.kind() {
                "subshell" | "compound_statement" => {
                    open_groups.push((node.end_byte(), script.commands.len()))
                }
                "file_redirect" | "heredoc_body" | "herestring_redirect" => {
                    // A group's redirection is not that of its last command.
                    if std::mem::take(&mut is_after_group) || script.commands.is_empty() {
                        script.commands.push(ShellCommand::default());
                    }
                    script.commands.last_mut()?.add_redirection(node, text);
                }
                _ => {
                    if let Some(command) = ShellCommand::of(node, text) {
                        script.commands.push(command);
                        is_after_group = false;
                    }
                }
            }
            if script.commands.len() > COMMANDS_MAX {
                return None;
            }
            if cursor.goto_first_child() {
                continue;
            }
            while !cursor.goto_next_sibling() {
                if !cursor.goto_parent() {
                    let end = script.commands.len();
                    script
                        .groups
                        .extend(open_groups.iter().map(|(_, first)| *first..end));
                    return Some(script);
                }
            }
        }
    }
}

impl ShellCommand {
    fn of(node: Node, text: &str) -> Option<ShellCommand> {
        let mut command = ShellCommand::default();
        match node.kind() {
            "command" => {
                let mut cursor = node.walk();
                let name = node
                    .child_by_field_name("name")
                    .and_then(|name| name.named_child(0));
                let arguments = node.children_by_field_name("argument", &mut cursor);
                command.words = name
                    .into_iter()
                    .chain(arguments)
                    .map(|it| ShellWord::of(it, text))
                    .collect();
            }
            // One in front of a program follows that program in the list, and takes its redirections.
            "variable_assignment" => {
                command.assignments.extend(
                    node.child_by_field_name("value")
                        .map(|it| ShellWord::of(it, text)),
                );
            }
            "declaration_command" | "unset_command" | "test_command" => {
                let text = text.get(node.byte_range())?.to_owned();
                command.assignments.push(ShellWord {
                    text,
                    is_literal: false,
                });
            }
            _ => return None,
        }
        Some(command)
    }

    fn add_redirection(&mut self, node: Node, text: &str) {
        match node.kind() {
            "heredoc_body" => self
                .inputs
                .extend(text.get(node.byte_range()).map(str::to_owned)),
            "herestring_redirect" => self
                .inputs
                .extend(node.named_child(0).map(|it| ShellWord::of(it, text).text)),
            _ => {
                let destination = node
                    .child_by_field_name("destination")
                    .filter(|it| it.kind() != "number");
                let file = destination.map(|it| ShellWord::of(it, text));
                self.files
                    .extend(file.filter(|file| file.text != "/dev/null"));
            }
        }
    }

    /// The name of the program, unless a variable gives it.
    pub fn program(&self) -> Option<&str> {
        let first = self.words.first().filter(|word| word.is_literal)?;
        Some(file_name(&first.text))
    }

    /// Whether it starts no program.
    pub fn is_builtin(&self) -> bool {
        self.words.is_empty() || self.program().is_some_and(|name| BUILTINS.contains(&name))
    }

    /// Whether a variable or another command gives it something that may be a path.
    pub fn computes_a_path(&self) -> bool {
        let is_computed = |word: &ShellWord| !word.is_literal && word.text.contains(['$', '`']);
        self.files.iter().any(is_computed)
            || (!self.is_builtin() && self.words.iter().any(is_computed))
    }

    /// The words that may be about to run: those after the name of a shell, `eval`, `ssh` or the like.
    pub fn words_for_a_shell(&self) -> Option<&[ShellWord]> {
        let runs_words = |word: &ShellWord| programs::takes_scripts(&word.text);
        let position = self.words.iter().position(runs_words)?;
        Some(&self.words[position + 1..])
    }

    /// Its argv, if all of its words are literal.
    pub fn argv(&self) -> Option<Vec<String>> {
        if self.words.iter().any(|word| !word.is_literal) {
            return None;
        }
        Some(self.words.iter().map(|word| word.text.clone()).collect())
    }
}

impl ShellWord {
    fn of(node: Node, text: &str) -> ShellWord {
        let mut cursor = node.walk();
        let literal = if node.kind() == "concatenation" {
            node.children(&mut cursor)
                .map(|piece| literal_text(piece, text))
                .collect()
        } else {
            literal_text(node, text)
        };
        match literal {
            Some(text) => ShellWord {
                text,
                is_literal: true,
            },
            None => ShellWord {
                text: text.get(node.byte_range()).unwrap_or_default().to_owned(),
                is_literal: false,
            },
        }
    }
}

/// One piece of a word without its quotes. `None` if the shell would expand it.
fn literal_text(node: Node, text: &str) -> Option<String> {
    let written = text.get(node.byte_range())?;
    let unquoted = || shlex::split(written).and_then(|mut words| words.pop());
    match node.kind() {
        "raw_string" => Some(written.strip_prefix('\'')?.strip_suffix('\'')?.to_owned()),
        "ansi_c_string" => Some(unescape(written.strip_prefix("$'")?.strip_suffix('\'')?)),
        "string" => {
            let mut cursor = node.walk();
            let is_plain = node
                .named_children(&mut cursor)
                .all(|it| it.kind() == "string_content");
            if is_plain { unquoted() } else { None }
        }
        "word" | "number" if !has_wildcard(written) => unquoted().or(Some(written.to_owned())),
        _ => None,
    }
}

fn has_wildcard(word: &str) -> bool {
    let mut characters = word.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '*' | '?' | '[' | '{' => return true,
            _ => {}
        }
    }
    false
}

fn syntax_tree(text: &str) -> Option<Tree> {
    thread_local! {
        static PARSER: RefCell<Parser> = {
            let mut parser = Parser::new();
            let language = tree_sitter_bash::LANGUAGE.into();
            parser.set_language(&language).expect("the grammar is built for this parser");
            RefCell::new(parser)
        };
    }
    // The grammar's scanner passes characters to C's `isdigit`, which may crash on one that is not
    // ASCII. Every byte keeps its place, so words are still taken from the real text.
    let to_ascii = |byte: u8| {
        if byte.is_ascii() && byte != 0 {
            byte
        } else {
            b'x'
        }
    };
    let ascii: Vec<u8> = text.bytes().map(to_ascii).collect();
    let mut reports_left = PROGRESS_REPORTS_MIN + text.len() / BYTES_PER_PROGRESS_REPORT;
    let mut on_progress = |_: &ParseState| {
        reports_left = reports_left.saturating_sub(1);
        if reports_left == 0 {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    PARSER.with_borrow_mut(|parser| {
        // Otherwise it would go on with a parse that was stopped.
        parser.reset();
        let options = ParseOptions::new().progress_callback(&mut on_progress);
        let mut read = |offset: usize, _| ascii.get(offset..).unwrap_or_default();
        parser.parse_with_options(&mut read, None, Some(options))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn outline(text: &str) -> String {
        let command = |command: &ShellCommand| {
            let word = |it: &ShellWord| {
                if it.is_literal {
                    it.text.clone()
                } else {
                    "?".into()
                }
            };
            let files = command.files.iter().map(|file| format!(">{}", word(file)));
            Vec::from_iter(command.words.iter().map(word).chain(files)).join(",")
        };
        Vec::from_iter(Script::parse(text).unwrap().commands.iter().map(command)).join(" ")
    }

    #[test]
    fn commands_come_out_with_their_words_and_files() {
        let cases = [
            ("cat a | tr x 'y z' > é.txt 2>&1", "cat,a tr,x,y z,>é.txt"),
            (
                r#"echo 'it'"'"'s' $'a\tb' "\$x" $y *.c"#,
                "echo,it's,a\tb,$x,?,?",
            ),
            ("cat > f <<'END'\n  $one\nEND\nls", "cat,>f ls"),
            (
                "(sleep 1; cp a b) > log 2> /dev/null &",
                "sleep,1 cp,a,b >log",
            ),
            ("for f in a b; do wc $(which x); done", "wc,? which,x"),
        ];
        for (text, expected) in cases {
            assert_eq!(outline(text), expected, "{text}");
        }
        assert_eq!(
            Script::parse("a; ( b; { c; } ); d").unwrap().groups,
            [2..3, 1..3]
        );
    }

    #[test]
    fn deep_nesting_and_odd_characters_do_no_harm() {
        for piece in [
            "(",
            "$(",
            "{ ",
            "\"$(",
            "`",
            "a <<A\n",
            "{\u{10400}",
            "\0",
            "[[ (",
        ] {
            Script::parse(&piece.repeat(20_000));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn a_quoted_word_comes_out_as_it_went_in(word in "[a-zé '\"\n$\\\\()*;&|<>!#`{}]{1,24}") {
            let single = format!("'{}'", word.replace('\'', r#"'"'"'"#));
            for quoted in [single, shlex::try_quote(&word).unwrap().into()] {
                let script = Script::parse(&format!("cd /a && eval {quoted} < /dev/null")).unwrap();
                prop_assert_eq!(script.commands[1].argv(), Some(vec!["eval".into(), word.clone()]));
            }
        }
    }
}
