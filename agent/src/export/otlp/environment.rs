//! The standard `OTEL_*` variables. As their specification says, a bad value only causes a warning.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::OtlpSignal;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const TEMPORALITY: &str = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE";
/// The exporters of the specification that sandtrail does not have.
const OTHER_EXPORTERS: [&str; 5] = ["console", "logging", "otlp/stdout", "prometheus", "zipkin"];

pub struct OtlpSettings {
    pub signal: OtlpSignal,
    pub url: Url,
    pub is_grpc: bool,
    /// The signal shares the endpoint of the logs, which may accept only logs.
    pub is_optional: bool,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub is_gzipped: bool,
    /// Metrics are to hold only what is new since the last request.
    pub is_delta: bool,
    pub ca_file: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<[PathBuf; 2]>,
    pub resource: Vec<(String, String)>,
}

impl OtlpSettings {
    /// `None` if the signal is not to be sent.
    pub fn read(
        signal: OtlpSignal,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<OtlpSettings>> {
        let get = |name: &str| {
            variable(name)
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let upper_name = signal.name().to_ascii_uppercase();
        let own = |name: &str| get(&format!("OTEL_EXPORTER_OTLP_{upper_name}_{name}"));
        let for_all = |name: &str| get(&format!("OTEL_EXPORTER_OTLP_{name}"));
        let option = |name: &str| own(name).or_else(|| for_all(name));

        let is = |name: &str, value: &str| {
            get(name).is_some_and(|found| found.eq_ignore_ascii_case(value))
        };
        let exporters = format!("OTEL_{upper_name}_EXPORTER");
        if is("OTEL_SDK_DISABLED", "true") {
            return Ok(None);
        }
        let Some(endpoint) = option("ENDPOINT") else {
            return Ok(None);
        };
        if !wants_otlp(&exporters, get(&exporters)) {
            return Ok(None);
        }
        let choice = |name: &str, values: &[&'static str]| {
            one_of(&format!("OTEL_EXPORTER_OTLP_{name}"), option(name), values)
        };
        let is_grpc = choice("PROTOCOL", &["http/protobuf", "grpc"]) == "grpc";
        let is_insecure = option("INSECURE").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        let endpoint = match (is_grpc, own("ENDPOINT")) {
            (true, _) if !endpoint.contains("://") => {
                format!("http{}://{endpoint}", if is_insecure { "" } else { "s" })
            }
            (false, None) => format!("{}/v1/{}", endpoint.trim_end_matches('/'), signal.name()),
            _ => endpoint,
        };
        let url = Url::parse(&endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.context("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://localhost:4318")?;
        let is_optional = signal != OtlpSignal::Logs
            && own("ENDPOINT").is_none()
            && !is("OTEL_LOGS_EXPORTER", "none");

        let headers = or_default(parse_headers(option("HEADERS")), HeaderMap::new());
        let timeout = or_default(parse_timeout(option("TIMEOUT")), DEFAULT_TIMEOUT);
        let is_metrics = signal == OtlpSignal::Metrics;
        let temporalities = ["cumulative", "delta", "lowmemory"];
        let is_delta =
            is_metrics && one_of(TEMPORALITY, get(TEMPORALITY), &temporalities) != "cumulative";

        let resource = pairs(get("OTEL_RESOURCE_ATTRIBUTES"))
            .context("OTEL_RESOURCE_ATTRIBUTES must be key=value,key=value");
        let mut resource = or_default(resource, Vec::new());
        resource.extend(get("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        let compression = choice("COMPRESSION", &["none", "gzip"]);
        let [ca_file, certificate, key] = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
            .map(|name| option(name).map(PathBuf::from));
        ensure!(
            certificate.is_some() == key.is_some(),
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must be set together"
        );
        let identity = certificate.zip(key).map(Into::into);
        Ok(Some(OtlpSettings {
            signal,
            url,
            is_grpc,
            is_optional,
            headers,
            timeout,
            is_gzipped: compression == "gzip",
            is_delta,
            ca_file,
            identity,
            resource,
        }))
    }

    /// The endpoint, less any credentials that it holds.
    pub fn shown(&self) -> String {
        crate::http::client::display_url(&self.url)
    }
}

/// The variables are read for each signal, and one warning is enough.
fn warn_once(warning: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN
        .lock()
        .is_ok_and(|mut given| given.insert(warning.clone()))
    {
        log::warn!("{warning}");
    }
}

fn or_default<T>(parsed: Result<T>, default: T) -> T {
    parsed.unwrap_or_else(|error| {
        warn_once(format!("{error}; it is ignored"));
        default
    })
}

/// The one of `values` that a variable holds, in any case. The first is the default.
fn one_of(name: &str, value: Option<String>, values: &[&'static str]) -> &'static str {
    let Some(value) = value else {
        return values[0];
    };
    let found = values
        .iter()
        .find(|known| known.eq_ignore_ascii_case(&value));
    found.copied().unwrap_or_else(|| {
        warn_once(format!(
            "{name} must be {}; using {}",
            values.join(" or "),
            values[0]
        ));
        values[0]
    })
}

/// `list` is the value of a variable such as `OTEL_LOGS_EXPORTER`.
fn wants_otlp(name: &str, list: Option<String>) -> bool {
    let list = list.unwrap_or("otlp".into()).to_ascii_lowercase();
    let (mut is_named, mut has_other) = (false, false);
    for exporter in list.split(',').map(str::trim) {
        match exporter {
            "otlp" => is_named = true,
            "none" => has_other = true,
            other => {
                has_other |= OTHER_EXPORTERS.contains(&other);
                warn_once(format!(
                    "{name} names {other:?}, but sandtrail has only otlp and none"
                ));
            }
        }
    }
    is_named || !has_other
}

fn parse_headers(list: Option<String>) -> Result<HeaderMap> {
    let pairs = pairs(list).context("OTEL_EXPORTER_OTLP_HEADERS must be name=value,name=value")?;
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            bail!("OTEL_EXPORTER_OTLP_HEADERS holds a character that is not allowed in a header");
        };
        value.set_sensitive(true);
        headers.append(name, value);
    }
    Ok(headers)
}

/// Zero means no timeout.
fn parse_timeout(text: Option<String>) -> Result<Duration> {
    let Some(text) = text else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let milliseconds: u32 = text
        .parse()
        .context("OTEL_EXPORTER_OTLP_TIMEOUT must be a number of milliseconds")?;
    let milliseconds = if milliseconds == 0 {
        u32::MAX
    } else {
        milliseconds
    };
    Ok(Duration::from_millis(milliseconds.into()))
}

/// Parses `key=value,key=value`, with percent escapes.
fn pairs(list: Option<String>) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| {
        percent_decode_str(text.trim())
            .decode_utf8_lossy()
            .into_owned()
    };
    let items = list
        .iter()
        .flat_map(|list| list.split(','))
        .filter(|item| !item.trim().is_empty());
    items
        .map(|item| {
            item.split_once('=')
                .map(|(key, value)| (decode(key), decode(value)))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Option<OtlpSettings>> {
        let find = |name: &str| {
            variables
                .iter()
                .find(|(suffix, _)| name == format!("OTEL_{suffix}"))
        };
        OtlpSettings::read(OtlpSignal::Logs, |name| {
            find(name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn the_endpoint_follows_the_specification() {
        let url = |variables: &[(&str, &str)]| {
            read(variables)
                .unwrap()
                .map(|settings| settings.url.to_string())
        };
        let general = ("EXPORTER_OTLP_ENDPOINT", "http://host:4318/otlp/");
        assert_eq!(url(&[general]).unwrap(), "http://host:4318/otlp/v1/logs");
        assert_eq!(
            url(&[general, ("EXPORTER_OTLP_LOGS_ENDPOINT", "http://logs/in")]).unwrap(),
            "http://logs/in"
        );
        assert_eq!(url(&[general, ("LOGS_EXPORTER", "none")]), None);
        assert_eq!(url(&[("EXPORTER_OTLP_ENDPOINT", "")]), None);
        assert!(read(&[("EXPORTER_OTLP_ENDPOINT", "host:4318")]).is_err());
        let (bare, grpc) = (
            ("EXPORTER_OTLP_ENDPOINT", "host:4317"),
            ("EXPORTER_OTLP_PROTOCOL", "grpc"),
        );
        assert_eq!(url(&[bare, grpc]).unwrap(), "https://host:4317/");
        assert_eq!(
            url(&[bare, grpc, ("EXPORTER_OTLP_INSECURE", "true")]).unwrap(),
            "http://host:4317/"
        );
    }

    #[test]
    fn a_value_may_be_in_any_case_and_a_bad_one_falls_back() {
        let with = |name, value| {
            read(&[("EXPORTER_OTLP_ENDPOINT", "http://host"), (name, value)]).unwrap()
        };
        assert!(with("EXPORTER_OTLP_PROTOCOL", "GRPC").unwrap().is_grpc);
        assert!(!with("EXPORTER_OTLP_PROTOCOL", "http/json").unwrap().is_grpc);
        assert!(
            with("EXPORTER_OTLP_COMPRESSION", "GZip")
                .unwrap()
                .is_gzipped
        );
        assert!(
            !with("EXPORTER_OTLP_COMPRESSION", "zstd")
                .unwrap()
                .is_gzipped
        );
        assert_eq!(
            with("EXPORTER_OTLP_TIMEOUT", "5s").unwrap().timeout,
            DEFAULT_TIMEOUT
        );
        assert!(
            with("EXPORTER_OTLP_HEADERS", "odd")
                .unwrap()
                .headers
                .is_empty()
        );
        assert!(
            with("RESOURCE_ATTRIBUTES", "odd")
                .unwrap()
                .resource
                .is_empty()
        );
        let is_sent = ["console", "NONE", "console, OTLP", "odd"]
            .map(|it| with("LOGS_EXPORTER", it).is_some());
        assert_eq!(is_sent, [false, false, true, true]);
    }

    #[test]
    fn headers_are_decoded() {
        let variables = [
            ("EXPORTER_OTLP_ENDPOINT", "http://host"),
            ("EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YQ==, a=b"),
        ];
        let headers = read(&variables).unwrap().unwrap().headers;
        assert_eq!(
            [&headers["authorization"], &headers["a"]],
            ["Basic YQ==", "b"]
        );
    }
}
