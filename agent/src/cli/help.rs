//! The main help, which lists the commands by what a user wants to do.

use std::fmt::Write;

use clap::Command;

#[rustfmt::skip]
const GROUPS: [(&str, &[&str]); 6] = [
    ("Record an agent", &["run", "daemon", "import"]),
    ("See what it did", &["report", "changes", "calls", "why", "events", "watch", "top", "sandboxes"]),
    ("Find harm, and undo it", &["findings", "undo", "baseline", "diff", "policy"]),
    ("Connect other tools", &["mcp", "proxy", "hook", "export"]),
    ("Check this host", &["doctor", "status", "load"]),
    ("Get help", &["help", "schema", "completions"]),
];

/// clap has headings for options, but none for commands.
pub fn with_groups(cli: Command) -> Command {
    let (heading, name_style) = (
        cli.get_styles().get_header(),
        cli.get_styles().get_literal(),
    );
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (title, names) in GROUPS {
        let _ = write!(template, "\n{heading}{title}:{heading:#}\n");
        for name in names {
            let about = cli.find_subcommand(name).and_then(Command::get_about);
            let about = about.map_or("Print the help of a command".into(), ToString::to_string);
            let _ = writeln!(template, "  {name_style}{name:<12}{name_style:#} {about}");
        }
    }
    let _ = write!(
        template,
        "\n{heading}Options for every command:{heading:#}\n{{options}}{{after-help}}"
    );
    cli.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_is_in_one_group() {
        let mut cli = crate::cli::Cli::command();
        cli.build();
        let shown = cli.get_subcommands().filter(|it| !it.is_hide_set());
        let mut commands: Vec<_> = shown.map(clap::Command::get_name).collect();
        let mut grouped = super::GROUPS.map(|(_, names)| names).concat();
        commands.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, commands);
    }
}
