//! The process that serves a run's proxies. It is separate from `run` and the collector, so that
//! the agent keeps its model if either is killed.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use sandtrail_common::inference::Hook;
use sandtrail_common::ingest::Capture;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::collector::control;
use crate::http::AccessGuard;
use crate::proxy::{self, HookTarget};
use crate::run::launch::spawn_detached;
use crate::sandbox::process;
use crate::source::socket;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// Once `run` has gone, how often the proxy checks whether the command has too.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const PROXY_GONE: &str = "the proxy for model requests has ended";

/// What `run` sends. `Start` comes first.
#[derive(Serialize, Deserialize)]
enum ProxyRequest {
    Start {
        capture: Capture,
        token: Option<String>,
    },
    /// It is answered with the address.
    Listen {
        upstream: String,
        address: SocketAddr,
    },
    ReportTo {
        socket: PathBuf,
        sandbox: String,
        command: u32,
    },
    /// It is answered with the number of requests that were not recorded.
    Flush,
    Stop,
}

/// `run`'s handle. Dropping it ends the process.
pub struct ProxyProcess {
    control: UnixStream,
    pub pid: u32,
}

impl ProxyProcess {
    pub fn start(capture: Capture, token: Option<String>) -> Result<ProxyProcess> {
        let (control, theirs) = UnixStream::pair()?;
        control.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let pid =
            spawn_detached(&["collect", "--proxy"], theirs).context("cannot start the proxy")?;
        control::send(&control, &ProxyRequest::Start { capture, token })?;
        Ok(ProxyProcess { control, pid })
    }

    pub fn listen(&self, upstream: &Url, address: SocketAddr) -> Result<SocketAddr> {
        let upstream = upstream.to_string();
        control::send(&self.control, &ProxyRequest::Listen { upstream, address })
            .context(PROXY_GONE)?;
        let reply: Result<SocketAddr, String> =
            control::receive(&self.control).context(PROXY_GONE)?;
        reply.map_err(|error| anyhow!(error))
    }

    pub fn report_to(&self, socket: PathBuf, sandbox: String, command: u32) {
        let _ = control::send(
            &self.control,
            &ProxyRequest::ReportTo {
                socket,
                sandbox,
                command,
            },
        );
    }

    /// Returns how many requests were forwarded but not fully recorded.
    pub fn flush(&self) -> Result<u64> {
        control::send(&self.control, &ProxyRequest::Flush).ok();
        control::receive(&self.control).context(PROXY_GONE)
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        let _ = control::send(&self.control, &ProxyRequest::Stop);
        // The socket closes when the process ends, and its ports are then free for the next run.
        let _ = control::receive::<()>(&self.control);
    }
}

/// Runs in the proxy's process, whose stdin is the connection to `run`.
pub fn serve_for_run() -> Result<()> {
    let control = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let Some(ProxyRequest::Start { capture, token }) = control::receive(&control) else {
        bail!("this command is internal; use `sandtrail run`")
    };
    let mut guard = AccessGuard::default();
    guard.token = token;
    // The collector's socket, and the sandbox's id.
    let collector: Arc<OnceLock<(PathBuf, String)>> = Arc::default();
    let hook = Hook::with_connector(
        {
            let collector = collector.clone();
            move || socket::connect_to(&collector.get()?.0).ok()
        },
        capture,
    );

    let listen = |upstream: &str, address: SocketAddr| -> Result<SocketAddr> {
        let listener: TcpListener = guard.bind(address)?;
        let address = listener.local_addr()?;
        let (hook, collector) = (hook.clone(), collector.clone());
        let resolve = move |_: Option<&str>| HookTarget {
            hook: hook.clone(),
            sandbox: collector.get().map(|(_, id)| id.clone()),
            may_match_connection: false,
        };
        let upstream = upstream.parse()?;
        let client = proxy::client(&upstream)?;
        proxy::serve(listener, guard.clone(), upstream, client, Arc::new(resolve))?;
        Ok(address)
    };
    let mut agent = None;
    while let Some(request) = control::receive(&control) {
        let _ = match request {
            ProxyRequest::Listen { upstream, address } => {
                let reply = listen(&upstream, address).map_err(|error| format!("{error:#}"));
                control::send(&control, &reply)
            }
            ProxyRequest::ReportTo {
                socket,
                sandbox,
                command,
            } => {
                agent = process::id(command);
                collector.get_or_init(|| (socket, sandbox));
                Ok(())
            }
            ProxyRequest::Flush => {
                hook.flush(FLUSH_TIMEOUT);
                control::send(&control, &hook.dropped())
            }
            ProxyRequest::Start { .. } | ProxyRequest::Stop => return Ok(()),
        };
    }
    while agent
        .is_some_and(|it| process::id(it.pid) == agent && process::if_alive(it.pid).is_some())
    {
        std::thread::sleep(CHECK_INTERVAL);
    }
    hook.flush(FLUSH_TIMEOUT);
    Ok(())
}
