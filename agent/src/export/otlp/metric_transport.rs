//! Sends the OpenTelemetry SDK's metric requests through an [`OtlpChannel`].

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};

use super::channel::OtlpChannel;
use crate::export::SendOutcome;

/// Gives the SDK our gRPC transport and TLS settings. A failed request is not retried, since the
/// next one holds the same cumulative counts.
pub struct MetricTransport {
    channel: OtlpChannel,
    is_failing: AtomicBool,
}

impl MetricTransport {
    pub fn new(channel: OtlpChannel) -> MetricTransport {
        MetricTransport {
            channel,
            is_failing: AtomicBool::new(false),
        }
    }
}

impl fmt::Debug for MetricTransport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.channel.settings.shown())
    }
}

#[async_trait::async_trait]
impl HttpClient for MetricTransport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let is_gzipped = request.headers().contains_key("content-encoding");
        let error = match self.channel.send(request.into_body().into(), is_gzipped) {
            SendOutcome::Accepted => None,
            SendOutcome::TooLarge => Some("they are too large".into()),
            SendOutcome::PartlyRejected(_, error)
            | SendOutcome::Retry(_, error)
            | SendOutcome::Throttled(error)
            | SendOutcome::Failed(error)
            | SendOutcome::Rejected(error) => Some(error),
        };
        let was_failing = self.is_failing.swap(error.is_some(), Ordering::Relaxed);
        if !was_failing && let Some(error) = error {
            log::warn!("cannot send metrics to {self:?}: {error}");
        }
        Ok(Response::new(Bytes::new()))
    }
}
