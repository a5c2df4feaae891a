//! One sandbox's events on their way from the sources to its trail: in order, with their causes.

use crate::correlate::{Correlator, ServerId};
use crate::event::{Event, GapReason, Source, Time};
use crate::source::ingest::Report;
use crate::trail::Writer;

pub struct Recording {
    writer: Writer,
    correlator: Correlator,
    pending: Vec<Event>,
    /// Events that the trail refused, and no gap yet tells of.
    unwritten: u64,
}

impl Recording {
    pub fn new(writer: Writer) -> Recording {
        Recording { writer, correlator: Correlator::new(), pending: Vec::new(), unwritten: 0 }
    }

    pub fn learn(&mut self, reports: Vec<Report>, observed: Vec<Event>) {
        for report in reports {
            match report {
                Report::Tap(server, process) => self.correlator.learn_tap(process, ServerId(server)),
                Report::Event(server, event) => self.hold(event, Some(ServerId(server))),
            }
        }
        observed.into_iter().for_each(|event| self.hold(event, None));
    }

    /// Stores the events that happened up to `until`.
    pub fn store(&mut self, until: Time, now: Time) {
        let revisions = self.correlator.revise(now);
        self.pending.sort_by_key(|event| event.time);
        let due = self.pending.partition_point(|event| event.time <= until);
        if due == 0 && revisions.is_empty() {
            return;
        }
        let gap = (self.unwritten > 0)
            .then(|| Event::gap(now, Source::Sandtrail, GapReason::WriteFailed, Some(self.unwritten)));
        let new = (revisions.len() + due) as u64;
        let mut batch: Vec<Event> = gap.into_iter().chain(revisions).chain(self.pending.drain(..due)).collect();
        let first = self.writer.next_seq();
        batch.iter_mut().zip(first..).for_each(|(event, seq)| self.correlator.explain(seq, event));

        match self.writer.append(&batch) {
            Ok(()) => self.unwritten = 0,
            Err(error) => {
                if self.unwritten == 0 {
                    log::warn!("{error:#}; events are counted as lost until there is room");
                }
                self.correlator.retract(first);
                self.unwritten += new;
            }
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn into_writer(self) -> Writer {
        self.writer
    }

    fn hold(&mut self, event: Event, server: Option<ServerId>) {
        self.writer.foresee(&event);
        self.correlator.learn(&event, server);
        self.pending.push(event);
    }
}
