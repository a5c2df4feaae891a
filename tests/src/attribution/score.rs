//! Scores the recorded causes against the ground truth, next to two simpler methods.

use std::collections::HashMap;
use std::fmt;

use serde_json::Value;

use super::setup::AgentSetup;
use super::truth::{GroundTruth, TrueCause, seconds};
use crate::harness::field_text;

const WINDOW_SECONDS: f64 = 0.5;

#[derive(Clone, Copy, Default)]
pub struct Ratio {
    pub hits: usize,
    pub samples: usize,
}

impl Ratio {
    fn count(&mut self, is_hit: bool) {
        self.hits += usize::from(is_hit);
        self.samples += 1;
    }

    /// False with no samples: a measure that saw nothing proves nothing.
    pub fn is_at_least(self, share: f64) -> bool {
        self.samples > 0 && self.hits as f64 >= share * self.samples as f64
    }

    /// False with no samples, like [`Ratio::is_at_least`].
    pub fn is_below(self, share: f64) -> bool {
        self.samples > 0 && !self.is_at_least(share)
    }
}

impl std::ops::Add for Ratio {
    type Output = Ratio;

    fn add(self, other: Ratio) -> Ratio {
        Ratio {
            hits: self.hits + other.hits,
            samples: self.samples + other.samples,
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (self.hits * 10_000)
            .checked_div(self.samples)
            .map(|share| share as f64 / 100.0);
        formatter.pad(&percent.map_or("-".into(), |percent| {
            format!("{percent}% of {}", self.samples)
        }))
    }
}

/// The kinds of claim of which a set-up may rightly have none.
#[derive(Clone, Copy, Default)]
pub struct OptionalClaims {
    pub exact: bool,
    pub inferred: bool,
    pub ambiguous: bool,
}

/// `effects` and `credited` for a simpler method of attribution.
#[derive(Default)]
pub struct BaselineScore {
    pub effects: Ratio,
    pub credited: Ratio,
}

#[derive(Default)]
pub struct AttributionScore {
    pub calls: usize,
    pub exact: Ratio,
    pub inferred: Ratio,
    pub ambiguous: Ratio,
    /// Effects that name their call: of calls that differ from the rest, and of identical ones.
    pub effects: Ratio,
    pub duplicates: Ratio,
    /// Housekeeping that is credited to a call, and that is `unexplained`.
    pub credited: Ratio,
    pub unexplained: Ratio,
    /// The method that picks the latest call within 500 ms.
    pub by_window: BaselineScore,
    /// The method that picks the latest call when the root of the process's tree was forked.
    pub by_lineage: BaselineScore,
    /// One line for each event that went wrong in one of these ways.
    pub wrong_claims: Vec<String>,
    pub missed_effects: Vec<String>,
    pub unexplained_faults: Vec<String>,
}

impl AttributionScore {
    pub fn new(ground_truth: &GroundTruth, events: &[Value]) -> AttributionScore {
        let mut score = AttributionScore {
            calls: ground_truth.sent.len(),
            ..AttributionScore::default()
        };
        let scripts = scripts_by_command(ground_truth, events);
        for (event, truth) in events.iter().zip(&ground_truth.causes) {
            if event["source"] == "kernel" && event["routine"] != true {
                score.add_claim(event, truth, &claimed_calls(&event["cause"], &scripts));
                score.add_baselines(ground_truth, event, truth);
            }
        }
        score
    }

    fn add_claim(&mut self, event: &Value, truth: &TrueCause, claimed: &[&str]) {
        let cause = &event["cause"];
        let is_right = !claimed.is_empty() && truth.allows(claimed);
        let is_named = is_right && claimed.len() == 1;
        match cause["certainty"].as_str() {
            Some("exact") => self.exact.count(is_right),
            Some("inferred") => self.inferred.count(is_right),
            Some("ambiguous") => self.ambiguous.count(is_right),
            _ => {}
        }
        let fault = || {
            let what = ["seq", "type", "process.pid", "file.path", "process.argv"]
                .map(|field| field_text(event, field))
                .join(" ");
            format!("{what:.260}: {truth:?}, not {cause}")
        };
        if !claimed.is_empty() && !is_right {
            self.wrong_claims.push(fault());
        }
        match truth {
            TrueCause::Effect {
                is_duplicate: true, ..
            } => {
                self.duplicates.count(is_named);
                if claimed.is_empty() {
                    self.missed_effects.push(fault());
                }
            }
            TrueCause::Effect { .. } => {
                self.effects.count(is_named);
                if claimed.is_empty() || (is_right && !is_named) {
                    self.missed_effects.push(fault());
                }
            }
            TrueCause::Housekeeping => {
                let is_unexplained = cause["reason"] == "unexplained";
                self.credited.count(!claimed.is_empty());
                self.unexplained.count(is_unexplained);
                if is_unexplained {
                    self.unexplained_faults.push(fault());
                }
            }
            _ => {}
        }
    }

