//! An event as it is handed to a destination.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;

use super::trace::{SpanBuilder, SpanContext, SpanSubject, TraceSpan};
use crate::event::{self, Entry, Event, GapReason, Sandbox, Source, Time};
use crate::trail::{FileBodies, TrailHeader, TrailReader, omit_file_bodies};

pub struct ExportRecord {
    entry: Entry,
    /// The span of the event's call or model request.
    pub context: Option<SpanContext>,
    /// The spans that this event ends.
    pub spans: Vec<TraceSpan>,
}

impl Deref for ExportRecord {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl From<Entry> for ExportRecord {
    fn from(entry: Entry) -> ExportRecord {
        ExportRecord {
            entry,
            context: None,
            spans: Vec::new(),
        }
    }
}

impl ExportRecord {
    pub fn omit_file_bodies(&mut self) {
        omit_file_bodies(&mut self.entry.event);
        for span in &mut self.spans {
            match &mut span.subject {
                SpanSubject::Call(tool) => FileBodies::omit_from_call(tool),
                SpanSubject::Command { process, .. } => FileBodies::omit_from_process(process),
                SpanSubject::Request(_) => {}
            }
        }
    }

    /// A gap for the events after `sent` and up to `last`, which were removed before they could
    /// be exported. It has the `seq` of the last of them.
    pub fn retention_gap(header: &TrailHeader, sent: u64, last: u64) -> ExportRecord {
        let event = Event::gap(
            Time::now(),
            Source::Sandtrail,
            GapReason::Retention,
            Some(last.saturating_sub(sent)),
        )
        .with_problem("before they were exported".into());
        let Sandbox { id, name, .. } = header.sandbox.clone();
        let sandbox = Arc::new(Sandbox {
            id,
            name,
            ..Sandbox::default()
        });
        Entry {
            v: event::VERSION,
            seq: last,
            host: header.host.clone(),
            sandbox,
            event,
        }
        .into()
    }
}

/// Makes records of the entries that `reader` has just read, all of which come after `sent`.
pub fn to_records(
    entries: Vec<Entry>,
    sent: u64,
    reader: &mut TrailReader,
    span_builder: Option<&mut SpanBuilder>,
) -> Result<Vec<ExportRecord>> {
    let removed = reader
        .first_seq()?
        .saturating_sub(1)
        .min(entries.first().map_or(reader.cursor, |it| it.seq - 1));
    let mut records = Vec::with_capacity(entries.len() + 1);
    if removed > sent {
        records.push(ExportRecord::retention_gap(&reader.header, sent, removed));
    }
    records.extend(entries.into_iter().map(ExportRecord::from));
    if let Some(span_builder) = span_builder {
        span_builder.prepare(reader, sent)?;
        for record in &mut records {
            (record.context, record.spans) = span_builder.process_entry(&record.entry, reader)?;
        }
    }
    Ok(records)
}
