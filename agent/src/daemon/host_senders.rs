//! Senders that are in no sandbox: bridges and proxies on the host. They name the sandbox that they
//! speak for, which must be their user's unless they are root.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use sandtrail_common::ingest::{Message as Greeting, PROTOCOL};

use super::inbox::{InboxMessage, InboxSender};
use super::logs::HostLogs;
use super::registry::SandboxRegistry;
use crate::collector::{Collector, RecordingKey, control};
use crate::event::Trust;
use crate::source::feed::{Batch, Feed};
use crate::source::ingest::Handover;
use crate::source::socket::Peer;
use crate::source::{Address, listen_to_proxy};

const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const PENDING_GREETINGS_MAX: usize = 16;
const PROXIES_PER_USER_MAX: usize = 32;
const BATCHES_PER_TICK: usize = 32;
const CONNECTIONS_MAX: usize = 4096;
/// The trail of requests from no known sandbox.
const FALLBACK_SANDBOX: &str = "proxy";

struct HostProxy {
    uid: u32,
    feed: Feed,
    /// It waits until the kernel's events are as far.
    next: Option<Batch>,
    /// The sandbox of its last request, which is told of losses.
    last: Option<RecordingKey>,
}

struct SandboxConnection {
    ports: (u16, u16),
    key: RecordingKey,
    /// Containers have ports of their own, so two can use the same.
    client: Option<IpAddr>,
}

#[derive(Default)]
pub struct HostSenders {
    /// Each thread that waits for a greeting has a clone.
    pending_greetings: Arc<()>,
    proxies: Vec<HostProxy>,
    /// Those that sandboxes made lately; and those that a proxy has told of, most recent last.
    connections: VecDeque<SandboxConnection>,
}

impl HostSenders {
    pub fn await_greeting(&self, stream: UnixStream, peer: Peer, sender: InboxSender) {
        let place = self.pending_greetings.clone();
        if peer.uid == 0 || Arc::strong_count(&place) <= PENDING_GREETINGS_MAX {
            let _ = std::thread::Builder::new().spawn(move || {
                let greeting = stream
                    .set_read_timeout(Some(GREETING_TIMEOUT))
                    .ok()
                    .and_then(|()| control::receive(&stream));
                greeting
                    .map(|greeting| sender.send(InboxMessage::HostSender(stream, peer, greeting)));
                drop(place);
            });
        }
    }

    pub fn handle_greeting(
        &mut self,
        stream: UnixStream,
        peer: Peer,
        greeting: Greeting,
        registry: &SandboxRegistry,
        collector: &mut Collector,
    ) {
        let has_room = self
            .proxies
            .iter()
            .filter(|proxy| proxy.uid == peer.uid)
            .count()
            < PROXIES_PER_USER_MAX;
        match greeting {
            Greeting::Hello {
                protocol: PROTOCOL,
                sandbox: Some(sandbox),
            } => {
                let key = registry.find_by_name(&sandbox, peer.uid);
                key.into_iter().zip([stream]).for_each(|(key, stream)| {
                    collector.add_tap(key, stream, peer.pid, Trust::Host)
                });
            }
            Greeting::Inference {
                protocol: PROTOCOL,
                capture,
            } if has_room => {
                let feed = listen_to_proxy(
                    Handover {
                        stream,
                        unread: Vec::new(),
                        capture,
                        trust: Trust::Host,
                    },
                    collector.clock,
                    collector.waker_handle(),
                );
                self.proxies.extend(feed.map(|feed| HostProxy {
                    uid: peer.uid,
                    feed,
                    next: None,
                    last: None,
                }));
            }
            _ => log::debug!(
                "refused a report from process {}, which is in no sandbox",
                peer.pid
            ),
        }
    }

    pub fn add_connection(&mut self, key: RecordingKey, from: u16, to: u16) {
        self.connections
            .drain(..self.connections.len().saturating_sub(CONNECTIONS_MAX));
        self.connections.push_back(SandboxConnection {
            ports: (from, to),
            key,
            client: None,
        });
    }

    pub fn forget(&mut self, key: RecordingKey) {
        self.connections.retain(|connection| connection.key != key);
    }

    /// Until the daemon `knows_all_names`, a request that would begin a trail of its own waits.
    pub fn tick(
        &mut self,
        knows_all_names: bool,
        logs: &mut HostLogs,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) {
        let mut proxies = std::mem::take(&mut self.proxies);
        for proxy in &mut proxies {
            for _ in 0..BATCHES_PER_TICK {
                proxy.next = proxy.next.take().or_else(|| proxy.feed.take());
                let is_due = |batch: &mut Batch| {
                    batch
                        .claims
                        .iter()
                        .all(|claim| claim.event.time <= collector.drained_up_to)
                };
                let Some(batch) = proxy.next.take_if(is_due) else {
                    break;
                };
                let address = batch
                    .claims
                    .first()
                    .map(|claim| claim.address.clone())
                    .unwrap_or_default();
                let seen = address
                    .connection
                    .and_then(|ends| self.sandbox_of_connection(ends))
                    .filter(|key| registry.may_report_to(*key, proxy.uid));
                let last = proxy.last.filter(|key| {
                    address == Address::default() && collector.recordings.contains_key(key)
                });
                let name = address.sandbox.as_deref().unwrap_or(FALLBACK_SANDBOX);
                if !knows_all_names
                    && seen
                        .or(last)
                        .or_else(|| registry.find_by_name(name, proxy.uid))
                        .is_none()
                {
                    proxy.next = Some(batch);
                    break;
                }
                let by_name = || logs.sandbox_named(name, proxy.uid, registry, collector);
                proxy.last = seen.or(last).or_else(by_name);
                proxy
                    .last
                    .into_iter()
                    .zip([batch])
                    .for_each(|(key, batch)| collector.store_log_batch(key, batch));
            }
            if proxy.next.is_some() && knows_all_names {
                collector.waker_handle().ring();
            }
        }
        proxies.retain(|proxy| !proxy.feed.has_ended || proxy.next.is_some());
        self.proxies = proxies;
    }

    fn sandbox_of_connection(
        &mut self,
        (client, proxy): (SocketAddr, SocketAddr),
    ) -> Option<RecordingKey> {
        let fits = |it: &SandboxConnection| {
            it.ports == (client.port(), proxy.port())
                && it.client.is_none_or(|known| known == client.ip())
        };
        let connection = self
            .connections
            .remove(self.connections.iter().rposition(fits)?)?;
        self.connections.push_back(SandboxConnection {
            client: Some(client.ip()),
            ..connection
        });
        Some(connection.key)
    }
}
