//! Formats findings for `sandtrail findings` and for the summary of a run.

use anyhow::Result;
use jiff::tz::TimeZone;

use super::calls;
use super::describe::describe_line;
use super::findings::TrailFindings;
use super::style::{CALL, PLAIN, QUIET, STRONG, labelled_line, paint, severity_style};
use super::text::{cell, clip, clip_middle, count, escape, wrap};
use crate::event::{Event, Finding, Severity, name_of};
use crate::trail::TrailReader;

const LABEL_WIDTH: usize = 9;
const EVIDENCE_SHOWN: usize = 4;
const SUMMARY_FINDINGS_MAX: usize = 5;

impl TrailFindings {
    /// For the end of a run: the counts, and the first few findings above low severity.
    pub fn summary_lines(&self) -> Vec<String> {
        let all = self.by_severity();
        let Some((_, highest)) = all.first() else {
            return Vec::new();
        };
        let heading = format!(
            "{}: {}",
            count(all.len() as u64, "finding"),
            self.severity_counts()
        );
        let mut lines = vec![paint(severity_style(highest.severity), heading)];
        for (_, finding) in all.iter().take(SUMMARY_FINDINGS_MAX) {
            if finding.severity > Severity::Low {
                lines.push(summary_line(finding));
            }
        }
        lines
    }

    /// Each finding, with its call and its evidence.
    pub fn detailed_lines(&self, reader: &mut TrailReader, width: usize) -> Result<Vec<String>> {
        let calls = calls::read(reader)?;
        let text_width = width.clamp(60, 120) - LABEL_WIDTH - 3;
        let zone = TimeZone::system();
        let mut lines = Vec::new();
        for (event, finding) in self.by_severity() {
            if !lines.is_empty() {
                lines.push(String::new());
            }
            lines.push(title(event, finding, &zone));
            for line in wrap(&escape(&finding.summary), text_width + LABEL_WIDTH) {
                lines.push(format!("  {line}"));
            }
            let label = if event.call().is_some() {
                "call"
            } else {
                "call?"
            };
            let mut ids: Vec<_> = event.calls().collect();
            ids.dedup();
            let known_calls = ids.into_iter().filter_map(|id| calls.get(id));
            for call in known_calls.take(EVIDENCE_SHOWN) {
                let text = paint(CALL, clip(&call.one_line(), text_width));
                lines.push(labelled_line(label, LABEL_WIDTH, text));
            }
            let evidence = evidence(finding, reader, EVIDENCE_SHOWN)?;
            for (index, line) in evidence.iter().enumerate() {
                let label = if index == 0 { "evidence" } else { "" };
                let text = paint(PLAIN, clip_middle(line, text_width));
                lines.push(labelled_line(label, LABEL_WIDTH, text));
            }
        }
        Ok(lines)
    }
}

fn summary_line(finding: &Finding) -> String {
    let without_advice = match finding.summary.rsplit_once(". ") {
        Some((description, _advice)) => description,
        None => &finding.summary,
    };
    let severity = cell(&name_of(&finding.severity), LABEL_WIDTH);
    format!(
        "  {} {} {}",
        paint(severity_style(finding.severity), severity),
        clip(&escape(without_advice), 200),
        paint(QUIET, format!("({})", escape(&finding.rule)))
    )
}

fn title(event: &Event, finding: &Finding, zone: &TimeZone) -> String {
    let time = zone.to_datetime(event.time.timestamp());
    format!(
        "{} {} {}",
        paint(severity_style(finding.severity), name_of(&finding.severity)),
        paint(STRONG, escape(&finding.rule)),
        paint(QUIET, time.strftime("%F %T"))
    )
}

/// The first `limit` of a finding's events, as escaped lines.
pub fn evidence(finding: &Finding, reader: &mut TrailReader, limit: usize) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for seq in finding.events.iter().take(limit) {
        let description = match reader.entry_at(*seq)? {
            Some(entry) => describe_line(&entry.event),
            None => "no longer in the trail".into(),
        };
        lines.push(format!("#{seq} {description}"));
    }
    if finding.events.len() > limit {
        lines.push(format!("and {} more", finding.events.len() - limit));
    }
    Ok(lines)
}
