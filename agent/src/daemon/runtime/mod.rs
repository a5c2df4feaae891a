//! Watching a container runtime through Docker's API, which Podman serves too.

mod activation;
mod api;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use reqwest::{Client, Response};
use serde::de::DeserializeOwned;

use self::activation::SocketActivation;
use self::api::{ContainerDetails, ContainerEvent, ContainerSummary, PodmanDetails};
use super::inbox::{InboxMessage, InboxSender};
use crate::event::{Container, Mount, Time};
use crate::http::client;

const BACKOFF_FIRST: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
/// How often a runtime that is not running is looked for.
const ABSENT_INTERVAL: Duration = Duration::from_millis(500);
/// The reason that is given for a Docker that systemd has stopped.
pub const STOPPED: &str = "it is stopped";
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// A runtime holds a container's lock for seconds while it starts it on a busy host.
const INSPECT_TIMEOUT: Duration = Duration::from_secs(20);
const REPLY_MAX: usize = 32 << 20;

pub enum RuntimeUpdate {
    /// The runtime is connected, and every running container has been reported.
    Connected,
    Disconnected(String),
    Container(Box<ContainerInfo>),
}

#[derive(Clone, Debug, Default)]
pub struct ContainerInfo {
    pub id: String,
    pub name: String,
    pub image: String,
    pub labels: BTreeMap<String, String>,
    /// The low-level runtime, such as runc, runsc or kata.
    pub runtime: String,
    pub is_running: bool,
    /// When it started, if this update reports its start. For a container that was already running,
    /// when it was listed.
    pub started: Option<Time>,
    pub has_terminal: bool,
    pub mounts: Vec<Mount>,
    /// That of its first process, while it runs.
    pub pid: Option<u32>,
    pub socket: PathBuf,
    /// The user who owns the runtime: root, or the user of a rootless one.
    pub owner: u32,
}

impl ContainerInfo {
    pub fn description(&self) -> Container {
        Container {
            id: self.id.clone(),
            name: self.name.clone(),
            image: Some(self.image.clone()),
            mounts: self.mounts.clone(),
        }
    }
}

/// The handle of the thread that watches a runtime. Dropping it lets the thread end.
pub struct RuntimeWatcher {
    _wanted: Arc<()>,
}

struct RuntimeConnection {
    socket: PathBuf,
    sender: InboxSender,
    wanted: Weak<()>,
    /// Events from this time on may not have been seen.
    since: Time,
    activation: SocketActivation,
    has_connected: bool,
}

/// Starts a thread that reports a runtime's containers, and reconnects whenever it must.
pub fn follow(socket: &Path, since: Time, sender: InboxSender) -> Result<RuntimeWatcher> {
    let client = client::for_unix_socket(socket)?;
    let executor = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let wanted = Arc::new(());
    let mut connection = RuntimeConnection {
        socket: socket.to_owned(),
        sender,
        wanted: Arc::downgrade(&wanted),
        since,
        activation: SocketActivation::new(socket),
        has_connected: false,
    };
    std::thread::spawn(move || {
        let mut backoff = BACKOFF_FIRST;
        while connection.wanted.strong_count() > 0 {
            if connection.activation.would_start_docker() {
                let _ = connection.send(RuntimeUpdate::Disconnected(STOPPED.into()));
                connection.wait_while(|it| it.activation.would_start_docker());
                continue;
            }
            let began = Instant::now();
            let run = connection.activation.current_run();
            let Err(error) = executor.block_on(connection.listen(&client));
            if std::mem::take(&mut connection.has_connected) {
                connection.activation.note_closed_by(run);
            }
            let _ = connection.send(RuntimeUpdate::Disconnected(error.root_cause().to_string()));
            if began.elapsed() > Duration::from_secs(1) {
                backoff = BACKOFF_FIRST;
            }
            if !connection.socket.exists() {
                connection.wait_while(|it| !it.socket.exists());
                backoff = BACKOFF_FIRST;
            }
            std::thread::sleep(backoff);
            backoff = (backoff * 2).min(BACKOFF_MAX);
        }
    });
    Ok(RuntimeWatcher { _wanted: wanted })
}

