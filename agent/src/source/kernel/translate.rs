//! From one sandbox's records to its events.

use std::sync::{Arc, LazyLock};

use nix::errno::Errno;
use sandtrail_common::kernel::{self as wire, Op, Tag, opened, traits};

use super::files::{Files, Unreadable, how_asked};
use super::network::Network;
use super::processes::{self, Processes};
use super::record::Record;
use super::routine::Interest;
use super::uring::{Requests, Submitted};
use crate::clock::Clock;
use crate::event::{Event, GapReason, Kind, Source, Time};

pub struct Translator {
    clock: Clock,
    processes: Processes,
    files: Files,
    network: Network,
    requests: Requests,
    /// A process that was forked in order to be moved in, so that its arrival is a birth.
    pub newborn: Option<u32>,
}

impl Translator {
    pub fn new(clock: Clock) -> Translator {
        Translator {
            clock,
            processes: Processes::new(),
            files: Files::new(),
            network: Network::new(),
            requests: Requests::default(),
            newborn: None,
        }
    }

    pub fn translate(&mut self, bytes: &[u8], out: &mut Vec<Event>) {
        if Record::parse(bytes)
            .and_then(|record| self.dispatch(&record, bytes, out))
            .is_none()
        {
            out.push(Event::gap(
                self.clock.now(),
                Source::Kernel,
                GapReason::Unreadable,
                Some(1),
            ));
        }
    }

    /// Tells of processes that were running before their sandbox was being recorded.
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

    pub fn is_waiting(&self) -> bool {
        self.network.is_waiting() || !self.requests.is_empty()
    }

    /// `None` if the record lacks a part that it must have.
    fn dispatch(&mut self, record: &Record, bytes: &[u8], out: &mut Vec<Event>) -> Option<()> {
        use wire::Kind as Wire;
        let mut event = Event::new(
            self.clock.date(record.header.time),
            Kind::Gap,
            Source::Kernel,
        );
        match record.kind {
            Wire::Fork | Wire::Join => {
                let is_new = record.kind == Wire::Fork
                    || self
                        .newborn
                        .take_if(|pid| *pid == record.header.pid)
                        .is_some();
                let kind = if is_new {
                    Kind::ProcessFork
                } else {
                    Kind::ProcessJoin
                };
                out.push(Event {
                    kind,
                    process: Some(self.processes.arrive(record)),
                    routine: is_new,
                    ..event
                });
            }
            Wire::Leave | Wire::Exit => {
                let Some(process) = self.processes.depart(record) else {
                    return Some(());
                };
                event.process = Some(process);
                out.push(match processes::exit(record) {
                    Some(exit) => Event {
                        kind: Kind::ProcessExit,
                        ..event
                    }
                    .with(|detail| detail.exit = Some(exit)),
                    None => Event {
                        kind: Kind::ProcessLeave,
                        ..event
                    },
                });
            }
            Wire::CgroupMade | Wire::CgroupRemoved => {}
            Wire::ArgvChunk => self.processes.add_arguments(record)?,
            Wire::Exec => {
                let script = self.files.resolve(record, &event, Tag::Name, true).ok();
                let process = Some(Arc::new(self.processes.exec(record, script)?));
                out.push(Event {
                    kind: Kind::ProcessExec,
                    process,
                    ..event
                });
            }
            Wire::Opened => {
                event.process = Some(self.processes.behind(record));
                self.files
                    .opened(record.part(Tag::Path)?, record.header.opened, event, out);
            }
            Wire::Call => {
                event.process = Some(self.processes.behind(record));
                self.call(record, event, out)?;
            }
            Wire::Submitted => {
                event.process = Some(self.processes.behind(record));
                let request = Submitted {
                    blank: event,
                    record: bytes.into(),
                };
                if let Some(unfinished) = self.requests.submit(record.value(Tag::Number)?, request)
                {
                    self.abandon(unfinished, out);
                }
            }
            Wire::Completed => self.complete(record, out)?,
            Wire::TcpOpening
            | Wire::TcpEstablished
            | Wire::TcpClosed
            | Wire::Datagram
            | Wire::DnsSent
            | Wire::DnsReceived => {
                event.process = (record.header.pid != 0).then(|| self.processes.behind(record));
                self.network.observed(record, event, out)?;
            }
        }
        Some(())
    }

