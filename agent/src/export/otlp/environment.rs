//! The standard `OTEL_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::OtlpSignal;

pub struct OtlpSettings {
    pub signal: OtlpSignal,
    pub url: Url,
    pub is_grpc: bool,
    /// The signal shares the endpoint of the logs, which may accept only logs.
    pub is_optional: bool,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub is_gzipped: bool,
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
        let is_off =
            is("OTEL_SDK_DISABLED", "true") || is(&format!("OTEL_{upper_name}_EXPORTER"), "none");
        if is_off {
            return Ok(None);
        }
        let Some(endpoint) = option("ENDPOINT") else {
            return Ok(None);
        };
        let is_grpc = match option("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => false,
            Some("grpc") => true,
            Some(_) => bail!(
                "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf (usually on port 4318) or grpc (4317)"
            ),
        };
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

        let headers = parse_headers(option("HEADERS"))?;
        let timeout = parse_timeout(option("TIMEOUT"))?;

        let mut resource = pairs(get("OTEL_RESOURCE_ATTRIBUTES"))
            .context("OTEL_RESOURCE_ATTRIBUTES must be key=value,key=value")?;
        resource.extend(get("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        let compression = option("COMPRESSION").unwrap_or("none".into());
        ensure!(
            ["gzip", "none"].contains(&&*compression),
            "OTEL_EXPORTER_OTLP_COMPRESSION must be gzip or none"
        );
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
        return Ok(Duration::from_secs(10));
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
