//! Posts requests to a receiver, and interprets its replies.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use reqwest::header::HeaderMap;
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, StatusCode, redirect};
use tokio::runtime::Runtime;
use url::Url;

use super::SendOutcome;
use crate::event::Time;
use crate::http::client;

const RESPONSE_MAX: usize = 64 * 1024;
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct HttpSender {
    url: Url,
    client: Client,
    runtime: Runtime,
}

impl HttpSender {
    /// With a `ca_file`, only that is trusted.
    pub fn new(
        url: Url,
        ca_file: Option<&Path>,
        adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<HttpSender> {
        let mut client = client::builder()
            .redirect(redirect::Policy::none())
            .timeout(TIMEOUT);
        // Plain HTTP must work on a host that has no certificates at all.
        if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        } else if let Some(path) = ca_file {
            let certificates = Certificate::from_pem_bundle(&read(path)?).unwrap_or_default();
            ensure!(
                !certificates.is_empty(),
                "{} holds no PEM certificate",
                path.display()
            );
            client = client.tls_certs_only(certificates);
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(HttpSender {
            url,
            client: adjust(client).build()?,
            runtime,
        })
    }

    /// An error says why no answer came.
    pub fn exchange(
        &self,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpReply, String> {
        self.exchange_at(self.url.clone(), fill)
    }

    pub fn exchange_at(
        &self,
        url: Url,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpReply, String> {
        self.runtime.block_on(async {
            let sent = fill(self.client.post(url)).send().await;
            let response = sent.map_err(|error| {
                anyhow::Error::from(error.without_url())
                    .root_cause()
                    .to_string()
            })?;
            let (head, mut rest) = hyper::Response::from(response).into_parts();
            let mut answer = HttpReply {
                status: head.status,
                headers: head.headers,
                body: Vec::new(),
            };
            while answer.body.len() < RESPONSE_MAX
                && let Some(Ok(frame)) = rest.frame().await
            {
                answer.body.extend(frame.data_ref().into_iter().flatten());
                answer
                    .headers
                    .extend(frame.into_trailers().unwrap_or_default());
            }
            Ok(answer)
        })
    }

    /// Returns what the status alone means, and the answer's body.
    pub fn post(
        &self,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> (SendOutcome, Vec<u8>) {
        match self.exchange(fill) {
            Ok(reply) => (reply.outcome(), reply.body),
            Err(error) => (SendOutcome::Retry(None, error), Vec::new()),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub struct HttpReply {
    pub status: StatusCode,
    /// Includes the trailers.
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl HttpReply {
    pub fn outcome(&self) -> SendOutcome {
        let answer = format!("it answered {}", self.status);
        match self.status.as_u16() {
            200..=299 => SendOutcome::Accepted,
            400 | 422 => SendOutcome::Rejected(answer),
            413 => SendOutcome::TooLarge,
            300..=499 | 502..=504 => SendOutcome::Retry(self.retry_after(), answer),
            _ => SendOutcome::Failed(answer),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// `Retry-After` holds either seconds or a date.
    fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?;
        let until = |date: jiff::ZonedDateTime| Time::from(date.timestamp()).since(Time::now());
        value
            .parse()
            .map(Duration::from_secs)
            .ok()
            .or_else(|| jiff::fmt::rfc2822::parse(value).map(until).ok())
    }
}
