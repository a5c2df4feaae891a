//! The standard `OTEL_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

pub struct Settings {
    pub url: Url,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub is_gzipped: bool,
    pub ca_file: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<[PathBuf; 2]>,
    pub resource: Vec<(String, String)>,
}

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Settings>> {
        let get = |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let for_logs = |name: &str| get(&format!("OTEL_EXPORTER_OTLP_LOGS_{name}"));
        let for_all = |name: &str| get(&format!("OTEL_EXPORTER_OTLP_{name}"));
        let option = |name: &str| for_logs(name).or_else(|| for_all(name));

        let is = |name: &str, value: &str| get(name).is_some_and(|found| found.eq_ignore_ascii_case(value));
        let base = || for_all("ENDPOINT").map(|base| format!("{}/v1/logs", base.trim_end_matches('/')));
        let endpoint = for_logs("ENDPOINT").or_else(base);
        let Some(endpoint) = endpoint.filter(|_| !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_LOGS_EXPORTER", "none"))
        else {
            return Ok(None);
        };
        let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://localhost:4318")?;
        ensure!(
            option("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
            "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which receivers usually take on port 4318"
        );

        let mut headers = HeaderMap::new();
        for (name, value) in
            pairs(option("HEADERS")).context("OTEL_EXPORTER_OTLP_HEADERS must be name=value,name=value")?
        {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, mut value) =
                header.context("OTEL_EXPORTER_OTLP_HEADERS holds a character that no header can")?;
            value.set_sensitive(true);
            headers.append(name, value);
        }
        let timeout = option("TIMEOUT").map_or(Ok(10_000), |milliseconds| milliseconds.parse::<u32>());
        let timeout = timeout.context("OTEL_EXPORTER_OTLP_TIMEOUT must be a number of milliseconds")?;
        let timeout = Duration::from_millis(if timeout == 0 { u32::MAX } else { timeout }.into());

        let mut resource =
            pairs(get("OTEL_RESOURCE_ATTRIBUTES")).context("OTEL_RESOURCE_ATTRIBUTES must be key=value,key=value")?;
        resource.extend(get("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        let compression = option("COMPRESSION").unwrap_or("none".into());
        ensure!(["gzip", "none"].contains(&&*compression), "OTEL_EXPORTER_OTLP_COMPRESSION must be gzip or none");
        let [ca_file, certificate, key] =
            ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| option(name).map(PathBuf::from));
        ensure!(
            certificate.is_some() == key.is_some(),
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must be set together"
        );
        let identity = certificate.zip(key).map(Into::into);
        Ok(Some(Settings { url, headers, timeout, is_gzipped: compression == "gzip", ca_file, identity, resource }))
    }
}

fn pairs(list: Option<String>) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let items = list.iter().flat_map(|list| list.split(',')).filter(|item| !item.trim().is_empty());
    items.map(|item| item.split_once('=').map(|(key, value)| (decode(key), decode(value)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Option<Settings>> {
        let find = |name: &str| variables.iter().find(|(suffix, _)| name == format!("OTEL_{suffix}"));
        Settings::read(|name| find(name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn the_endpoint_follows_the_specification() {
        let url = |variables: &[(&str, &str)]| read(variables).unwrap().map(|settings| settings.url.to_string());
        let general = ("EXPORTER_OTLP_ENDPOINT", "http://host:4318/otlp/");
        assert_eq!(url(&[general]).unwrap(), "http://host:4318/otlp/v1/logs");
        assert_eq!(url(&[general, ("EXPORTER_OTLP_LOGS_ENDPOINT", "http://logs/in")]).unwrap(), "http://logs/in");
        assert_eq!(url(&[general, ("LOGS_EXPORTER", "none")]), None);
        assert_eq!(url(&[("EXPORTER_OTLP_ENDPOINT", "")]), None);
        assert!(read(&[("EXPORTER_OTLP_ENDPOINT", "host:4318")]).is_err());
    }

    #[test]
    fn headers_are_decoded() {
        let variables =
            [("EXPORTER_OTLP_ENDPOINT", "http://host"), ("EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YQ==, a=b")];
        let headers = read(&variables).unwrap().unwrap().headers;
        assert_eq!([&headers["authorization"], &headers["a"]], ["Basic YQ==", "b"]);
    }
}
