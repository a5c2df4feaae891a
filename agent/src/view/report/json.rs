//! The report's facts as data.

use serde_json::{Value, json};

use super::SandboxReport;
use crate::view::changes::change_rows;
use crate::view::contacts::HostActivity;

impl SandboxReport {
    pub fn json(&self) -> Value {
        let summary = &self.summary;
        let host = |(name, host): (&str, &HostActivity)| json!({"host": name, "connections": host.connections, "denials": host.denials(), "failures": host.failures, "calls": host.calls});
        let calls: Vec<_> = self.calls.iter().map(|it| &it.call).collect();
        json!({
            "sandbox": summary.sandbox,
            "started": self.started,
            "ended": self.facts.ended,
            "mode": summary.mode,
            "blind_spots": self.blind_spots(),
            "findings": self.trail_findings.entries,
            "changes": Vec::from_iter(change_rows(&summary.effects.changes, &summary.workspace)),
            "hosts": Vec::from_iter(self.hosts().into_iter().map(host)),
            "calls": calls,
            "totals": {
                "events": summary.events,
                "calls": summary.calls,
                "programs": summary.programs,
                "model_requests": summary.requests,
                "input_tokens": summary.tokens[0],
                "output_tokens": summary.tokens[1],
                "gaps": summary.gaps,
            },
        })
    }
}
