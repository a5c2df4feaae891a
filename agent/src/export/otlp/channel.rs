//! The connection to an OTLP receiver for one signal, over HTTP or gRPC.

use std::io::Write;
use std::path::PathBuf;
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
use super::environment::OtlpSettings;
use super::{OtlpSignal, grpc};
use crate::event::text::head;
use crate::export::SendOutcome;
use crate::export::http::{self, HttpReply, HttpSender};

pub const REQUEST_MAX: usize = 1 << 20;
const REASON_MAX: usize = 256;

pub struct OtlpChannel {
    pub settings: OtlpSettings,
    sender: HttpSender,
    unsupported_warning: Once,
}

impl OtlpChannel {
    pub fn open(settings: OtlpSettings) -> Result<OtlpChannel> {
        let identity = settings.identity.as_ref().map(read_identity).transpose()?;
        let url = if settings.is_grpc {
            settings.url.join(grpc::path(settings.signal))?
        } else {
            settings.url.clone()
        };
        let sender = HttpSender::new(url, settings.ca_file.as_deref(), |client| {
            let client = if settings.is_grpc {
                client.http2_prior_knowledge()
            } else {
                client
            };
            let client = client
                .default_headers(settings.headers.clone())
                .timeout(settings.timeout);
            match identity {
                Some(identity) => client.identity(identity),
                None => client,
            }
        })?;
        Ok(OtlpChannel {
            settings,
            sender,
            unsupported_warning: Once::new(),
        })
    }

    /// Sends encoded log records or spans. Both kinds of request have the same protobuf layout.
    pub fn send_items<'a>(
        &self,
        host: &str,
        items: impl Iterator<Item = &'a Vec<u8>>,
    ) -> SendOutcome {
        let (name, version) = ("sandtrail".into(), env!("CARGO_PKG_VERSION").into());
        let pairs = attributes::resource(host, host, &self.settings.resource);
        let attributes = pairs
            .iter()
            .map(|(key, value)| attribute(key, value.as_str()))
            .collect();
        let [mut scope_bytes, mut resource_bytes, mut request]: [Vec<u8>; 3] = Default::default();
        message::encode(
            1,
            &InstrumentationScope {
                name,
                version,
                ..Default::default()
            },
            &mut scope_bytes,
        );
        for item in items {
            bytes::encode(2, item, &mut scope_bytes);
        }
        message::encode(
            1,
            &Resource {
                attributes,
                ..Default::default()
            },
            &mut resource_bytes,
        );
        bytes::encode(2, &scope_bytes, &mut resource_bytes);
        bytes::encode(1, &resource_bytes, &mut request);
        if self.settings.is_gzipped
            && let Some(compressed) = gzip(&request)
        {
            return self.send(compressed, true);
        }
        self.send(request, false)
    }

    pub fn send(&self, request: Vec<u8>, is_gzipped: bool) -> SendOutcome {
        let OtlpSettings {
            signal,
            is_grpc,
            is_optional,
            ..
        } = self.settings;
        let answer = match self
            .sender
            .exchange(|builder| self.build_request(builder, request, is_gzipped))
        {
            Ok(answer) => answer,
            Err(error) => return SendOutcome::Retry(None, error),
        };
        if is_unsupported(&answer) {
            let name = signal.name();
            let upper_name = name.to_ascii_uppercase();
            let error = format!(
                "it takes no {name} there; correct its address, or set OTEL_{upper_name}_EXPORTER=none or signals="
            );
            if !is_optional || !(self.unsupported_warning.is_completed() || self.accepts_logs()) {
                return SendOutcome::Retry(None, error);
            }
            self.unsupported_warning.call_once(|| {
                log::warn!(
                    "{} takes no {name}, so they are left out",
                    self.settings.shown()
                )
            });
            return SendOutcome::Accepted;
        }
        let (outcome, reply) = if is_grpc {
            grpc::outcome(&answer)
        } else {
            (http_outcome(&answer), answer.body)
        };
        // The three signals' replies have the same shape too.
        match (
            outcome,
            ExportLogsServiceResponse::decode(&reply[..])
                .ok()
                .and_then(|reply| reply.partial_success),
        ) {
            (SendOutcome::Accepted, Some(partial)) if partial.rejected_log_records > 0 => {
                SendOutcome::PartlyRejected(
                    partial.rejected_log_records as u64,
                    reason(&partial.error_message),
                )
            }
            (outcome, _) => outcome,
        }
    }

    /// Sends an empty logs request, to tell a receiver that takes only logs from a wrong address.
    fn accepts_logs(&self) -> bool {
        let OtlpSettings { url, is_grpc, .. } = &self.settings;
        let Ok(url) = url.join(if *is_grpc {
            grpc::path(OtlpSignal::Logs)
        } else {
            "logs"
        }) else {
            return false;
        };
        let answer = self.sender.exchange_at(url, |builder| {
            self.build_request(builder, Vec::new(), false)
        });
        answer.is_ok_and(|answer| !is_unsupported(&answer))
    }

    fn build_request(
        &self,
        builder: RequestBuilder,
        request: Vec<u8>,
        is_gzipped: bool,
    ) -> RequestBuilder {
        if self.settings.is_grpc {
            return grpc::build_request(builder, &request, is_gzipped);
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

fn read_identity([certificate, key]: &[PathBuf; 2]) -> Result<reqwest::Identity> {
    let pem = [http::read(certificate)?, http::read(key)?].join(&b'\n');
    reqwest::Identity::from_pem(&pem)
        .context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must name PEM files")
}

/// A failure's body is a `google.rpc.Status`, which says why.
fn http_outcome(answer: &HttpReply) -> SendOutcome {
    let mut outcome = answer.outcome();
    if let SendOutcome::Retry(_, error) | SendOutcome::Failed(error) | SendOutcome::Rejected(error) =
        &mut outcome
        && let Ok(status) = tonic_types::Status::decode(&answer.body[..])
        && !status.message.is_empty()
    {
        *error += &format!(": {}", reason(&status.message));
    }
    outcome
}

fn is_unsupported(answer: &HttpReply) -> bool {
    matches!(answer.status.as_u16(), 404 | 405) || grpc::is_unimplemented(answer)
}

/// A receiver's error message, shortened and escaped for a terminal and a trail.
pub fn reason(message: &str) -> String {
    crate::view::text::escape(head(message, REASON_MAX))
}

fn gzip(body: &[u8]) -> Option<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body).and_then(|()| encoder.finish()).ok()
}
