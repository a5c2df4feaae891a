//! The daemon: one collector for every sandbox on the host that it is told to record.

mod clients;
mod discovery;
mod exited_senders;
mod exports;
mod host_senders;
mod inbox;
mod kubernetes;
mod logs;
mod packets;
mod registry;
mod retention;
mod runs;
mod runtime;
mod selectors;
mod setup;
mod sockets;
mod status;
mod systemd;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};

use self::discovery::Discovery;
use self::exports::DaemonExporters;
use self::host_senders::HostSenders;
use self::inbox::{Inbox, InboxMessage};
use self::logs::HostLogs;
use self::registry::SandboxRegistry;
use self::retention::RetentionManager;
use self::runs::Runs;
pub use self::setup::check;
use self::sockets::DaemonSockets;
pub use self::systemd::is_systemd_service;
use crate::collector::control::{self, ControlReply, ControlRequest};
use crate::collector::{Collector, CollectorNotice};
use crate::config::Config;
use crate::event::{Event, Health};
use crate::export::ExportBacklog;
use crate::sandbox::{cgroups, process};

/// How long the loop sleeps at most while it has work under way.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// The same when it has none.
const IDLE_PAUSE: Duration = Duration::from_secs(10);
/// At the start, how long the host's logs wait for discovery to find the sandboxes that they name.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);
/// Stopping may take five seconds. These are the shares for reading the ring, sealing finished
/// trails, and flushing exports.
const DRAIN_MAX: Duration = Duration::from_millis(1500);
const SEAL_MAX: Duration = Duration::from_millis(1000);
const FLUSH_MAX: Duration = Duration::from_millis(1000);

struct Daemon {
    collector: Collector,
    registry: SandboxRegistry,
    discovery: Discovery,
    runs: Runs,
    logs: HostLogs,
    host_senders: HostSenders,
    exited_senders: exited_senders::ExitedSenders,
    retention: RetentionManager,
    sockets: DaemonSockets,
    exports: DaemonExporters,
    config: Config,
    /// Why the config on disk is not the one in force.
    config_error: Option<String>,
    taps_max: usize,
    started: Instant,
}

/// Runs until it is told to stop. `configure` reads the config again, and `on_applied` is
/// called whenever one has come into force.
pub fn serve(
    config: Config,
    configure: impl Fn() -> Result<Config>,
    on_applied: impl Fn(),
) -> Result<()> {
    let signals = SigSet::from_iter([
        Signal::SIGHUP,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGXFSZ,
    ]);
    signals.thread_block()?;
    let inbox = Inbox::new()?;
    let mut daemon = Daemon::start(config, &inbox)?;
    on_applied();
    let sender = inbox.sender();
    std::thread::spawn(move || {
        while signals
            .wait()
            .is_ok_and(|signal| sender.send(InboxMessage::Signal(signal)))
        {}
    });
    systemd::notify("READY=1");

    loop {
        let has_input = daemon.wait(&inbox);
        daemon.collect();
        if has_input {
            daemon.accept_taps(&inbox);
            for message in inbox.take() {
                match message {
                    InboxMessage::Signal(Signal::SIGHUP) => {
                        daemon.reload(configure(), &inbox);
                        if daemon.config_error.is_none() {
                            on_applied();
                        }
                    }
                    // A write past the limit on file size fails, and is counted in a gap.
                    InboxMessage::Signal(Signal::SIGXFSZ) => {}
                    InboxMessage::Signal(_) => return daemon.stop(),
                    InboxMessage::Runtime(socket, update) => {
                        daemon.discovery.handle_runtime_update(
                            &socket,
                            update,
                            &mut daemon.registry,
                            &mut daemon.collector,
                        )
                    }
                    InboxMessage::Pods(listing) => daemon.discovery.handle_pod_listing(
                        listing,
                        &mut daemon.registry,
                        &mut daemon.collector,
                    ),
                    InboxMessage::Exporter(Health { part, reason, .. }) => {
                        daemon.broadcast_health(&part, reason)
                    }
                    InboxMessage::Client(client, request) => daemon.handle_request(client, request),
                    InboxMessage::HostSender(stream, peer, greeting) => {
                        daemon.host_senders.handle_greeting(
                            stream,
                            peer,
                            greeting,
                            &mut daemon.logs,
                            &mut daemon.registry,
                            &mut daemon.collector,
                        )
                    }
                }
            }
        }
        daemon.tick();
    }
}

