//! The calls whose results have not been seen. Some agents send a result as prose, and not in the
//! API's own form. Their next request still quotes the call's id, which shows that it has returned.

use std::collections::VecDeque;
use std::sync::Arc;

use memchr::memmem;

use super::api::ModelToolResult;
use crate::event::Kind;
use crate::source::Claim;

const CALLS_MAX: usize = 64;
/// A shorter id could stand in a request by chance.
const ID_LEN_MIN: usize = 8;

#[derive(Clone, Default)]
pub struct UnansweredCalls {
    ids: VecDeque<Arc<str>>,
}

impl UnansweredCalls {
    pub fn observe(&mut self, claim: &Claim) {
        let Some(tool) = &claim.event.detail().tool else {
            return;
        };
        self.ids.retain(|id| *id != tool.call);
        if claim.event.kind == Kind::ToolStart && tool.call.len() >= ID_LEN_MIN {
            if self.ids.len() == CALLS_MAX {
                self.ids.pop_front();
            }
            self.ids.push_back(tool.call.clone());
        }
    }

    /// A result for each call whose id the request quotes.
    pub fn quoted_in(&self, request: &[u8]) -> Vec<ModelToolResult> {
        let quoted = self
            .ids
            .iter()
            .filter(|id| has_word(request, id.as_bytes()));
        quoted
            .map(|id| ModelToolResult {
                id: Some(id.to_string()),
                ..ModelToolResult::default()
            })
            .collect()
    }
}

fn has_word(text: &[u8], word: &[u8]) -> bool {
    memmem::find_iter(text, word).any(|at| {
        !text
            .get(at + word.len())
            .is_some_and(u8::is_ascii_alphanumeric)
    })
}
