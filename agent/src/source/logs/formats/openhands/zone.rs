//! OpenHands writes local times without their zone. The time of an event's file reveals the zone.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use crate::event::Time;

const SECOND: i64 = 1_000_000_000;
/// Every zone is a whole number of these away from UTC.
const ZONE_STEP: i64 = 15 * 60 * SECOND;
const ZONE_MAX: i64 = 14 * 3600 * SECOND;
/// How far a file's time may be from that of its event.
const TOLERANCE: i64 = 2 * SECOND;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum LocalZone {
    #[default]
    Unknown,
    /// The files were copied without their times. A later one could fit only by chance.
    Lost,
    /// Nanoseconds ahead of UTC.
    Ahead(i64),
}

impl LocalZone {
    /// The time that `stamp` means. `written` is when its file was written, and `is_timely` says
    /// that this is known to be soon after the event.
    pub fn resolve(
        &mut self,
        stamp: &str,
        written: Option<Time>,
        is_timely: bool,
        is_live: bool,
    ) -> Option<Time> {
        if let Ok(time) = stamp.parse::<jiff::Timestamp>() {
            return Some(time.into());
        }
        let local = stamp.parse::<DateTime>().ok()?;
        let local = Time::from(Offset::UTC.to_timestamp(local).ok()?);
        let offset = written.and_then(|written| offset_between(local, written));
        *self = match (*self, offset) {
            (LocalZone::Unknown, Some(offset)) => LocalZone::Ahead(offset),
            // Summer time began or ended, or the conversation went on elsewhere.
            (LocalZone::Ahead(_), Some(offset)) if is_timely => LocalZone::Ahead(offset),
            (LocalZone::Unknown, None) if !is_live || written.is_none() => LocalZone::Lost,
            (zone, _) => zone,
        };
        match *self {
            LocalZone::Ahead(offset) => Some(Time(local.0.saturating_sub(offset))),
            LocalZone::Unknown => written,
            LocalZone::Lost => Some(local),
        }
    }
}

fn offset_between(local: Time, written: Time) -> Option<i64> {
    let difference = local.0.checked_sub(written.0)?;
    if difference.unsigned_abs() > (ZONE_MAX + TOLERANCE).unsigned_abs() {
        return None;
    }
    let offset = (difference + ZONE_STEP / 2).div_euclid(ZONE_STEP) * ZONE_STEP;
    ((difference - offset).abs() <= TOLERANCE).then_some(offset)
}