impl Daemon {
    /// Sleeps until there is work. Returns whether a message or a new tap is waiting.
    fn wait(&self, inbox: &Inbox) -> bool {
        let is_busy = self.discovery.is_busy()
            || !self.knows_all_names()
            || self.sockets.is_rate_limited()
            || self.exports.backlogs.iter().any(ExportBacklog::is_settling);
        let mut pause = if is_busy {
            BUSY_PAUSE
        } else {
            IDLE_PAUSE.min(self.retention.interval())
        };
        if let Some(interval) = self.runs.check_interval() {
            pause = pause.min(interval);
        }
        let mut inputs = vec![inbox.as_fd()];
        if !self.sockets.is_rate_limited() {
            inputs.push(self.sockets.ingest.as_fd());
        }
        self.collector.wait(&inputs, Some(pause))
    }

    /// Whether a name that discovery has not found can be taken to be a log-only sandbox's.
    fn knows_all_names(&self) -> bool {
        self.discovery.is_initial_scan_done() || self.started.elapsed() > DISCOVERY_TIMEOUT
    }

    /// Records in every trail that a part of the daemon has failed, or with no `error`, recovered.
    fn broadcast_health(&mut self, part: &str, error: Option<String>) {
        let event = Event::health(self.collector.clock.now(), part, error);
        self.registry.broadcast(&event, &mut self.collector);
    }

    fn collect(&mut self) {
        let Daemon {
            collector,
            registry,
            discovery,
            runs,
            ..
        } = self;
        for notice in collector.collect() {
            match notice {
                CollectorNotice::CgroupCreated(token, path, time) => {
                    discovery.cgroup_created(token, &path, time, registry, collector)
                }
                CollectorNotice::CgroupRemoved(token) => {
                    discovery.cgroup_removed(token, registry, collector)
                }
                CollectorNotice::RecordsLost => discovery.scan_soon(),
                CollectorNotice::Connected(key, from, to) => {
                    self.host_senders.add_connection(key, from, to)
                }
                CollectorNotice::ServerWaiting(key, bridge, pid) => {
                    collector.record_server(key, bridge, pid, |kernel, folder| {
                        if registry.packets.are_attached_to(folder) {
                            return None;
                        }
                        kernel.watch_packets(folder).ok()
                    })
                }
                CollectorNotice::Ending(key) => runs.ask_for_conclusion(key),
                CollectorNotice::Closed(key, writer) => {
                    self.host_senders.forget(key);
                    for cgroup in collector.release_servers(key) {
                        std::thread::spawn(move || drop(cgroup));
                    }
                    self.logs.trail_closed(key, registry.forget(key), collector);
                    self.retention.forget(key);
                    for backlog in &self.exports.backlogs {
                        backlog.finish(writer.path(), writer.next_seq() - 1);
                    }
                    runs.trail_closed(key, *writer, registry);
                }
            }
        }
    }

    /// Does the periodic work of every part.
    fn tick(&mut self) {
        self.discovery.tick(&mut self.registry, &mut self.collector);
        self.exited_senders.tick(&mut self.collector);
        let knows_all_names = self.knows_all_names();
        let Daemon {
            collector,
            registry,
            discovery,
            runs,
            logs,
            host_senders,
            retention,
            exports,
            ..
        } = self;
        if knows_all_names {
            logs.tick(registry, collector);
        }
        host_senders.tick(knows_all_names, logs, registry, collector);
        runs.tick(collector);
        if discovery.is_initial_scan_done() {
            for (trail, last) in registry.close_orphans(collector) {
                for backlog in &exports.backlogs {
                    backlog.finish(&trail, last);
                }
            }
        }
        retention.tick(collector, registry);
        exports.tick();
        for backlog in &mut exports.backlogs {
            backlog.update_live_trails(
                collector
                    .recordings
                    .values()
                    .map(|recording| (recording.writer.path(), recording.writer.next_seq() - 1)),
            );
        }
    }

