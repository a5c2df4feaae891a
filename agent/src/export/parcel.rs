//! An event as it is handed to a destination.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;

use super::trace::{Place, Span, Tracer};
use crate::event::{self, Entry, Event, GapReason, Sandbox, Source, Time};
use crate::trail::{About, Reader};

pub struct Parcel {
    entry: Entry,
    /// That of its call, or of its model request.
    pub place: Option<Place>,
    /// Those that it ends.
    pub spans: Vec<Span>,
}

impl Deref for Parcel {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl From<Entry> for Parcel {
    fn from(entry: Entry) -> Parcel {
        Parcel {
            entry,
            place: None,
            spans: Vec::new(),
        }
    }
}

impl Parcel {
    /// Stands for the events after `sent` and up to `last`, which were removed first. It has the `seq` of the last.
    pub fn overtaken(about: &About, sent: u64, last: u64) -> Parcel {
        let event = Event::gap(
            Time::now(),
            Source::Sandtrail,
            GapReason::Retention,
            Some(last.saturating_sub(sent)),
        )
        .because("before they were exported".into());
        let Sandbox { id, name, .. } = about.sandbox.clone();
        let sandbox = Arc::new(Sandbox {
            id,
            name,
            ..Sandbox::default()
        });
        Entry {
            v: event::VERSION,
            seq: last,
            host: about.host.clone(),
            sandbox,
            event,
        }
        .into()
    }
}

/// Makes parcels of the entries that `reader` has just read, all of which come after `sent`.
pub fn pack(
    entries: Vec<Entry>,
    sent: u64,
    reader: &mut Reader,
    tracer: Option<&mut Tracer>,
) -> Result<Vec<Parcel>> {
    let removed = reader
        .first_seq()?
        .saturating_sub(1)
        .min(entries.first().map_or(reader.cursor, |it| it.seq - 1));
    let gap = (removed > sent).then(|| Parcel::overtaken(&reader.about, sent, removed));
    let mut parcels: Vec<Parcel> = gap
        .into_iter()
        .chain(entries.into_iter().map(Parcel::from))
        .collect();
    if let Some(tracer) = tracer {
        tracer.prepare(reader, sent)?;
        for parcel in &mut parcels {
            (parcel.place, parcel.spans) = tracer.follow(&parcel.entry, reader)?;
        }
    }
    Ok(parcels)
}
