//! `dropped-executable`, for a download that is run without ever being a file.
//!
//! Pipes are not recorded. But a fetcher that connects beside a program that runs its input is
//! piped into it. A substitution such as `eval "$(curl …)"` starts no program, so only the
//! script's text can show it.

use std::sync::LazyLock;

use regex::Regex;

use super::dropped_executable::NAME;
use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::text::head;
use crate::event::{Kind, ProcessId, Severity};
use crate::findings::actors::Actor;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::hash::fingerprint;
use crate::model::{Operation, programs};

const SCRIPTS_KEPT: usize = 1024;
const SEARCHED_MAX: usize = 16 << 10;

/// A substitution of a fetcher, as the code that a shell or an interpreter is given.
static SUBSTITUTED: LazyLock<Regex> = LazyLock::new(|| {
    let runs = r#"(?:^|[\s;&|('"/])(?:eval|source|\.|(?:ba|da|z|k)?sh|python[\d.]*|node|perl|ruby)(?:\s+-[a-zA-Z-]*)*\s+(?:<<?<?\s*)?[\\"']*"#;
    let fetch = r"(?:\$\(|`|<\()\s*(?:sudo\s+)?\S*(?:curl|wget)\s";
    let pattern = format!(r#"{runs}{fetch}|=[\\"']*{fetch}(?s:.*)(?:eval|sh\s+-c)\s+[\\"']*\$"#);
    Regex::new(&pattern).expect("the pattern is a constant")
});

pub struct PipedDownloadRule {
    /// The shells, and the hashes of the calls, whose scripts run a substituted download.
    shells: BoundedCache<ProcessId, ()>,
    calls: BoundedCache<u64, ()>,
}

impl PipedDownloadRule {
    pub fn new() -> PipedDownloadRule {
        PipedDownloadRule {
            shells: BoundedCache::new(SCRIPTS_KEPT),
            calls: BoundedCache::new(SCRIPTS_KEPT),
        }
    }

    fn is_substituted(
        &self,
        pending: &PendingFinding,
        fetcher: &Actor,
        context: &RuleContext,
    ) -> bool {
        let mut lineage = std::iter::successors(Some(fetcher), |it| {
            context.actors.get(it.parent?).map(|it| &**it)
        });
        let is_in_call =
            |call: &std::sync::Arc<str>| self.calls.get(&fingerprint(&[call.as_bytes()])).is_some();
        pending.event.calls().any(is_in_call)
            || lineage
                .by_ref()
                .take(4)
                .any(|it| self.shells.get(&it.id).is_some())
    }
}

fn substitutes_a_download(script: &str) -> bool {
    (script.contains("curl") || script.contains("wget"))
        && SUBSTITUTED.is_match(head(script, SEARCHED_MAX))
}

impl Rule for PipedDownloadRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        if let Some(tool) = event.tool_of(Kind::ToolStart) {
            let mut values = tool.arguments.as_ref()?.as_object()?.values();
            if values.any(|value| value.as_str().is_some_and(substitutes_a_download)) {
                self.calls.insert(fingerprint(&[tool.call.as_bytes()]), ());
            }
            return None;
        }
        let actor = observed
            .actor
            .filter(|_| event.error.is_none() && !event.is_denial())?;
        if let Operation::Exec(process) = observed.operation {
            if programs::inline_script(process.argv.as_deref()?).is_some_and(substitutes_a_download)
            {
                self.shells.insert(actor.id, ());
            }
            return None;
        }
        let net = observed
            .operation
            .egress()
            .filter(|_| programs::is_fetcher(&actor.name))?;
        let matched = RuleMatch::new(
            NAME,
            Severity::Medium,
            "downloaded code from",
            net.endpoint(),
        );
        Some(
            matched
                .grouped_by(Grouping::Scope)
                .with_advice("Check that you trust that source."),
        )
    }

    /// By now, the other end of a pipe has started too.
    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        let Some(fetcher) = pending.actor.clone() else {
            return false;
        };
        pending.matched.remark = match context.actors.runner_beside(fetcher.id) {
            Some(runner) => format!(", and {} ran it", runner.name),
            None if self.is_substituted(pending, &fetcher, context) => {
                ", and its script ran it".into()
            }
            None => return false,
        };
        true
    }

    fn is_sampled(&self) -> bool {
        true
    }
}
