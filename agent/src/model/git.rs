//! What a `git` command line asks for.

use crate::event::text::file_name;

/// The options of git itself that take the next word as their value.
const WITH_VALUE: [&str; 6] = [
    "-C",
    "-c",
    "--config-env",
    "--git-dir",
    "--namespace",
    "--work-tree",
];

/// The subcommand and its arguments. `None` for any other program.
pub fn subcommand(argv: &[String]) -> Option<(&str, &[String])> {
    let (program, mut rest) = argv.split_first()?;
    if file_name(program) != "git" {
        return None;
    }
    loop {
        let (word, after) = rest.split_first()?;
        if !word.starts_with('-') {
            return Some((word, after));
        }
        rest = after.get(usize::from(WITH_VALUE.contains(&word.as_str()))..)?;
    }
}

/// Whether the arguments of `git push` let it overwrite or delete what the remote has.
pub fn is_forced_push(arguments: &[String]) -> bool {
    let has_letter = |word: &str, letter: char| {
        word.strip_prefix('-')
            .is_some_and(|it| it.chars().all(char::is_alphabetic) && it.contains(letter))
    };
    let forces = |word: &String| {
        matches!(
            word.split('=').next(),
            Some("--force" | "--force-with-lease" | "--mirror" | "--delete")
        ) || (word.len() > 1 && word.starts_with(['+', ':']))
            || has_letter(word, 'f')
            || has_letter(word, 'd')
    };
    let only_tries =
        |word: &String| word == "--dry-run" || word == "--help" || has_letter(word, 'n');
    arguments.iter().any(forces) && !arguments.iter().any(only_tries)
}

/// The key and the value that the arguments of `git config` set.
pub fn setting(arguments: &[String]) -> Option<(&str, &str)> {
    const READS: [&str; 5] = ["--get", "--unset", "--remove", "--rename", "--list"];
    let at = (0..arguments.len()).find(|at| {
        let is_file = *at > 0 && matches!(&*arguments[at - 1], "-f" | "--file");
        arguments[*at].contains('.') && !arguments[*at].starts_with('-') && !is_file
    })?;
    let reads = |word: &String| {
        READS.iter().any(|it| word.starts_with(it)) || word == "get" || word == "unset"
    };
    let value = arguments
        .get(at + 1)
        .filter(|_| !arguments[..at].iter().any(reads))?;
    Some((&arguments[at], value))
}

/// Whether a setting makes git run something of the setter's choice later.
pub fn runs_later(key: &str, value: &str) -> bool {
    const PLAIN: [&str; 16] = [
        "",
        "cache",
        "cat",
        "code --wait",
        "emacs",
        "false",
        "less",
        "manager",
        "more",
        "nano",
        "nvim",
        "osxkeychain",
        "store",
        "true",
        "vi",
        "vim",
    ];
    let key = key.to_ascii_lowercase();
    let (section, name) = (key.split('.').next(), key.rsplit('.').next());
    let takes_command = match (section.unwrap_or_default(), name.unwrap_or_default()) {
        ("alias", _) | ("submodule", "update") => value.starts_with('!'),
        (
            "core",
            "askpass" | "editor" | "fsmonitor" | "gitproxy" | "hookspath" | "pager" | "sshcommand",
        )
        | ("include" | "includeif", "path")
        | ("init", "templatedir")
        | ("filter", "clean" | "process" | "smudge")
        | ("diff", "external" | "textconv")
        | ("remote", "receivepack" | "uploadpack")
        | ("pager", _)
        | (_, "cmd" | "command" | "driver" | "editor" | "helper" | "program") => true,
        _ => false,
    };
    takes_command
        && !PLAIN.contains(&value)
        && !value.starts_with("git-lfs ")
        && !value.starts_with("cache --")
}
