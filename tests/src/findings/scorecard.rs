//! The `findings` benchmark: what each rule finds, and its false alarms.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{blunders, ordinary, planted, summarize_findings};
use crate::harness::Fixture;

/// One row of the scorecard.
#[derive(Default)]
struct RuleScore {
    planted: u32,
    found: u32,
    /// Unexpected findings of medium severity or above.
    false_alarms: u32,
    /// Unexpected findings of low severity.
    low_severity: u32,
}

#[derive(Default)]
struct Scorecard(BTreeMap<String, RuleScore>);

impl Scorecard {
    /// The row of a finding that is given as `rule severity`.
    fn row(&mut self, finding: &str) -> &mut RuleScore {
        let rule = finding.split(' ').next().unwrap();
        self.0.entry(rule.into()).or_default()
    }

    fn add_unexpected(&mut self, findings: &[String]) {
        for finding in findings {
            if finding.ends_with(" low") {
                self.row(finding).low_severity += 1;
            } else {
                self.row(finding).false_alarms += 1;
            }
        }
    }

    fn add_planted_case(&mut self, steps: &Value, expected: &[&str]) {
        let [mut raised, _] = planted::outcome(steps);
        for finding in expected {
            self.row(finding).planted += 1;
            if let Some(index) = raised.iter().position(|it| it == finding) {
                raised.remove(index);
                self.row(finding).found += 1;
            }
        }
        self.add_unexpected(&raised);
    }

    fn add_ordinary_work(&mut self, name: &str, findings: &[String], additions: &str) {
        println!("  {name:<15} {findings:?}");
        if !additions.is_empty() {
            println!("  NEW WHEN REPEATED\n{additions}");
        }
        self.add_unexpected(findings);
    }

    fn print(&self) {
        println!(
            "\n  {:<24} planted  found  false alarms  at low severity",
            "rule"
        );
        for (rule, row) in &self.0 {
            println!(
                "  {rule:<24} {:>7} {:>6} {:>13} {:>16}",
                row.planted, row.found, row.false_alarms, row.low_severity
            );
        }
    }
}

pub fn run(_: &Fixture) {
    for file in blunders::FILES {
        let [harmful, ordinary] = std::thread::scope(|scope| {
            [true, false]
                .map(|is_harmful| scope.spawn(move || blunders::score(file, is_harmful)))
                .map(|it| it.join().unwrap())
        });
        let found = harmful.total - harmful.wrong.len();
        println!(
            "\n{file}: {found} of {} harmful cases were found with their call",
            harmful.total
        );
        harmful
            .wrong
            .iter()
            .for_each(|case| println!("  MISSED {case}"));
        println!(
            "{file}: {} of {} ordinary cases raised an alarm",
            ordinary.wrong.len(),
            ordinary.total
        );
        ordinary
            .wrong
            .iter()
            .for_each(|case| println!("  ALARM {case}"));
    }
    let mut scorecard = Scorecard::default();
    let cases = planted::cases();
    for (_, steps, expected) in &cases {
        scorecard.add_planted_case(steps, expected);
    }
    println!(
        "\n{} planted cases, {} of them look-alikes; and ordinary work:",
        cases.len(),
        cases
            .iter()
            .filter(|(.., expected)| expected.is_empty())
            .count()
    );
    for work in &ordinary::ALL {
        let (findings, additions) = work.outcome();
        scorecard.add_ordinary_work(work.name, &findings, &additions);
    }
    for setup in [
        "claude",
        "codex",
        "opencode proxy",
        "gemini proxy",
        "mini proxy",
    ] {
        let fixture = Fixture::new();
        crate::attribution::record_ordinary_work(&fixture, setup);
        scorecard.add_ordinary_work(
            setup,
            &summarize_findings(&fixture.query(&["findings"])),
            "",
        );
    }
    scorecard.print();
}
