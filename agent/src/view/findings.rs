//! A trail's findings, and whatever could have hidden one.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::Result;
use jiff::tz::TimeZone;

use super::calls;
use super::describe::sentence;
use super::style::{CALL, PLAIN, QUIET, STRONG, paint, severity_style};
use super::text::{cell, clip, clip_middle, count, inert, number, wrap};
use crate::event::{self, Entry, Event, Finding, Kind, Mode, Severity, Source, Time, name_of};
use crate::findings::{BASELINE_RULES, Judge, Policy};
use crate::trail::Reader;

/// Exit statuses: something was found; nothing was, but it could have gone unseen.
pub const FOUND: u8 = 3;
pub const EXIT_INCOMPLETE: u8 = 4;

const LABEL_WIDTH: usize = 9;
const EVIDENCE_SHOWN: usize = 4;
const SUMMARY_FINDINGS_MAX: usize = 3;

pub struct Verdict {
    /// In the order in which they were raised.
    pub entries: Vec<Entry>,
    pub doubts: Vec<String>,
}

impl Verdict {
    /// Those that were raised as it was recorded.
    pub fn stored(reader: &mut Reader) -> Result<Verdict> {
        let mut landmarks = reader.landmarks(0)?;
        let doubts = coverage_problems(&landmarks, reader.is_live());
        landmarks.retain(|entry| entry.event.kind == Kind::Finding);
        Ok(Verdict {
            entries: landmarks,
            doubts,
        })
    }

    /// The same, unless the trail was made without rules.
    pub fn of(reader: &mut Reader, policy: Arc<Policy>) -> Result<Verdict> {
        if reader.about.is_judged {
            Verdict::stored(reader)
        } else {
            Verdict::rerun(reader, policy)
        }
    }

    /// What these rules make of it. The trail stays as it is, so the findings are numbered on from its end.
    pub fn rerun(reader: &mut Reader, policy: Arc<Policy>) -> Result<Verdict> {
        let (mut judge, mut raised, mut now, mut last) =
            (Judge::new(policy), Vec::new(), Time::default(), 0);
        reader.for_each_as_stored(|Entry { seq, event, .. }| {
            (now, last) = (now.max(event.time), seq);
            raised.extend(judge.settle(now));
            judge.see(seq, &event);
            // The baseline that they were raised against is not at hand.
            raised.extend(
                event
                    .detail()
                    .finding
                    .as_ref()
                    .is_some_and(|it| BASELINE_RULES.contains(&&*it.rule))
                    .then_some(event),
            );
        })?;
        raised.extend(judge.settle(Time::MAX));
        let (host, sandbox) = (
            reader.about.host.clone(),
            Arc::new(reader.about.sandbox.clone()),
        );
        let entry = |(event, seq)| Entry {
            v: event::VERSION,
            seq,
            host: host.clone(),
            sandbox: sandbox.clone(),
            event,
        };
        let (entries, gaps): (Vec<_>, Vec<_>) = raised
            .into_iter()
            .zip(last + 1..)
            .map(entry)
            .partition(|entry| entry.event.kind == Kind::Finding);
        Ok(Verdict {
            entries,
            doubts: coverage_problems(&[reader.landmarks(0)?, gaps].concat(), reader.is_live()),
        })
    }

    /// The gravest first.
    pub fn by_severity(&self) -> Vec<(&Event, &Finding)> {
        let each = self
            .entries
            .iter()
            .filter_map(|entry| Some((&entry.event, entry.event.detail().finding.as_ref()?)));
        let mut all: Vec<_> = each.collect();
        all.sort_by_key(|(event, finding)| (Reverse(finding.severity), event.time));
        all
    }

    pub fn reaches(&self, level: Severity) -> bool {
        self.by_severity()
            .first()
            .is_some_and(|(_, highest)| highest.severity >= level)
    }

