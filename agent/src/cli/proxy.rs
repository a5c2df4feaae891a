//! `sandtrail proxy`: runs a recording reverse proxy in front of a model API.

use std::net::SocketAddr;

use anyhow::Result;
use clap::{Args, ValueEnum};
use sandtrail_common::ingest::Capture;
use url::Url;

use super::GlobalArgs;
use crate::http::{self, AccessArgs};

const FIRST_PROXY_PORT: u16 = 9200;

#[derive(Args)]
pub struct ProxyArgs {
    /// Forward requests to the model API at this base URL
    #[arg(long, value_name = "URL", value_parser = http::parse_upstream)]
    upstream: Url,
    /// Listen at this address [default: the first free loopback port from 9200]
    #[arg(long, value_name = "ADDR", value_parser = http::parse_address)]
    listen: Option<SocketAddr>,
    /// Record every request as part of this sandbox. By default, a request belongs to the sandbox
    /// that made the connection, or to NAME if its path starts with /sandbox/NAME
    #[arg(long, value_parser = super::run::parse_name)]
    sandbox: Option<String>,
    /// Also store what the user asked, and the model's words before each call, with secrets masked
    #[arg(long)]
    prompts: bool,
    #[command(flatten)]
    capture: CaptureArgs,
    #[command(flatten)]
    guard: AccessArgs,
}

#[derive(Args)]
pub struct CaptureArgs {
    /// Also store prompts and replies. By default they are not stored
    #[arg(long, value_enum, value_name = "WHAT", num_args = 0..=1, default_missing_value = "text")]
    capture: Option<CaptureMode>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CaptureMode {
    /// Store up to 64 KiB of each, with secrets masked
    #[value(alias = "full")]
    Text,
    /// Store only the SHA-256 hash of each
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
        use crate::proxy::{self, registry::HookRegistry};

        let capture = match self.capture.wanted() {
            Capture::Nothing if self.prompts => Capture::Prompts,
            Capture::Hashes if self.prompts => anyhow::bail!(
                "--prompts stores text and --capture hashes does not; give one of them"
            ),
            wanted => wanted,
        };
        let guard = http::AccessGuard::new(&self.guard)?;
        let exit = crate::supervise::ShutdownSignals::block()?;
        let listener = guard.bind_or_first_free(self.listen, FIRST_PROXY_PORT)?;
        let url = format!("http://{}", listener.local_addr()?);
        let reporters = HookRegistry::new(
            self.sandbox,
            capture,
            global.data_dir.clone(),
            global.recording_settings()?,
        );
        proxy::serve(
            listener,
            guard,
            self.upstream.clone(),
            proxy::client(&self.upstream)?,
            reporters.resolver(),
        )?;
        super::announce(
            &url,
            &format!(
                "listening at {url}, for {}",
                http::client::display_url(&self.upstream)
            ),
            global,
        )?;
        exit.wait();
        reporters.finish();
        Ok(())
    }

    #[cfg(not(feature = "inference"))]
    pub fn execute(self, _: &GlobalArgs) -> Result<()> {
        anyhow::bail!("this build has no proxy; build it with the default features")
    }
}
