//! `sandtrail sandboxes`: lists the trails.

use anyhow::Result;
use jiff::tz::TimeZone;

use super::GlobalArgs;
use crate::event::name_of;
use crate::trail::TrailListing;
use crate::view::table::table;
use crate::view::text::{duration, number};

pub fn execute(global: &GlobalArgs) -> Result<()> {
    let catalog = global.catalog();
    let mut printer = global.printer();
    let list = |path: &std::path::PathBuf| {
        TrailListing::of(path)
            .inspect_err(|error| log::warn!("{error:#}"))
            .ok()
    };
    let listings: Vec<TrailListing> = catalog.trails().iter().filter_map(list).collect();
    if global.json {
        return Ok(listings
            .iter()
            .try_for_each(|listing| printer.object(listing))?);
    }
    if listings.is_empty() {
        log::info!("{}", catalog.no_trails_message());
        return Ok(());
    }
    let zone = TimeZone::system();
    let row = |listing: TrailListing| {
        [
            listing.id,
            match listing.namespace {
                Some(namespace) => format!("{namespace}/{}", listing.name),
                None => listing.name,
            },
            name_of(&listing.state).replace('_', " "),
            listing.mode.as_ref().map(name_of).unwrap_or_default(),
            zone.to_datetime(listing.started.timestamp())
                .strftime("%F %T")
                .to_string(),
            listing
                .stopped
                .map(|stopped| duration(stopped.since(listing.started)))
                .unwrap_or_default(),
            number(listing.calls),
            number(listing.events),
            number(listing.gaps),
        ]
    };
    let heading = [
        "ID", "NAME", "STATE", "MODE", "STARTED", "TOOK", "CALLS", "EVENTS", "GAPS",
    ];
    Ok(printer.lines(table(heading, listings.into_iter().map(row)))?)
}
