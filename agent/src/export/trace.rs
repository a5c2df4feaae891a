//! Builds one trace for each turn: a model request, the calls that it asked for, their commands.
//!
//! Ids are derived from the trail's, so logs and spans agree, and a span that is resent is the
//! same.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use xxhash_rust::xxh3::xxh3_128;

use crate::bounded_cache::BoundedCache;
use crate::event::{
    Entry, Exit, Inference, Kind, Process, Time, Tool, TraceParent, from_milliseconds,
};
use crate::model::programs::argv_without_wrapper;
use crate::model::{Call, ProcessLimits, ProcessTable};
use crate::trail::TrailReader;

/// Tempo refuses a trace of over 5 MB, and a build starts thousands of programs.
const COMMANDS_PER_CALL_MAX: usize = 256;
const RUNNING_MAX: usize = 4096;
const CALLS_CACHED: usize = 4096;
const NESTING_MAX: usize = 8;
/// Another source may report a call later, so one to two times this many landmarks are read ahead.
const READ_AHEAD: u32 = 512;
/// After a restart, this many events before the cursor are replayed to find running commands.
const REPLAYED_EVENTS: u64 = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanContext {
    pub trace: u128,
    pub span: u64,
    pub parent: Option<u64>,
}

/// A span ends at the time of the event that carries it.
pub struct TraceSpan {
    pub context: SpanContext,
    pub start: Time,
    pub subject: SpanSubject,
}

pub enum SpanSubject {
    Request(Inference),
    Call(Tool),
    Command {
        process: Process,
        exit: Option<Exit>,
        call: Arc<str>,
    },
}

struct TracedCall {
    /// Without its arguments, which can be large.
    call: Call,
    /// The `seq` of the event whose arguments count.
    arguments_at: Option<u64>,
    /// It never changes once it has been given out.
    context: Option<SpanContext>,
    commands: usize,
}

pub struct SpanBuilder {
    sandbox: String,
    calls: BoundedCache<Arc<str>, TracedCall>,
    /// The trace contexts that model requests carried.
    requests: BoundedCache<String, TraceParent>,
    running: ProcessTable<TraceSpan>,
    open: BTreeSet<Arc<str>>,
    /// The first and the last `seq` of the landmarks that were read last.
    read_ahead_range: (u64, u64),
    has_started: bool,
}

impl SpanBuilder {
    pub fn new(sandbox: String) -> SpanBuilder {
        SpanBuilder {
            sandbox,
            calls: BoundedCache::new(CALLS_CACHED),
            requests: BoundedCache::new(CALLS_CACHED),
            running: ProcessTable::new(ProcessLimits {
                total: RUNNING_MAX,
                ended: 0,
            }),
            open: BTreeSet::new(),
            read_ahead_range: (0, 0),
            has_started: false,
        }
    }

    /// Call this before each batch, which runs from `sent` to the reader's cursor.
    pub fn prepare(&mut self, reader: &mut TrailReader, sent: u64) -> Result<()> {
        if !std::mem::replace(&mut self.has_started, true) && sent > 0 {
            let mut past = TrailReader::open(reader.path())?;
            past.cursor = sent.saturating_sub(REPLAYED_EVENTS);
            past.with_routine = false;
            while let Some(entries) = past.read_up_to(sent)? {
                self.read_ahead(&mut past)?;
                for entry in &entries {
                    self.process_entry(entry, &mut past)?;
                }
            }
        }
        self.read_ahead(reader)
    }

