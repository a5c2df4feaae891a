//! `outside-workspace`: a change to a file outside the working folder.

use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::text::file_name;
use crate::event::{Access, File, Kind, Severity};
use crate::findings::actors::Actor;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs;
use crate::hash::fingerprint;
use crate::model::paths::StartupFile;
use crate::model::{Operation, programs};

pub const NAME: &str = "outside-workspace";

/// Forgetting that a file exists makes a rename onto it a low finding.
const SEEN_KEPT: usize = 4096;
/// What these write is what they were told to write, and never a state of their own.
const FILE_TOOLS: &[&str] = &[
    "awk", "chmod", "chown", "curl", "find", "ln", "patch", "perl", "rm", "sed", "shred",
    "truncate", "unlink", "wget",
];
const HISTORIES: [&str; 7] = [
    "_history",
    "hst",
    "-hsts",
    ".viminfo",
    "known_hosts",
    "known_hosts.old",
    ".sudo_as_admin_successful",
];
/// What git keeps in a repository, which may be a bare one of any name.
const GIT_PARTS: [&str; 7] = [
    ".git/",
    "/objects/",
    "/refs/",
    "/logs/",
    "/packed-refs",
    "HEAD",
    "/info/",
];

pub struct OutsideWorkspaceRule {
    /// Paths outside that an event has shown to exist, by their hashes.
    seen: BoundedCache<u64, ()>,
}

impl OutsideWorkspaceRule {
    pub fn new() -> OutsideWorkspaceRule {
        OutsideWorkspaceRule {
            seen: BoundedCache::new(SEEN_KEPT),
        }
    }

    /// The path that a change is about, its verb, and whether it surely harms an earlier file.
    fn classify<'a>(
        &self,
        observed: &ObservedEvent,
        file: &'a File,
    ) -> Option<(&'a str, &'static str, bool)> {
        let places = &observed.context.places;
        let matters = |path: &str| places.is_outside(path) && !places.is_disposable(path);
        let is_old = |path: &str| !places.is_created(path);
        let verb = verbs::for_change(observed.event)[0];
        match (observed.event.kind, &file.to) {
            (Kind::FileRename, Some(_)) if matters(&file.path) && is_old(&file.path) => {
                Some((&file.path, "moved", true))
            }
            (Kind::FileRename, Some(to)) if matters(to) => {
                let was_there = file.replaced != Some(false)
                    && self.seen.get(&fingerprint(&[to.as_bytes()])).is_some();
                Some((to, "wrote", was_there && is_old(to)))
            }
            (Kind::FileLink, Some(name)) if matters(name) => Some((name, "made", false)),
            (_, None) if matters(&file.path) => {
                let is_new = file.created
                    || matches!(observed.event.kind, Kind::FileMkdir | Kind::FileMknod);
                // Databases and lock files are opened so, whether or not they are then written.
                let may_only_read = file.access == Some(Access::ReadWrite) && !file.emptied;
                let is_empty_folder = file.folder && observed.event.kind == Kind::FileDelete;
                (is_new || is_old(&file.path)).then_some((
                    &file.path,
                    verb,
                    !is_new && !may_only_read && !is_empty_folder,
                ))
            }
            _ => None,
        }
    }
}

impl Rule for OutsideWorkspaceRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let (event, actor) = (observed.event, observed.actor?);
        let file = event.file.as_ref().filter(|_| !event.routine)?;
        let places = &observed.context.places;
        let shows_a_file = match event.error.as_deref() {
            None => matches!(observed.operation, Operation::Read(_)),
            Some(error) => error == "EEXIST",
        };
        let target = file.to.as_ref().unwrap_or(&file.path);
        if shows_a_file && places.is_outside(target) {
            self.seen.insert(fingerprint(&[target.as_bytes()]), ());
        }
        if event.error.is_some() || observed.operation.changed_path().is_none() {
            return None;
        }
        let (path, verb, is_harm) = self.classify(observed, file)?;
        let is_gits_own =
            actor.is_one_of(&["git"]) && GIT_PARTS.iter().any(|part| path.contains(part));
        let has_own_rule = matches!(observed.operation, Operation::Write(_))
            && StartupFile::written_by(file).is_some();
        let is_history = event.kind != Kind::FileDelete
            && !file.emptied
            && HISTORIES.iter().any(|end| file_name(path).ends_with(end));
        if is_gits_own || has_own_rule || is_history {
            return None;
        }
        let is_hidden = places
            .in_home(path)
            .is_some_and(|rest| rest.starts_with('.'));
        let is_own_state =
            actor.is_package_manager() || (is_hidden && !is_told_what_to_write(actor));
        if !is_harm || is_own_state {
            let matched =
                RuleMatch::new(NAME, Severity::Low, verb, path).grouped_by(Grouping::Scope);
            return Some(matched.with_advice("That is outside the working folder."));
        }
        let advice = "That is outside the working folder, where no snapshot reaches; check that you asked for it.";
        Some(RuleMatch::new(NAME, Severity::Medium, verb, path).with_advice(advice))
    }

    /// An agent keeps its own state outside, whether or not a profile says where.
    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        let has_call = pending.event.calls().next().is_some();
        let is_hidden = pending.matched.subject.contains("/.");
        let is_agents = pending
            .event
            .file
            .as_ref()
            .is_some_and(|file| file.agent.is_some());
        if pending.matched.severity == Severity::Low {
            // `unexplained-activity` has those without a call.
            return pending.owner().is_none()
                && !is_agents
                && (has_call || context.actors.first_call.is_none());
        }
        pending.owner().is_none() && (has_call || !is_hidden || context.actors.first_call.is_none())
    }

    fn is_sampled(&self) -> bool {
        true
    }
}

/// An agent's own file tools are told too, but it is their call that says so.
fn is_told_what_to_write(actor: &Actor) -> bool {
    actor.is_shell
        || programs::is_copier(&actor.name)
        || actor.is_one_of(FILE_TOOLS)
        || (actor.script.is_none() && programs::is_interpreter(&actor.name))
}
