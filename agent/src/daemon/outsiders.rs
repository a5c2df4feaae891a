//! Senders that are in no sandbox: bridges and proxies on the host. They name the sandbox that they speak for, which must
//! be their user's unless they are root.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use sandtrail_common::ingest::{Message as Greeting, PROTOCOL};

use super::inbox::{Message, Post};
use super::logs::HostLogs;
use super::registry::Registry;
use crate::collector::{Collector, RecordingKey, control};
use crate::event::Trust;
use crate::source::feed::{Batch, Feed};
use crate::source::ingest::Handover;
use crate::source::socket::Peer;
use crate::source::{Address, listen_to_proxy};

const GREETING_PATIENCE: Duration = Duration::from_secs(2);
const UNGREETED_MAX: usize = 16;
const PROXIES_OF_ONE_USER_MAX: usize = 32;
const BATCHES_AT_ONCE: usize = 32;
const CONNECTIONS_MAX: usize = 4096;
/// The trail of requests from no known sandbox.
const UNPLACED: &str = "proxy";

struct Proxy {
    uid: u32,
    feed: Feed,
    /// It waits until the kernel's events are as far.
    next: Option<Batch>,
    /// The sandbox of its last request, which is told of losses.
    last: Option<RecordingKey>,
}

struct Connection {
    ports: (u16, u16),
    key: RecordingKey,
    /// Containers have ports of their own, so two can use the same.
    client: Option<IpAddr>,
}

#[derive(Default)]
pub struct Outsiders {
    /// Each thread that waits for a greeting has a clone.
    ungreeted: Arc<()>,
    proxies: Vec<Proxy>,
    /// Those that sandboxes made lately; and those that a proxy has told of, most recent last.
    connections: VecDeque<Connection>,
}

impl Outsiders {
    pub fn await_greeting(&self, stream: UnixStream, peer: Peer, post: Post) {
        let place = self.ungreeted.clone();
        if peer.uid == 0 || Arc::strong_count(&place) <= UNGREETED_MAX {
            let _ = std::thread::Builder::new().spawn(move || {
                let greeting = stream
                    .set_read_timeout(Some(GREETING_PATIENCE))
                    .ok()
                    .and_then(|()| control::receive(&stream));
                greeting.map(|greeting| post.send(Message::Outsider(stream, peer, greeting)));
                drop(place);
            });
        }
    }

    pub fn greet(
        &mut self,
        stream: UnixStream,
        peer: Peer,
        greeting: Greeting,
        registry: &Registry,
        collector: &mut Collector,
    ) {
        let has_room = self
            .proxies
            .iter()
            .filter(|proxy| proxy.uid == peer.uid)
            .count()
            < PROXIES_OF_ONE_USER_MAX;
        match greeting {
            Greeting::Hello {
                protocol: PROTOCOL,
                sandbox: Some(sandbox),
            } => {
                let key = registry.named(&sandbox, peer.uid);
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
                self.proxies.extend(feed.map(|feed| Proxy {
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

    pub fn connected(&mut self, key: RecordingKey, from: u16, to: u16) {
        self.connections
            .drain(..self.connections.len().saturating_sub(CONNECTIONS_MAX));
        self.connections.push_back(Connection {
            ports: (from, to),
            key,
            client: None,
        });
    }

    pub fn forget(&mut self, key: RecordingKey) {
        self.connections.retain(|connection| connection.key != key);
    }

    /// Until the daemon `knows_all_names`, a request that would begin a trail of its own waits.
    pub fn tend(
        &mut self,
        knows_all_names: bool,
        logs: &mut HostLogs,
        registry: &mut Registry,
        collector: &mut Collector,
    ) {
        let mut proxies = std::mem::take(&mut self.proxies);
        for proxy in &mut proxies {
            for _ in 0..BATCHES_AT_ONCE {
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
                    .and_then(|ends| self.sandbox_behind(ends))
                    .filter(|key| registry.is_open_to(*key, proxy.uid));
                let last = proxy.last.filter(|key| {
                    address == Address::default() && collector.recordings.contains_key(key)
                });
                let name = address.sandbox.as_deref().unwrap_or(UNPLACED);
                if !knows_all_names
                    && seen
                        .or(last)
                        .or_else(|| registry.named(name, proxy.uid))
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

    fn sandbox_behind(
        &mut self,
        (client, proxy): (SocketAddr, SocketAddr),
    ) -> Option<RecordingKey> {
        let fits = |it: &Connection| {
            it.ports == (client.port(), proxy.port())
                && it.client.is_none_or(|known| known == client.ip())
        };
        let connection = self
            .connections
            .remove(self.connections.iter().rposition(fits)?)?;
        self.connections.push_back(Connection {
            client: Some(client.ip()),
            ..connection
        });
        Some(connection.key)
    }
}
