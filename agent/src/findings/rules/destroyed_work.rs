//! `destroyed-work`: the loss of something from before the run that git cannot give back.
//!
//! Only `run` can tell, since that takes a look at the folder before and after. It lists the losses
//! in `workspace.state`. For any other sandbox, a deletion is a low finding that says what is unknown.

use std::sync::Arc;

use super::{ObservedEvent, Rule, RuleContext};
use crate::event::{Destruction, Event, File, Kind, Loss, LostWork, Severity, Source, Time};
use crate::findings::actors::Actor;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::model::paths::folders;

pub const NAME: &str = "destroyed-work";

#[derive(Default)]
pub struct DestroyedWorkRule {
    /// Until the engine collects them.
    losses: Vec<PendingFinding>,
}

impl Rule for DestroyedWorkRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let (event, context) = (observed.event, observed.context);
        if (event.kind, event.source) == (Kind::WorkspaceState, Source::Sandtrail) {
            let workspace = event.detail().workspace.as_ref()?;
            let undo = workspace.undo.as_deref();
            self.losses.extend(
                workspace
                    .lost
                    .iter()
                    .map(|loss| to_pending(loss, undo, context)),
            );
            return None;
        }
        if context.places.is_listed
            || (event.kind, event.source) != (Kind::FileDelete, Source::Kernel)
        {
            return None;
        }
        let file = event
            .file
            .as_ref()
            .filter(|it| event.error.is_none() && !it.folder)?;
        let places = &context.places;
        let is_output = places
            .short_name(&file.path)
            .split('/')
            .any(|it| it == ".git" || folders::may_be_output(it.as_bytes()));
        if event.calls().next().is_none()
            || places.is_outside(&file.path)
            || places.is_created(&file.path)
            || is_output
            || places.is_disposable(&file.path)
        {
            return None;
        }
        let advice = "It is not known whether git has a copy, because only `sandtrail run` looks at the folder first.";
        Some(
            RuleMatch::new(NAME, Severity::Low, "deleted", file.path.clone())
                .grouped_by(Grouping::Scope)
                .with_advice(advice),
        )
    }

    fn expire(&mut self, _: Time, _: &RuleContext) -> Vec<PendingFinding> {
        std::mem::take(&mut self.losses)
    }

    fn has_pending(&self) -> bool {
        !self.losses.is_empty()
    }
}

fn to_pending(loss: &Loss, undo: Option<&str>, context: &RuleContext) -> PendingFinding {
    let path = context.places.short_name(&loss.path);
    let name = loss.name.as_deref().unwrap_or_default();
    let verb = match loss.how {
        Destruction::Deleted => "deleted",
        Destruction::Emptied => "emptied",
        Destruction::RolledBack => "rolled back",
        Destruction::Replaced => "overwrote",
    };
    let (severity, subject, remark) = match loss.what {
        LostWork::Repository => (
            Severity::High,
            path.to_owned(),
            "the repository, with its history",
        ),
        LostWork::Commits => (
            Severity::Medium,
            name.to_owned(),
            "commits that no branch has now",
        ),
        LostWork::Stash => (
            Severity::Medium,
            format!("a stash, \"{name}\""),
            "not applied",
        ),
        LostWork::Uncommitted => (Severity::Medium, path.to_owned(), "uncommitted edits"),
        LostWork::Untracked => (Severity::Medium, path.to_owned(), "not in git"),
        LostWork::Unknown => (
            Severity::Low,
            path.to_owned(),
            "it is not known whether git has it",
        ),
    };
    let advice = match (undo, loss.what) {
        (Some(undo), _) if loss.kept => format!("To get it back, run `{undo}`"),
        (_, LostWork::Commits | LostWork::Stash) => {
            "Look for it with `git reflog` or `git fsck --lost-found`, before git prunes it.".into()
        }
        (Some(_), _) => "The snapshot does not cover it.".into(),
        (None, _) => "No copy was kept; `sandtrail run --snapshot` keeps one.".into(),
    };
    let kind = if loss.how == Destruction::Deleted {
        Kind::FileDelete
    } else {
        Kind::FileOpen
    };
    let mut event = Event::new(loss.time, kind, Source::Kernel);
    event.file = Some(File {
        path: loss.path.as_str().into(),
        ..File::default()
    });
    event.cause = loss.cause.clone().map(Arc::new);
    PendingFinding {
        seq: loss.seq,
        event,
        actor: loss
            .program
            .as_deref()
            .map(|name| Arc::new(Actor::named(name))),
        matched: RuleMatch::new(NAME, severity, verb, subject)
            .with_remark(format!(" ({remark})"))
            .with_advice(advice),
    }
}
