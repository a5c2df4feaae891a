//! Causes against the truth, beside two simpler ways of finding them.

use std::collections::HashMap;
use std::fmt;

use serde_json::Value;

use super::truth::{Record, Truth, seconds};
use crate::harness::text;

const WINDOW_SECONDS: f64 = 0.5;

#[derive(Clone, Copy, Default)]
pub struct Share {
    pub hits: usize,
    pub all: usize,
}

impl Share {
    fn count(&mut self, is_hit: bool) {
        (self.hits, self.all) = (self.hits + usize::from(is_hit), self.all + 1);
    }

    pub fn is_at_least(self, share: f64) -> bool {
        self.hits as f64 >= share * self.all as f64
    }
}

impl fmt::Display for Share {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (self.hits * 10_000)
            .checked_div(self.all)
            .map(|share| share as f64 / 100.0);
        formatter.pad(&percent.map_or("-".into(), |percent| format!("{percent}% of {}", self.all)))
    }
}

#[derive(Default)]
pub struct Score {
    pub calls: usize,
    pub exact: Share,
    pub inferred: Share,
    pub ambiguous: Share,
    /// Effects that name their call: of calls that differ from the rest, and of identical ones.
    pub effects: Share,
    pub twins: Share,
    /// Housekeeping that is credited to a call, and that is `unexplained`.
    pub credited: Share,
    pub unexplained: Share,
    /// `effects` and `credited`, for the window and for lineage.
    pub baselines: [[Share; 2]; 2],
    pub faults: Vec<String>,
}

impl Score {
    pub fn new(record: &Record, events: &[Value]) -> Score {
        let mut score = Score {
            calls: record.sent.len(),
            ..Score::default()
        };
        // The command of a script counts as its parent or, with none, as any script that spells it out.
        let scripts = |tool: &Value| -> Vec<String> {
            let spelling = record.sent.iter().filter(|call| {
                call.arguments
                    .contains(&tool["arguments"]["cmd"].to_string())
            });
            tool["parent"].as_str().map_or_else(
                || spelling.map(|call| call.id.clone()).collect(),
                |id| vec![id.into()],
            )
        };
        let inner = events.iter().filter(|event| {
            event["type"] == "tool.start" && text(event, "tool.call").starts_with("exec-")
        });
        let inner: HashMap<_, _> = inner
            .map(|event| (text(event, "tool.call"), scripts(&event["tool"])))
            .collect();
        let outer = |id: &Value| {
            id.as_str()
                .map(|id| inner.get(id).cloned().unwrap_or(vec![id.into()]))
                .unwrap_or_default()
        };
        let latest =
            |time: f64| record.sent[..record.sent.partition_point(|call| call.time <= time)].last();
        let first_call = record.sent[0].time;

        for (event, truth) in events
            .iter()
            .zip(&record.truths)
            .filter(|(it, _)| it["source"] == "kernel" && it["routine"] != true)
        {
            let (cause, time) = (&event["cause"], seconds(event));
            let true_call = match truth {
                Truth::Effect { call, .. } | Truth::Within(call) | Truth::Glance(call) => {
                    Some(call.clone())
                }
                Truth::Housekeeping => None,
            };
            let named: Vec<_> = cause["candidates"]
                .as_array()
                .into_iter()
                .flatten()
                .chain([&cause["call"]])
                .flat_map(outer)
                .collect();
            let is_listed = true_call.as_ref().is_some_and(|call| named.contains(call));
            let is_named = is_listed && named.len() == 1;
            match cause["certainty"].as_str() {
                Some("exact") => score.exact.count(is_listed),
                Some("inferred") => score.inferred.count(is_listed),
                Some("ambiguous") => score.ambiguous.count(is_listed),
                _ => {}
            }
            let by_window = latest(time).filter(|call| time - call.time <= WINDOW_SECONDS);
            let root = record
                .line(&text(event, "process.id"))
                .filter(|(_, born)| *born >= first_call)
                .last();
            let guesses = [by_window, root.and_then(|(_, born)| latest(born))]
                .map(|call| call.map(|call| call.id.clone()));
            let baselines = score.baselines.iter_mut().zip(guesses);
            let mut is_fault = !named.is_empty() && !is_listed;
            match truth {
                Truth::Effect { has_twin: true, .. } => score.twins.count(is_named),
                Truth::Effect { .. } => {
                    score.effects.count(is_named);
                    baselines.for_each(|([effects, _], guess)| effects.count(guess == true_call));
                    is_fault |= !is_named;
                }
                Truth::Housekeeping => {
                    score.credited.count(!named.is_empty());
                    score.unexplained.count(cause["reason"] == "unexplained");
                    baselines.for_each(|([_, credited], guess)| credited.count(guess.is_some()));
                    is_fault |= cause["reason"] == "unexplained";
                }
                _ => {}
            }
            let what = ["type", "process.pid", "file.path", "process.argv"]
                .map(|field| text(event, field))
                .join(" ");
            score
                .faults
                .extend(is_fault.then(|| format!("{what:.260}: {truth:?}, not {cause}")));
        }
        score
    }

    /// Whether it reaches the figures that the manual promises.
    pub fn is_good(&self) -> bool {
        let Score {
            exact,
            inferred,
            ambiguous,
            effects,
            credited,
            ..
        } = self;
        let shares = [
            (exact, 0.999),
            (inferred, 0.99),
            (ambiguous, 1.0),
            (effects, 0.98),
        ];
        effects.all > 0
            && shares
                .iter()
                .all(|(share, least)| share.is_at_least(*least))
            && !credited.is_at_least(0.001)
    }
}

impl fmt::Display for Score {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Score {
            calls,
            exact,
            inferred,
            ambiguous,
            effects,
            twins,
            credited,
            unexplained,
            baselines: [window, lineage],
            ..
        } = self;
        writeln!(
            formatter,
            "{calls} calls. Right: exact {exact}, inferred {inferred}, ambiguous {ambiguous}"
        )?;
        writeln!(
            formatter,
            "  {:<14} effects named {effects:<16} housekeeping credited {credited}",
            "sandtrail"
        )?;
        for (name, [effects, credited]) in [("500 ms window", window), ("lineage alone", lineage)] {
            writeln!(
                formatter,
                "  {name:<14} effects named {effects:<16} housekeeping credited {credited}"
            )?;
        }
        write!(
            formatter,
            "  identical commands told apart {twins}, housekeeping unexplained {unexplained}"
        )
    }
}
