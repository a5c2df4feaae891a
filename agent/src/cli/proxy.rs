//! `sandtrail proxy`: runs a recording reverse proxy in front of a model API.

use std::net::SocketAddr;

use anyhow::Result;
use clap::{Args, ValueEnum};
use sandtrail_common::ingest::Capture;
use url::Url;

use super::GlobalArgs;
use crate::http::{self, GuardOptions};

const FIRST_PROXY_PORT: u16 = 9200;

#[derive(Args)]
pub struct ProxyArgs {
    /// The model API's base URL
    #[arg(long, value_name = "URL", value_parser = http::parse_upstream)]
    upstream: Url,
    /// Where to listen [default: the first free port from 9200, on loopback]
    #[arg(long, value_name = "ADDR", value_parser = http::parse_address)]
    listen: Option<SocketAddr>,
    /// File every request under this sandbox [default: the one that the kernel saw connect, or the
    /// NAME in a path that starts with /sandbox/NAME]
    #[arg(long, value_parser = super::run::parse_name)]
    sandbox: Option<String>,
    #[command(flatten)]
    capture: CaptureArgs,
    #[command(flatten)]
    guard: GuardOptions,
}

#[derive(Args)]
pub struct CaptureArgs {
    /// Store prompts and replies, which are otherwise left out
    #[arg(long, value_enum, value_name = "WHAT", num_args = 0..=1, default_missing_value = "text")]
    capture: Option<CaptureMode>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CaptureMode {
    /// With secrets masked, and up to 64 KiB of each
    #[value(alias = "full")]
    Text,
    /// Only their SHA-256
    #[value(alias = "hash")]
    Hashes,
}

impl CaptureArgs {
    pub fn wanted(&self) -> Capture {
        match self.capture {
            None => Capture::Nothing,
            Some(CaptureMode::Text) => Capture::Text,
            Some(CaptureMode::Hashes) => Capture::Hashes,
        }
    }
}

impl ProxyArgs {
    #[cfg(feature = "inference")]
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        use crate::proxy::{self, shared::Reporters};

        let guard = http::Guard::new(&self.guard)?;
        let ending = crate::supervise::Termination::hold()?;
        let listener = guard.bind_or_first_free(self.listen, FIRST_PROXY_PORT)?;
        let url = format!("http://{}", listener.local_addr()?);
        let reporters = Reporters::new(
            self.sandbox,
            self.capture.wanted(),
            global.data_dir.clone(),
            global.policy()?,
        );
        proxy::serve(
            listener,
            guard,
            self.upstream.clone(),
            proxy::client()?,
            reporters.hooks(),
        )?;
        super::announce(
            &url,
            &format!(
                "listening at {url}, for {}",
                http::client::shown(&self.upstream)
            ),
            global,
        )?;
        ending.wait();
        reporters.finish();
        Ok(())
    }

    #[cfg(not(feature = "inference"))]
    pub fn execute(self, _: &GlobalArgs) -> Result<()> {
        anyhow::bail!("this build has no proxy; build it with the default features")
    }
}
