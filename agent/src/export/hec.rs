//! OCSF to Splunk's HTTP Event Collector.

use anyhow::{Context, Result};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use serde_json::{Value, json};

use super::http::HttpSender;
use super::{ExportRecord, ExportTarget, SendOutcome, Sink, Sinks, fill_batch, ocsf};

const REQUEST_MAX: usize = 800_000;
const EVENT_MAX: usize = 64 * 1024;
/// With a 400, these codes blame the events. The rest blame the token or the index.
const BAD_DATA_CODES: [u64; 5] = [5, 6, 12, 13, 15];

struct HecSink {
    sender: HttpSender,
    token: HeaderValue,
}

pub fn open(target: &ExportTarget) -> Result<Sinks> {
    let mut url = target.url(["https", "http"])?;
    if url.path() == "/" {
        url.set_path("/services/collector/event");
    }
    let token = HeaderValue::try_from(format!("Splunk {}", target.secret()?));
    let mut token =
        token.context("its token holds a character that is not allowed in an HTTP header")?;
    token.set_sensitive(true);
    Ok(vec![Box::new(HecSink {
        sender: HttpSender::new(url, target.ca_file.as_deref(), |client| client)?,
        token,
    })])
}

impl Sink for HecSink {
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome) {
        let envelope = |entry: &ExportRecord| {
            let time = entry.event.time.0 as f64 / 1e9;
            let host = json!(entry.host);
            let event = ocsf::line(entry, EVENT_MAX);
            format!(
                r#"{{"time":{time:.3},"host":{host},"source":"sandtrail","sourcetype":"ocsf","event":{event}}}"#
            )
        };
        let events = fill_batch(entries.iter().map(envelope), String::len, REQUEST_MAX);
        let (outcome, reply) = self.sender.post(|request| {
            request
                .header(AUTHORIZATION, &self.token)
                .header(CONTENT_TYPE, "application/json")
                .body(events.join("\n"))
        });
        let code = serde_json::from_slice::<Value>(&reply)
            .ok()
            .and_then(|reply| reply["code"].as_u64());
        let outcome = match (outcome, code) {
            // Halving finds the one event that is at fault.
            (SendOutcome::Rejected(_), Some(code))
                if BAD_DATA_CODES.contains(&code) && events.len() > 1 =>
            {
                SendOutcome::TooLarge
            }
            (SendOutcome::Rejected(error), Some(code)) if BAD_DATA_CODES.contains(&code) => {
                SendOutcome::Rejected(error)
            }
            (SendOutcome::Rejected(error) | SendOutcome::Failed(error), code) => {
                SendOutcome::Retry(
                    None,
                    error
                        + &code
                            .map(|code| format!(", code {code}"))
                            .unwrap_or_default(),
                )
            }
            (outcome, _) => outcome,
        };
        (events.len(), outcome)
    }
}
