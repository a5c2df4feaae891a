//! Events as log records.

use std::sync::Arc;

use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use prost::Message;

use super::OtlpSignal;
use super::attributes::{AttributeList, text};
use super::channel::{OtlpChannel, REQUEST_MAX};
use crate::event::text::head;
use crate::event::{Cause, Event, Kind, Process, Sandbox, Severity};
use crate::export::{ExportRecord, SendOutcome, Sink, fill_batch, severity};
use crate::view;

/// Loki refuses a record whose attributes pass 64 KB, so a long argv or long arguments are cut to
/// this.
const ATTRIBUTE_MAX: usize = 16 * 1024;
const BODY_MAX: usize = 1024;
const CACHED_OBJECTS_MAX: usize = 8;

pub struct LogSink {
    channel: OtlpChannel,
    sandboxes: AttributeCache<Sandbox>,
    processes: AttributeCache<Process>,
    causes: AttributeCache<Cause>,
}

/// The encoded attributes of objects that many events share, and whether any was truncated.
/// They can be prepended to a record, since concatenated protobuf messages decode as one.
struct AttributeCache<T>(Vec<(Arc<T>, Vec<u8>, bool)>);

impl<T: PartialEq> AttributeCache<T> {
    fn append(
        &mut self,
        object: &Arc<T>,
        to: &mut Vec<u8>,
        describe: impl FnOnce(&mut AttributeList),
    ) -> bool {
        let cached = self
            .0
            .iter()
            .rposition(|(cached, ..)| Arc::ptr_eq(cached, object) || cached == object);
        let index = cached.unwrap_or_else(|| {
            let mut attributes = AttributeList::new(ATTRIBUTE_MAX);
            describe(&mut attributes);
            let encoded = LogRecord {
                attributes: attributes.list,
                ..Default::default()
            }
            .encode_to_vec();
            self.0
                .drain(..self.0.len().saturating_sub(CACHED_OBJECTS_MAX));
            self.0
                .push((object.clone(), encoded, attributes.is_truncated));
            self.0.len() - 1
        });
        to.extend(&self.0[index].1);
        self.0[index].2
    }
}

impl LogSink {
    pub fn new(channel: OtlpChannel) -> LogSink {
        LogSink {
            channel,
            sandboxes: AttributeCache(vec![]),
            processes: AttributeCache(vec![]),
            causes: AttributeCache(vec![]),
        }
    }

    fn encode_record(&mut self, record: &ExportRecord) -> Vec<u8> {
        let event = &record.event;
        let mut encoded = Vec::with_capacity(1024);
        let mut own = AttributeList::new(ATTRIBUTE_MAX);
        own.put("sandtrail.v", record.v);
        own.put("sandtrail.seq", record.seq);
        own.put("sandtrail.type", event.kind.name());
        own.put("sandtrail.routine", event.routine.then_some(true));
        own.add("source", &event.source);
        own.add("error", &event.error);
        own.add("file", &event.file);
        if event.kind == Kind::NetDestination
            && let Some(net) = &event.detail().net
        {
            // The conventions call the host the server, and a proxy the peer.
            own.put("server.port", net.port);
            own.put(
                "network.peer.address",
                net.peer().map(|peer| peer.ip().to_string()),
            );
            own.put("network.peer.port", net.peer().map(|peer| peer.port()));
        }
        own.add("", &event.detail);
        own.is_truncated |= self.sandboxes.append(&record.sandbox, &mut encoded, |it| {
            it.add("sandbox", &record.sandbox)
        });
        if let Some(process) = &event.process {
            own.is_truncated |= self
                .processes
                .append(process, &mut encoded, |it| it.add_process(process));
        }
        match &event.cause {
            // `cause` and `tool` share attribute names, so they must go through the same list.
            Some(cause) if event.detail().tool.is_some() => own.add("cause", cause),
            Some(cause) => {
                own.is_truncated |= self
                    .causes
                    .append(cause, &mut encoded, |it| it.add("cause", cause))
            }
            None => {}
        }
        own.put("log.record.uid", record.id());
        own.put("sandtrail.truncated", own.is_truncated.then_some(true));
        if event.kind == Kind::NetListen {
            for attribute in &mut own.list {
                attribute.key = attribute.key.replace(".peer.", ".local.");
            }
        }

        let (severity, severity_text) = level(event);
        let log_record = LogRecord {
            time_unix_nano: event.time.0 as u64,
            observed_time_unix_nano: event.time.0 as u64,
            severity_number: severity.into(),
            severity_text: severity_text.into(),
            event_name: ["sandtrail.", event.kind.name()].concat(),
            body: Some(text(head(&view::describe_line(event), BODY_MAX))),
            attributes: own.list,
            trace_id: record
                .context
                .map(|context| context.trace.to_be_bytes().into())
                .unwrap_or_default(),
            span_id: record
                .context
                .map(|context| context.span.to_be_bytes().into())
                .unwrap_or_default(),
            ..Default::default()
        };
        log_record.encode_raw(&mut encoded);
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

impl Sink for LogSink {
    fn send(&mut self, records: &[ExportRecord]) -> (usize, SendOutcome) {
        let batch = fill_batch(
            records.iter().map(|record| self.encode_record(record)),
            Vec::len,
            REQUEST_MAX,
        );
        (
            batch.len(),
            self.channel.send_items(
                records.first().map_or("", |first| &first.host),
                batch.iter(),
            ),
        )
    }

    fn signal(&self) -> Option<OtlpSignal> {
        Some(OtlpSignal::Logs)
    }
}
