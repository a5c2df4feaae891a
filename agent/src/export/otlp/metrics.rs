//! Metrics of the events that pass, kept and sent by the OpenTelemetry SDK.

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Gauge, Histogram, Meter, MeterProvider};
use opentelemetry_otlp::{MetricExporter, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{SdkMeterProvider, Temporality};
use strum::VariantArray;

use super::channel::OtlpChannel;
use super::metric_transport::MetricTransport;
use super::{OtlpSignal, attributes};
use crate::bounded_cache::BoundedCache;
use crate::event::{Certainty, Event, GapReason, Inference, Kind, Reason, Source, Time, name_of};
use crate::export::{ExportRecord, Flusher, SendOutcome, Sink, SinkStatus};
use crate::findings::BUILT_IN;

/// A sandbox chooses the names of tools and models. Those beyond this many are all `other`.
const NAMES_MAX: usize = 64;
const STOPPED_KEPT: usize = 4096;

pub struct MetricSink {
    /// Dropping it sends the last values.
    provider: SdkMeterProvider,
    meter: Meter,
    /// On every point, since Prometheus keeps a resource's attributes apart.
    host: KeyValue,
    counters: HashMap<&'static str, Counter<u64>>,
    histograms: HashMap<&'static str, Histogram<f64>>,
    sandboxes: Gauge<u64>,
    running: RunningSandboxes,
    names: BTreeMap<&'static str, HashSet<String>>,
}

/// Any event shows that a sandbox runs, since an export can resume in the middle of a trail.
struct RunningSandboxes {
    ids: HashSet<String>,
    /// Events can follow a sandbox's stop, also in a later batch.
    stopped: BoundedCache<String, ()>,
}

impl RunningSandboxes {
    fn new() -> RunningSandboxes {
        RunningSandboxes {
            ids: HashSet::default(),
            stopped: BoundedCache::new(STOPPED_KEPT),
        }
    }

    /// Takes the kinds of the events in one batch of a sandbox.
    fn update(&mut self, id: &str, mut kinds: impl DoubleEndedIterator<Item = Kind>) {
        let id = id.to_owned();
        match kinds.rfind(|kind| matches!(kind, Kind::SandboxStart | Kind::SandboxStop)) {
            Some(Kind::SandboxStop) => {
                self.ids.remove(&id);
                self.stopped.insert(id, ());
            }
            None if self.stopped.get(&id).is_some() => {}
            _ => {
                self.ids.insert(id);
            }
        }
    }
}

type MetricLabels<'a> = &'a [(&'static str, &'a str)];

impl MetricSink {
    pub fn new(channel: OtlpChannel) -> Result<MetricSink> {
        let host = crate::sandbox::host::name();
        // Each process has series of its own, which therefore never go back to zero.
        let instance = format!(
            "{host}-{}-{}",
            std::process::id(),
            Time::now().timestamp().as_second()
        );
        let resource = attributes::resource(&host, &instance, &channel.settings.resource);
        let resource = resource
            .into_iter()
            .map(|(key, value)| KeyValue::new(key, value));
        let builder = MetricExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary);
        let temporality = if channel.settings.is_delta {
            Temporality::Delta
        } else {
            Temporality::Cumulative
        };
        let builder = builder
            .with_endpoint(channel.settings.shown())
            .with_temporality(temporality);
        let exporter = builder
            .with_http_client(MetricTransport::new(channel))
            .build()?;
        let provider = SdkMeterProvider::builder()
            .with_resource(Resource::builder_empty().with_attributes(resource).build())
            .with_periodic_exporter(exporter)
            .build();
        let meter = provider.meter("sandtrail");
        let mut metrics = MetricSink {
            sandboxes: meter.u64_gauge("sandtrail.sandboxes").build(),
            provider,
            meter,
            host: KeyValue::new("host.name", host),
            counters: HashMap::default(),
            histograms: HashMap::default(),
            running: RunningSandboxes::new(),
            names: BTreeMap::new(),
        };
        metrics.start_at_zero();
        Ok(metrics)
    }

    /// An alert on an increase would miss a series that is born with its first count.
    fn start_at_zero(&mut self) {
        self.sandboxes.record(0, &self.labels(&[]));
        for cause in ["exact", "inferred", "ambiguous", "harness", "unexplained"] {
            self.count("sandtrail.causes", 0, &[("sandtrail.cause", cause)]);
        }
        for action in ["allow", "deny"] {
            for name in ["sandtrail.verdicts", "sandtrail.proxy_requests"] {
                self.count(name, 0, &[("sandtrail.action", action)]);
            }
        }
        for (rule, severity) in BUILT_IN
            .iter()
            .flat_map(|rule| ["low", "medium", "high"].map(|severity| (rule, severity)))
        {
            self.count(
                "sandtrail.findings",
                0,
                &[("sandtrail.rule", rule), ("sandtrail.severity", severity)],
            );
        }
        for reason in GapReason::VARIANTS {
            self.count_gaps(*reason, 0, 0);
        }
    }

    fn labels(&self, labels: MetricLabels) -> Vec<KeyValue> {
        labels
            .iter()
            .map(|(key, value)| KeyValue::new(*key, value.to_string()))
            .chain([self.host.clone()])
            .collect()
    }

    fn count(&mut self, name: &'static str, count: u64, labels: MetricLabels) {
        let labels = self.labels(labels);
        self.counters
            .entry(name)
            .or_insert_with(|| self.meter.u64_counter(name).build())
            .add(count, &labels);
    }

    fn count_gaps(&mut self, reason: GapReason, gaps: u64, lost: u64) {
        let reason = name_of(&reason);
        self.count("sandtrail.gaps", gaps, &[("sandtrail.reason", &reason)]);
        self.count(
            "sandtrail.lost_events",
            lost,
            &[("sandtrail.reason", &reason)],
        );
    }

    /// The buckets are the conventions': fourteen, each `step` times the last.
    fn record_histogram(
        &mut self,
        name: &'static str,
        (unit, least, step): (&'static str, f64, f64),
        value: f64,
        labels: MetricLabels,
    ) {
        let labels = self.labels(labels);
        let bounds = || (0..14).map(|power| least * step.powi(power)).collect();
        let build = || {
            self.meter
                .f64_histogram(name)
                .with_unit(unit)
                .with_boundaries(bounds())
                .build()
        };
        self.histograms
            .entry(name)
            .or_insert_with(build)
            .record(value, &labels);
    }

    fn record_duration(
        &mut self,
        name: &'static str,
        milliseconds: Option<f64>,
        labels: MetricLabels,
    ) {
        if let Some(milliseconds) = milliseconds {
            self.record_histogram(name, ("s", 0.01, 2.0), milliseconds / 1000.0, labels);
        }
    }

    fn bounded_label<'a>(
        &mut self,
        key: &'static str,
        name: Option<&'a str>,
    ) -> (&'static str, &'a str) {
        let name = name.filter(|it| !it.is_empty()).unwrap_or("unknown");
        let known = self.names.entry(key).or_default();
        if !known.contains(name) {
            if known.len() >= NAMES_MAX {
                return (key, "other");
            }
            known.insert(name.into());
        }
        (key, name)
    }

    fn record_request(&mut self, request: &Inference) {
        let provider = request.provider.as_deref().map(attributes::provider_name);
        let provider = self.bounded_label("gen_ai.provider.name", provider);
        let model = self.bounded_label("gen_ai.request.model", request.model.as_deref());
        let chat = ("gen_ai.operation.name", "chat");
        let status = name_of(&request.status.unwrap_or(crate::event::Status::Ok));
        self.count(
            "sandtrail.requests",
            1,
            &[provider, model, ("sandtrail.status", &status)],
        );
        self.record_duration(
            "gen_ai.client.operation.duration",
            request.duration_ms,
            &[provider, model, chat],
        );
        self.record_duration(
            "gen_ai.client.operation.time_to_first_chunk",
            request.first_token_ms,
            &[provider, model, chat],
        );
        for (class, tokens) in [
            ("input", request.input_tokens),
            ("output", request.output_tokens),
        ] {
            let labels = [provider, model, chat, ("gen_ai.token.type", class)];
            let scale = ("{token}", 1.0, 4.0);
            if let Some(tokens) = tokens {
                self.record_histogram("gen_ai.client.token.usage", scale, tokens as f64, &labels);
            }
        }
    }

    fn record_event(&mut self, event: &Event) {
        let detail = event.detail();
        match (event.kind, &detail.tool, &detail.inference) {
            (Kind::ToolEnd, Some(tool), _) => {
                let name = self.bounded_label("gen_ai.tool.name", Some(&tool.name));
                self.count(
                    "sandtrail.calls",
                    1,
                    &[name, ("sandtrail.status", &name_of(&tool.status))],
                );
                self.record_duration("gen_ai.execute_tool.duration", tool.duration_ms, &[name]);
            }
            (Kind::InferenceEnd, _, Some(request)) => self.record_request(request),
            _ => {}
        }
        if event.kind == Kind::PolicyDecision
            && let Some(policy) = &detail.policy
        {
            self.count(
                "sandtrail.verdicts",
                1,
                &[("sandtrail.action", &name_of(&policy.action))],
            );
        }
        if event.kind == Kind::NetDestination
            && let Some(denied) = detail.net.as_ref().and_then(|net| net.denied)
        {
            let action = if denied { "deny" } else { "allow" };
            self.count(
                "sandtrail.proxy_requests",
                1,
                &[("sandtrail.action", action)],
            );
        }
        if let Some(finding) = &detail.finding {
            let rule = self.bounded_label("sandtrail.rule", Some(&finding.rule));
            self.count(
                "sandtrail.findings",
                1,
                &[rule, ("sandtrail.severity", &name_of(&finding.severity))],
            );
        }
        if let Some(gap) = &detail.gap {
            self.count_gaps(gap.reason, 1, gap.lost());
        }
    }

    /// Sums a batch first, because the SDK is too slow to call for each event of a flood.
    fn count_events_and_causes(&mut self, records: &[ExportRecord]) {
        let (mut events, mut causes) = (HashMap::<_, u64>::default(), HashMap::<_, u64>::default());
        for Event {
            kind,
            source,
            routine,
            cause,
            ..
        } in records.iter().map(|record| &record.event)
        {
            *events.entry((*kind, *source)).or_default() += 1;
            if *source == Source::Kernel
                && !routine
                && let Some(cause) = cause
            {
                *causes
                    .entry((cause.certainty, cause.reason == Some(Reason::Harness)))
                    .or_default() += 1;
            }
        }
        for ((kind, source), count) in events {
            self.count(
                "sandtrail.events",
                count,
                &[
                    ("sandtrail.type", kind.name()),
                    ("sandtrail.source", &name_of(&source)),
                ],
            );
        }
        for (class, count) in causes {
            let cause = match class {
                (Certainty::None, true) => "harness".into(),
                (Certainty::None, false) => "unexplained".into(),
                (certainty, _) => name_of(&certainty),
            };
            self.count("sandtrail.causes", count, &[("sandtrail.cause", &cause)]);
        }
    }
}

