//! OpenTelemetry: logs and spans from the trail, and metrics of what passes.

mod attributes;
mod channel;
mod environment;
mod grpc;
mod logs;
mod metric_transport;
mod metrics;
mod spans;

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use url::Url;

use self::channel::OtlpChannel;
use self::environment::OtlpSettings;
use super::{ExportTarget, Sink, Sinks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtlpSignal {
    Logs,
    Traces,
    Metrics,
}

impl OtlpSignal {
    pub const ALL: [OtlpSignal; 3] = [OtlpSignal::Logs, OtlpSignal::Traces, OtlpSignal::Metrics];

    pub fn name(self) -> &'static str {
        ["logs", "traces", "metrics"][self as usize]
    }

    pub fn parse(name: &str) -> Result<OtlpSignal> {
        OtlpSignal::ALL
            .into_iter()
            .find(|signal| signal.name() == name)
            .context("the signals are logs, traces and metrics")
    }

    /// An endpoint without a signal's own path.
    pub fn base_of(endpoint: &str) -> &str {
        let base = |signal: OtlpSignal| endpoint.strip_suffix(signal.name())?.strip_suffix("/v1/");
        OtlpSignal::ALL
            .into_iter()
            .find_map(base)
            .unwrap_or(endpoint)
            .trim_end_matches('/')
    }
}

/// The sinks that the `OTEL_*` variables name, each with its endpoint without credentials.
pub fn from_environment() -> Result<Vec<(String, Box<dyn Sink>)>> {
    let mut sinks = Vec::new();
    for signal in OtlpSignal::ALL {
        if let Some(settings) = OtlpSettings::read(signal, |name| std::env::var(name).ok())? {
            sinks.push((settings.shown(), connect(settings)?));
        }
    }
    Ok(sinks)
}

/// The target overrides the variables that say whether and where to send. The others still apply.
pub fn open(target: &ExportTarget) -> Result<Sinks> {
    let url = target.url(["https", "http"])?;
    ensure!(
        !target.signals.is_empty(),
        "metrics are sent only by `run` and `daemon`"
    );
    let own_headers = if target.has_secret() {
        Some(target.secret()?)
    } else {
        None
    };
    // Headers that are meant for one receiver must not go to another.
    let is_elsewhere = |(name, value): (OsString, OsString)| {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let is_endpoint = name.starts_with("OTEL_EXPORTER_OTLP_")
            && name.ends_with("_ENDPOINT")
            && !value.is_empty();
        is_endpoint
            && Url::parse(&value)
                .ok()
                .is_none_or(|other| other.origin() != url.origin())
    };
    let inherits_headers = own_headers.is_none() && !std::env::vars_os().any(is_elsewhere);
    let variable = |name: &str| match name {
        _ if name.ends_with("_HEADERS") && !inherits_headers => own_headers.clone(),
        "OTEL_EXPORTER_OTLP_ENDPOINT" => Some(OtlpSignal::base_of(url.as_str()).to_owned()),
        "OTEL_LOGS_EXPORTER" if !target.signals.contains(&OtlpSignal::Logs) => Some("none".into()),
        _ if name.ends_with("_ENDPOINT")
            || name.ends_with("_EXPORTER")
            || name == "OTEL_SDK_DISABLED" =>
        {
            None
        }
        _ if name.ends_with("_PROTOCOL") && target.protocol.is_some() => target.protocol.clone(),
        _ => std::env::var(name).ok(),
    };
    let open = |signal: OtlpSignal| {
        let settings = OtlpSettings::read(signal, variable)?.context("it has no endpoint")?;
        connect(OtlpSettings {
            ca_file: target.ca_file.clone().or(settings.ca_file.clone()),
            ..settings
        })
    };
    OtlpSignal::ALL
        .into_iter()
        .filter(|signal| target.signals.contains(signal))
        .map(open)
        .collect()
}

fn connect(settings: OtlpSettings) -> Result<Box<dyn Sink>> {
    let channel = OtlpChannel::open(settings)?;
    Ok(match channel.settings.signal {
        OtlpSignal::Logs => Box::new(logs::LogSink::new(channel)),
        OtlpSignal::Traces => Box::new(spans::SpanSink(channel)),
        OtlpSignal::Metrics => Box::new(metrics::MetricSink::new(channel)?),
    })
}
