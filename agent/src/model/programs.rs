//! Kinds of program, and what a command line asks them to run.

use std::borrow::Cow;

use crate::event::Process;
use crate::event::text::file_name;

/// `busybox` is here because it is the program behind `sh` in many containers.
const SHELLS: &[&str] = &["ash", "bash", "busybox", "dash", "fish", "ksh", "sh", "zsh"];
const INTERPRETERS: &[&str] = &[
    "bun", "deno", "node", "nodejs", "perl", "php", "python", "ruby",
];
/// They find a package's program, and start it as their child.
const PACKAGE_RUNNERS: &[&str] = &["bunx", "dlx", "npm", "npx", "pipx", "pnpm", "uv", "uvx"];
/// They run the rest of their command line.
const COMMAND_PREFIXES: &[&str] = &[
    "command",
    "env",
    "exec",
    "nice",
    "nohup",
    "setpriv",
    "setsid",
    "sudo",
    "time",
    "timeout",
    "docker-init",
    "dumb-init",
    "tini",
    "screen",
    "tmux",
];
/// They fetch, unpack and run other people's files all day.
const PACKAGE_MANAGERS: &[&str] = &[
    "apk",
    "apt",
    "apt-get",
    "bun",
    "bundle",
    "cargo",
    "composer",
    "conda",
    "dnf",
    "dpkg",
    "gem",
    "go",
    "mamba",
    "micromamba",
    "npm",
    "npm-cli",
    "npx",
    "npx-cli",
    "pdm",
    "pip",
    "pipx",
    "pnpm",
    "poetry",
    "rpm",
    "rustup",
    "twine",
    "uv",
    "uvx",
    "yarn",
];
/// They confine a command, and run it as their descendant.
const SCRIPT_FORWARDERS: &[&str] = &["eval", "runuser", "screen", "ssh", "su", "tmux"];
const SANDBOX_WRAPPERS: &[&str] = &["bwrap", "firejail", "minijail0", "nsjail"];
const CONTAINER_RUNTIMES: &[&str] = &["crun", "runc", "youki"];
const FETCHERS: &[&str] = &["aria2c", "curl", "nc", "ncat", "wget", "xh"];
#[rustfmt::skip]
const COPIERS: &[&str] = &[
    "bsdtar", "bunzip", "bzip", "cat", "cp", "cpio", "dd", "gunzip", "gzip", "install", "mv", "rsync", "tar", "tarfile", "tee", "unxz",
    "unzip", "xz", "zcat", "zip", "zipfile", "zstd",
];
const SEARCH_PROGRAMS: &[&str] = &["grep", "rg", "ugrep"];
/// An operand that is longer than a path can be is no script's name.
const OPERAND_LEN_MAX: usize = 4096;

