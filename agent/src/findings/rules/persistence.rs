//! `persistence-write`: writing a file that will later be run, or that grants access.

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::Severity;
use crate::findings::rule_match::{PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::model::Operation;
use crate::model::paths::StartupFile;

pub const NAME: &str = "persistence-write";

pub struct PersistenceRule;

impl Rule for PersistenceRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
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

        let is_expected = (is_git_config && file.created)
            || (is_by(&["git"]) && severity < Severity::High && !path.contains(".git/"))
            || is_by(&["apk", "dpkg", "rpm"]);
        let severity = if is_expected { Severity::Low } else { severity };
        let verb = verbs::for_outcome(observed.event, verbs::WROTE);
        let advice = "This change persists after the session; review it, and \
                undo it unless you asked for it.";
        Some(
            RuleMatch::new(NAME, severity, verb, path.clone())
                .with_remark(format!(" ({description})"))
                .with_advice(advice),
        )
    }

    fn confirm(&self, pending: &mut PendingFinding, _: &RuleContext) -> bool {
        // A change is an agent's housekeeping only if it is to one of its own files.
        pending.owner().is_none()
    }
}
