//! Translates one sandbox's probe records into events.

use std::sync::{Arc, LazyLock};

use nix::errno::Errno;
use sandtrail_common::kernel::{Op, RecordKind, Tag, open_flags, quirks};

use super::files::{FileTranslator, UnreadableOperand, flags_from_request};
use super::network::NetworkTranslator;
use super::processes::{self, ProcessTranslator};
use super::record::{MalformedRecord, ProbeRecord};
use super::uring::{PendingUringRequest, UringRequests};
use crate::clock::Clock;
use crate::event::{Event, GapReason, Kind, Source, Time};
use crate::model::paths::PathClass;

pub struct RecordTranslator {
    clock: Clock,
    processes: ProcessTranslator,
    files: FileTranslator,
    network: NetworkTranslator,
    requests: UringRequests,
    /// A process that was forked only to be moved in. Its arrival is reported as a fork.
    pub expected_command_pid: Option<u32>,
}

impl RecordTranslator {
    pub fn new(clock: Clock) -> RecordTranslator {
        RecordTranslator {
            clock,
            processes: ProcessTranslator::new(),
            files: FileTranslator::new(),
            network: NetworkTranslator::new(),
            requests: UringRequests::default(),
            expected_command_pid: None,
        }
    }

    pub fn translate(&mut self, bytes: &[u8], out: &mut Vec<Event>) {
        if self.dispatch(bytes, out).is_err() {
            out.push(Event::gap(
                self.clock.now(),
                Source::Kernel,
                GapReason::Unreadable,
                Some(1),
            ));
        }
    }

    /// Reports the processes that were already running when recording began.
    pub fn adopt(&mut self, pids: &[u32], time: Time, out: &mut Vec<Event>) {
        let joined = |process| Event {
            process: Some(Arc::new(process)),
            ..Event::new(time, Kind::ProcessJoin, Source::Kernel)
        };
        out.extend(self.processes.adopt(pids).into_iter().map(joined));
    }

    /// Gives up on outcomes that are overdue at `now`.
    pub fn expire(&mut self, now: Time, out: &mut Vec<Event>) {
        self.network.expire(now, out);
        for request in self.requests.expire(now) {
            self.abandon(request, out);
        }
    }

    pub fn has_pending(&self) -> bool {
        self.network.has_pending() || !self.requests.is_empty()
    }

    fn dispatch(&mut self, bytes: &[u8], out: &mut Vec<Event>) -> Result<(), MalformedRecord> {
        let record = &ProbeRecord::parse(bytes).ok_or(MalformedRecord)?;
        let mut event = Event::new(
            self.clock.to_wall_time(record.header.time),
            Kind::Gap,
            Source::Kernel,
        );
        match record.kind {
            RecordKind::Fork | RecordKind::Join => self.on_fork_or_join(record, event, out),
            RecordKind::Leave | RecordKind::Exit => self.on_leave_or_exit(record, event, out),
            RecordKind::CgroupCreated | RecordKind::CgroupRemoved => {}
            RecordKind::ArgvChunk => self.processes.add_argv_chunk(record)?,
            RecordKind::Exec => {
                let script = self.files.resolve(record, &event, Tag::Name, true).ok();
                let process = self.processes.exec(record, script).ok_or(MalformedRecord)?;
                let process = Some(Arc::new(process));
                out.push(Event {
                    kind: Kind::ProcessExec,
                    process,
                    ..event
                });
            }
            RecordKind::Opened => {
                event.process = Some(self.processes.process_of(record));
                self.files.on_open(
                    record.part(Tag::Path).ok_or(MalformedRecord)?,
                    record.header.open_flags,
                    event,
                    out,
                );
            }
            RecordKind::Syscall => {
                event.process = Some(self.processes.process_of(record));
                self.on_syscall(record, event, out)?;
            }
            RecordKind::UringSubmitted => {
                event.process = Some(self.processes.process_of(record));
                let request = PendingUringRequest {
                    template: event,
                    record: bytes.into(),
                };
                let address = record.value(Tag::Number).ok_or(MalformedRecord)?;
                if let Some(unfinished) = self.requests.submit(address, request) {
                    self.abandon(unfinished, out);
                }
            }
            RecordKind::UringCompleted => self.complete(record, out)?,
            RecordKind::StreamSent | RecordKind::StreamReceived => {
                self.network.on_stream_record(record, event.time, out)?
            }
            RecordKind::TcpOpening
            | RecordKind::TcpEstablished
            | RecordKind::TcpClosed
            | RecordKind::Datagram
            | RecordKind::DnsSent
            | RecordKind::DnsReceived => {
                if record.header.pid != 0 {
                    event.process = Some(self.processes.process_of(record));
                }
                self.network.on_stack_record(record, event, out)?;
            }
        }
        Ok(())
    }

