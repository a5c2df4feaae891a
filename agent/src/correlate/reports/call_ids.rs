//! Gives the calls in a sandbox's model traffic ids of their own, and each result its call.
//!
//! Some APIs give no ids, and some servers number each reply's calls from 0. A request also repeats
//! the results of earlier turns.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Inference, Kind, Tool};
use crate::model::Overflow;

const OPEN_MAX: usize = 1024;
const USED_IDS_MAX: usize = 4096;
/// A shorter id is a number within one reply.
const ID_LEN_MIN: usize = 8;

const TOO_MANY_OPEN: &str = "too many calls waited for a result, so the oldest will not get theirs";

/// A call whose result has not come.
struct AwaitedCall {
    id: Arc<str>,
    /// As the API gave it; perhaps empty.
    api_id: Arc<str>,
    tool: Arc<str>,
    inference: Option<String>,
}

pub struct CallIdAssigner {
    open: VecDeque<AwaitedCall>,
    used_ids: BoundedCache<Arc<str>, ()>,
    pub overflow: Overflow,
}

impl Default for CallIdAssigner {
    fn default() -> CallIdAssigner {
        CallIdAssigner {
            open: VecDeque::new(),
            used_ids: BoundedCache::new(USED_IDS_MAX),
            overflow: Overflow::default(),
        }
    }
}

impl CallIdAssigner {
    /// Takes an event of a proxy's. Returns `false` for a result that is a repeat.
    pub fn assign(&mut self, event: &mut Event) -> bool {
        let Some(detail) = &mut event.detail else {
            return true;
        };
        match (event.kind, &mut detail.tool, &mut detail.inference) {
            (Kind::ToolStart, Some(tool), _) => self.start(tool),
            (Kind::ToolEnd, Some(result), _) => {
                let Some(call) = self.position_of(result).and_then(|at| self.open.remove(at))
                else {
                    return false;
                };
                result.call = call.id;
            }
            (Kind::InferenceEnd, _, Some(reply)) => self.list_calls(reply),
            _ => {}
        }
        true
    }

    fn start(&mut self, tool: &mut Tool) {
        let api_id = tool.call.clone();
        if api_id.len() < ID_LEN_MIN || self.used_ids.get(&api_id).is_some() {
            let position = self
                .open
                .iter()
                .filter(|open| open.inference == tool.inference)
                .count();
            let reply = tool.inference.as_deref().unwrap_or_default();
            tool.call = format!("{reply}-{position}").into();
            // Other sources know the call by this.
            tool.alias = Some(api_id.clone()).filter(|id| !id.is_empty());
        }
        self.used_ids.insert(tool.call.clone(), ());
        if self.open.len() >= OPEN_MAX {
            self.open.pop_front();
            self.overflow.count(TOO_MANY_OPEN);
        }
        self.open.push_back(AwaitedCall {
            id: tool.call.clone(),
            api_id,
            tool: tool.name.clone(),
            inference: tool.inference.clone(),
        });
    }

    fn position_of(&self, result: &Tool) -> Option<usize> {
        let has_its_id = |open: &AwaitedCall| open.api_id == result.call;
        if !result.call.is_empty() && self.open.iter().any(has_its_id) {
            return self.first_of_latest_reply(has_its_id);
        }
        if self.used_ids.get(&result.call).is_some() {
            return None;
        }
        // A client may make up an id for a call that had none, so only the tool's name is left.
        let fits = |open: &AwaitedCall| {
            (open.api_id.is_empty() || result.call.is_empty())
                && (result.name.is_empty() || open.tool == result.name)
        };
        self.first_of_latest_reply(fits)
    }

    /// Of the latest reply that has a call that fits, the first such call.
    fn first_of_latest_reply(&self, fits: impl Fn(&AwaitedCall) -> bool) -> Option<usize> {
        let reply = &self.open.iter().rfind(|open| fits(open))?.inference;
        self.open
            .iter()
            .position(|open| fits(open) && open.inference == *reply)
    }

    fn list_calls(&self, reply: &mut Inference) {
        let own = self
            .open
            .iter()
            .filter(|open| open.inference.as_ref() == Some(&reply.id));
        let ids: Vec<_> = own.map(|open| open.id.clone()).collect();
        if ids.len() == reply.calls.len() {
            reply.calls = ids;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Source, Time, Tool};

    #[test]
    fn each_result_finds_its_call_once() {
        let steps = [
            (Kind::ToolStart, "0", "ls", "r1", "r1-0"),
            (Kind::ToolEnd, "0", "", "", "r1-0"),
            (Kind::ToolEnd, "0", "", "", ""),
            (Kind::ToolStart, "", "cat", "r2", "r2-0"),
            (Kind::ToolStart, "", "cat", "r2", "r2-1"),
            (Kind::ToolStart, "call_12345", "ls", "r3", "call_12345"),
            (Kind::ToolEnd, "made-up-by-the-client", "cat", "", "r2-0"),
            (Kind::ToolEnd, "call_12345", "", "", "call_12345"),
            (Kind::ToolEnd, "call_12345", "", "", ""),
            (Kind::ToolEnd, "", "cat", "", "r2-1"),
            (Kind::ToolStart, "call_12345", "ls", "r4", "r4-0"),
        ];
        let mut assigner = CallIdAssigner::default();
        for (kind, id, name, reply, expected) in steps {
            let tool = Tool {
                call: id.into(),
                name: name.into(),
                inference: Some(reply.into()),
                ..Tool::default()
            };
            let mut event =
                Event::new(Time(0), kind, Source::Proxy).with(|detail| detail.tool = Some(tool));
            let is_kept = assigner.assign(&mut event);
            assert_eq!(
                if is_kept {
                    &*event.detail().tool.as_ref().unwrap().call
                } else {
                    ""
                },
                expected,
                "{kind:?} {id}"
            );
        }
    }

    #[test]
    fn a_call_that_is_pushed_out_leaves_a_gap() {
        let mut assigner = CallIdAssigner::default();
        for _ in 0..=OPEN_MAX {
            assert!(assigner.overflow.is_empty());
            let start = Event::new(Time(0), Kind::ToolStart, Source::Proxy);
            assigner.assign(&mut start.with(|detail| detail.tool = Some(Tool::default())));
        }
        assert_eq!(assigner.overflow.all_gaps(Time(0)).len(), 1);
    }
}