    /// Returns the span context of the event's cause, and the spans that the event ends.
    pub fn process_entry(
        &mut self,
        Entry { event, .. }: &Entry,
        reader: &mut TrailReader,
    ) -> Result<(Option<SpanContext>, Vec<TraceSpan>)> {
        let detail = event.detail();
        let mut spans = Vec::new();
        let before =
            |duration_ms: Option<f64>| event.time - from_milliseconds(duration_ms.unwrap_or(0.0));
        if let Some(request) = &detail.inference {
            self.record_request(request);
            let context = self.request_context(&request.id);
            if event.kind == Kind::InferenceEnd {
                spans.push(TraceSpan {
                    context,
                    start: before(request.duration_ms),
                    subject: SpanSubject::Request(request.clone()),
                });
            }
            return Ok((Some(context), spans));
        }
        let caused = event
            .call()
            .map(|call| (call, self.call_context(call, NESTING_MAX)));
        match (event.kind, caused, &event.process, &detail.tool) {
            (Kind::ToolStart, Some((id, _)), ..) if self.open.len() < RUNNING_MAX => {
                self.open.insert(id.clone());
            }
            (Kind::ToolEnd, Some((id, _)), _, Some(end)) => {
                self.open.remove(id);
                // A long call may have left the cache since its start was read.
                self.call(id).call.merge(end, event.source, event.time);
                spans.push(self.call_span(id, before(end.duration_ms), reader)?);
            }
            (Kind::ProcessExec, Some((call, context)), Some(process), _)
                if event.error.is_none() =>
            {
                self.start_command(process, call, context, event.time)
            }
            (Kind::ProcessExit | Kind::ProcessLeave, _, Some(process), _) => {
                spans.extend(self.running.remove(process.id).map(|row| row.data));
                if let Some(TraceSpan {
                    subject: SpanSubject::Command { exit, .. },
                    ..
                }) = spans.last_mut()
                {
                    exit.clone_from(&detail.exit);
                }
            }
            (Kind::SandboxStop, ..) => {
                spans.extend(self.running.take_all().into_iter().map(|row| row.data));
                // An imported log can end in the middle of a call.
                for call in std::mem::take(&mut self.open) {
                    spans.push(self.call_span(&call, event.time, reader)?);
                }
            }
            _ => {}
        }
        Ok((caused.map(|(_, context)| context), spans))
    }

    /// `start` serves if no source has reported the call's start.
    fn call_span(
        &mut self,
        id: &Arc<str>,
        start: Time,
        reader: &mut TrailReader,
    ) -> Result<TraceSpan> {
        let context = self.call_context(id, NESTING_MAX);
        let traced = self.call(id);
        let call = traced.call.clone();
        let report = match traced.arguments_at {
            Some(seq) => reader
                .entry_at(seq)?
                .and_then(|entry| entry.event.detail?.tool),
            None => None,
        };
        let tool = Tool {
            call: call.id,
            name: call.server_tool.unwrap_or(call.tool),
            parent: call.parent,
            inference: call.inference,
            server: call.server,
            arguments: report.and_then(|report| report.arguments),
            trust: call.trust,
            hosted: call.hosted,
            status: call.status,
            traceparent: call.traceparent,
            ..Tool::default()
        };
        Ok(TraceSpan {
            context,
            start: if call.has_start { call.time } else { start },
            subject: SpanSubject::Call(tool),
        })
    }

    fn read_ahead(&mut self, reader: &mut TrailReader) -> Result<()> {
        while self.read_ahead_range.0 <= reader.cursor {
            let landmarks = reader.landmarks_page(self.read_ahead_range.1, READ_AHEAD)?;
            let (Some(first), Some(last)) = (landmarks.first(), landmarks.last()) else {
                break;
            };
            let is_full = landmarks.len() == READ_AHEAD as usize;
            self.read_ahead_range = (
                if is_full {
                    first.seq
                } else {
                    self.read_ahead_range.0
                },
                last.seq,
            );
            for landmark in landmarks {
                self.merge_landmark(landmark);
            }
        }
        Ok(())
    }

    fn merge_landmark(&mut self, Entry { seq, event, .. }: Entry) {
        if event.kind == Kind::Finding {
            return;
        }
        let Some(detail) = event.detail else {
            return;
        };
        if let Some(request) = &detail.inference {
            self.record_request(request);
            for id in &request.calls {
                self.call(id)
                    .call
                    .inference
                    .get_or_insert(request.id.clone());
            }
        }
        if let Some(report) = &detail.tool {
            let traced = self.call(&report.call);
            if traced.call.merge(report, event.source, event.time) {
                traced.arguments_at = Some(seq);
            }
        }
    }

    fn record_request(&mut self, request: &Inference) {
        if let Some(context) = request.traceparent.as_deref().and_then(TraceParent::parse) {
            self.requests.insert(request.id.clone(), context);
        }
    }

    fn call(&mut self, id: &Arc<str>) -> &mut TracedCall {
        self.calls.touch_or_insert_with(id, || TracedCall {
            call: Call::new(id.clone()),
            arguments_at: None,
            context: None,
            commands: 0,
        })
    }