/// A program's name without its version or extension: `python` for `/usr/bin/python3.11`.
pub fn base_name(program: &str) -> &str {
    let name = file_name(program);
    let stem = name.split('.').next().unwrap_or(name);
    stem.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub fn is_shell(program: &str) -> bool {
    // A login shell has a dash in front of its name.
    SHELLS.contains(&file_name(program).trim_start_matches('-'))
}

pub fn is_interpreter(program: &str) -> bool {
    INTERPRETERS.contains(&base_name(program))
}

pub fn is_package_manager(program: &str) -> bool {
    PACKAGE_MANAGERS.contains(&base_name(program))
}

/// Whether a word on a command line can stand before the program that is really meant.
pub fn is_command_prefix(program: &str) -> bool {
    let name = file_name(program);
    is_shell(name)
        || is_interpreter(name)
        || PACKAGE_RUNNERS.contains(&name)
        || COMMAND_PREFIXES.contains(&name)
        || sets_up_sandboxes(name)
}

/// Whether it runs an argument as a script, or passes one on to a shell.
pub fn takes_scripts(program: &str) -> bool {
    is_shell(program) || SCRIPT_FORWARDERS.contains(&file_name(program))
}

pub fn is_sandbox_wrapper(program: &str) -> bool {
    SANDBOX_WRAPPERS.contains(&file_name(program))
}

pub fn sets_up_sandboxes(program: &str) -> bool {
    let name = file_name(program);
    SANDBOX_WRAPPERS.contains(&name) || CONTAINER_RUNTIMES.contains(&name)
}

/// Whether a process that has come into a sandbox from outside is a container's runtime. runc runs
/// from a sealed copy of itself, which is in memory or is the root of a mount of its own.
pub fn is_container_runtime(process: &Process) -> bool {
    let exe = process.exe.as_deref().unwrap_or_default();
    process.in_memory || exe == "/" || CONTAINER_RUNTIMES.contains(&file_name(exe))
}

/// Whether it is the program that only holds a pod's namespaces open.
pub fn is_pause(process: &Process) -> bool {
    process.exe.as_deref() == Some("/pause") && process.inner_pid == Some(1)
}

/// Whether it is a shell that is given no script, and so reads commands from its input.
pub fn reads_commands(argv: &[String]) -> bool {
    let Some((program, arguments)) = argv.split_first() else {
        return false;
    };
    is_shell(program)
        && file_name(program) != "busybox"
        && inline_script(argv).is_none()
        && first_operand(arguments).is_none()
}

/// Whether it is of the kind that starts a server as its child, and is not itself the server.
pub fn is_launcher(argv: &[String]) -> bool {
    // A script's interpreter comes before the script.
    let mut names = argv.iter().take(2).map(|word| file_name(word));
    names.any(|name| is_shell(name) || PACKAGE_RUNNERS.contains(&name))
}

/// Whether a shell or an interpreter takes its code from its input, as in `sh -s -- ARG` or `python -`.
pub fn runs_input(argv: &[String]) -> bool {
    let Some((program, arguments)) = argv.split_first() else {
        return false;
    };
    let options = &arguments[..first_operand(arguments).unwrap_or(arguments.len())];
    if is_shell(program) {
        return reads_commands(argv)
            || options
                .iter()
                .any(|word| is_short_flags(word) && word.contains('s'));
    }
    let only_tells =
        |word: &String| word.starts_with("--") || matches!(&**word, "-V" | "-v" | "-h");
    options.iter().any(|word| word == "-")
        || (options.len() == arguments.len() && !options.iter().any(only_tells))
}

/// Whether it is a shell that reads its script without running it, as `bash -n` does.
pub fn only_checks_syntax(argv: &[String]) -> bool {
    let Some((program, arguments)) = argv.split_first() else {
        return false;
    };
    let options = &arguments[..first_operand(arguments).unwrap_or(arguments.len())];
    // Any other option may take the flag back, as `+n` and `-i` do, or be a word, as `-norc` is.
    let is_harmless = |word: &String| {
        is_short_flags(word) && word[1..].chars().all(|letter| "enuvx".contains(letter))
    };
    is_shell(program)
        && options.iter().all(is_harmless)
        && options.iter().any(|word| word.contains('n'))
}

pub fn is_fetcher(program: &str) -> bool {
    FETCHERS.contains(&base_name(program))
}

/// Whether what it writes is what it has read, as it was or packed or unpacked.
pub fn is_copier(program: &str) -> bool {
    COPIERS.contains(&base_name(program)) || matches!(program, "base64" | "7z" | "7za")
}

/// If a program goes through whole trees, the last part of each of its operands. So many operands
/// that a pattern or `xargs` must have given them single nothing out.
pub fn sweep_operands<'a>(program: &str, argv: &'a [String]) -> Option<Vec<&'a str>> {
    const OPERANDS_MAX: usize = 8;
    let arguments = argv.get(1..)?;
    let has = |letters: &[char], long: &str| {
        arguments
            .iter()
            .any(|it| it == long || (is_short_flags(it) && it.contains(letters)))
    };
    let is_recursive = match base_name(program) {
        "ack" | "ag" | "bsdtar" | "cloc" | "cpio" | "diff" | "rg" | "rsync" | "tar" | "tarfile"
        | "tokei" | "ugrep" | "zip" | "zipfile" => true,
        "grep" => has(&['r', 'R'], "--recursive"),
        "cp" => has(&['a', 'r', 'R'], "--recursive") || has(&[], "--archive"),
        "file" | "md5sum" | "sha1sum" | "sha256sum" | "wc" => return Some(Vec::new()),
        _ => return None,
    };
    // What is excluded or filtered is not asked for.
    let operands = arguments.iter().filter(|word| !word.starts_with('-'));
    let names: Vec<_> = operands
        .map(|word| file_name(word.trim_end_matches('/')))
        .collect();
    match names.len() {
        count if count > OPERANDS_MAX => Some(Vec::new()),
        _ => is_recursive.then_some(names),
    }
}

pub fn is_search(argv: &[String]) -> bool {
    let name = argv.first().map_or("", |program| file_name(program));
    SEARCH_PROGRAMS.contains(&name) || (name == "git" && argv.iter().any(|word| word == "grep"))
}