    fn on_fork_or_join(&mut self, record: &ProbeRecord, mut event: Event, out: &mut Vec<Event>) {
        let mut is_new = record.kind == RecordKind::Fork;
        if !is_new && self.expected_command_pid == Some(record.header.pid) {
            self.expected_command_pid = None;
            is_new = true;
        }
        event.kind = if is_new {
            Kind::ProcessFork
        } else {
            Kind::ProcessJoin
        };
        event.process = Some(self.processes.add(record));
        event.routine = is_new;
        out.push(event);
    }

    fn on_leave_or_exit(&mut self, record: &ProbeRecord, mut event: Event, out: &mut Vec<Event>) {
        let Some(process) = self.processes.remove(record) else {
            return;
        };
        event.process = Some(process);
        if let Some(exit) = processes::exit(record) {
            event.kind = Kind::ProcessExit;
            out.push(event.with(|detail| detail.exit = Some(exit)));
        } else {
            event.kind = Kind::ProcessLeave;
            out.push(event);
        }
    }

    fn on_syscall(
        &mut self,
        record: &ProbeRecord,
        template: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), MalformedRecord> {
        let (op, syscall) = record.syscall_info().ok_or(MalformedRecord)?;
        let event = Event {
            error: error_name(record.errno()),
            ..template.clone()
        };
        let result = match op {
            Op::UringSetup => {
                out.push(gap(template, GapReason::IoUring, None));
                return Ok(());
            }
            Op::Exec => self.on_failed_exec(record, event, out),
            _ if op as u16 <= Op::LAST_FILE_OP as u16 => {
                self.files.on_syscall(record, op, syscall, event, out)
            }
            _ => self
                .network
                .on_syscall(record, (op, syscall), &self.files, event, out),
        };
        // If the kernel could not read the operands either, the call did nothing and needs no gap.
        if matches!(result, Err(UnreadableOperand))
            && !matches!(record.errno(), libc::EFAULT | libc::EBADF)
        {
            let reason = if syscall.quirks & quirks::URING == 0 {
                GapReason::Unreadable
            } else {
                GapReason::IoUring
            };
            out.push(gap(template, reason, Some(1)));
        }
        Ok(())
    }

    fn on_failed_exec(
        &mut self,
        record: &ProbeRecord,
        mut event: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), UnreadableOperand> {
        let program = self.files.resolve(record, &event, Tag::Name, true)?;
        event.kind = Kind::ProcessExec;
        event.process = Some(Arc::new(self.processes.failed_exec(record, program)));
        event.routine = PathClass::Ordinary.is_routine(false, record.errno());
        out.push(event);
        Ok(())
    }

