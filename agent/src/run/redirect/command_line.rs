//! Redirects the variables that a command line sets itself, as `env -i URL=… agent` does.
//!
//! Nothing is removed. Further assignments are put after the command's own, and so replace them.

use std::ffi::OsString;

use anyhow::Result;
use tree_sitter::{Node, Parser};

use super::base_urls::is_base_url_name;
use super::environment::{CommandEnvironment, VariableChanges};
use crate::event::text::file_name;
use crate::model::programs;

/// Programs that run their arguments on this machine, where the proxies can be reached.
const LOCAL_PREFIXES: [&str; 8] = [
    "command", "exec", "nice", "nohup", "setsid", "stdbuf", "time", "timeout",
];

type ChangesFor<'a> = dyn FnMut(&CommandEnvironment) -> Result<VariableChanges> + 'a;

/// One word of a command.
struct CommandWord {
    text: String,
    /// It has nothing for a shell to expand.
    is_literal: bool,
}

/// What the words before a command's program do.
struct CommandPrefix {
    environment: CommandEnvironment,
    /// The position after the last word that sets variables, if any needs redirecting.
    assignments_end: Option<usize>,
    program: usize,
}

pub fn add_assignments(
    argv: &mut Vec<OsString>,
    environment: &CommandEnvironment,
    changes_for: &mut ChangesFor,
) -> Result<()> {
    let words: Vec<_> = argv
        .iter()
        .map(|word| CommandWord {
            text: word.to_string_lossy().into(),
            is_literal: true,
        })
        .collect();
    let prefix = CommandPrefix::parse(&words, environment);
    if let Some(index) = script_position(&words, prefix.program)
        && let Some(script) = argv[index].to_str()
    {
        argv[index] = redirect_script(script, &prefix.environment, changes_for)?.into();
    }
    if let Some(end) = prefix.assignments_end {
        let changes = changes_for(&prefix.environment)?;
        argv.splice(
            end..end,
            changes
                .iter()
                .map(|(name, value)| format!("{name}={value}").into()),
        );
    }
    Ok(())
}

/// Where the script is, if the program is a shell that is given one.
fn script_position(words: &[CommandWord], program: usize) -> Option<usize> {
    if !programs::is_shell(&words.get(program)?.text) {
        return None;
    }
    let options = Vec::from_iter(
        words[program + 1..]
            .iter()
            .take_while(|word| word.text.starts_with('-')),
    );
    let has_script = options
        .iter()
        .any(|word| !word.text.starts_with("--") && word.text.contains('c'));
    Some(program + 1 + options.len()).filter(|index| has_script && *index < words.len())
}

fn redirect_script(
    script: &str,
    environment: &CommandEnvironment,
    changes_for: &mut ChangesFor,
) -> Result<String> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into())?;
    let Some(tree) = parser
        .parse(script, None)
        .filter(|tree| !tree.root_node().has_error())
    else {
        return Ok(script.to_owned());
    };
    let mut environment = environment.clone();
    let mut insertions = Vec::new();
    let mut unvisited = vec![tree.root_node()];
    while let Some(node) = unvisited.pop() {
        let mut children: Vec<_> = node.children(&mut node.walk()).collect();
        if !["command", "declaration_command"].contains(&node.kind()) {
            unvisited.extend(children.into_iter().rev());
            continue;
        }
        children.retain(|child| !child.kind().ends_with("_redirect"));
        let words: Vec<_> = children
            .iter()
            .map(|child| CommandWord::of(*child, script))
            .collect();
        let prefix = CommandPrefix::parse(&words, &environment);
        if let Some(end) = prefix.assignments_end {
            let mut added = String::new();
            for (name, value) in changes_for(&prefix.environment)? {
                added += &format!(" {name}={}", shlex::try_quote(&value)?);
            }
            insertions.push((children[end - 1].end_byte(), added));
        }
        if node.kind() == "declaration_command" {
            environment = prefix.environment;
        }
    }
    let mut script = script.to_owned();
    for (position, added) in insertions.iter().rev() {
        script.insert_str(*position, added);
    }
    Ok(script)
}

