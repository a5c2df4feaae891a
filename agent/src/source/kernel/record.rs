//! Parses the records that the probes send.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandtrail_common::kernel::{Op, PartHeader, RecordHeader, RecordKind, SyscallInfo, Tag, part};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::event::ProcessId;

/// The length of a clock tick as `/proc` reports it.
const TICK_NANOSECONDS: u64 = 10_000_000;

/// A record cannot be parsed, or is missing a part that its kind requires.
pub struct MalformedRecord;

#[derive(Clone, Copy)]
pub struct ProbeRecord<'a> {
    pub header: RecordHeader,
    pub kind: RecordKind,
    parts: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct RecordPart<'a> {
    pub bytes: &'a [u8],
    pub flags: u8,
}

impl RecordPart<'_> {
    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn readable(self) -> Option<Self> {
        (!self.has(part::UNREADABLE)).then_some(self)
    }
}

impl<'a> ProbeRecord<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<ProbeRecord<'a>> {
        let (header, parts) = RecordHeader::read_from_prefix(bytes).ok()?;
        Some(ProbeRecord {
            header,
            kind: RecordKind::try_read_from_bytes(&[header.kind]).ok()?,
            parts,
        })
    }

    pub fn part(&self, tag: Tag) -> Option<RecordPart<'a>> {
        let mut rest = self.parts;
        loop {
            let (header, after) = PartHeader::read_from_prefix(rest).ok()?;
            let (bytes, after) = after.split_at_checked(header.len.into())?;
            if header.tag == tag as u8 {
                return Some(RecordPart {
                    bytes,
                    flags: header.flags,
                });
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

    pub fn syscall_info(&self) -> Option<(Op, SyscallInfo)> {
        let syscall: SyscallInfo = self.value(Tag::Syscall)?;
        Some((
            Op::try_read_from_bytes(syscall.op.as_bytes()).ok()?,
            syscall,
        ))
    }

    pub fn process_id(&self) -> ProcessId {
        process_id(self.header.pid, self.header.start_time)
    }

    /// The errno, or 0.
    pub fn errno(&self) -> i32 {
        self.header.errno.into()
    }
}

/// How the collector routes a record.
pub enum RecordRouting {
    Events,
    /// With the cgroup's path from the root that discovery was given.
    CgroupCreated(PathBuf),
    CgroupRemoved,
}

/// The token of a record's sandbox, its time since boot, and what to do with it.
pub fn routing(bytes: &[u8]) -> Option<(u32, u64, RecordRouting)> {
    let record = ProbeRecord::parse(bytes)?;
    let routing = match record.kind {
        RecordKind::CgroupCreated => {
            let components: Vec<_> = Path::new(OsStr::from_bytes(record.part(Tag::Name)?.bytes))
                .iter()
                .collect();
            let above = components
                .len()
                .checked_sub(record.value::<u64>(Tag::Number)? as usize)?;
            RecordRouting::CgroupCreated(components[above..].iter().collect())
        }
        RecordKind::CgroupRemoved => RecordRouting::CgroupRemoved,
        _ => RecordRouting::Events,
    };
    Some((record.header.sandbox, record.header.time, routing))
}

pub fn process_id(pid: u32, start_time: u64) -> ProcessId {
    ProcessId {
        pid,
        start_ticks: start_time / TICK_NANOSECONDS,
    }
}
