//! Parses a destination from the command line or the config: `KIND=TARGET,option=value`.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use url::Url;

use super::{OtlpSignal, Sinks, severity};
use crate::event::{Severity, parse_type};

type SinkOpener = fn(&ExportTarget) -> Result<Sinks>;

/// Each kind of destination: its name, its constructor, and the default variable for its secret.
const KINDS: &[(&str, SinkOpener, Option<&str>)] = &[
    ("otlp", super::otlp::open, None),
    ("ocsf", super::file::open, None),
    ("hec", super::hec::open, Some("SANDTRAIL_HEC_TOKEN")),
    ("syslog", super::syslog::open, None),
    (
        "webhook",
        super::webhook::open,
        Some("SANDTRAIL_WEBHOOK_SECRET"),
    ),
];

#[derive(Clone, Debug)]
pub struct ExportTarget {
    pub kind: &'static str,
    pub spec: String,
    pub address: String,
    pub(super) open: SinkOpener,
    pub(super) types: Vec<&'static str>,
    pub(super) severity: Option<Severity>,
    pub signals: Vec<OtlpSignal>,
    pub(super) protocol: Option<String>,
    pub(super) all: bool,
    /// Whether a file is rotated, which in the end deletes its oldest events.
    pub rotates: bool,
    pub(super) ca_file: Option<PathBuf>,
    secret_file: Option<PathBuf>,
    pub secret_variable: Option<String>,
}

impl FromStr for ExportTarget {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<ExportTarget> {
        let mut parts = text.split(',');
        let (name, place) = parts
            .next()
            .and_then(|first| first.split_once('='))
            .unwrap_or_default();
        let names = || {
            KINDS
                .iter()
                .map(|(name, ..)| *name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let (kind, open, variable) = *KINDS
            .iter()
            .find(|(kind, ..)| *kind == name && !place.is_empty())
            .ok_or_else(|| anyhow!("write KIND=TARGET, where the kinds are {}", names()))?;
        let mut target = ExportTarget {
            kind,
            spec: text.to_owned(),
            address: place.to_owned(),
            open,
            types: Vec::new(),
            severity: None,
            signals: OtlpSignal::ALL.into(),
            protocol: None,
            all: false,
            rotates: false,
            ca_file: None,
            secret_file: None,
            secret_variable: variable.map(str::to_owned),
        };
        for option in parts {
            target.set_option(option)?;
        }
        Ok(target)
    }
}

impl<'de> Deserialize<'de> for ExportTarget {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<ExportTarget, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

impl ExportTarget {
    fn set_option(&mut self, option: &str) -> Result<()> {
        let is_otlp = self.kind == "otlp";
        match option.split_once('=').unwrap_or((option, "")) {
            ("all", "") => self.all = true,
            ("types", list) => {
                self.types = list.split('+').map(parse_type).collect::<Result<_>>()?
            }
            ("severity", least) => self.severity = severity::parse(least)?,
            ("signals", list) if is_otlp => {
                self.signals = list
                    .split('+')
                    .map(OtlpSignal::parse)
                    .collect::<Result<_>>()?
            }
            ("protocol", name) if is_otlp => self.protocol = Some(name.into()),
            ("ca_file", path) => self.ca_file = Some(path.into()),
            ("secret_file", path) => self.secret_file = Some(path.into()),
            ("secret_env", name) => self.secret_variable = Some(name.into()),
            (other, _) => bail!(
                "{other:?} is no option; the options are types, severity, all, ca_file, \
                 secret_file, secret_env and, for otlp, signals and protocol"
            ),
        }
        Ok(())
    }

    pub fn is_stdout(&self) -> bool {
        self.address == "-"
    }

    pub(super) fn url(&self, schemes: [&str; 2]) -> Result<Url> {
        let url = Url::parse(&self.address)
            .ok()
            .filter(|url| schemes.contains(&url.scheme()) && url.has_host());
        url.with_context(|| {
            format!(
                "its target must start with {}:// or {}://",
                schemes[0], schemes[1]
            )
        })
    }

    pub(super) fn has_secret(&self) -> bool {
        self.secret_file.is_some() || self.secret_variable.is_some()
    }

    pub(super) fn secret(&self) -> Result<String> {
        let variable = self.secret_variable.as_deref().unwrap_or_default();
        let secret = match &self.secret_file {
            Some(path) => std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", path.display()))?,
            None => std::env::var(variable).unwrap_or_default(),
        };
        let secret = secret.trim_start_matches('\u{feff}').trim();
        ensure!(
            !secret.is_empty(),
            "it has no secret; set {variable}, or add ,secret_file=PATH"
        );
        Ok(secret.to_owned())
    }

    /// A name for messages. It omits a URL's user and path, since both can hold credentials.
    pub fn name(&self) -> String {
        let url = Url::parse(&self.address).ok().filter(Url::has_host);
        let origin = url.map(|url| {
            format!(
                "{}://{}",
                url.scheme(),
                &url[url::Position::BeforeHost..url::Position::AfterPort]
            )
        });
        format!(
            "{} at {}",
            self.kind,
            origin.as_ref().unwrap_or(&self.address)
        )
    }
}
