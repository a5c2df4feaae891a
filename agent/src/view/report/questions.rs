//! The three questions at the top of a report, and their short answers.

use super::SandboxReport;
use crate::view::text::{count, number};

impl SandboxReport {
    /// Each question, with its answer and a line of detail.
    pub(super) fn answers(&self) -> [[String; 3]; 3] {
        [
            ("Did it do any harm?", self.findings_answer()),
            ("What did it change?", self.changes_answer()),
            ("Where did it connect?", self.connections_answer()),
        ]
        .map(|(question, (answer, detail))| [question.to_owned(), answer, detail])
    }

    fn changes_answer(&self) -> (String, String) {
        let effects = &self.summary.effects;
        let list = &effects.change_list;
        if !self.is_observed() && list.is_empty() {
            return not_observed();
        }
        let at_least = if effects.truncated { "At least " } else { "" };
        let nothing = if list.is_empty() {
            "Nothing"
        } else {
            "None of your files"
        };
        let files = count_or(list.total(), "file", nothing);
        let mut detail = nonzero_counts(&list.counts());
        if !self.is_observed() {
            detail += "; changes outside the working folder were not observed";
        }
        (format!("{at_least}{files}"), detail)
    }

    fn connections_answer(&self) -> (String, String) {
        let hosts = self.hosts();
        if !self.is_observed() && hosts.is_empty() {
            return not_observed();
        }
        let reached = hosts
            .iter()
            .filter(|(_, host)| host.connections > 0)
            .count();
        let denied = hosts
            .iter()
            .filter(|(_, host)| host.connections == 0 && host.denials() > 0)
            .count();
        let tried = hosts.len() - reached - denied;
        let detail = nonzero_counts(&[
            (reached, "reached"),
            (denied, "denied"),
            (tried, "only tried"),
        ]);
        let is_cut = self.host_limit_note().is_some();
        let at_least = if is_cut { "At least " } else { "" };
        let addresses = count_or(hosts.len(), "address", "Nowhere");
        (format!("{at_least}{addresses}"), detail)
    }

    fn findings_answer(&self) -> (String, String) {
        let mut details = Vec::new();
        let counts = self.trail_findings.severity_counts();
        if !counts.is_empty() {
            details.push(counts);
        }
        let blind_spots = self.blind_spots();
        details.extend(blind_spots.first().cloned());
        let if_none = if blind_spots.is_empty() {
            "Nothing was found"
        } else {
            "Not known"
        };
        (
            count_or(self.trail_findings.entries.len(), "finding", if_none),
            details.join("; "),
        )
    }
}

fn not_observed() -> (String, String) {
    (
        "Not observed".into(),
        "only logs and tool calls were recorded".into(),
    )
}

fn count_or(total: usize, noun: &str, if_zero: &str) -> String {
    if total == 0 {
        if_zero.to_owned()
    } else {
        count(total as u64, noun)
    }
}

/// As in "2 created, 1 deleted".
fn nonzero_counts(counts: &[(usize, &str)]) -> String {
    let parts: Vec<_> = counts
        .iter()
        .filter(|(total, _)| *total > 0)
        .map(|(total, label)| format!("{} {label}", number(*total as u64)))
        .collect();
    parts.join(", ")
}
