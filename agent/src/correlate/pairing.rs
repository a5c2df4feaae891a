//! Giving the calls in a sandbox's model traffic ids of their own, and each result its call.
//!
//! Some APIs give no ids, and some servers number each reply's calls from 0. A request also repeats old results.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind};

const OPEN_MAX: usize = 1024;
/// A shorter id is a number within one reply.
const ID_LEN_MIN: usize = 8;

struct Open {
    /// As the API gave it; perhaps empty.
    given: Arc<str>,
    name: Arc<str>,
    call: Arc<str>,
    inference: Option<String>,
}

pub struct Pairing {
    open: VecDeque<Open>,
    used: BoundedCache<Arc<str>, ()>,
}

impl Default for Pairing {
    fn default() -> Pairing {
        Pairing {
            open: VecDeque::new(),
            used: BoundedCache::new(4096),
        }
    }
}

impl Pairing {
    /// Returns whether an event of a proxy's is to be kept.
    pub fn pair(&mut self, event: &mut Event) -> bool {
        let Some(detail) = &mut event.detail else {
            return true;
        };
        match (event.kind, &mut detail.tool, &mut detail.inference) {
            (Kind::ToolStart, Some(tool), _) => {
                let (given, inference) = (tool.call.clone(), tool.inference.clone());
                let position = self
                    .open
                    .iter()
                    .filter(|open| open.inference == inference)
                    .count();
                if given.len() < ID_LEN_MIN || self.used.get(&given).is_some() {
                    tool.call =
                        format!("{}-{position}", inference.as_deref().unwrap_or_default()).into();
                }
                self.used.insert(tool.call.clone(), ());
                self.open.drain(..self.open.len().saturating_sub(OPEN_MAX));
                self.open.push_back(Open {
                    given,
                    name: tool.name.clone(),
                    call: tool.call.clone(),
                    inference,
                });
            }
            (Kind::ToolEnd, Some(tool), _) => {
                // A client may make up an id for a call that had none.
                let is_named = |open: &&Open| {
                    (open.given.is_empty() || tool.call.is_empty())
                        && (tool.name.is_empty() || open.name == tool.name)
                };
                let by_id = self
                    .open
                    .iter()
                    .rfind(|open| !tool.call.is_empty() && open.given == tool.call);
                // Of the latest reply that fits, the first call.
                let reply = self
                    .open
                    .iter()
                    .rfind(is_named)
                    .map(|open| &open.inference)
                    .filter(|_| self.used.get(&tool.call).is_none());
                let by_name = self
                    .open
                    .iter()
                    .filter(is_named)
                    .find(|open| Some(&open.inference) == reply);
                let Some(call) = by_id.or(by_name).map(|open| open.call.clone()) else {
                    return false;
                };
                self.open.retain(|open| open.call != call);
                tool.call = call;
            }
            (Kind::InferenceEnd, _, Some(inference)) => {
                let own = self
                    .open
                    .iter()
                    .filter(|open| open.inference.as_ref() == Some(&inference.id));
                let calls: Vec<_> = own.map(|open| open.call.clone()).collect();
                if calls.len() == inference.calls.len() {
                    inference.calls = calls;
                }
            }
            _ => {}
        }
        true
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
        let mut pairing = Pairing::default();
        for (kind, id, name, reply, expected) in steps {
            let tool = Tool {
                call: id.into(),
                name: name.into(),
                inference: Some(reply.into()),
                ..Tool::default()
            };
            let mut event =
                Event::new(Time(0), kind, Source::Proxy).with(|detail| detail.tool = Some(tool));
            let is_kept = pairing.pair(&mut event);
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
}
