//! The environment variables from which model clients take their base URLs.

use anyhow::{Context, Result};
use url::Url;

use super::environment::CommandEnvironment;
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
    /// Requests to Amazon are signed for one host, unless one of these variables is set.
    unsigned_with: &'static [&'static str],
}

const PLAIN: BaseUrlSetting = BaseUrlSetting {
    variables: &[],
    default: None,
    includes_version: false,
    bare_host_port: None,
    unsigned_with: &[],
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
        variables: &["ANTHROPIC_BEDROCK_BASE_URL"],
        unsigned_with: &["AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_BEDROCK_AUTH"],
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["ANTHROPIC_BEDROCK_MANTLE_BASE_URL"],
        unsigned_with: &["AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_MANTLE_AUTH"],
        ..PLAIN
    },
    BaseUrlSetting {
        variables: &["ANTHROPIC_AWS_BASE_URL"],
        unsigned_with: &[
            "ANTHROPIC_AWS_API_KEY",
            "CLAUDE_CODE_SKIP_ANTHROPIC_AWS_AUTH",
        ],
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

/// For a variable that is only named like a model's base URL, and whose value ends in `/v1`.
const VERSIONED: BaseUrlSetting = BaseUrlSetting {
    includes_version: true,
    ..PLAIN
};

/// Where Gemini CLI goes after a Google login. No other server has its API.
const CODE_ASSIST: BaseUrlSetting = BaseUrlSetting {
    variables: &["CODE_ASSIST_ENDPOINT"],
    default: Some("https://cloudcode-pa.googleapis.com"),
    ..PLAIN
};

/// A model's base URL is named with one of these words, then any qualifiers, and then an ending.
#[rustfmt::skip]
const MODEL_WORDS: &[&str] = &[
    "AI", "ANTHROPIC", "CEREBRAS", "CLAUDE", "COHERE", "COPILOT", "DASHSCOPE", "DEEPINFRA",
    "DEEPSEEK", "FIREWORKS", "GEMINI", "GENAI", "GROQ", "INFERENCE", "KIMI", "LITELLM", "LLM",
    "LMSTUDIO", "MINIMAX", "MISTRAL", "MODEL", "MOONSHOT", "OLLAMA", "OPENAI", "OPENROUTER",
    "PERPLEXITY", "QWEN", "TOGETHER", "TOGETHERAI", "VLLM", "XAI", "ZAI",
];
const QUALIFIERS: [&str; 8] = [
    "API",
    "CHAT",
    "COMPATIBLE",
    "FOUNDRY",
    "GATEWAY",
    "LIKE",
    "PROVIDER",
    "PROXY",
];
const ENDINGS: [&str; 6] = [
    "_BASE_URL",
    "_BASEURL",
    "_API_BASE",
    "_API_URL",
    "_API_HOST",
    "_ENDPOINT",
];

/// A variable to redirect, and the value that clients would otherwise use.
pub struct BaseUrl {
    pub variable: String,
    value: String,
    setting: &'static BaseUrlSetting,
}

/// `has_one_upstream` says that all requests will go to a server that the user has named.
pub fn find(environment: &CommandEnvironment, has_one_upstream: bool) -> Vec<BaseUrl> {
    let mut base_urls = Vec::new();
    let code_assist = (!has_one_upstream).then_some(&CODE_ASSIST);
    for setting in BASE_URL_SETTINGS.iter().chain(code_assist) {
        let is_set = |name: &&str| environment.get(name).is_some();
        if !setting.unsigned_with.is_empty() && !setting.unsigned_with.iter().any(is_set) {
            continue;
        }
        let first_set = setting
            .variables
            .iter()
            .find_map(|name| environment.get(name));
        let Some(fallback) = first_set.or(setting.default) else {
            continue;
        };
        for name in setting.variables {
            base_urls.push(BaseUrl {
                variable: name.to_string(),
                value: environment.get(name).unwrap_or(fallback).to_owned(),
                setting,
            });
        }
    }
    for (name, value) in &environment.0 {
        if !is_listed(name) && is_named_for_a_model(name) && is_plain_http_url(value) {
            let has_version = value.trim_end_matches('/').ends_with("/v1");
            base_urls.push(BaseUrl {
                variable: name.clone(),
                value: value.clone(),
                setting: if has_version { &VERSIONED } else { &PLAIN },
            });
        }
    }
    base_urls
}

pub fn is_base_url_name(name: &str) -> bool {
    is_listed(name) || is_named_for_a_model(name)
}

fn is_listed(name: &str) -> bool {
    BASE_URL_SETTINGS
        .iter()
        .chain([&CODE_ASSIST])
        .any(|setting| setting.variables.contains(&name))
}

fn is_named_for_a_model(name: &str) -> bool {
    let Some(stem) = ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)) else {
        return false;
    };
    let subject = stem.rsplit('_').find(|word| !QUALIFIERS.contains(word));
    subject.is_some_and(|word| MODEL_WORDS.contains(&word))
}

/// Whether the proxy's URL can stand in for it with nothing lost.
fn is_plain_http_url(value: &str) -> bool {
    let is_plain = |url: Url| url.username().is_empty() && url.query().is_none();
    (value.starts_with("http://") || value.starts_with("https://"))
        && parse_upstream(value).is_ok_and(is_plain)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_models_base_url_is_redirected() {
        let is_redirected = |name: &str, value: &str| {
            let environment = CommandEnvironment([(name.to_owned(), value.to_owned())].into());
            find(&environment, false)
                .iter()
                .any(|found| found.variable == name)
        };
        for name in [
            "COPILOT_PROVIDER_BASE_URL",
            "LLM_BASE_URL",
            "MY_OPENROUTER_API_BASE",
            "CODE_ASSIST_ENDPOINT",
        ] {
            assert!(is_redirected(name, "https://a.test/v1"), "{name}");
        }
        for name in [
            "BASE_URL",
            "API_BASE_URL",
            "DATABASE_URL",
            "AUTH_PROVIDER_BASE_URL",
            "OPENAI_DOCS_BASE_URL",
            "ANTHROPIC_BEDROCK_BASE_URL",
        ] {
            assert!(!is_redirected(name, "https://a.test/v1"), "{name}");
        }
        let bedrock = [
            ("ANTHROPIC_BEDROCK_BASE_URL", "https://a.test"),
            ("CLAUDE_CODE_SKIP_BEDROCK_AUTH", "1"),
        ];
        let environment = CommandEnvironment(
            bedrock
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .into(),
        );
        assert!(
            find(&environment, false)
                .iter()
                .any(|it| it.variable == bedrock[0].0)
        );
        for value in [
            "a.test:80",
            "grpc://a.test",
            "https://a.test/?key=1",
            "https://me:pw@a.test",
        ] {
            assert!(!is_redirected("LLM_BASE_URL", value), "{value}");
        }
    }
}
