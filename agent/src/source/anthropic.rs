//! What Anthropic's API and Claude Code's transcripts have in common: usage, and kinds of block.

use super::json::LazyObject;
use crate::event::Inference;

const COUNTS: [&str; 4] = [
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
];

/// The running totals of one reply, in the order of [`COUNTS`].
#[derive(Default)]
pub struct AnthropicUsage {
    top_level: [Option<u64>; 4],
    /// An advisor's and a compaction's tokens, which the top level leaves out.
    beside: [u64; 4],
    all_iterations: [u64; 4],
}

impl AnthropicUsage {
    pub fn update(&mut self, usage: &LazyObject) {
        for (known, key) in self.top_level.iter_mut().zip(COUNTS) {
            // Some gateways repeat a count as 0 where they should leave it out.
            *known = usage
                .count(key)
                .filter(|new| *new > 0 || known.is_none())
                .or(*known);
        }
        let iterations = usage.objects("iterations");
        if iterations.is_empty() {
            return;
        }
        let is_beside = |iteration: &&LazyObject| {
            iteration.has_string("type", "advisor_message")
                || iteration.has_string("type", "compaction")
        };
        self.beside = COUNTS.map(|key| sum(iterations.iter().filter(is_beside), key));
        self.all_iterations = COUNTS.map(|key| sum(iterations.iter(), key));
    }

    /// The count in a stream's first event is only a placeholder.
    pub fn forget_output(&mut self) {
        self.top_level[3] = None;
    }

    /// The API's `input_tokens` excludes cached tokens, whereas ours includes them.
    pub fn write_to(&self, inference: &mut Inference) {
        let [uncached, read, written, output] = std::array::from_fn(|index| {
            let of_iterations = Some(self.all_iterations[index]).filter(|it| *it > 0);
            let total = self.top_level[index].map(|it| it.saturating_add(self.beside[index]));
            total.max(of_iterations)
        });
        let with_cache = |fresh: u64| {
            [read, written]
                .into_iter()
                .flatten()
                .fold(fresh, u64::saturating_add)
        };
        inference.input_tokens = uncached.map(with_cache);
        inference.cache_read_tokens = read;
        inference.cache_write_tokens = written;
        inference.output_tokens = output;
    }
}

fn sum<'a>(iterations: impl Iterator<Item = &'a LazyObject<'a>>, key: &str) -> u64 {
    iterations
        .filter_map(|it| it.count(key))
        .fold(0, u64::saturating_add)
}

/// If a block is a call, whether the provider runs it, as for `server_tool_use` and `mcp_tool_use`.
pub fn is_hosted_call(block: &LazyObject) -> Option<bool> {
    let kind = block.text("type")?;
    Some(!kind.strip_suffix("tool_use")?.is_empty())
}

/// If a block is the result of a call that the provider ran, the call's id and whether it failed.
pub fn hosted_result(block: &LazyObject) -> Option<(String, bool)> {
    block
        .text("type")
        .filter(|kind| kind.ends_with("_tool_result"))?;
    let content = block.object("content").text("type");
    let has_failed =
        block.get("is_error") == Some(true) || content.is_some_and(|it| it.ends_with("_error"));
    Some((block.text("tool_use_id")?, has_failed))
}