impl Sink for MetricSink {
    fn send(&mut self, records: &[ExportRecord]) -> (usize, SendOutcome) {
        self.count_events_and_causes(records);
        for record in records {
            if record.event.detail.is_some() {
                self.record_event(&record.event);
            }
        }
        // All records of a batch come from one sandbox.
        if let Some(last) = records.last() {
            let kinds = records.iter().map(|record| record.event.kind);
            self.running.update(&last.sandbox.id, kinds);
        }
        self.sandboxes
            .record(self.running.ids.len() as u64, &self.labels(&[]));
        (records.len(), SendOutcome::Accepted)
    }

    fn signal(&self) -> Option<OtlpSignal> {
        Some(OtlpSignal::Metrics)
    }

    fn flusher(&self) -> Option<Flusher> {
        let provider = self.provider.clone();
        Some(Box::new(move || drop(provider.force_flush())))
    }

    fn observe(&mut self, destinations: &[SinkStatus]) {
        let label = |it: &SinkStatus| {
            (
                it.clone(),
                self.labels(&[("sandtrail.exporter", it.name())]),
            )
        };
        let all: Vec<_> = destinations.iter().map(label).collect();
        let each = |measure: fn(&SinkStatus) -> u64| {
            let all = all.clone();
            move |observer: &dyn opentelemetry::metrics::AsyncInstrument<u64>| {
                for (status, labels) in &all {
                    observer.observe(measure(status), labels);
                }
            }
        };
        let meter = &self.meter;
        meter
            .u64_observable_gauge("sandtrail.exporter.lag")
            .with_callback(each(SinkStatus::lag))
            .build();
        meter
            .u64_observable_gauge("sandtrail.exporter.up")
            .with_callback(each(|it| (!it.is_retrying()).into()))
            .build();
        meter
            .u64_observable_counter("sandtrail.exporter.rejected")
            .with_callback(each(|it| it.get().rejected))
            .build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_after_its_stop_do_not_keep_a_sandbox_running() {
        let mut running = RunningSandboxes::new();
        for (batch, expected) in [
            (&[Kind::ProcessExec][..], 1),
            (&[Kind::SandboxStop, Kind::Health], 0),
            (&[Kind::Gap], 0),
            (&[Kind::SandboxStart], 1),
            (&[Kind::ProcessExec], 1),
        ] {
            running.update("a", batch.iter().copied());
            assert_eq!(running.ids.len(), expected, "{batch:?}");
        }
    }
}
