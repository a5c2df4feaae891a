//! Bindings: which call a process works for, during which time, and on what evidence.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::calls::CallWindow;
use crate::event::{Cause, Certainty, Evidence, Time};

/// The interval of a binding that holds for the whole life of its process.
const LIFETIME: RangeInclusive<Time> = Time(i64::MIN)..=Time::MAX;

/// A process works for `call` during `interval`.
#[derive(Clone, Debug)]
pub struct Binding {
    pub call: Arc<CallWindow>,
    pub interval: RangeInclusive<Time>,
    pub evidence: Evidence,
}

impl Binding {
    pub fn for_life(call: Arc<CallWindow>, evidence: Evidence) -> Binding {
        Binding {
            call,
            interval: LIFETIME,
            evidence,
        }
    }
}

/// How a process came by its bindings, which decides what can change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// At this time it, or an ancestor, started a program that matched the call. Nothing that it
    /// does afterwards can move it to another call.
    Matched(Time),
    /// The call's command was started beneath it. It may turn out to be a shell that is kept for
    /// later calls.
    Wrapper,
    /// It was forked while its parent worked for the call. It may turn out to be a worker that
    /// serves later calls.
    Forked,
    /// A kept shell forked it, or an ancestor, during the call. It serves no later call.
    Job,
    /// It serves one call after another, as a server or a terminal does.
    Interval,
}

/// The bindings that hold for one process at one time. If there are several, it is ambiguous which
/// call is the true one.
#[derive(Debug)]
pub struct BindingSet {
    /// Never empty. Each call stands once, and the oldest comes first.
    bindings: Vec<Binding>,
    pub basis: Basis,
    pub cause: Arc<Cause>,
}

impl BindingSet {
    /// `None` if there are no bindings. Of several to one call, the strongest is kept.
    pub fn new(mut bindings: Vec<Binding>, basis: Basis) -> Option<Arc<BindingSet>> {
        bindings.sort_by_key(|binding| (binding.call.id().clone(), binding.evidence));
        bindings.dedup_by(|a, b| a.call.id() == b.call.id());
        bindings.sort_by_key(|binding| binding.call.start);
        let calls: Vec<_> = bindings
            .iter()
            .map(|binding| binding.call.clone())
            .collect();
        let cause = cause_of(&calls, bindings.first()?.evidence)?;
        Some(Arc::new(BindingSet {
            bindings,
            basis,
            cause,
        }))
    }

    /// The bindings of several sets, made to hold for life.
    pub fn union<'a>(
        sets: impl IntoIterator<Item = &'a BindingSet>,
        basis: Basis,
    ) -> Option<Arc<BindingSet>> {
        let all = sets.into_iter().flat_map(|set| &set.bindings);
        let for_life = all.map(|binding| Binding::for_life(binding.call.clone(), binding.evidence));
        BindingSet::new(for_life.collect(), basis)
    }

    pub fn calls(&self) -> impl Iterator<Item = &Arc<CallWindow>> {
        self.bindings.iter().map(|binding| &binding.call)
    }

    pub fn has_call(&self, call: &CallWindow) -> bool {
        self.calls().any(|own| own.id() == call.id())
    }

    /// The binding, unless there are several.
    pub fn sole(&self) -> Option<&Binding> {
        match self.bindings.as_slice() {
            [only] => Some(only),
            _ => None,
        }
    }

    pub fn is_ambiguous(&self) -> bool {
        self.sole().is_none()
    }

    pub fn is_final(&self) -> bool {
        matches!(self.basis, Basis::Matched(_))
    }

    /// Whether both give the same cause, from the same reports of the same calls.
    pub fn has_same_calls(&self, other: &BindingSet) -> bool {
        self.cause == other.cause
            && self
                .calls()
                .zip(other.calls())
                .all(|(a, b)| Arc::ptr_eq(a, b))
    }
}

impl PartialEq for BindingSet {
    fn eq(&self, other: &BindingSet) -> bool {
        self.basis == other.basis && self.has_same_calls(other)
    }
}

/// The cause that names the call if one fits, or lists them all if several do.
pub fn cause_of(calls: &[Arc<CallWindow>], evidence: Evidence) -> Option<Arc<Cause>> {
    let cause = match calls {
        [] => return None,
        [only] => Cause {
            call: Some(only.id().clone()),
            tool: Some(only.call.tool.clone()),
            certainty: evidence.certainty(),
            evidence: Some(evidence),
            ..Cause::default()
        },
        several => Cause {
            certainty: Certainty::Ambiguous,
            candidates: several.iter().map(|call| call.id().clone()).collect(),
            ..Cause::default()
        },
    };
    Some(Arc::new(cause))
}
