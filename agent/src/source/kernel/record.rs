//! Taking a probe's record apart.

use sandtrail_common::kernel::{Act, Header, Kind, Op, PartHeader, Tag, part};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::event::ProcessId;

/// The length of a clock tick as `/proc` reports it.
const TICK_NANOSECONDS: u64 = 10_000_000;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub header: Header,
    pub kind: Kind,
    parts: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub bytes: &'a [u8],
    pub flags: u8,
}

impl Part<'_> {
    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn readable(self) -> Option<Self> {
        (!self.has(part::UNREADABLE)).then_some(self)
    }
}

impl<'a> Record<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Record<'a>> {
        let (header, parts) = Header::read_from_prefix(bytes).ok()?;
        Some(Record { header, kind: Kind::try_read_from_bytes(&[header.kind]).ok()?, parts })
    }

    pub fn part(&self, tag: Tag) -> Option<Part<'a>> {
        let mut rest = self.parts;
        loop {
            let (header, after) = PartHeader::read_from_prefix(rest).ok()?;
            let (bytes, after) = after.split_at_checked(header.len.into())?;
            if header.tag == tag as u8 {
                return Some(Part { bytes, flags: header.flags });
            }
            // What follows a payload is whatever the ring held before.
            if header.tag == Tag::Payload as u8 {
                return None;
            }
            rest = after;
        }
    }

    pub fn value<T: FromBytes>(&self, tag: Tag) -> Option<T> {
        T::read_from_bytes(self.part(tag)?.bytes).ok()
    }

    pub fn act(&self) -> Option<(Op, Act)> {
        let act: Act = self.value(Tag::Act)?;
        Some((Op::try_read_from_bytes(act.op.as_bytes()).ok()?, act))
    }

    pub fn process_id(&self) -> ProcessId {
        process_id(self.header.pid, self.header.born)
    }

    /// The errno, or 0.
    pub fn errno(&self) -> i32 {
        self.header.errno.into()
    }
}

pub fn process_id(pid: u32, born: u64) -> ProcessId {
    ProcessId { pid, start_ticks: born / TICK_NANOSECONDS }
}