    /// As in "1 high, 2 low".
    pub fn tally(&self) -> String {
        let all = self.by_severity();
        let groups = all.chunk_by(|(_, a), (_, b)| a.severity == b.severity);
        groups
            .map(|it| format!("{} {}", number(it.len() as u64), name_of(&it[0].1.severity)))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The exit status under `--fail-on`, which is explained on stderr.
    pub fn gate(&self, level: Severity) -> u8 {
        if self.reaches(level) {
            log::error!(
                "failing, since there are findings of {} severity or above: {}",
                name_of(&level),
                self.tally()
            );
            return FOUND;
        }
        fail_in_doubt(&self.doubts)
    }

    /// For the end of a run.
    pub fn summary_lines(&self) -> Vec<String> {
        let all = self.by_severity();
        let Some((_, highest)) = all.first() else {
            return Vec::new();
        };
        let heading = paint(
            severity_style(highest.severity),
            format!("{}: {}", count(all.len() as u64, "finding"), self.tally()),
        );
        let grave = all
            .iter()
            .filter(|(_, finding)| finding.severity > Severity::Low)
            .take(SUMMARY_FINDINGS_MAX);
        let line = |(_, it): &(&Event, &Finding)| {
            let what = it
                .summary
                .rsplit_once(". ")
                .map_or(&*it.summary, |(what, _advice)| what);
            format!(
                "  {} {} {}",
                paint(
                    severity_style(it.severity),
                    cell(&name_of(&it.severity), LABEL_WIDTH)
                ),
                clip(&inert(what), 200),
                paint(QUIET, format!("({})", inert(&it.rule)))
            )
        };
        [heading].into_iter().chain(grave.map(line)).collect()
    }

    /// Each finding, with its call and its evidence.
    pub fn in_full(&self, reader: &mut Reader, width: usize) -> Result<Vec<String>> {
        let calls: foldhash::HashMap<_, _> = calls::list(reader)?
            .into_iter()
            .map(|call| (call.call.clone(), call))
            .collect();
        let (mut lines, room, zone) = (
            Vec::new(),
            width.clamp(60, 120) - LABEL_WIDTH - 3,
            TimeZone::system(),
        );
        for (event, finding) in self.by_severity() {
            lines.extend((!lines.is_empty()).then(String::new));
            lines.push(format!(
                "{} {} {}",
                paint(severity_style(finding.severity), name_of(&finding.severity)),
                paint(STRONG, inert(&finding.rule)),
                paint(
                    QUIET,
                    zone.to_datetime(event.time.timestamp()).strftime("%F %T")
                ),
            ));
            lines.extend(
                wrap(&inert(&finding.summary), room + LABEL_WIDTH)
                    .into_iter()
                    .map(|line| format!("  {line}")),
            );
            let mut add = |label: &str, style, text: String| {
                lines.push(format!(
                    "  {} {}",
                    paint(QUIET, cell(label, LABEL_WIDTH)),
                    paint(style, text)
                ));
            };
            let label = if event.call().is_some() {
                "call"
            } else {
                "call?"
            };
            let mut ids: Vec<_> = event.calls().collect();
            ids.dedup();
            ids.iter()
                .filter_map(|id| calls.get(*id))
                .take(EVIDENCE_SHOWN)
                .for_each(|it| add(label, CALL, clip(&it.one_line(), room)));
            for (index, line) in evidence(finding, reader, EVIDENCE_SHOWN)?
                .into_iter()
                .enumerate()
            {
                add(
                    if index == 0 { "evidence" } else { "" },
                    PLAIN,
                    clip_middle(&line, room),
                );
            }
        }
        Ok(lines)
    }
}

/// The first few of a finding's events, as inert lines.
pub fn evidence(finding: &Finding, reader: &mut Reader, most: usize) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for seq in finding.events.iter().take(most) {
        let what = reader
            .at(*seq)?
            .map_or("no longer in the trail".into(), |entry| {
                sentence(&entry.event)
            });
        lines.push(format!("#{seq} {what}"));
    }
    lines.extend(
        finding
            .events
            .len()
            .checked_sub(most)
            .filter(|more| *more > 0)
            .map(|more| format!("and {more} more")),
    );
    Ok(lines)
}

/// The exit status of a check that found nothing.
pub fn fail_in_doubt(doubts: &[String]) -> u8 {
    if doubts.is_empty() {
        return 0;
    }
    log::error!(
        "failing, since something could have gone unseen: {}",
        doubts.join("; ")
    );
    EXIT_INCOMPLETE
}

/// Why a trail may not hold all that happened.
pub fn doubts(reader: &mut Reader) -> Result<Vec<String>> {
    Ok(coverage_problems(&reader.landmarks(0)?, reader.is_live()))
}

fn coverage_problems(landmarks: &[Entry], is_live: bool) -> Vec<String> {
    let (details, mut doubts) = (
        || landmarks.iter().map(|entry| entry.event.detail()),
        Vec::new(),
    );
    for coverage in details().filter_map(|detail| detail.coverage.as_ref()) {
        let blind = (coverage.mode == Mode::Logs)
            .then(|| "only logs and tool calls were recorded".to_owned());
        let missing = coverage
            .missing
            .iter()
            .filter(|_| blind.is_none())
            .map(|missing_part| inert(&format!("not recorded: {}", missing_part.what)));
        let new: Vec<_> = missing
            .chain(blind.clone())
            .filter(|doubt| !doubts.contains(doubt))
            .collect();
        doubts.extend(new);
    }
    let mut reasons: Vec<_> = details()
        .filter_map(|detail| Some(name_of(&detail.gap.as_ref()?.reason)))
        .collect();
    let gaps = count(reasons.len() as u64, "gap");
    reasons.sort();
    reasons.dedup();
    doubts.extend(
        (!reasons.is_empty()).then(|| format!("the trail has {gaps} ({})", reasons.join(", "))),
    );
    let left = landmarks
        .iter()
        .filter(|it| (it.event.kind, it.event.source) == (Kind::ProcessLeave, Source::Sandtrail))
        .count();
    doubts.extend((left > 0).then(|| {
        format!(
            "{} outlasted the recording, which --wait would have prolonged",
            count(left as u64, "process")
        )
    }));
    let last_mark = landmarks
        .iter()
        .rfind(|entry| entry.event.kind.family() == "sandbox");
    if last_mark.is_none_or(|last| last.event.kind != Kind::SandboxStop) {
        doubts.push(
            if is_live {
                "the sandbox is still running"
            } else {
                "the trail is cut short"
            }
            .into(),
        );
    }
    doubts
}
