//! Events as log records.

use std::sync::Arc;

use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use prost::Message;

use super::Signal;
use super::attributes::{Attributes, text};
use super::channel::{Channel, REQUEST_MAX};
use crate::event::text::head;
use crate::event::{Cause, Event, Kind, Process, Sandbox, Severity};
use crate::export::{Outcome, Parcel, Sink, fill_batch, severity};
use crate::view;

/// Loki refuses a record whose attributes pass 64 KB, so a long argv or long arguments are cut to this.
const ATTRIBUTE_MAX: usize = 16 * 1024;
const BODY_MAX: usize = 1024;
const FRAGMENTS_MAX: usize = 8;

pub struct Logs {
    channel: Channel,
    sandboxes: Fragments<Sandbox>,
    processes: Fragments<Process>,
    causes: Fragments<Cause>,
}

/// The encoded attributes of objects that many events share, and whether any was cut. In protobuf, messages that are
/// written one after another read as one.
struct Fragments<T>(Vec<(Arc<T>, Vec<u8>, bool)>);

impl<T: PartialEq> Fragments<T> {
    fn append(
        &mut self,
        object: &Arc<T>,
        to: &mut Vec<u8>,
        describe: impl FnOnce(&mut Attributes),
    ) -> bool {
        let known = self
            .0
            .iter()
            .rposition(|(known, ..)| Arc::ptr_eq(known, object) || known == object);
        let index = known.unwrap_or_else(|| {
            let mut attributes = Attributes::new(ATTRIBUTE_MAX);
            describe(&mut attributes);
            let encoded = LogRecord {
                attributes: attributes.list,
                ..Default::default()
            }
            .encode_to_vec();
            self.0.drain(..self.0.len().saturating_sub(FRAGMENTS_MAX));
            self.0.push((object.clone(), encoded, attributes.is_cut));
            self.0.len() - 1
        });
        to.extend(&self.0[index].1);
        self.0[index].2
    }
}

impl Logs {
    pub fn new(channel: Channel) -> Logs {
        Logs {
            channel,
            sandboxes: Fragments(vec![]),
            processes: Fragments(vec![]),
            causes: Fragments(vec![]),
        }
    }

    fn record(&mut self, parcel: &Parcel) -> Vec<u8> {
        let (event, mut encoded) = (&parcel.event, Vec::with_capacity(1024));
        let mut own = Attributes::new(ATTRIBUTE_MAX);
        own.put("sandtrail.v", parcel.v);
        own.put("sandtrail.seq", parcel.seq);
        own.put("sandtrail.type", event.kind.name());
        own.put("sandtrail.routine", event.routine.then_some(true));
        own.add("source", &event.source);
        own.add("error", &event.error);
        own.add("file", &event.file);
        own.add("", &event.detail);
        own.is_cut |= self.sandboxes.append(&parcel.sandbox, &mut encoded, |it| {
            it.add("sandbox", &parcel.sandbox)
        });
        if let Some(process) = &event.process {
            own.is_cut |= self
                .processes
                .append(process, &mut encoded, |it| it.add_process(process));
        }
        match &event.cause {
            // The two have names in common.
            Some(cause) if event.detail().tool.is_some() => own.add("cause", cause),
            Some(cause) => {
                own.is_cut |= self
                    .causes
                    .append(cause, &mut encoded, |it| it.add("cause", cause))
            }
            None => {}
        }
        own.put("log.record.uid", parcel.id());
        own.put("sandtrail.truncated", own.is_cut.then_some(true));
        if event.kind == Kind::NetListen {
            for attribute in &mut own.list {
                attribute.key = attribute.key.replace(".peer.", ".local.");
            }
        }

        let (severity, severity_text) = level(event);
        let record = LogRecord {
            time_unix_nano: event.time.0 as u64,
            observed_time_unix_nano: event.time.0 as u64,
            severity_number: severity.into(),
            severity_text: severity_text.into(),
            event_name: ["sandtrail.", event.kind.name()].concat(),
            body: Some(text(head(&view::sentence(event), BODY_MAX))),
            attributes: own.list,
            trace_id: parcel
                .place
                .map(|place| place.trace.to_be_bytes().into())
                .unwrap_or_default(),
            span_id: parcel
                .place
                .map(|place| place.span.to_be_bytes().into())
                .unwrap_or_default(),
            ..Default::default()
        };
        record.encode_raw(&mut encoded);
        encoded
    }
}

fn level(event: &Event) -> (SeverityNumber, &'static str) {
    match severity::of(event) {
        None => (SeverityNumber::Info, "INFO"),
        Some(Severity::Low | Severity::Medium) => (SeverityNumber::Warn, "WARN"),
        Some(Severity::High) => (SeverityNumber::Error, "ERROR"),
    }
}

impl Sink for Logs {
    fn send(&mut self, parcels: &[Parcel]) -> (usize, Outcome) {
        let records = fill_batch(
            parcels.iter().map(|parcel| self.record(parcel)),
            Vec::len,
            REQUEST_MAX,
        );
        (
            records.len(),
            self.channel.send_items(
                parcels.first().map_or("", |first| &first.host),
                records.iter(),
            ),
        )
    }

    fn signal(&self) -> Option<Signal> {
        Some(Signal::Logs)
    }
}
