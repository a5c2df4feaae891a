//! Pairs a transcript's report of a model's reply with a proxy's, where they share no id. Gemini CLI
//! and opencode, for example, do not write down the server's id for a reply.

use std::collections::VecDeque;
use std::time::Duration;

use crate::event::{Inference, Source, Time};

const REPLIES_MAX: usize = 256;
/// A transcript can date a reply from its request, or from the end of its last call.
const TIME_APART_MAX: Duration = Duration::from_secs(3600);

struct ProxyReply {
    time: Time,
    response_id: Option<String>,
    tokens: [Option<u64>; 2],
}

/// The replies that a proxy has reported, and no transcript has yet.
#[derive(Default)]
pub struct UnpairedReplies {
    replies: VecDeque<ProxyReply>,
}

impl UnpairedReplies {
    /// Returns whether this is a transcript's report of a reply that a proxy has reported. That is
    /// so if it has the same id or, if its id is new, the same token counts.
    pub fn is_repeat(
        &mut self,
        reply: &Inference,
        source: Source,
        time: Time,
        is_new_id: bool,
    ) -> bool {
        let tokens = [reply.input_tokens, reply.output_tokens];
        if source == Source::Proxy {
            if self.replies.len() == REPLIES_MAX {
                self.replies.pop_front();
            }
            self.replies.push_back(ProxyReply {
                time,
                response_id: reply.response_id.clone(),
                tokens,
            });
            return false;
        }
        let has_id = |known: &ProxyReply| known.response_id.as_ref() == Some(&reply.id);
        let has_tokens = |known: &ProxyReply| {
            let apart = known.time.since(time).max(time.since(known.time));
            is_new_id
                && reply.output_tokens.is_some()
                && known.tokens == tokens
                && apart <= TIME_APART_MAX
        };
        let by_id = self.replies.iter().position(has_id);
        let found = by_id.or_else(|| self.replies.iter().position(has_tokens));
        found.and_then(|index| self.replies.remove(index)).is_some()
    }
}
