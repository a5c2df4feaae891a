//! The command-line options that select which events are shown.

use anyhow::{Context, Result, anyhow};
use clap::Args;
use globset::{Glob, GlobSet};
use jiff::{Span, Timestamp, ZonedDateTime, civil};

use crate::event::{Event, Kind, Net, Time, parse_type};
use crate::trail::TrailReader;

#[derive(Args, Clone)]
pub struct EventFilter {
    /// Only these types or families, as in `file,net.connect`
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = parse_type)]
    types: Vec<&'static str>,
    /// Only this call, and what it caused or may have
    #[arg(long, value_name = "ID")]
    pub call: Option<String>,
    /// Only events about files or programs whose path matches, as in `*/.ssh/*`
    #[arg(long, value_name = "GLOB", value_parser = parse_glob)]
    path: Option<GlobSet>,
    /// From this long ago (`10m`) or this time (`14:30`, `2026-03-22T10:15:00Z`)
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    pub since: Option<Time>,
    /// Up to this long ago, or this time
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    pub until: Option<Time>,
    /// Routine events too: forks, reads of system files, look-ups of files that do not exist; and a known agent's housekeeping
    #[arg(long)]
    pub all: bool,
}

impl EventFilter {
    /// Resolves `--call`, which may be an alias, to the id that this trail uses.
    pub fn for_trail(&self, reader: &mut TrailReader) -> EventFilter {
        let resolved = self
            .call
            .as_ref()
            .and_then(|wanted| reader.call_with_alias(|alias| matches_call_id(alias, wanted)));
        EventFilter {
            call: resolved.map(|call| call.to_string()).or(self.call.clone()),
            ..self.clone()
        }
    }

    /// Routine events are left to the reader, which can skip them cheaply.
    pub fn matches(&self, event: &Event, is_text_output: bool) -> bool {
        let shows_housekeeping =
            self.all || !is_text_output || self.path.is_some() || !self.types.is_empty();

        (shows_housekeeping || !is_hidden_by_default(event))
            && event.kind.is_one_of(&self.types)
            && self.since.is_none_or(|since| event.time >= since)
            && self.until.is_none_or(|until| event.time <= until)
            && self
                .call
                .as_deref()
                .is_none_or(|wanted| event.calls().any(|call| matches_call_id(call, wanted)))
            && self
                .path
                .as_ref()
                .is_none_or(|glob| event.paths().any(|path| glob.is_match(path)))
    }
}

/// Whether an event is hidden by default. A known agent's housekeeping is most of a trail, so only
/// its connections are shown. A relay's connections only repeat those of its client.
pub fn is_hidden_by_default(event: &Event) -> bool {
    let net = event.detail().net.as_ref();
    match event.kind {
        Kind::Gap | Kind::Finding | Kind::DnsQuery | Kind::NetDestination => false,
        _ if net.is_some_and(Net::repeats_a_contact) => true,
        Kind::NetConnect => false,
        _ => event.is_housekeeping(),
    }
}

/// Whether `wanted` is the id, or its last eight or more characters, which is what lines show.
pub fn matches_call_id(id: &str, wanted: &str) -> bool {
    id == wanted || (wanted.len() >= 8 && id.ends_with(wanted))
}

/// Paths are absolute, so a glob that is not matches at any depth.
fn parse_glob(glob: &str) -> Result<GlobSet> {
    let anchored = if glob.starts_with(['/', '*']) {
        glob.to_owned()
    } else {
        format!("**/{glob}")
    };
    // `Glob::compile_matcher` panics on a glob that is too complex, where a set returns an error.
    GlobSet::new([Glob::new(&anchored)?]).context("the glob is too long")
}

fn parse_time(text: &str) -> Result<Time> {
    let now = ZonedDateTime::now();
    let local = |time: civil::DateTime| time.to_zoned_datetime(now.time_zone().clone());
    // jiff would read a bare number such as `10` as an hour.
    let is_bare_number = text.bytes().all(|byte| byte.is_ascii_digit());
    let timestamp = if is_bare_number {
        None
    } else if let Ok(timestamp) = text.parse::<Timestamp>() {
        Some(timestamp)
    } else {
        let date_time = text.parse::<civil::DateTime>().and_then(local);
        let today = |_| local(now.date().to_datetime(text.parse::<civil::Time>()?));
        let ago = |_| now.checked_sub(text.parse::<Span>()?.abs());
        date_time
            .or_else(today)
            .or_else(ago)
            .ok()
            .map(|zoned| zoned.timestamp())
    };
    timestamp.map(Time::from).ok_or_else(|| {
        anyhow!("give a span such as 10m or 2h, or a time such as 14:30 or 2026-03-22T10:15:00Z")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_that_cannot_be_compiled_is_an_error() {
        let huge = "?".repeat(400_000);
        assert!(parse_glob(&huge).is_err() && parse_glob("[").is_err());
        let glob = parse_glob(".ssh/*").unwrap();
        assert!(glob.is_match("/h/.ssh/id") && !glob.is_match("/h/id"));
    }

    #[test]
    fn times_are_spans_or_moments() {
        assert_eq!(
            parse_time("1970-01-01T01:00:01+01:00").unwrap(),
            Time(1_000_000_000)
        );
        assert_eq!(
            Time::now()
                .since(parse_time("90m").unwrap())
                .as_secs()
                .div_ceil(60)
                .min(90),
            90
        );
        assert!(
            parse_time("14:30").is_ok()
                && parse_time("2026-03-22").is_ok()
                && parse_time("2d").is_ok()
        );
        assert!(parse_time("10").is_err() && parse_time("soon").is_err());
    }
}
