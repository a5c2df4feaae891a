//! Listing a node's pods through its container runtime, as the kubelet does.

mod messages;

use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use hyper::http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use self::messages::{
    ContainerStatusRequest, ContainerStatusResponse, ListContainersResponse,
    ListPodSandboxResponse, ListRequest, PodSandbox,
};
use super::PodContainer;
use crate::daemon::inbox::{InboxMessage, InboxSender};
use crate::event::{Container, Mount};

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_MAX: usize = 32 << 20;
/// The kubelet adds labels of this kind, which only repeat the pod's names.
const KUBELET_LABELS: &str = "io.kubernetes.";

/// The handle of the thread that talks to the runtime. Dropping it ends the thread.
pub struct CriLister {
    requests: SyncSender<()>,
}

impl CriLister {
    pub fn start(socket: &Path, sender: InboxSender) -> Result<CriLister> {
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(TIMEOUT);
        let executor = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (requests, waiting) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            let mut known = Vec::new();
            for () in waiting {
                let listing = executor.block_on(list(&endpoint, &known));
                if let Ok(containers) = &listing {
                    known.clone_from(containers);
                }
                sender.send(InboxMessage::Pods(
                    listing.map_err(|error| error.root_cause().to_string()),
                ));
            }
        });
        Ok(CriLister { requests })
    }

    /// The answer comes to the daemon's inbox. Requests that are made meanwhile count as one.
    pub fn request_listing(&self) {
        let _ = self.requests.try_send(());
    }
}

/// The runtime is asked for the details only of containers that are not `known`.
async fn list(endpoint: &Endpoint, known: &[PodContainer]) -> Result<Vec<PodContainer>> {
    let mut client = Grpc::new(endpoint.connect().await?).max_decoding_message_size(REPLY_MAX);
    // In this order, every container's pod is listed.
    let containers: ListContainersResponse =
        call(&mut client, "ListContainers", ListRequest {}).await?;
    let pods: ListPodSandboxResponse = call(&mut client, "ListPodSandbox", ListRequest {}).await?;
    let pauses: HashMap<String, PodContainer> = pods
        .items
        .into_iter()
        .map(|pod| (pod.id.clone(), pause_of(pod)))
        .collect();
    let mut listing = Vec::new();
    for listed in containers.containers {
        if let Some(same) = known
            .iter()
            .find(|known| known.container.id == listed.id && known.container.image.is_some())
        {
            listing.push(same.clone());
        } else if let Some(pause) = pauses.get(&listed.pod_sandbox_id) {
            listing.push(PodContainer {
                container: describe(&mut client, listed).await,
                is_pause: false,
                ..pause.clone()
            });
        }
    }
    listing.extend(pauses.into_values());
    listing.retain(|found| !found.container.id.is_empty());
    Ok(listing)
}

fn pause_of(mut pod: PodSandbox) -> PodContainer {
    pod.labels.retain(|key, _| !key.starts_with(KUBELET_LABELS));
    PodContainer {
        pod: pod.metadata.name,
        namespace: pod.metadata.namespace,
        labels: pod.labels,
        runtime: pod.runtime_handler,
        container: Container {
            id: pod.id,
            ..Container::default()
        },
        is_pause: true,
    }
}

/// A container that has just been removed still has its name.
async fn describe(client: &mut Grpc<Channel>, listed: messages::ListedContainer) -> Container {
    let request = ContainerStatusRequest {
        container_id: listed.id.clone(),
    };
    let reply: ContainerStatusResponse = call(client, "ContainerStatus", request)
        .await
        .unwrap_or_default();
    let mounts = reply.status.mounts.into_iter().map(|mount| Mount {
        source: mount.host_path,
        target: mount.container_path,
    });
    Container {
        id: listed.id,
        name: listed.metadata.name,
        image: Some(reply.status.image.image).filter(|image| !image.is_empty()),
        mounts: mounts
            .filter(|mount| mount.source.starts_with('/'))
            .collect(),
    }
}

async fn call<Reply: Message + Default + 'static>(
    client: &mut Grpc<Channel>,
    method: &str,
    request: impl Message + 'static,
) -> Result<Reply> {
    let path = PathAndQuery::try_from(format!("/runtime.v1.RuntimeService/{method}"))?;
    client.ready().await?;
    let reply = client
        .unary(tonic::Request::new(request), path, ProstCodec::default())
        .await;
    Ok(reply
        .map_err(|status| anyhow!("{method} failed: {}", status.message()))?
        .into_inner())
}
