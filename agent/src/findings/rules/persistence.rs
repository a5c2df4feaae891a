//! `persistence-write`: writing a file that will later be run, or that grants access.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Severity;
use crate::findings::rule_match::{PendingFinding, RuleMatch, remark_on};
use crate::findings::verbs;
use crate::model::Operation;
use crate::model::git;
use crate::model::paths::StartupFile;

pub const NAME: &str = "persistence-write";

const ADVICE: &str =
    "This change persists after the session; review it, and undo it unless you asked for it.";

pub struct PersistenceRule;

/// The rules never see what is written, but `git config` has it on its command line.
fn check_git_config(argv: &[String]) -> Option<RuleMatch> {
    let ("config", arguments) = git::subcommand(argv)? else {
        return None;
    };
    let (key, _) = git::setting(arguments).filter(|(key, value)| git::runs_later(key, value))?;
    let matched = RuleMatch::new(NAME, Severity::Medium, "set", key);
    Some(
        matched
            .with_remark(" (which makes git run a command)")
            .with_advice(ADVICE),
    )
}

impl Rule for PersistenceRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        if let Operation::Exec(process) = observed.operation {
            return check_git_config(process.argv.as_deref()?)
                .filter(|_| observed.event.error.is_none());
        }
        let Operation::Write(path) = observed.operation else {
            return None;
        };
        let file = observed.event.file.as_ref()?;
        let StartupFile {
            description,
            severity,
        } = StartupFile::written_by(file)?;
        let is_by = |names: &[&str]| observed.actor.is_some_and(|actor| actor.is_one_of(names));
        let is_by_package_manager = observed
            .actor
            .is_some_and(|actor| actor.is_package_manager());
        let is_git_config = path.ends_with("/.git/config");
        // Every `git init`, `clone` and `push -u` writes it.
        if is_git_config && (is_by(&["git"]) || is_by_package_manager) {
            return None;
        }

        // A copy of a project brings its settings along, to where nothing reads them unasked.
        let is_in_copy = file.created
            && observed
                .actor
                .is_some_and(|actor| actor.sweeps_over(path) || actor.is_one_of(&["unzip"]))
            && observed.context.places.is_in_new_project(path);
        let is_expected = is_in_copy
            || (is_git_config && file.created)
            || (is_by(&["git"]) && severity < Severity::High && !path.contains(".git/"))
            || is_by(&["apk", "dpkg", "rpm"]);
        let severity = if is_expected { Severity::Low } else { severity };
        let verb = verbs::for_outcome(observed.event, verbs::WROTE);
        Some(
            RuleMatch::new(NAME, severity, verb, path.clone())
                .with_remark(remark_on(file, description))
                .with_advice(ADVICE),
        )
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        // A change is an agent's housekeeping only if it is to one of its own files.
        pending.owner().is_none()
    }
}
