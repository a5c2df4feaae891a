//! The environment variables from which model clients take their base URLs.

use anyhow::{Context, Result};
use url::Url;

use crate::http::parse_upstream;

struct BaseUrlSetting {
    /// Alternative names. One that is unset takes the value of the first that is set.
    variables: &'static [&'static str],
    /// Where clients go when no variable is set. Without one, only a set variable is redirected.
    default: Option<&'static str>,
    /// Whether clients expect `/v1` in the URL. Otherwise they add the version themselves.
    includes_version: bool,
    /// If clients accept a bare host, the port that they assume.
    bare_host_port: Option<u16>,
}

const PLAIN: BaseUrlSetting = BaseUrlSetting {
    variables: &[],
    default: None,
    includes_version: false,
    bare_host_port: None,
};

const BASE_URL_SETTINGS: &[BaseUrlSetting] = &[
    BaseUrlSetting {
        variables: &["ANTHROPIC_BASE_URL"],
        default: Some("https://api.anthropic.com"),
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["OPENAI_BASE_URL", "OPENAI_API_BASE"],
        default: Some("https://api.openai.com/v1"),
        includes_version: true,
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["GOOGLE_GEMINI_BASE_URL"],
        default: Some("https://generativelanguage.googleapis.com"),
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["OLLAMA_HOST"],
        default: Some("http://127.0.0.1:11434"),
        bare_host_port: Some(11434),
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["ANTHROPIC_VERTEX_BASE_URL"],
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["AZURE_OPENAI_ENDPOINT"],
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["GOOGLE_VERTEX_BASE_URL"],
        ..PLAIN
    },
];

/// A variable to redirect, and the value that clients would otherwise use.
pub struct BaseUrl {
    pub variable: &'static str,
    value: String,
    setting: &'static BaseUrlSetting,
}

pub fn from_environment() -> Vec<BaseUrl> {
    let mut base_urls = Vec::new();
    for setting in BASE_URL_SETTINGS {
        let first_set = setting.variables.iter().find_map(|name| variable(name));
        let Some(fallback) = first_set.as_deref().or(setting.default) else {
            continue;
        };
        for name in setting.variables {
            base_urls.push(BaseUrl {
                variable: name,
                value: variable(name).unwrap_or_else(|| fallback.to_owned()),
                setting,
            });
        }
    }
    base_urls
}

/// An environment variable's value, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.trim().is_empty())
}

impl BaseUrl {
    pub fn parse(&self) -> Result<Url> {
        let url = match self.setting.bare_host_port {
            Some(port) if !self.value.contains("://") => complete_bare_host(&self.value, port),
            _ => self.value.trim().to_owned(),
        };
        parse_upstream(&url).with_context(|| format!("{} is no base URL", self.variable))
    }

    /// The path that this variable's clients need when all requests go to `upstream`.
    pub fn path_under<'a>(&self, upstream: &'a Url) -> &'a str {
        let path = upstream.path().trim_end_matches('/');
        if !self.setting.includes_version {
            path.trim_end_matches("/v1")
        } else if path.is_empty() {
            "/v1"
        } else {
            path
        }
    }
}

/// Makes a URL of `HOST`, `HOST:PORT` or `:PORT`, each with an optional path.
fn complete_bare_host(value: &str, default_port: u16) -> String {
    let (authority, path) = value.split_at(value.find('/').unwrap_or(value.len()));
    match authority.rsplit_once(':') {
        // The last colon of `[::1]` does not start a port.
        Some((host, port)) if !port.ends_with(']') => {
            let host = if host.is_empty() { "127.0.0.1" } else { host };
            format!("http://{host}:{port}{path}")
        }
        _ => format!("http://{authority}:{default_port}{path}"),
    }
}
