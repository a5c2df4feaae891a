//! Entry points for the fuzzer.

use sandtrail_common::kernel::StreamPosition;

use super::RecordTranslator;
use super::destinations::{Destinations, StreamDirection};
use super::dns::DnsLookups;
use crate::clock::Clock;
use crate::event::{Event, Kind, Source, Time};
use crate::source::Claim;

/// Each record has its length in the byte before it.
pub fn records(mut bytes: &[u8]) -> Vec<Claim> {
    use sandtrail_common::kernel::RecordHeader;
    use zerocopy::{FromBytes, IntoBytes};
    let mut translator = RecordTranslator::new(Clock::new());
    let mut events = Vec::new();
    while let Some((record, rest)) = bytes
        .split_first()
        .and_then(|(len, rest)| rest.split_at_checked((*len).into()))
    {
        if let Ok((header, parts)) = RecordHeader::read_from_prefix(record) {
            // No process has such a pid, so none is looked at in procfs.
            let header = RecordHeader {
                pid: header.pid | 1 << 30,
                ..header
            };
            translator.translate(&[header.as_bytes(), parts].concat(), &mut events);
        }
        bytes = rest;
    }
    translator.expire(Time::MAX, &mut events);
    events.into_iter().map(Claim::new).collect()
}

pub fn dns(bytes: &[u8]) -> Vec<Claim> {
    let mut lookups = DnsLookups::new();
    let mut events = Vec::new();
    let template = Event::new(Time(0), Kind::Gap, Source::Kernel);
    for is_stream in [false, true] {
        lookups.on_payload(1, bytes, is_stream, &template, &mut events);
    }
    lookups.expire(Time::MAX, &mut events);
    events.into_iter().map(Claim::new).collect()
}

/// One connection. Each piece has a byte in front: its two highest bits give its direction and
/// whether it starts a turn, and the rest its length.
pub fn handshake(mut bytes: &[u8]) -> Vec<Claim> {
    let mut destinations = Destinations::default();
    let lookups = DnsLookups::new();
    let mut events = Vec::new();
    let mut connect = Event::new(Time(0), Kind::NetConnect, Source::Kernel);
    destinations.on_opening(0, ([127, 0, 0, 1], 3128).into(), &mut connect);
    let mut positions = [StreamPosition::default(); 2];
    while let Some((&mark, rest)) = bytes.split_first() {
        let (piece, rest) = rest.split_at(rest.len().min((mark & 0x3f).into()));
        let side = usize::from(mark >> 7);
        let position = &mut positions[side];
        if mark & 0x40 != 0 {
            position.turn_start = position.sequence;
        }
        let direction = [StreamDirection::Sent, StreamDirection::Received][side];
        destinations.on_payload(
            (direction, *position),
            piece,
            Time(0),
            &lookups,
            &mut events,
        );
        // An empty piece stands for one that was lost.
        position.sequence += piece.len().max(1) as u32;
        bytes = rest;
    }
    destinations.expire(Time::MAX, &lookups, &mut events);
    events.into_iter().map(Claim::new).collect()
}
