//! OTLP logs over HTTP.

mod environment;
mod record;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::{ResourceLogs, ScopeLogs};
use prost::Message;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, redirect};

use self::environment::Settings;
use super::Outcome;
use crate::event::{Entry, Time};

const REQUEST_MAX: usize = 1 << 20;
const RESPONSE_MAX: usize = 64 * 1024;

pub struct Otlp {
    settings: Settings,
    client: Client,
}

impl Otlp {
    /// `None` unless the standard variables name an endpoint.
    pub fn from_environment() -> Result<Option<Otlp>> {
        let Some(settings) = Settings::read(|name| std::env::var(name).ok())? else { return Ok(None) };
        let mut client = super::http_client()
            .default_headers(settings.headers.clone())
            .redirect(redirect::Policy::none())
            .timeout(settings.timeout);
        // Plain HTTP must work on a host that has no certificates at all.
        if settings.url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        Ok(Some(Otlp { client: client.build()?, settings }))
    }

    /// Sends as many of the entries as fit in one request, and says how many that was.
    pub(super) async fn send(&self, entries: &[Entry]) -> (usize, Outcome) {
        let (mut log_records, mut size) = (Vec::new(), 0);
        for record in entries.iter().map(record::log_record) {
            size += record.encoded_len();
            if size > REQUEST_MAX && !log_records.is_empty() {
                break;
            }
            log_records.push(record);
        }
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
        let request =
            self.client.post(self.settings.url.clone()).header(CONTENT_TYPE, "application/x-protobuf").body(body);
        let outcome = match request.send().await {
            Ok(response) => judge(response).await,
            Err(error) => Outcome::Hold(None, anyhow::Error::from(error.without_url()).root_cause().to_string()),
        };
        (count, outcome)
    }
}

/// The endpoint, without any credentials that it holds.
impl fmt::Display for Otlp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.settings.url.origin().ascii_serialization(), self.settings.url.path())
    }
}

async fn judge(mut response: Response) -> Outcome {
    let answer = format!("it answered {}", response.status());
    match response.status().as_u16() {
        200..=299 => {
            let mut body = Vec::new();
            while body.len() < RESPONSE_MAX
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend(chunk);
            }
            match ExportLogsServiceResponse::decode(&body[..]).ok().and_then(|reply| reply.partial_success) {
                Some(partial) if partial.rejected_log_records > 0 => {
                    Outcome::PartlyRejected(partial.rejected_log_records as u64, partial.error_message)
                }
                _ => Outcome::Accepted,
            }
        }
        400 | 422 => Outcome::Rejected(answer),
        413 => Outcome::TooLarge,
        300..=499 | 502..=504 => Outcome::Hold(retry_after(&response), answer),
        _ => Outcome::Failed(answer),
    }
}

/// Seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: jiff::ZonedDateTime| Time::from(date.timestamp()).since(Time::now());
    value.parse().map(Duration::from_secs).ok().or_else(|| jiff::fmt::rfc2822::parse(value).map(until).ok())
}
