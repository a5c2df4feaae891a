//! The line to a receiver for one signal, over HTTP or gRPC.

use std::io::Write;
use std::sync::Once;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceResponse;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use prost::encoding::{bytes, message};
use reqwest::RequestBuilder;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::attributes::{self, attribute};
use super::environment::Settings;
use super::{Signal, grpc};
use crate::event::text::head;
use crate::export::Outcome;
use crate::export::http::{self, Answer, Poster};

pub const REQUEST_MAX: usize = 1 << 20;
const REASON_MAX: usize = 256;

pub struct Channel {
    pub settings: Settings,
    poster: Poster,
    absence: Once,
}

impl Channel {
    pub fn open(settings: Settings) -> Result<Channel> {
        let pem = settings
            .identity
            .iter()
            .flatten()
            .map(|path| http::read(path))
            .collect::<Result<Vec<_>>>()?;
        let identity = settings
            .identity
            .as_ref()
            .map(|_| reqwest::Identity::from_pem(&pem.join(&b'\n')))
            .transpose();
        let identity = identity
            .context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must name PEM files")?;
        let url = if settings.is_grpc {
            settings.url.join(grpc::path(settings.signal))?
        } else {
            settings.url.clone()
        };
        let poster = Poster::new(url, settings.ca_file.as_deref(), |client| {
            let client = if settings.is_grpc {
                client.http2_prior_knowledge()
            } else {
                client
            };
            let client = client
                .default_headers(settings.headers.clone())
                .timeout(settings.timeout);
            identity
                .into_iter()
                .fold(client, |client, identity| client.identity(identity))
        })?;
        Ok(Channel {
            settings,
            poster,
            absence: Once::new(),
        })
    }

    /// Sends encoded log records or spans. Requests for the two have the same shape: a resource, a scope, and those.
    pub fn send_items<'a>(&self, host: &str, items: impl Iterator<Item = &'a Vec<u8>>) -> Outcome {
        let (name, version) = ("sandtrail".into(), env!("CARGO_PKG_VERSION").into());
        let pairs = attributes::resource(host, host, &self.settings.resource);
        let attributes = pairs
            .iter()
            .map(|(key, value)| attribute(key, value.as_str()))
            .collect();
        let [mut of_scope, mut of_resource, mut request]: [Vec<u8>; 3] = Default::default();
        message::encode(
            1,
            &InstrumentationScope {
                name,
                version,
                ..Default::default()
            },
            &mut of_scope,
        );
        items.for_each(|item| bytes::encode(2, item, &mut of_scope));
        message::encode(
            1,
            &Resource {
                attributes,
                ..Default::default()
            },
            &mut of_resource,
        );
        bytes::encode(2, &of_scope, &mut of_resource);
        bytes::encode(1, &of_resource, &mut request);
        match self.settings.is_gzipped.then(|| gzip(&request)).flatten() {
            Some(packed) => self.send(packed, true),
            None => self.send(request, false),
        }
    }

    pub fn send(&self, request: Vec<u8>, is_gzipped: bool) -> Outcome {
        let Settings {
            signal,
            is_grpc,
            is_optional,
            ..
        } = self.settings;
        let answer = match self
            .poster
            .exchange(|builder| self.fill(builder, request, is_gzipped))
        {
            Ok(answer) => answer,
            Err(why) => return Outcome::Hold(None, why),
        };
        if is_absent(&answer) {
            let (name, capitals) = (signal.name(), signal.name().to_ascii_uppercase());
            let why = format!(
                "it takes no {name} there; correct its address, or set OTEL_{capitals}_EXPORTER=none or signals="
            );
            if !is_optional || !(self.absence.is_completed() || self.takes_logs()) {
                return Outcome::Hold(None, why);
            }
            self.absence.call_once(|| {
                log::warn!(
                    "{} takes no {name}, so they are left out",
                    self.settings.shown()
                )
            });
            return Outcome::Accepted;
        }
        let (outcome, reply) = if is_grpc {
            grpc::judge(&answer)
        } else {
            (answer.judge(), &answer.body[..])
        };
        // The three signals' replies have the same shape too.
        match (
            outcome,
            ExportLogsServiceResponse::decode(reply)
                .ok()
                .and_then(|reply| reply.partial_success),
        ) {
            (Outcome::Accepted, Some(partial)) if partial.rejected_log_records > 0 => {
                Outcome::PartlyRejected(
                    partial.rejected_log_records as u64,
                    reason(&partial.error_message),
                )
            }
            (outcome, _) => outcome,
        }
    }

    /// Asks with an empty request, to tell a store of logs alone from a wrong address.
    fn takes_logs(&self) -> bool {
        let Settings { url, is_grpc, .. } = &self.settings;
        let Ok(url) = url.join(if *is_grpc {
            grpc::path(Signal::Logs)
        } else {
            "logs"
        }) else {
            return false;
        };
        let answer = self
            .poster
            .exchange_at(url, |builder| self.fill(builder, Vec::new(), false));
        answer.is_ok_and(|answer| !is_absent(&answer))
    }

    fn fill(&self, builder: RequestBuilder, request: Vec<u8>, is_gzipped: bool) -> RequestBuilder {
        if self.settings.is_grpc {
            return grpc::ask(builder, &request, is_gzipped);
        }
        let builder = builder
            .header(CONTENT_TYPE, "application/x-protobuf")
            .body(request);
        if is_gzipped {
            builder.header(CONTENT_ENCODING, "gzip")
        } else {
            builder
        }
    }
}

fn is_absent(answer: &Answer) -> bool {
    matches!(answer.status.as_u16(), 404 | 405) || grpc::is_unimplemented(answer)
}

/// A receiver's words, made fit for a terminal and a trail.
pub fn reason(words: &str) -> String {
    crate::view::text::inert(head(words, REASON_MAX))
}

fn gzip(body: &[u8]) -> Option<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body).and_then(|()| encoder.finish()).ok()
}