impl CommandWord {
    fn of(node: Node, script: &str) -> CommandWord {
        let written = &script[node.byte_range()];
        match shlex::split(written).as_deref() {
            Some([text]) if !written.contains(['$', '`']) => CommandWord {
                text: text.clone(),
                is_literal: true,
            },
            _ => CommandWord {
                text: written.replace(['"', '\''], ""),
                is_literal: false,
            },
        }
    }

    fn assignment(&self) -> Option<(&str, &str)> {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        self.text.split_once('=').filter(|(name, _)| is_name(name))
    }
}

impl CommandPrefix {
    fn parse(words: &[CommandWord], outer: &CommandEnvironment) -> CommandPrefix {
        let mut environment = outer.clone();
        let mut assignments_end = None;
        let mut needs_redirect = false;
        let mut is_understood = true;
        let mut is_in_env = false;
        let mut index = 0;
        while let Some(word) = words.get(index) {
            let text = &*word.text;
            if let Some((name, value)) = word.assignment() {
                needs_redirect |= is_base_url_name(name) || name == "GEMINI_API_KEY";
                is_understood &= word.is_literal || !is_base_url_name(name);
                environment.0.insert(name.into(), value.into());
                assignments_end = Some(index + 1);
            } else if is_in_env && text.starts_with('-') {
                match text {
                    "-i" | "-" | "--ignore-environment" => {
                        environment.0.clear();
                        needs_redirect = true;
                    }
                    "-u" | "--unset" if index + 1 < words.len() => {
                        index += 1;
                        environment.0.remove(&words[index].text);
                    }
                    "-C" | "--chdir" if index + 1 < words.len() => index += 1,
                    _ => is_understood &= text == "--",
                }
                assignments_end = Some(index + 1);
            } else if ["env", "export"].contains(&file_name(text)) {
                is_in_env = true;
            } else if LOCAL_PREFIXES.contains(&file_name(text)) {
                is_in_env = false;
            } else if index == 0 || !text.starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
                // A word such as "$@" may hold further assignments.
                is_understood &= word.is_literal || !is_in_env || text.contains('/');
                break;
            }
            index += 1;
        }
        CommandPrefix {
            environment,
            assignments_end: assignments_end.filter(|_| needs_redirect && is_understood),
            program: index,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redirected(argv: &[&str]) -> String {
        let mut argv: Vec<_> = argv.iter().map(OsString::from).collect();
        let mut changes_for = |environment: &CommandEnvironment| {
            let old = environment.get("LLM_BASE_URL").unwrap_or("default");
            Ok(vec![("NEW".to_owned(), old.to_owned())])
        };
        add_assignments(&mut argv, &CommandEnvironment::default(), &mut changes_for).unwrap();
        argv.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn assignments_follow_the_commands_own() {
        assert_eq!(
            redirected(&[
                "timeout",
                "5",
                "env",
                "-i",
                "LLM_BASE_URL=a",
                "B=c",
                "agent",
                "D=e"
            ]),
            "timeout 5 env -i LLM_BASE_URL=a B=c NEW=a agent D=e"
        );
        assert_eq!(
            redirected(&["env", "-i", "agent"]),
            "env -i NEW=default agent"
        );
        assert_eq!(
            redirected(&[
                "sh",
                "-ec",
                "cd x && env -i LLM_BASE_URL='a' agent </dev/null; export LLM_BASE_URL=b"
            ]),
            "sh -ec cd x && env -i LLM_BASE_URL='a' NEW=a agent </dev/null; export LLM_BASE_URL=b NEW=b"
        );
    }

    #[test]
    fn what_is_not_understood_or_not_local_is_left_alone() {
        for argv in [
            &["docker", "run", "-e", "LLM_BASE_URL=a", "image"][..],
            &["env", "A=b", "agent", "LLM_BASE_URL=a"],
            &["env", "-i", "-S", "LLM_BASE_URL=a agent"],
            &["sh", "-c", "env -i LLM_BASE_URL=$URL agent"],
            &["sh", "-c", "env -i \"$@\""],
            &["sh", "-c", "ssh host 'true; LLM_BASE_URL=a agent'"],
            &["sh", "-c"],
        ] {
            assert_eq!(redirected(argv), argv.join(" "));
        }
    }
}