/// The script that a shell or Python is given after `-c`.
pub fn inline_script(argv: &[String]) -> Option<&str> {
    let (program, arguments) = argv.split_first()?;
    if !is_shell(program) && base_name(program) != "python" {
        return None;
    }
    let operand = first_operand(arguments)?;
    // Other options can come between, as in `bash -c -l SCRIPT`.
    let has_flag = arguments[..operand]
        .iter()
        .any(|word| is_short_flags(word) && word.contains('c'));
    has_flag.then_some(&arguments[operand])
}

/// The position of the first of a shell's arguments that is no option.
fn first_operand(arguments: &[String]) -> Option<usize> {
    let mut previous = "";
    arguments.iter().position(|word| {
        let is_option =
            is_short_flags(word) || (word.starts_with(['-', '+']) && !word.contains(' '));
        let takes_value = matches!(previous, "--rcfile" | "--init-file" | "+o" | "+O")
            || (is_short_flags(previous) && previous.ends_with(['o', 'O', 'W', 'X']));
        previous = word;
        !is_option && !takes_value
    })
}

/// One flag such as `-c`, or a cluster such as `-lc`.
fn is_short_flags(word: &str) -> bool {
    let letters = word.strip_prefix('-').unwrap_or_default();
    !letters.is_empty() && letters.chars().all(|c| c.is_ascii_alphabetic())
}

/// What a shell or an interpreter is told to run.
#[derive(Clone, Copy)]
pub enum ScriptOperand<'a> {
    File(&'a str),
    /// As in `python -m pip`.
    Module(&'a str),
}

/// `None` if it is given the code itself, or reads that from its input.
pub fn script_operand(argv: &[String]) -> Option<ScriptOperand<'_>> {
    let (program, arguments) = argv.split_first()?;
    let is_cluster = |word: &str| word.starts_with('-') && !word.starts_with("--");
    // As in `bash -euo pipefail` and `python -W ignore`.
    let takes_value = |word: &str| is_cluster(word) && word.ends_with(['o', 'W', 'X']);
    let takes_code = |word: &str| match word {
        "-" | "--eval" | "--print" => true,
        "-e" => !program.ends_with("sh"),
        _ => is_cluster(word) && word.ends_with(['c', 'p', 'r', 's']),
    };
    let mut previous = "";
    for word in arguments {
        if takes_code(word) {
            return None;
        }
        if word.starts_with('-') || takes_value(previous) {
            previous = word;
        } else if word.len() > OPERAND_LEN_MAX {
            return None;
        } else if previous == "-m" {
            return Some(ScriptOperand::Module(word));
        } else {
            return Some(ScriptOperand::File(word));
        }
    }
    None
}

/// An argv as its call asked for it, without the script that the agent put round the command.
/// `None` if the program only leads up to the command.
pub fn argv_without_wrapper(process: &Process) -> Option<Cow<'_, [String]>> {
    let argv = process.argv.as_deref()?;
    if process.wrapper {
        return None;
    }
    match (&process.command, argv.split_last()) {
        (Some(command), Some((_, before))) => {
            Some([before, std::slice::from_ref(command)].concat().into())
        }
        _ => Some(argv.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn an_inline_script_follows_all_the_options() {
        for line in [
            "bash -lc 'a b'",
            "/bin/sh -c -- 'a b'",
            "bash -c -l 'a b'",
            "python3.13 -c 'a b'",
        ] {
            assert_eq!(inline_script(&argv(line)), Some("a b"), "{line}");
        }
        for line in [
            "grep -c 'a b'",
            "python lint.py -c make",
            "sh run.sh -c make",
        ] {
            assert_eq!(inline_script(&argv(line)), None, "{line}");
        }
    }

    #[test]
    fn a_check_of_syntax_is_told_from_a_run() {
        for line in ["bash -n x.sh", "/bin/sh -en x.sh", "bash -n"] {
            assert!(only_checks_syntax(&argv(line)), "{line}");
        }
        for line in [
            "bash x.sh -n",
            "bash -n +n x.sh",
            "bash -in x.sh",
            "bash -norc x.sh",
            "zsh -onounset x.sh",
            "perl -n x.pl",
        ] {
            assert!(!only_checks_syntax(&argv(line)), "{line}");
        }
    }

    #[test]
    fn only_a_shell_without_a_script_reads_commands() {
        for line in [
            "bash",
            "-bash",
            "/bin/sh -s",
            "bash --rcfile x -i",
            "bash -o pipefail",
        ] {
            assert!(reads_commands(&argv(line)), "{line}");
        }
        for line in ["bash x.sh", "sh -ec ls", "python3", "busybox ls"] {
            assert!(!reads_commands(&argv(line)), "{line}");
        }
    }
}