    fn call(&mut self, record: &Record, blank: Event, out: &mut Vec<Event>) -> Option<()> {
        let (op, act) = record.act()?;
        let event = Event {
            error: error_name(record.errno()),
            ..blank.clone()
        };
        let told = match op {
            Op::UringSetup => {
                out.push(gap(blank, GapReason::IoUring, None));
                return Some(());
            }
            Op::Exec => self
                .files
                .resolve(record, &event, Tag::Name, true)
                .map(|wanted| {
                    let routine = Interest::Ordinary.is_routine(false, record.errno());
                    let process = Some(Arc::new(self.processes.refused_exec(record, wanted)));
                    out.push(Event {
                        kind: Kind::ProcessExec,
                        process,
                        routine,
                        ..event
                    });
                }),
            _ if op as u16 <= Op::LAST_ON_FILES as u16 => {
                self.files.called(record, op, act, event, out)
            }
            _ => self
                .network
                .called(record, (op, act), &self.files, event, out),
        };
        // If the kernel could make no sense of the operands either, the call was about nothing.
        if matches!(told, Err(Unreadable)) && !matches!(record.errno(), libc::EFAULT | libc::EBADF)
        {
            let reason = if act.traits & traits::URING == 0 {
                GapReason::Unreadable
            } else {
                GapReason::IoUring
            };
            out.push(gap(blank, reason, Some(1)));
        }
        Some(())
    }

    fn complete(&mut self, completion: &Record, out: &mut Vec<Event>) -> Option<()> {
        // Without a submission, its loss has been counted already.
        let Some(request) = self.requests.complete(completion.value(Tag::Number)?) else {
            return Some(());
        };
        let mut submitted = Record::parse(&request.record)?;
        submitted.header.errno = completion.header.errno;
        match completion.part(Tag::Path) {
            Some(_) if completion.header.opened & opened::PATH_ONLY != 0 => {}
            Some(walk) => {
                let emptied = how_asked(submitted.act()?.1.flags as i32, 0) & opened::EMPTIED;
                self.files
                    .opened(walk, completion.header.opened | emptied, request.blank, out);
            }
            None => self.call(&submitted, request.blank, out)?,
        }
        Some(())
    }

    /// Makes a gap of a request with no known outcome, naming the file that it asked for.
    fn abandon(&mut self, request: Submitted, out: &mut Vec<Event>) {
        let mut asked = Vec::new();
        if let Some(mut record) = Record::parse(&request.record)
            && let Some((op, act)) = record.act()
        {
            // It must not be taken to have worked.
            record.header.errno = libc::EINPROGRESS as u16;
            let _ = self
                .files
                .called(&record, op, act, request.blank.clone(), &mut asked);
        }
        let file = asked.into_iter().next().and_then(|event| event.file);
        out.push(Event {
            file,
            ..gap(request.blank, GapReason::IoUring, Some(1))
        });
    }
}

/// A gap that names the process of `blank`.
fn gap(blank: Event, reason: GapReason, count: Option<u64>) -> Event {
    Event {
        process: blank.process,
        ..Event::gap(blank.time, Source::Kernel, reason, count)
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
    use sandtrail_common::kernel::{Header, PartHeader};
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
            records in prop::collection::vec((0..20_u8, 0..3_u16, any::<u8>(), prop::collection::vec(part(), 0..8)), 1..8),
        ) {
            let (mut translator, mut events) = (Translator::new(Clock::new()), Vec::new());
            for (kind, errno, opened, parts) in records {
                let header = Header { kind, errno, opened, pid: u32::MAX, ..Header::default() };
                translator.translate(&[header.as_bytes(), &parts.concat()].concat(), &mut events);
            }
            translator.expire(Time::MAX, &mut events);
            prop_assert!(!translator.is_waiting());
            prop_assert!(events.iter().flat_map(|event| &event.file).all(|file| file.path.starts_with('/')));
        }
    }
}
