//! OTLP logs over HTTP.

mod environment;
mod record;

use std::io::Write;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::{ResourceLogs, ScopeLogs};
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};

use self::environment::Settings;
use super::http::{self, Poster};
use super::{Outcome, Sink, Target, fill_batch};
use crate::event::Entry;

const REQUEST_MAX: usize = 1 << 20;

struct Otlp {
    settings: Settings,
    poster: Poster,
}

/// With the endpoint, less any credentials that it holds.
pub fn from_environment() -> Result<Option<(String, Box<dyn Sink>)>> {
    let Some(settings) = Settings::read(|name| std::env::var(name).ok())? else { return Ok(None) };
    Ok(Some((format!("{}{}", settings.url.origin().ascii_serialization(), settings.url.path()), connect(settings)?)))
}

/// The target takes the place of the variables that say whether to send, and where. The rest hold.
pub fn open(target: &Target) -> Result<Box<dyn Sink>> {
    let base = target.url(["https", "http"])?;
    let settings = Settings::read(|name| match name {
        "OTEL_EXPORTER_OTLP_ENDPOINT" => Some(base.as_str().trim_end_matches("/v1/logs").to_owned()),
        "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT" | "OTEL_SDK_DISABLED" | "OTEL_LOGS_EXPORTER" => None,
        _ => std::env::var(name).ok(),
    });
    let settings = settings?.context("it has no endpoint")?;
    connect(Settings { ca_file: target.ca_file.clone().or(settings.ca_file.clone()), ..settings })
}

fn connect(settings: Settings) -> Result<Box<dyn Sink>> {
    let pem = settings.identity.iter().flatten().map(|path| http::read(path)).collect::<Result<Vec<_>>>()?.join(&b'\n');
    let identity = settings.identity.as_ref().map(|_| reqwest::Identity::from_pem(&pem)).transpose();
    let identity = identity.context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must name PEM files")?;
    let poster = Poster::new(settings.url.clone(), settings.ca_file.as_deref(), |client| {
        let client = client.default_headers(settings.headers.clone()).timeout(settings.timeout);
        identity.into_iter().fold(client, |client, identity| client.identity(identity))
    })?;
    Ok(Box::new(Otlp { settings, poster }))
}

impl Sink for Otlp {
    fn send(&mut self, entries: &[Entry]) -> (usize, Outcome) {
        let log_records = fill_batch(entries.iter().map(record::log_record), Message::encoded_len, REQUEST_MAX);
        let count = log_records.len();
        let scope = InstrumentationScope {
            name: "sandtrail".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        let logs = ResourceLogs {
            resource: entries.first().map(|entry| record::resource(entry, &self.settings.resource)),
            scope_logs: vec![ScopeLogs { scope: Some(scope), log_records, ..Default::default() }],
            ..Default::default()
        };
        let body = ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec();
        let (outcome, reply) = self.poster.post(|request| {
            let request = request.header(CONTENT_TYPE, "application/x-protobuf");
            match self.settings.is_gzipped.then(|| gzip(&body)).flatten() {
                Some(packed) => request.header(CONTENT_ENCODING, "gzip").body(packed),
                None => request.body(body),
            }
        });
        match (outcome, ExportLogsServiceResponse::decode(&reply[..]).ok().and_then(|reply| reply.partial_success)) {
            (Outcome::Accepted, Some(partial)) if partial.rejected_log_records > 0 => {
                (count, Outcome::PartlyRejected(partial.rejected_log_records as u64, partial.error_message))
            }
            (outcome, _) => (count, outcome),
        }
    }
}

fn gzip(body: &[u8]) -> Option<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body).and_then(|()| encoder.finish()).ok()
}
