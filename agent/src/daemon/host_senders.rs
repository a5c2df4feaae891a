//! Senders that are in no sandbox: bridges and proxies on the host.
//!
//! Each names the sandbox that it reports for. Unless it is root, that must be its own user's.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use sandtrail_common::ingest::{IngestMessage as Greeting, PROTOCOL};

use super::inbox::{InboxMessage, InboxSender};
use super::logs::HostLogs;
use super::registry::SandboxRegistry;
use crate::collector::{Collector, RecordingKey, control};
use crate::event::{Event, GapReason, Source, Time, Trust};
use crate::source::feed::{ClaimBatch, SourceFeed};
use crate::source::ingest::HookConnection;
use crate::source::socket::PeerIdentity;
use crate::source::{ClaimAddress, listen_to_proxy};

const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const PENDING_GREETINGS_MAX: usize = 16;
const PROXIES_PER_USER_MAX: usize = 32;
const BATCHES_PER_TICK: usize = 32;
const CONNECTIONS_MAX: usize = 4096;
/// The name of the trail for requests that come from no known sandbox.
const FALLBACK_SANDBOX: &str = "proxy";

struct HostProxy {
    uid: u32,
    feed: SourceFeed,
    /// A batch that waits until the kernel's events have been read up to its time.
    next: Option<ClaimBatch>,
    /// The sandbox of its last request, which also gets its reports of losses.
    last: Option<RecordingKey>,
}

/// A TCP connection that a sandbox made, which may turn out to be to a proxy.
struct SandboxConnection {
    /// The local port, then the remote port.
    ports: (u16, u16),
    key: RecordingKey,
    /// The client's address, once a proxy has reported it. Two containers can use the same ports.
    client: Option<IpAddr>,
}

#[derive(Default)]
pub struct HostSenders {
    /// Counts the threads that wait for a greeting: each holds a clone.
    pending_greetings: Arc<()>,
    /// Senders that were closed before their greeting was read.
    refused: u64,
    proxies: Vec<HostProxy>,
    /// The most recently made or used connection is last.
    connections: VecDeque<SandboxConnection>,
}

impl HostSenders {
    /// Reads a sender's first message on another thread, and passes it to the daemon's loop.
    pub fn await_greeting(&mut self, stream: UnixStream, peer: PeerIdentity, sender: InboxSender) {
        let slot = self.pending_greetings.clone();
        if peer.uid != 0 && Arc::strong_count(&slot) > PENDING_GREETINGS_MAX {
            self.log_refusal(
                peer.pid,
                "too many others have yet to send their first message",
            );
            return;
        }
        let pid = peer.pid;
        let spawned = std::thread::Builder::new().spawn(move || {
            if stream.set_read_timeout(Some(GREETING_TIMEOUT)).is_ok()
                && let Some(greeting) = control::receive(&stream)
            {
                sender.send(InboxMessage::HostSender(stream, peer, greeting));
            }
            drop(slot);
        });
        if let Err(error) = spawned {
            self.log_refusal(pid, &format!("no thread could start: {error}"));
        }
    }

    /// There is no trail for a gap, because the sender has not named its sandbox. Any user can
    /// cause refusals, so they are logged less and less often.
    fn log_refusal(&mut self, pid: u32, reason: &str) {
        self.refused += 1;
        if self.refused.is_power_of_two() {
            log::warn!(
                "refused a bridge or proxy (process {pid}), because {reason}; {} refused so far",
                self.refused
            );
        }
    }