impl RuntimeConnection {
    fn wait_while(&self, condition: impl Fn(&RuntimeConnection) -> bool) {
        while self.wanted.strong_count() > 0 && condition(self) {
            std::thread::sleep(ABSENT_INTERVAL);
        }
    }

    /// Lists first, then asks for the events since before that, so that nothing falls between the
    /// two.
    async fn listen(&mut self, client: &Client) -> Result<std::convert::Infallible> {
        let listed: Option<Vec<ContainerSummary>> =
            get(client, "containers/json", LIST_TIMEOUT).await?;
        for summary in listed.unwrap_or_default() {
            self.send_container(inspect(client, summary.into_running(Time::now())).await)?;
        }
        let since = self.since.timestamp().as_second() - 1;
        let url = format!(
            "http://runtime/events?since={since}&filters=%7B%22type%22%3A%5B%22container%22%5D%7D"
        );
        let mut events = client.get(url).send().await?.error_for_status()?;
        self.has_connected = true;
        self.send(RuntimeUpdate::Connected)?;

        let mut pending = Vec::new();
        while let Some(chunk) = events.chunk().await? {
            pending.extend(chunk);
            ensure!(
                pending.len() <= REPLY_MAX,
                "it sent an event of over {REPLY_MAX} bytes"
            );
            let whole = pending
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |last| last + 1);
            let lines: Vec<u8> = pending.drain(..whole).collect();
            for event in lines
                .split(|byte| *byte == b'\n')
                .filter_map(|line| serde_json::from_slice::<ContainerEvent>(line).ok())
            {
                self.since = event.time_nano.map_or(self.since, Time);
                // Containers die while Docker stops, when a question would start it again.
                let may_ask = !(event.is_death() && self.activation.applies());
                match event.into_container() {
                    Some(container) if may_ask => {
                        self.send_container(inspect(client, container).await)?
                    }
                    Some(container) => self.send_container(container)?,
                    None => {}
                }
            }
        }
        bail!("it closed the connection")
    }

    fn send_container(&self, mut container: ContainerInfo) -> Result<()> {
        container.owner = owner(&self.socket);
        container.socket = self.socket.clone();
        container.name = container.name.trim_start_matches('/').to_owned();
        self.send(RuntimeUpdate::Container(Box::new(container)))
    }

    fn send(&self, update: RuntimeUpdate) -> Result<()> {
        ensure!(
            self.wanted.strong_count() > 0
                && self
                    .sender
                    .send(InboxMessage::Runtime(self.socket.clone(), update)),
            "no longer wanted"
        );
        Ok(())
    }
}

pub fn owner(socket: &Path) -> u32 {
    std::fs::metadata(socket).map_or(0, |socket| std::os::unix::fs::MetadataExt::uid(&socket))
}

/// Adds what the runtime knows of a container. One that has been removed is returned as it is.
async fn inspect(client: &Client, mut container: ContainerInfo) -> ContainerInfo {
    // The id goes into a URL.
    let is_valid_id = container.id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let path = format!("containers/{}/json", container.id);
    if is_valid_id
        && let Ok(details) = get::<ContainerDetails>(client, &path, INSPECT_TIMEOUT).await
    {
        details.update(&mut container);
    }
    // That is Podman's answer for every runtime, and only its own API has the real one.
    if container.runtime == "oci"
        && let Ok(PodmanDetails {
            runtime: Some(runtime),
        }) = get(client, &format!("v4.0.0/libpod/{path}"), INSPECT_TIMEOUT).await
    {
        container.runtime = runtime;
    }
    container
}

async fn get<T: DeserializeOwned>(client: &Client, path: &str, timeout: Duration) -> Result<T> {
    let mut response: Response = client
        .get(format!("http://runtime/{path}"))
        .timeout(timeout)
        .send()
        .await?
        .error_for_status()?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(
            body.len() <= REPLY_MAX,
            "it sent a reply of over {REPLY_MAX} bytes"
        );
    }
    Ok(serde_json::from_slice(&body)?)
}