    fn complete(
        &mut self,
        completion: &ProbeRecord,
        out: &mut Vec<Event>,
    ) -> Result<(), MalformedRecord> {
        let address = completion.value(Tag::Number).ok_or(MalformedRecord)?;
        // If the submission is missing, its loss has been counted already.
        let Some(request) = self.requests.complete(address) else {
            return Ok(());
        };
        let mut submitted = ProbeRecord::parse(&request.record).ok_or(MalformedRecord)?;
        submitted.header.errno = completion.header.errno;
        match completion.part(Tag::Path) {
            Some(_) if completion.header.open_flags & open_flags::PATH_ONLY != 0 => {}
            Some(walk) => {
                let (_, syscall) = submitted.syscall_info().ok_or(MalformedRecord)?;
                let emptied = flags_from_request(syscall.flags as i32, 0) & open_flags::TRUNCATED;
                self.files.on_open(
                    walk,
                    completion.header.open_flags | emptied,
                    request.template,
                    out,
                );
            }
            None => self.on_syscall(&submitted, request.template, out)?,
        }
        Ok(())
    }

    /// Records a gap for a request with no known outcome, with the file that it named.
    fn abandon(&mut self, request: PendingUringRequest, out: &mut Vec<Event>) {
        let mut events = Vec::new();
        if let Some(mut record) = ProbeRecord::parse(&request.record)
            && let Some((op, syscall)) = record.syscall_info()
        {
            // An error keeps the request from being treated as successful.
            record.header.errno = libc::EINPROGRESS as u16;
            let _ =
                self.files
                    .on_syscall(&record, op, syscall, request.template.clone(), &mut events);
        }
        let file = events.into_iter().next().and_then(|event| event.file);
        out.push(Event {
            file,
            ..gap(request.template, GapReason::IoUring, Some(1))
        });
    }
}

/// A gap that names the process of `template`.
fn gap(template: Event, reason: GapReason, count: Option<u64>) -> Event {
    Event {
        process: template.process,
        ..Event::gap(template.time, Source::Kernel, reason, count)
    }
}

/// `None` for 0.
pub fn error_name(errno: i32) -> Option<Arc<str>> {
    fn name(errno: i32) -> Arc<str> {
        match Errno::from_raw(errno) {
            Errno::UnknownErrno => format!("E{errno}").into(),
            known => format!("{known:?}").into(),
        }
    }
    static NAMES: LazyLock<Vec<Arc<str>>> =
        LazyLock::new(|| (0..=libc::EHWPOISON).map(name).collect());
    (errno != 0).then(|| {
        NAMES
            .get(errno as usize)
            .cloned()
            .unwrap_or_else(|| name(errno))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sandtrail_common::kernel::{PartHeader, RecordHeader};
    use zerocopy::IntoBytes;

    use super::*;

    fn part() -> impl Strategy<Value = Vec<u8>> {
        let len = prop_oneof![
            Just(4_usize),
            Just(8),
            Just(16),
            Just(24),
            Just(56),
            0..40_usize
        ];
        let bytes = len.prop_flat_map(|len| {
            prop::collection::vec(prop_oneof![Just(0), 0..24_u8, Just(b'/'), any::<u8>()], len)
        });
        (1..=Tag::Payload as u8, 0..32_u8, bytes).prop_map(|(tag, flags, bytes)| {
            [
                PartHeader {
                    len: bytes.len() as u16,
                    tag,
                    flags,
                }
                .as_bytes(),
                &bytes,
            ]
            .concat()
        })
    }

    proptest! {
            #![proptest_config(crate::seeded(1000))]

            #[test]
            fn any_records_give_absolute_paths_and_leave_nothing_waiting(
                records in prop::collection::vec((0..22_u8, 0..3_u16, any::<u8>(), prop::collection::vec(part(), 0..8)), 1..8),
            ) {
                let mut translator = RecordTranslator::new(Clock::new());
    let mut events = Vec::new();
                for (kind, errno, open_flags, parts) in records {
                    let header = RecordHeader { kind, errno, open_flags, pid: u32::MAX, ..RecordHeader::default() };
                    translator.translate(&[header.as_bytes(), &parts.concat()].concat(), &mut events);
                }
                translator.expire(Time::MAX, &mut events);
                prop_assert!(!translator.has_pending());
                prop_assert!(events.iter().flat_map(|event| &event.file).all(|file| file.path.starts_with('/')));
            }
        }
}
