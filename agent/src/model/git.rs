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
