//! Entry points for the fuzzer.

use super::RecordTranslator;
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
