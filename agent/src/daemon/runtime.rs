//! Following a container runtime through Docker's API, which Podman serves too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use reqwest::{Client, Response};
use serde_json::Value;

use super::inbox::{InboxMessage, InboxSender};
use crate::event::Time;
use crate::http::client;

const BACKOFF_FIRST: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const INSPECT_TIMEOUT: Duration = Duration::from_secs(2);
const REPLY_MAX: usize = 32 << 20;
/// What an event's attributes hold beside the container's labels.
const NOT_LABELS: [&str; 7] = [
    "containerExitCode",
    "execDuration",
    "exitCode",
    "image",
    "name",
    "oldName",
    "podId",
];

pub enum RuntimeUpdate {
    /// Every running container has been told of.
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
    /// What runs it: runc, runsc, kata.
    pub runtime: String,
    pub is_running: bool,
    /// With update of its start, when that was; of one that was running already, now.
    pub started: Option<Time>,
    pub has_terminal: bool,
    pub socket: PathBuf,
    /// Whose runtime it is: root, or the user of a rootless one.
    pub owner: u32,
}

/// Dropping it lets the thread end.
pub struct RuntimeWatcher {
    _wanted: Arc<()>,
}

struct RuntimeConnection {
    socket: PathBuf,
    sender: InboxSender,
    wanted: Weak<()>,
    /// Events from this time on may not have been seen.
    since: Time,
}

pub fn follow(socket: &Path, since: Time, sender: InboxSender) -> Result<RuntimeWatcher> {
    let client = client::through_socket(socket)?;
    let executor = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let wanted = Arc::new(());
    let mut connection = RuntimeConnection {
        socket: socket.to_owned(),
        sender,
        wanted: Arc::downgrade(&wanted),
        since,
    };
    std::thread::spawn(move || {
        let mut backoff = BACKOFF_FIRST;
        while connection.wanted.strong_count() > 0 {
            let began = Instant::now();
            let Err(error) = executor.block_on(connection.listen(&client));
            let _ = connection.send(RuntimeUpdate::Disconnected(error.root_cause().to_string()));
            if began.elapsed() > Duration::from_secs(1) {
                backoff = BACKOFF_FIRST;
            }
            std::thread::sleep(backoff);
            backoff = (backoff * 2).min(BACKOFF_MAX);
        }
    });
    Ok(RuntimeWatcher { _wanted: wanted })
}

impl RuntimeConnection {
    /// Lists first, then asks for the events since before that, so that nothing falls between the
    /// two.
    async fn listen(&mut self, client: &Client) -> Result<std::convert::Infallible> {
        for listed in get(client, "containers/json", LIST_TIMEOUT)
            .await?
            .as_array()
            .into_iter()
            .flatten()
        {
            let (id, name) = (text(&listed["Id"]), text(&listed["Names"][0]));
            let basics = ContainerInfo {
                id,
                name,
                image: text(&listed["Image"]),
                labels: labels(&listed["Labels"]),
                ..ContainerInfo::default()
            };
            self.send_container(
                inspect(
                    client,
                    ContainerInfo {
                        is_running: true,
                        started: Some(Time::now()),
                        ..basics
                    },
                )
                .await,
            )?;
        }
        let since = self.since.timestamp().as_second() - 1;
        let url = format!(
            "http://runtime/events?since={since}&filters=%7B%22type%22%3A%5B%22container%22%5D%7D"
        );
        let mut events = client.get(url).send().await?.error_for_status()?;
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
                .filter_map(|line| serde_json::from_slice::<Value>(line).ok())
            {
                self.since = event["timeNano"].as_i64().map_or(self.since, Time);
                if let Some(container) = from_event(&event) {
                    self.send_container(inspect(client, container).await)?;
                }
            }
        }
        bail!("it closed the connection")
    }

    fn send_container(&self, mut container: ContainerInfo) -> Result<()> {
        (container.owner, container.socket) = (owner(&self.socket), self.socket.clone());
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

/// An event tells enough to name a container that has already been removed.
fn from_event(event: &Value) -> Option<ContainerInfo> {
    let action = event["Action"]
        .as_str()
        .filter(|action| matches!(*action, "create" | "start" | "die" | "died"))?;
    let attributes = &event["Actor"]["Attributes"];
    let mut labels = labels(attributes);
    labels.retain(|key, _| !NOT_LABELS.contains(&key.as_str()));
    let (id, name, image) = (
        text(&event["Actor"]["ID"]),
        text(&attributes["name"]),
        text(&attributes["image"]),
    );
    // A runtime tells of a start once the container has run for a moment.
    let started = (action == "start")
        .then(|| event["timeNano"].as_i64().map_or_else(Time::now, Time) - Duration::from_secs(2));
    Some(ContainerInfo {
        id,
        name,
        image,
        labels,
        is_running: started.is_some(),
        started,
        ..ContainerInfo::default()
    })
}

/// The reply also holds the container's environment, and none of that is kept.
async fn inspect(client: &Client, known: ContainerInfo) -> ContainerInfo {
    let is_id = known.id.bytes().all(|byte| byte.is_ascii_hexdigit());
    match get(
        client,
        &format!("containers/{}/json", if is_id { &known.id } else { "-" }),
        INSPECT_TIMEOUT,
    )
    .await
    {
        Ok(found) => ContainerInfo {
            labels: labels(&found["Config"]["Labels"]),
            runtime: text(&found["HostConfig"]["Runtime"]),
            has_terminal: found["Config"]["Tty"] == true,
            is_running: found["State"]["Running"]
                .as_bool()
                .unwrap_or(known.is_running),
            ..known
        },
        Err(_) => known,
    }
}

async fn get(client: &Client, path: &str, timeout: Duration) -> Result<Value> {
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

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn labels(value: &Value) -> BTreeMap<String, String> {
    value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.clone(), text(value)))
        .collect()
}
