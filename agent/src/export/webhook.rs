//! OCSF as Standard Webhooks: one signed request for each event.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::CONTENT_TYPE;
use ring::hmac;

use super::http::HttpSender;
use super::{ExportRecord, ExportTarget, SendOutcome, Sink, Sinks, ocsf};
use crate::event::Time;

const EVENT_MAX: usize = 19_000;

struct WebhookSink {
    sender: HttpSender,
    key: hmac::Key,
}

pub fn open(target: &ExportTarget) -> Result<Sinks> {
    let sender = HttpSender::new(
        target.url(["https", "http"])?,
        target.ca_file.as_deref(),
        |client| client,
    )?;
    let key = BASE64_STANDARD
        .decode(target.secret()?.trim_start_matches("whsec_"))
        .ok()
        .filter(|key| key.len() >= 24);
    let key =
        key.context("its secret must be whsec_ and at least 24 bytes in base64, as from `openssl rand -base64 32`")?;
    Ok(vec![Box::new(WebhookSink {
        sender,
        key: hmac::Key::new(hmac::HMAC_SHA256, &key),
    })])
}

impl Sink for WebhookSink {
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome) {
        let Some(entry) = entries.first() else {
            return (0, SendOutcome::Accepted);
        };
        let kind = entry.event.kind.name();
        let time = entry.event.time.timestamp();
        let data = ocsf::line(entry, EVENT_MAX);
        let body = format!(r#"{{"type":"sandtrail.{kind}","timestamp":"{time}","data":{data}}}"#);
        // Receivers refuse an old signature, so each try has its own.
        let id = entry.id();
        let now = Time::now().timestamp().as_second();
        let signature = BASE64_STANDARD.encode(hmac::sign(
            &self.key,
            format!("{id}.{now}.{body}").as_bytes(),
        ));
        let (outcome, _) = self.sender.post(|request| {
            let request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now);
            request
                .header("webhook-signature", format!("v1,{signature}"))
                .header(CONTENT_TYPE, "application/json")
                .body(body)
        });
        // Many receivers answer a wrong signature with 400, and that must not drain the trail.
        match outcome {
            SendOutcome::Rejected(error) => (1, SendOutcome::Retry(None, error)),
            outcome => (1, outcome),
        }
    }
}