    fn add_baselines(&mut self, ground_truth: &GroundTruth, event: &Value, truth: &TrueCause) {
        let time = seconds(event);
        let by_window = ground_truth
            .latest_call(time)
            .filter(|call| time - call.time <= WINDOW_SECONDS);
        let root = ground_truth
            .ancestry(&field_text(event, "process.id"))
            .filter(|(_, born)| *born >= ground_truth.sent[0].time)
            .last();
        let by_lineage = root.and_then(|(_, born)| ground_truth.latest_call(born));
        for (baseline, guess) in [
            (&mut self.by_window, by_window),
            (&mut self.by_lineage, by_lineage),
        ] {
            match truth {
                TrueCause::Effect {
                    call,
                    is_duplicate: false,
                } => baseline
                    .effects
                    .count(guess.is_some_and(|guess| guess.id == *call)),
                TrueCause::Housekeeping => baseline.credited.count(guess.is_some()),
                _ => {}
            }
        }
    }

    /// Whether a short run is good enough. Every measure needs samples, unless the set-up excuses
    /// it; samples that it does have must still be right.
    pub fn meets_targets(&self, setup: AgentSetup) -> bool {
        let optional = setup.optional_claims();
        let are_right = |claims: Ratio, is_optional: bool| {
            (is_optional && claims.samples == 0) || claims.is_at_least(1.0)
        };
        are_right(self.exact, optional.exact)
            && are_right(self.inferred, optional.inferred)
            && are_right(self.ambiguous, optional.ambiguous)
            && self.effects.is_at_least(setup.target())
            && self.credited.is_below(0.001)
    }
}

/// In Codex's code mode the model sends scripts, and each command that one runs is a call too. This
/// maps such a command to its parent or, if it has none, to every script that contains it.
fn scripts_by_command(
    ground_truth: &GroundTruth,
    events: &[Value],
) -> HashMap<String, Vec<String>> {
    let mut scripts = HashMap::new();
    for event in events {
        let id = field_text(event, "tool.call");
        if event["type"] != "tool.start" || !id.starts_with("exec-") {
            continue;
        }
        let command = event["tool"]["arguments"]["cmd"].to_string();
        let parents = match event["tool"]["parent"].as_str() {
            Some(parent) => vec![parent.to_owned()],
            None => ground_truth
                .sent
                .iter()
                .filter(|call| call.arguments.contains(&command))
                .map(|call| call.id.clone())
                .collect(),
        };
        scripts.insert(id, parents);
    }
    scripts
}

/// The calls that a cause names, with each command of a script replaced by the script.
fn claimed_calls<'a>(cause: &'a Value, scripts: &'a HashMap<String, Vec<String>>) -> Vec<&'a str> {
    let candidates = cause["candidates"].as_array().into_iter().flatten();
    let mut calls = Vec::new();
    for id in candidates.chain([&cause["call"]]).filter_map(Value::as_str) {
        match scripts.get(id) {
            Some(parents) => calls.extend(parents.iter().map(String::as_str)),
            None => calls.push(id),
        }
    }
    calls
}

impl fmt::Display for AttributionScore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AttributionScore {
            calls,
            exact,
            inferred,
            ambiguous,
            effects,
            duplicates,
            credited,
            unexplained,
            by_window,
            by_lineage,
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
        for (name, baseline) in [("500 ms window", by_window), ("lineage alone", by_lineage)] {
            let BaselineScore { effects, credited } = baseline;
            writeln!(
                formatter,
                "  {name:<14} effects named {effects:<16} housekeeping credited {credited}"
            )?;
        }
        write!(
            formatter,
            "  identical commands told apart {duplicates}, housekeeping unexplained {unexplained}"
        )
    }
}
