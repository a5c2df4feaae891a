//! The sandboxes that `top` shows, kept up to date from their trails.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashSet;
use serde_json::json;

use crate::event::{Entry, Event, Kind, Severity, Time, name_of};
use crate::model::{Call, CallTable};
use crate::trail::{Catalog, TrailReader, TrailState, lock};
use crate::view::table::table;
use crate::view::text::{duration, number};

pub const HEADING: [&str; 9] = [
    "SANDBOX", "STATE", "AGE", "EVENTS/S", "EVENTS", "CALLS", "OPEN", "FINDINGS", "LOST",
];
pub const REFRESH: Duration = Duration::from_millis(500);

/// How many sandboxes that have ended stay on the board.
const ENDED_MAX: usize = 10;
const RATES_KEPT: usize = 400;
const CALLS_KEPT: usize = 500;
const LANDMARKS_AT_ONCE: u32 = 512;

pub struct SandboxList {
    pub catalog: Catalog,
    known: HashSet<PathBuf>,
    /// Running sandboxes first, and then the newest first.
    pub rows: Vec<SandboxRow>,
    /// A message for each trail that cannot be read.
    pub unreadable: Vec<String>,
}

pub struct SandboxRow {
    pub reader: TrailReader,
    pub state: TrailState,
    pub calls: CallTable,
    pub findings: Vec<Event>,
    /// Events a second, the latest first.
    pub rates: VecDeque<u64>,
    pub lost: u64,
    call_count: u64,
    events: u64,
    stopped: Option<Time>,
    last_landmark: u64,
    measured: Option<Instant>,
}

impl SandboxList {
    pub fn new(catalog: Catalog) -> SandboxList {
        SandboxList {
            catalog,
            known: HashSet::default(),
            rows: Vec::new(),
            unreadable: Vec::new(),
        }
    }

    pub fn refresh(&mut self) {
        let mut ended = 0;
        for path in self.catalog.trails() {
            if !self.known.insert(path.clone()) {
                continue;
            }
            if !lock::is_held(&path) {
                ended += 1;
                if ended > ENDED_MAX {
                    continue;
                }
            }
            match SandboxRow::open(&path) {
                Ok(row) => self.rows.push(row),
                Err(error) => self.unreadable.push(format!("{error:#}")),
            }
        }
        self.rows
            .retain_mut(|row| row.state == TrailState::Stopped || row.refresh().is_ok());
        self.rows.sort_by(|a, b| {
            (b.state == TrailState::Running, b.id()).cmp(&(a.state == TrailState::Running, a.id()))
        });
        self.rows.truncate(self.running() + ENDED_MAX);
    }

    /// Refreshes twice if need be, since a rate needs two samples.
    pub fn measure_once(&mut self) {
        self.refresh();
        if self.running() > 0 {
            std::thread::sleep(REFRESH);
            self.refresh();
        }
    }

    pub fn running(&self) -> usize {
        self.rows
            .iter()
            .filter(|row| row.state == TrailState::Running)
            .count()
    }

    pub fn table(&self) -> Vec<String> {
        table(HEADING, self.rows.iter().map(SandboxRow::cells))
    }
}

impl SandboxRow {
    fn open(path: &Path) -> Result<SandboxRow> {
        Ok(SandboxRow {
            reader: TrailReader::open_for_list(path)?,
            state: TrailState::Running,
            calls: CallTable::default(),
            findings: Vec::new(),
            rates: VecDeque::new(),
            lost: 0,
            call_count: 0,
            events: 0,
            stopped: None,
            last_landmark: 0,
            measured: None,
        })
    }

    fn refresh(&mut self) -> Result<()> {
        let is_live = self.reader.is_live();
        let events = self.reader.last_seq()?;
        loop {
            let landmarks = self
                .reader
                .landmarks_page(self.last_landmark, LANDMARKS_AT_ONCE)?;
            if landmarks.is_empty() {
                break;
            }
            for landmark in &landmarks {
                self.add_landmark(landmark);
            }
            self.calls.keep_latest(CALLS_KEPT);
        }
        if let Some(measured) = self.measured.replace(Instant::now()) {
            let new_events = events.saturating_sub(self.events) as f64;
            let rate = new_events / measured.elapsed().as_secs_f64();
            self.rates.push_front(rate as u64);
            self.rates.truncate(RATES_KEPT);
        }
        self.events = events;
        self.state = TrailState::of(&self.reader.header, self.stopped.is_some(), is_live);
        Ok(())
    }

    fn add_landmark(&mut self, Entry { seq, event, .. }: &Entry) {
        self.last_landmark = *seq;
        self.calls.add(event.clone());
        match event.kind {
            Kind::ToolStart => self.call_count += 1,
            Kind::Finding => self.findings.push(event.clone()),
            Kind::SandboxStart => self.stopped = None,
            Kind::SandboxStop => self.stopped = Some(event.time),
            _ => {
                if let Some(gap) = &event.detail().gap {
                    self.lost = self.lost.saturating_add(gap.lost());
                }
            }
        }
    }

    pub fn id(&self) -> &str {
        &self.reader.header.sandbox.id
    }

    pub fn rate(&self) -> u64 {
        if self.state != TrailState::Running {
            return 0;
        }
        self.rates.front().copied().unwrap_or(0)
    }

    pub fn open_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls
            .as_slice()
            .iter()
            .filter(|call| call.status.is_none() && self.state == TrailState::Running)
    }

    /// How many findings it has of each severity, the highest first.
    pub fn severity_counts(&self) -> [(Severity, u64); 3] {
        let severities = || {
            self.findings
                .iter()
                .filter_map(|event| Some(event.detail().finding.as_ref()?.severity))
        };
        [Severity::High, Severity::Medium, Severity::Low]
            .map(|it| (it, severities().filter(|its| *its == it).count() as u64))
    }

    pub fn cells(&self) -> [String; HEADING.len()] {
        let end = match self.stopped {
            None if self.state == TrailState::Running => Some(Time::now()),
            stopped => stopped,
        };
        let number_or_dash = |count: u64| {
            if count == 0 {
                "-".into()
            } else {
                number(count)
            }
        };
        let counts = self
            .severity_counts()
            .into_iter()
            .filter(|(_, count)| *count > 0);
        let counts: Vec<_> = counts
            .map(|(severity, count)| format!("{count} {}", name_of(&severity)))
            .collect();
        [
            self.reader.header.sandbox.name.clone(),
            name_of(&self.state).replace('_', " "),
            end.map(|end| duration(end.since(Time(self.reader.header.started))))
                .unwrap_or_default(),
            number_or_dash(self.rate()),
            number(self.events),
            number_or_dash(self.call_count),
            number_or_dash(self.open_calls().count() as u64),
            if counts.is_empty() {
                "-".into()
            } else {
                counts.join(", ")
            },
            number_or_dash(self.lost),
        ]
    }

    pub fn json(&self) -> serde_json::Value {
        let findings: serde_json::Map<_, _> = self
            .severity_counts()
            .iter()
            .map(|(it, count)| (name_of(it), json!(count)))
            .collect();
        let open: Vec<_> = self.open_calls().collect();
        json!({
            "id": self.id(),
            "name": self.reader.header.sandbox.name,
            "state": self.state,
            "events": self.events,
            "events_per_second": self.rate(),
            "calls": self.call_count,
            "open_calls": open,
            "findings": findings,
            "lost": self.lost,
        })
    }
}