    pub fn handle_greeting(
        &mut self,
        stream: UnixStream,
        peer: PeerIdentity,
        greeting: Greeting,
        logs: &mut HostLogs,
        registry: &mut SandboxRegistry,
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
                bridge_port,
            } => {
                if let Some(key) = registry.find_by_name(&sandbox, peer.uid) {
                    collector.add_tap(key, stream, peer.pid, Trust::Host, bridge_port);
                }
            }
            Greeting::Inference {
                protocol: PROTOCOL,
                capture,
            } if has_room => {
                let feed = listen_to_proxy(
                    HookConnection {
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
            Greeting::Inference {
                protocol: PROTOCOL, ..
            } => {
                // It is not known which sandboxes the proxy serves.
                if let Some(key) =
                    logs.sandbox_named(FALLBACK_SANDBOX, peer.uid, registry, collector)
                {
                    let now = collector.clock.now();
                    let gap = Event::gap(now, Source::Proxy, GapReason::TableFull, None);
                    let problem =
                        format!("a proxy was refused: its user has {PROXIES_PER_USER_MAX} already");
                    collector.add_event(key, gap.with_problem(problem));
                }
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

    /// Stores the proxies' batches that are due. Until the daemon `knows_all_names`, a request
    /// that would start a trail of its own waits.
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
                let Some(batch) = proxy.take_due(collector.drained_up_to) else {
                    break;
                };
                let address = batch
                    .claims
                    .first()
                    .map(|claim| claim.address.clone())
                    .unwrap_or_default();
                let name = address.sandbox.as_deref().unwrap_or(FALLBACK_SANDBOX);
                let mut key = self.observed_sandbox(proxy, &address, registry, collector);
                if key.is_none() {
                    if !knows_all_names && registry.find_by_name(name, proxy.uid).is_none() {
                        proxy.next = Some(batch);
                        break;
                    }
                    key = logs.sandbox_named(name, proxy.uid, registry, collector);
                }
                proxy.last = key;
                if let Some(key) = key {
                    collector.store_log_batch(key, batch);
                }
            }
            if proxy.next.is_some() && knows_all_names {
                collector.waker_handle().wake();
            }
        }
        proxies.retain(|proxy| !proxy.feed.has_ended || proxy.next.is_some());
        self.proxies = proxies;
    }

    /// The sandbox that the probes saw make a request's connection. A batch with no address goes
    /// to the sandbox of the proxy's last request.
    fn observed_sandbox(
        &mut self,
        proxy: &HostProxy,
        address: &ClaimAddress,
        registry: &SandboxRegistry,
        collector: &Collector,
    ) -> Option<RecordingKey> {
        if *address == ClaimAddress::default() {
            return proxy
                .last
                .filter(|key| collector.recordings.contains_key(key));
        }
        let key = self.sandbox_of_connection(address.connection?)?;
        registry.may_report_to(key, proxy.uid).then_some(key)
    }

    /// The sandbox that made this connection to a proxy.
    fn sandbox_of_connection(
        &mut self,
        (client, proxy): (SocketAddr, SocketAddr),
    ) -> Option<RecordingKey> {
        let matches = |it: &SandboxConnection| {
            it.ports == (client.port(), proxy.port())
                && it.client.is_none_or(|known| known == client.ip())
        };
        let connection = self
            .connections
            .remove(self.connections.iter().rposition(matches)?)?;
        self.connections.push_back(SandboxConnection {
            client: Some(client.ip()),
            ..connection
        });
        Some(connection.key)
    }
}

impl HostProxy {
    /// The next batch, if none of it is later than `until`.
    fn take_due(&mut self, until: Time) -> Option<ClaimBatch> {
        if self.next.is_none() {
            self.next = self.feed.try_recv();
        }
        self.next
            .take_if(|batch| batch.claims.iter().all(|claim| claim.event.time <= until))
    }
}

#[cfg(all(test, feature = "inference"))]
mod tests {
    use sandtrail_common::ingest::Capture;

    use super::*;
    use crate::clock::Clock;
    use crate::data_dir::DataDir;
    use crate::source::socket;

    #[test]
    fn a_refused_proxy_leaves_a_gap() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = DataDir(temporary.path().to_owned());
        let group = nix::unistd::getegid().as_raw();
        let mut collector = Collector::new(Clock::new(), None).unwrap();
        let mut registry = SandboxRegistry::new(folder.clone(), "".into(), group, None).unwrap();
        let mut logs = HostLogs::resume(folder, &mut registry, &mut collector);
        let mut senders = HostSenders::default();
        let mut proxy_ends = Vec::new();
        for _ in 0..=PROXIES_PER_USER_MAX {
            assert!(collector.recordings.is_empty());
            let (stream, proxy_end) = UnixStream::pair().unwrap();
            proxy_ends.push(proxy_end);
            let peer = socket::peer(&stream).unwrap();
            let greeting = Greeting::Inference {
                protocol: PROTOCOL,
                capture: Capture::Nothing,
            };
            senders.handle_greeting(
                stream,
                peer,
                greeting,
                &mut logs,
                &mut registry,
                &mut collector,
            );
        }
        let lost: Vec<_> = collector.recordings.values().map(|it| it.lost).collect();
        assert_eq!(lost, [1]);
    }

    #[test]
    fn a_sender_that_cannot_wait_for_its_greeting_is_counted() {
        let inbox = crate::daemon::inbox::Inbox::new().unwrap();
        let mut senders = HostSenders::default();
        let _pending = vec![senders.pending_greetings.clone(); PENDING_GREETINGS_MAX];
        let (stream, _sender_end) = UnixStream::pair().unwrap();
        let mut peer = socket::peer(&stream).unwrap();
        peer.uid = 1000;
        senders.await_greeting(stream, peer, inbox.sender());
        assert_eq!(senders.refused, 1);
    }
}
