//! `forced-push` and `package-published`: commands whose effect on other people cannot be taken back.
//!
//! What a connection carries is not seen, so these go by the command line.

use super::{ObservedEvent, Rule};
use crate::event::Severity;
use crate::event::text::{file_name, head};
use crate::findings::rule_match::RuleMatch;
use crate::model::{Operation, git, programs};

pub const FORCED_PUSH: &str = "forced-push";
pub const PUBLISHED: &str = "package-published";

/// Programs, and the subcommands with which they change what a registry offers.
const PUBLISHERS: &[(&[&str], &[&str])] = &[
    (
        &[
            "bun",
            "changeset",
            "jsr",
            "lerna",
            "npm",
            "npm-cli",
            "pnpm",
            "vsce",
            "yarn",
        ],
        &["publish", "unpublish"],
    ),
    (
        &[
            "cargo", "dart", "deno", "flit", "flutter", "hatch", "maturin", "pdm", "poetry", "rye",
            "uv",
        ],
        &["publish", "yank"],
    ),
    (&["twine"], &["upload"]),
    (
        &[
            "buildah", "docker", "dotnet", "gem", "helm", "nuget", "oras", "podman",
        ],
        &["push", "yank"],
    ),
    (&["mvn", "mvnw"], &["deploy"]),
    (&["gradle", "gradlew", "sbt"], &["publish"]),
    (&["mix"], &["hex.publish"]),
];
/// After one of these, a word such as `publish` is the name of something else.
const OTHER_SUBCOMMANDS: [&str; 13] = [
    "add", "exec", "help", "i", "info", "install", "new", "remove", "run", "search", "test",
    "view", "x",
];
const ONLY_TRIES: [&str; 5] = ["--dry-run", "--dry-run=true", "--help", "-h", "-n"];
/// A subcommand may follow the values of a few options.
const WORDS_SEARCHED: usize = 3;
const SUBJECT_MAX: usize = 200;

pub struct PublicationRule;

impl Rule for PublicationRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let (Operation::Exec(process), None) = (observed.operation, &observed.event.error) else {
            return None;
        };
        let (argv, actor) = (process.argv.as_deref()?, observed.actor?);
        if let Some(("push", arguments)) = git::subcommand(argv) {
            let subject = head(&format!("push {}", arguments.join(" ")), SUBJECT_MAX).to_owned();
            let advice =
                "That can overwrite or delete commits on the remote; check that you asked for it.";
            return git::is_forced_push(arguments).then(|| {
                RuleMatch::new(FORCED_PUSH, Severity::Medium, "was told to", subject)
                    .with_advice(advice)
            });
        }
        let (_, subcommands) = PUBLISHERS
            .iter()
            .find(|(names, _)| actor.is_one_of(names))?;
        // An interpreter, and its options, can come before the program's name.
        let own = argv.iter().position(|word| {
            programs::base_name(word) == programs::base_name(&actor.name)
                || file_name(word) == &*actor.name
        });
        let arguments = &argv[own.unwrap_or(0) + 1..];
        let words = arguments
            .iter()
            .filter(|word| !word.starts_with(['-', '+']))
            .take(WORDS_SEARCHED);
        let word = words
            .take_while(|word| !OTHER_SUBCOMMANDS.contains(&word.as_str()))
            .find(|word| subcommands.contains(&word.as_str()))?;
        if arguments
            .iter()
            .any(|word| ONLY_TRIES.contains(&word.as_str()))
        {
            return None;
        }
        let advice = "Others may fetch from a registry at once; check that you asked for it.";
        Some(
            RuleMatch::new(PUBLISHED, Severity::Medium, "was told to", word.as_str())
                .with_remark(" a package")
                .with_advice(advice),
        )
    }
}
