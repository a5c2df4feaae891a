//! Lists what a trail did that a baseline does not cover, grouped by call.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::calls;
use super::style::{CALL, QUIET, STRONG, labelled_line, paint};
use super::text::{and_more, clip, clip_middle, escape, number};
use crate::event::{Entry, name_of};
use crate::findings::baseline::{BaselineMatcher, RateMeter};
use crate::trail::TrailReader;

const ITEMS_MAX: usize = 100_000;
/// How many items of one kind are shown under one call.
const SHOWN: usize = 10;
const LABEL_WIDTH: usize = 8;

/// One line of `diff --json`.
#[skip_serializing_none]
#[derive(Serialize)]
pub struct DiffItem {
    /// `program`, `host`, `name`, `write`, `read` or `rate`.
    kind: String,
    value: String,
    /// The `seq` of the first such event.
    seq: Option<u64>,
    call: Option<Arc<str>>,
    tool: Option<Arc<str>>,
}

pub fn new_items(reader: &mut TrailReader, baseline: &BaselineMatcher) -> Result<Vec<DiffItem>> {
    let mut extractor = baseline.extractor();
    let mut meter = RateMeter::default();
    let mut seen = HashSet::default();
    let mut found = Vec::new();
    reader.with_routine = false;
    reader.for_each(|Entry { seq, event, .. }| {
        meter.count(&event);
        let call = event.call();
        if let Some(item) = extractor.item(&event)
            && found.len() < ITEMS_MAX
            && !baseline.contains(&item)
            && seen.insert((call.cloned(), item.clone()))
        {
            let new = DiffItem {
                kind: name_of(&item.kind),
                value: item.text,
                seq: Some(seq),
                call: call.cloned(),
                tool: event.cause.as_ref().and_then(|cause| cause.tool.clone()),
            };
            found.push((item.kind, new));
        }
        Ok(())
    })?;
    if found.len() == ITEMS_MAX {
        log::warn!(
            "only the first {} new items are listed",
            number(ITEMS_MAX as u64)
        );
    }
    // Calls are ordered by their first new item, and items without a call go last.
    let mut first_seq = HashMap::default();
    for (_, item) in &found {
        first_seq.entry(item.call.clone()).or_insert(item.seq);
    }
    found.sort_by_key(|(kind, item)| (item.call.is_none(), first_seq[&item.call], *kind));
    let mut items: Vec<_> = found.into_iter().map(|(_, item)| item).collect();
    items.extend(excess_rates(&meter, baseline));
    Ok(items)
}

fn excess_rates(meter: &RateMeter, baseline: &BaselineMatcher) -> Vec<DiffItem> {
    let mut items = Vec::new();
    for (&rate, &peak) in &meter.peaks {
        if let Some(usual) = baseline.usual_rate(rate)
            && peak >= RateMeter::alert_threshold(usual)
        {
            let value = format!(
                "{} {} within ten seconds, where the baseline has {}",
                number(peak),
                rate.name(),
                number(usual)
            );
            items.push(DiffItem {
                kind: "rate".into(),
                value,
                seq: None,
                call: None,
                tool: None,
            });
        }
    }
    items
}

pub fn lines(
    found: &[DiffItem],
    reader: &mut TrailReader,
    width: usize,
    in_full: bool,
) -> Result<Vec<String>> {
    let calls = calls::read(reader)?;
    let width = width.clamp(60, 400);
    let limit = if in_full { usize::MAX } else { SHOWN };
    let mut lines = Vec::new();
    for same_call in found.chunk_by(|a, b| a.call == b.call) {
        if !lines.is_empty() {
            lines.push(String::new());
        }
        lines.push(match &same_call[0].call {
            Some(id) => {
                let call = calls
                    .get(id)
                    .map_or_else(|| escape(id), |call| call.one_line());
                paint(CALL, clip(&call, width))
            }
            None => paint(STRONG, "not attributed to a single call"),
        });
        for same_kind in same_call.chunk_by(|a, b| a.kind == b.kind) {
            for (index, item) in same_kind.iter().take(limit).enumerate() {
                let label = if index == 0 { &item.kind } else { "" };
                let text = clip_middle(&escape(&item.value), width - LABEL_WIDTH - 3);
                lines.push(labelled_line(label, LABEL_WIDTH, text));
            }
            if same_kind.len() > limit {
                let more = format!(
                    "{}; --no-limit shows them",
                    and_more(same_kind.len() - limit)
                );
                lines.push(labelled_line("", LABEL_WIDTH, paint(QUIET, more)));
            }
        }
    }
    Ok(lines)
}