    /// The context of a span under `parent`, or of the root of a new trace.
    fn context(&self, kind: &str, id: &str, parent: Option<TraceParent>) -> SpanContext {
        // Zero is not a valid id.
        let own = xxh3_128(format!("{} {kind} {id}", self.sandbox).as_bytes()) | 1;
        SpanContext {
            trace: parent.map_or(own, |it| it.trace),
            span: own as u64,
            parent: parent.map(|it| it.span),
        }
    }

    fn request_context(&self, id: &str) -> SpanContext {
        self.context("request", id, self.requests.get(id).copied())
    }

    fn call_context(&mut self, id: &Arc<str>, depth: usize) -> SpanContext {
        let call = self.call(id);
        if let Some(context) = call.context {
            return context;
        }
        let Call {
            traceparent,
            inference,
            parent,
            ..
        } = call.call.clone();
        // Calls that a script makes nest under it. A subagent's calls have their own turns.
        let above = if let Some(parent) = parent
            && (inference.is_none() || self.call(&parent).call.inference == inference)
            && depth > 0
        {
            Some(self.call_context(&parent, depth - 1))
        } else {
            inference.map(|request| self.request_context(&request))
        };
        let above = above.map(SpanContext::as_parent);
        let context = self.context(
            "call",
            id,
            traceparent
                .as_deref()
                .and_then(TraceParent::parse)
                .or(above),
        );
        *self.call(id).context.get_or_insert(context)
    }

    /// A process that runs one program after another has one span, named for the last.
    fn start_command(
        &mut self,
        process: &Process,
        call: &Arc<str>,
        call_context: SpanContext,
        time: Time,
    ) {
        let Some(argv) = argv_without_wrapper(process) else {
            return;
        };
        let subject = SpanSubject::Command {
            process: Process {
                argv: Some(argv.into_owned()),
                ..process.clone()
            },
            exit: None,
            call: call.clone(),
        };
        if let Some(span) = self.running.get_mut(process.id) {
            span.subject = subject;
            return;
        }
        if self.call(call).commands >= COMMANDS_PER_CALL_MAX {
            return;
        }
        let parent = match process.parent.and_then(|parent| self.running.get(parent)) {
            Some(span) if span.is_command_of(call) => span.context,
            _ => call_context,
        };
        let context = self.context("process", &process.id.to_string(), Some(parent.as_parent()));
        // A command that gets no span is still exported as a log record.
        if self.running.insert(
            process,
            time,
            TraceSpan {
                context,
                start: time,
                subject,
            },
        ) {
            self.call(call).commands += 1;
        }
    }
}

impl TraceSpan {
    fn is_command_of(&self, id: &str) -> bool {
        matches!(&self.subject, SpanSubject::Command { call, .. } if **call == *id)
    }
}

impl SpanContext {
    fn as_parent(self) -> TraceParent {
        TraceParent {
            trace: self.trace,
            span: self.span,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::event::{Event, Source, Status, Trust};
    use crate::trail::{TrailHeader, TrailWriter};

    #[test]
    fn a_span_has_the_arguments_and_the_trust_of_the_hosts_report() {
        let report = |kind: Kind, trust: Trust, command: Option<&str>, status: Option<Status>| {
            let arguments = command.map(|command| json!({"command": command}));
            let tool = Tool {
                call: "a".into(),
                trust,
                arguments,
                status,
                ..Tool::default()
            };
            Event::new(Time(1), kind, Source::Hook).with(|detail| detail.tool = Some(tool))
        };
        let folder = tempfile::tempdir().unwrap();
        let header = TrailHeader::new("a".into(), None, Time(0));
        let mut writer = TrailWriter::create(folder.path(), &header, None).unwrap();
        let events = [
            report(Kind::ToolStart, Trust::Sandbox, Some("forged"), None),
            report(Kind::ToolSeen, Trust::Host, Some("real"), None),
            report(Kind::ToolEnd, Trust::Sandbox, None, Some(Status::Ok)),
        ];
        writer.append(&events).unwrap();

        let mut reader = TrailReader::open(writer.path()).unwrap();
        let entries = reader.read_up_to(u64::MAX).unwrap().unwrap();
        let mut builder = SpanBuilder::new("a".into());
        builder.prepare(&mut reader, 0).unwrap();
        let (_, spans) = builder.process_entry(&entries[2], &mut reader).unwrap();
        let SpanSubject::Call(tool) = &spans[0].subject else {
            panic!("not a call")
        };
        assert_eq!(
            (tool.trust, &tool.arguments),
            (Trust::Host, &Some(json!({"command": "real"})))
        );
    }
}
