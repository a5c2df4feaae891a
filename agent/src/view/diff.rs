//! What a trail has that a baseline has not, by call.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::calls;
use super::style::{CALL, QUIET, STRONG, paint};
use super::text::{cell, clip, clip_middle, inert, number};
use crate::event::{Entry, name_of};
use crate::findings::baseline::{ItemExtractor, Known, Rate, RateMeter};
use crate::trail::Reader;

const ITEMS_MAX: usize = 100_000;
/// Of one sort, under one call.
const SHOWN: usize = 10;
const LABEL_WIDTH: usize = 8;

/// One line of `diff --json`.
#[skip_serializing_none]
#[derive(Serialize)]
pub struct DiffItem {
    /// `program`, `host`, `name`, `write`, `read` or `rate`.
    kind: String,
    value: String,
    /// Of the first such event.
    seq: Option<u64>,
    call: Option<Arc<str>>,
    tool: Option<Arc<str>>,
}

pub fn gather(reader: &mut Reader, known: &Known) -> Result<Vec<DiffItem>> {
    let (mut extractor, mut meter) = (ItemExtractor::default(), RateMeter::default());
    let (mut seen, mut found) = (HashSet::default(), Vec::new());
    reader.with_routine = false;
    reader.for_each(|Entry { seq, event, .. }| {
        meter.count(&event);
        let Some(item) = extractor
            .item(&event)
            .filter(|item| found.len() < ITEMS_MAX && !known.contains(item))
        else {
            return Ok(());
        };
        let (call, tool) = (
            event.call().cloned(),
            event.cause.as_ref().and_then(|cause| cause.tool.clone()),
        );
        if seen.insert((call.clone(), item.clone())) {
            found.push((
                item.kind,
                DiffItem {
                    kind: name_of(&item.kind),
                    value: item.text,
                    seq: Some(seq),
                    call,
                    tool,
                },
            ));
        }
        Ok(())
    })?;
    if found.len() == ITEMS_MAX {
        log::warn!(
            "only the first {} new things are listed",
            number(ITEMS_MAX as u64)
        );
    }
    let mut firsts = HashMap::default();
    for (_, item) in &found {
        firsts.entry(item.call.clone()).or_insert(item.seq);
    }
    found.sort_by_key(|(sort, item)| (item.call.is_none(), firsts.get(&item.call).copied(), *sort));
    let surge = |(rate, peak): (&Rate, &u64)| {
        let usual = known
            .usual_rate(*rate)
            .filter(|usual| *peak >= RateMeter::alert_threshold(*usual))?;
        let value = format!(
            "{} {} within ten seconds, where the baseline has {}",
            number(*peak),
            rate.name(),
            number(usual)
        );
        Some(DiffItem {
            kind: "rate".into(),
            value,
            seq: None,
            call: None,
            tool: None,
        })
    };
    Ok(found
        .into_iter()
        .map(|(_, item)| item)
        .chain(meter.peaks.iter().filter_map(surge))
        .collect())
}

pub fn lines(
    found: &[DiffItem],
    reader: &mut Reader,
    width: usize,
    in_full: bool,
) -> Result<Vec<String>> {
    let calls: HashMap<_, _> = calls::list(reader)?
        .into_iter()
        .map(|call| (call.call.clone(), call))
        .collect();
    let (mut lines, width) = (Vec::new(), width.clamp(60, 400));
    for of_call in found.chunk_by(|a, b| a.call == b.call) {
        lines.extend((!lines.is_empty()).then(String::new));
        lines.push(match &of_call[0].call {
            Some(id) => paint(
                CALL,
                clip(
                    &calls
                        .get(id)
                        .map_or_else(|| inert(id), |call| call.one_line()),
                    width,
                ),
            ),
            None => paint(STRONG, "outside any one call"),
        });
        for alike in of_call.chunk_by(|a, b| a.kind == b.kind) {
            let (shown, rest) = alike.split_at(if in_full {
                alike.len()
            } else {
                alike.len().min(SHOWN)
            });
            let values = shown
                .iter()
                .map(|item| clip_middle(&inert(&item.value), width - LABEL_WIDTH - 3));
            let more = (!rest.is_empty()).then(|| {
                paint(
                    QUIET,
                    format!("and {} more; --all shows them", number(rest.len() as u64)),
                )
            });
            let labels = [&*alike[0].kind].into_iter().chain(std::iter::repeat(""));
            lines.extend(labels.zip(values.chain(more)).map(|(label, text)| {
                format!("  {} {text}", paint(QUIET, cell(label, LABEL_WIDTH)))
            }));
        }
    }
    Ok(lines)
}
