//! Posting to a receiver, and what its answer means.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::header::RETRY_AFTER;
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, redirect};
use tokio::runtime::Runtime;
use url::Url;

use super::Outcome;
use crate::event::Time;

const RESPONSE_MAX: usize = 64 * 1024;
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Poster {
    url: Url,
    client: Client,
    runtime: Runtime,
}

impl Poster {
    /// With a `ca_file`, only that is trusted.
    pub fn new(
        url: Url,
        ca_file: Option<&Path>,
        adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Poster> {
        let mut client = super::http_client().redirect(redirect::Policy::none()).timeout(TIMEOUT);
        // Plain HTTP must work on a host that has no certificates at all.
        if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        } else if let Some(path) = ca_file {
            let certificates = Certificate::from_pem_bundle(&read(path)?).unwrap_or_default();
            ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
            client = client.tls_certs_only(certificates);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Poster { url, client: adjust(client).build()?, runtime })
    }

    /// Returns what the status alone means, and the answer's body.
    pub fn post(&self, fill: impl FnOnce(RequestBuilder) -> RequestBuilder) -> (Outcome, Vec<u8>) {
        self.runtime.block_on(async {
            let mut response = match fill(self.client.post(self.url.clone())).send().await {
                Ok(response) => response,
                Err(error) => {
                    return (
                        Outcome::Hold(None, anyhow::Error::from(error.without_url()).root_cause().to_string()),
                        Vec::new(),
                    );
                }
            };
            let mut body = Vec::new();
            while body.len() < RESPONSE_MAX
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend(chunk);
            }
            (judge(&response), body)
        })
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn judge(response: &Response) -> Outcome {
    let answer = format!("it answered {}", response.status());
    match response.status().as_u16() {
        200..=299 => Outcome::Accepted,
        400 | 422 => Outcome::Rejected(answer),
        413 => Outcome::TooLarge,
        300..=499 | 502..=504 => Outcome::Hold(retry_after(response), answer),
        _ => Outcome::Failed(answer),
    }
}

/// Seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: jiff::ZonedDateTime| Time::from(date.timestamp()).since(Time::now());
    value.parse().map(Duration::from_secs).ok().or_else(|| jiff::fmt::rfc2822::parse(value).map(until).ok())
}
