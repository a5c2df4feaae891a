//! OCSF as Standard Webhooks: one signed request for each event.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::CONTENT_TYPE;
use ring::hmac;

use super::http::Poster;
use super::{Outcome, Parcel, Sink, Sinks, Target, ocsf};
use crate::event::Time;

const EVENT_MAX: usize = 19_000;

struct Webhook {
    poster: Poster,
    key: hmac::Key,
}

pub fn open(target: &Target) -> Result<Sinks> {
    let poster = Poster::new(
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
    Ok(vec![Box::new(Webhook {
        poster,
        key: hmac::Key::new(hmac::HMAC_SHA256, &key),
    })])
}

impl Sink for Webhook {
    fn send(&mut self, entries: &[Parcel]) -> (usize, Outcome) {
        let Some(entry) = entries.first() else {
            return (0, Outcome::Accepted);
        };
        let (kind, time, data) = (
            entry.event.kind.name(),
            entry.event.time.timestamp(),
            ocsf::line(entry, EVENT_MAX),
        );
        let body = format!(r#"{{"type":"sandtrail.{kind}","timestamp":"{time}","data":{data}}}"#);
        // Receivers refuse an old signature, so each try has its own.
        let (id, now) = (entry.id(), Time::now().timestamp().as_second());
        let signature = BASE64_STANDARD.encode(hmac::sign(
            &self.key,
            format!("{id}.{now}.{body}").as_bytes(),
        ));
        let (outcome, _) = self.poster.post(|request| {
            let request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now);
            request
                .header("webhook-signature", format!("v1,{signature}"))
                .header(CONTENT_TYPE, "application/json")
                .body(body)
        });
        // Many receivers answer a wrong signature with 400, and that must not drain the trail.
        (
            1,
            if let Outcome::Rejected(why) = outcome {
                Outcome::Hold(None, why)
            } else {
                outcome
            },
        )
    }
}
