//! Why a rule is there: the calls that needed it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::event::Cause;
use crate::view::text::{clip, escape};

const CALLS_KEPT: usize = 8;
const CALLS_IN_COMMENT: usize = 3;
const LINE_WIDTH: usize = 100;

/// A call's id, after the number of its trail.
pub type CallKey = (usize, Arc<str>);
/// Each call's tool and main argument.
pub type CallNames = BTreeMap<CallKey, String>;

#[derive(Clone, Debug, Default)]
pub struct GrantReasons {
    /// The first few.
    pub calls: BTreeSet<CallKey>,
    pub has_more: bool,
    /// Who needed it outside any call: an agent, or else a program.
    pub others: BTreeSet<Arc<str>>,
}

impl GrantReasons {
    pub fn add(&mut self, trail: usize, cause: Option<&Cause>, program: Option<&str>) {
        let mut has_call = false;
        for call in cause.into_iter().flat_map(Cause::calls) {
            self.add_call((trail, call.clone()));
            has_call = true;
        }
        if has_call || self.others.len() >= CALLS_KEPT {
            return;
        }
        let owner = cause.and_then(|cause| cause.owner.as_deref());
        let name = owner
            .or(program.map(crate::event::text::file_name))
            .unwrap_or("the sandbox");
        if !self.others.contains(name) {
            self.others.insert(name.into());
        }
    }

    pub fn merge(&mut self, other: GrantReasons) {
        other.calls.into_iter().for_each(|call| self.add_call(call));
        self.has_more |= other.has_more;
        let room = CALLS_KEPT.saturating_sub(self.others.len());
        self.others.extend(other.others.into_iter().take(room));
    }

    /// Escaped lines for a comment. They hold no ids, so that two drafts of the same work are alike.
    pub fn comment(&self, names: &CallNames) -> Vec<String> {
        let calls: BTreeSet<&String> = self
            .calls
            .iter()
            .filter_map(|call| names.get(call))
            .collect();
        let mut lines: Vec<String> = calls
            .iter()
            .take(CALLS_IN_COMMENT)
            .map(|it| format!("for {it}"))
            .collect();
        if self.has_more || calls.len() > CALLS_IN_COMMENT {
            lines.push("and for more calls".into());
        }
        lines.extend(self.others_line());
        lines
            .iter()
            .map(|line| clip(&escape(line), LINE_WIDTH))
            .collect()
    }

    /// Escaped lines that name each call that is kept.
    pub fn in_full(&self, names: &CallNames) -> Vec<String> {
        let line =
            |call: &CallKey| format!("{} {}", call.1, names.get(call).map_or("", String::as_str));
        let mut lines: Vec<String> = self.calls.iter().map(line).collect();
        lines.extend(self.has_more.then(|| "and more calls".into()));
        lines.extend(self.others_line());
        lines
            .iter()
            .map(|line| clip(&escape(line), LINE_WIDTH))
            .collect()
    }

    fn others_line(&self) -> Option<String> {
        let names = Vec::from_iter(self.others.iter().map(|it| &**it)).join(", ");
        (!names.is_empty()).then(|| format!("for {names}, outside any call"))
    }

    fn add_call(&mut self, call: CallKey) {
        if self.calls.len() < CALLS_KEPT {
            self.calls.insert(call);
        } else if !self.calls.contains(&call) {
            self.has_more = true;
        }
    }
}