    /// Gives each new tap to the sandbox that its process is in, whichever sandbox it names.
    fn accept_taps(&mut self, inbox: &Inbox) {
        let connected: usize = self
            .collector
            .recordings
            .values()
            .map(|recording| recording.ingest.connection_count())
            .sum();
        for (index, (stream, peer)) in self.sockets.accept_taps().into_iter().enumerate() {
            let pid = peer.pid;
            match self.sandbox_of(pid) {
                Some(token) if connected + index < self.taps_max => {
                    self.discovery.assign_tap(
                        token,
                        stream,
                        pid,
                        &self.registry,
                        &mut self.collector,
                    );
                }
                Some(token) => self.registry.refuse_tap(token, &mut self.collector),
                // A process that has exited may have been in a sandbox, so it is not trusted.
                None if process::if_alive(pid).is_some() => {
                    self.host_senders
                        .await_greeting(stream, peer, inbox.sender())
                }
                None => self
                    .exited_senders
                    .add(stream, pid, self.collector.clock.now()),
            }
        }
    }

    /// A run needs the probes, and a cgroup made for it. In a pod, the cgroups are read-only.
    fn can_record_runs(&self) -> bool {
        let is_read_only = rustix::fs::statvfs(&self.registry.root).is_ok_and(|status| {
            status
                .f_flag
                .contains(rustix::fs::StatVfsMountFlags::RDONLY)
        });
        self.collector.kernel.is_some() && !is_read_only
    }

    /// The token of the recorded cgroup that a process is in.
    fn sandbox_of(&mut self, pid: u32) -> Option<u32> {
        let cgroup = cgroups::id(&cgroups::folder_of(pid).ok()?)?;
        self.collector.kernel.as_mut()?.scope().sandbox_of(cgroup)
    }

    /// Handles a client's request. `None` means that the client has disconnected.
    fn handle_request(&mut self, client: clients::ControlClient, request: Option<ControlRequest>) {
        let reply = match request {
            Some(ControlRequest::Status) => Ok(Some(ControlReply::Status(Box::new(self.status())))),
            Some(ControlRequest::AmIRecorded) => Ok(Some(ControlReply::Answer(
                self.sandbox_of(client.pid).is_some(),
            ))),
            // The run then starts a collector of its own.
            Some(ControlRequest::Offer { .. }) if !self.can_record_runs() => {
                Ok(Some(ControlReply::Answer(false)))
            }
            // Moving its command would take it out of the trail of the sandbox that it is in.
            Some(ControlRequest::Offer { .. } | ControlRequest::Prepare(_))
                if self.sandbox_of(client.pid).is_some() =>
            {
                Err(anyhow::anyhow!(
                    "this run is inside a sandbox that it records already"
                ))
            }
            Some(ControlRequest::Offer { protocol }) if protocol == control::PROTOCOL => {
                Ok(Some(ControlReply::Answer(true)))
            }
            Some(ControlRequest::Offer { protocol }) => Ok(Some(ControlReply::Failed(format!(
                "the daemon speaks protocol {}, and this sandtrail {protocol}; \
                 restart the daemon after an upgrade",
                control::PROTOCOL
            )))),
            request => self.runs.handle(
                &client,
                request,
                &self.sockets.ingest_path,
                &mut self.registry,
                &mut self.collector,
            ),
        };
        match reply {
            Ok(Some(reply)) => client.reply(&reply),
            Ok(None) => {}
            Err(error) => client.reply(&ControlReply::Failed(format!("{error:#}"))),
        }
    }

    /// Stores what the kernel has seen, and leaves the trails of running sandboxes for the next
    /// daemon.
    fn stop(mut self) -> Result<()> {
        systemd::notify("STOPPING=1");
        let asked = self.collector.clock.now();
        let began = Instant::now();
        while self.collector.drained_up_to < asked && began.elapsed() < DRAIN_MAX {
            self.collect();
        }
        self.collect();
        self.runs.detach(&self.registry);
        for key in self
            .collector
            .recordings
            .keys()
            .copied()
            .collect::<Vec<_>>()
        {
            let drained_up_to = self.collector.drained_up_to;
            self.collector.finish(key, |recording, now| {
                recording.interrupt(drained_up_to, now)
            });
        }
        self.logs.save_all(&self.collector);
        self.registry.wait_for_sealing(SEAL_MAX);
        ExportBacklog::flush_all(self.exports.backlogs, FLUSH_MAX);
        log::info!("stopped");
        Ok(())
    }
}
