//! The daemon: one collector for every sandbox on the host that it is told to record.

mod clients;
mod discovery;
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
mod sockets;
mod status;
mod systemd;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

use self::discovery::Discovery;
use self::host_senders::HostSenders;
use self::inbox::{Inbox, InboxMessage};
use self::logs::HostLogs;
use self::registry::SandboxRegistry;
use self::retention::RetentionManager;
use self::runs::Runs;
use self::selectors::Selectors;
use self::sockets::DaemonSockets;
use crate::clock::Clock;
use crate::collector::control::{self, Reply, Request};
use crate::collector::kernel::KernelSource;
use crate::collector::{Collector, CollectorNotice};
use crate::config::{self, Config, ProbeMode};
use crate::event::{Event, Health, Lack};
use crate::export::{Backlog, Destination};
use crate::findings::Policy;
use crate::folder::DataFolder;
use crate::sandbox::{cgroups, host, process};

/// How often the daemon looks up when it has something to wait for, and when it has not.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const IDLE_PAUSE: Duration = Duration::from_secs(10);
/// How long the host's logs wait at the start for the sandboxes that they may name to be found.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);
/// Of the five seconds that stopping may take: for reading the ring, for sealing finished trails,
/// and for metrics.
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
    retention: RetentionManager,
    sockets: DaemonSockets,
    backlogs: Vec<Backlog>,
    config: Config,
    /// Why the config on disk is not the one in force.
    config_error: Option<String>,
    taps_max: usize,
    started: Instant,
}

/// Runs until it is told to stop. `configure` reads the config, with the command line's options
/// added.
pub fn serve(configure: impl Fn() -> Result<Config>) -> Result<()> {
    let signals = SigSet::from_iter([
        Signal::SIGHUP,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGXFSZ,
    ]);
    signals.thread_block()?;
    let inbox = Inbox::new()?;
    let mut daemon = Daemon::start(configure()?, &inbox)?;
    let sender = inbox.sender();
    std::thread::spawn(move || {
        while signals
            .wait()
            .is_ok_and(|signal| sender.send(InboxMessage::Signal(signal)))
        {}
    });
    systemd::notify("READY=1");

    loop {
        let is_busy = daemon.discovery.is_busy()
            || (!daemon.discovery.is_initial_scan_done()
                && daemon.started.elapsed() <= DISCOVERY_TIMEOUT)
            || daemon.sockets.is_rate_limited()
            || daemon.backlogs.iter().any(Backlog::is_settling);
        let pause = if is_busy {
            BUSY_PAUSE
        } else {
            IDLE_PAUSE.min(daemon.retention.interval())
        };
        let taps = (!daemon.sockets.is_rate_limited()).then(|| daemon.sockets.ingest.as_fd());
        let callers: Vec<_> = [inbox.as_fd()].into_iter().chain(taps).collect();
        let is_called = daemon.collector.wait(
            &callers,
            Some(
                daemon
                    .runs
                    .check_interval()
                    .map_or(pause, |soon| soon.min(pause)),
            ),
        );
        daemon.collect();
        if is_called {
            daemon.accept_taps(&inbox);
            for message in inbox.take() {
                match message {
                    InboxMessage::Signal(Signal::SIGHUP) => daemon.reload(configure(), &inbox),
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
                    InboxMessage::Exporter(Health { part, reason, .. }) => {
                        let event = Event::health(daemon.collector.clock.now(), &part, reason);
                        daemon.registry.broadcast(&event, &mut daemon.collector)
                    }
                    InboxMessage::Client(client, request) => daemon.handle_request(client, request),
                    InboxMessage::HostSender(stream, peer, greeting) => {
                        daemon.host_senders.handle_greeting(
                            stream,
                            peer,
                            greeting,
                            &daemon.registry,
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
    fn start(config: Config, inbox: &Inbox) -> Result<Daemon> {
        let (selectors, readers, policy) = (
            Selectors::new(&config.daemon)?,
            readers_group(&config)?,
            load_policy(&config)?,
        );
        let folder = DataFolder::chosen_or_default(config.data_dir.clone())?;
        let clock = Clock::new();
        let (kernel, no_probes) = match start_probes(&config, clock) {
            Ok(kernel) => (Some(kernel), None),
            Err(Lack { reason, .. }) if config.daemon.require_kernel => {
                bail!(
                    "the kernel's probes are required, but {reason}; `sandtrail doctor` says how to get them"
                )
            }
            Err(lack) => (None, Some(lack)),
        };
        let sockets = DaemonSockets::open(config.data_dir.as_deref(), inbox.sender())?;
        for Lack { what, reason, .. } in kernel
            .iter()
            .flat_map(KernelSource::missing_coverage)
            .chain(no_probes.clone())
        {
            log::warn!("not recording {what}: {reason}");
        }

        let root = if kernel.is_some() {
            cgroups::root()?
        } else {
            PathBuf::new()
        };
        let mut collector = Collector::new(clock, kernel)?;
        // An open trail takes three descriptors, and the rest are for taps, runs and cgroups.
        let descriptors = host::raise_descriptor_limit().min(1 << 16) as usize;
        collector.open_trails_max = (descriptors / 7).clamp(8, 160);
        let backlogs = start_exports(&config, &folder, inbox)?;
        let mut registry = SandboxRegistry::new(folder.clone(), root, readers, no_probes)?;
        registry.policy = policy;
        let mut logs = HostLogs::resume(folder.clone(), &mut registry, &mut collector);
        logs.configure(&config.daemon.logs, &mut collector)?;
        let runs = Runs::resume(&mut registry, &mut collector);
        let mut discovery = Discovery::new(clock.now(), collector.kernel.is_some());
        discovery.configure(selectors, inbox, &mut registry, &mut collector)?;
        log::info!("keeping trails in {}", folder.0.display());
        let retention = RetentionManager::new(folder, config.retention);
        Ok(Daemon {
            collector,
            registry,
            discovery,
            runs,
            logs,
            host_senders: HostSenders::default(),
            retention,
            sockets,
            backlogs,
            config,
            config_error: None,
            taps_max: descriptors / 3,
            started: Instant::now(),
        })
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
                        (!registry.packets.are_attached_to(folder))
                            .then(|| kernel.watch_packets(folder).ok())?
                    })
                }
                CollectorNotice::Closed(key, writer) => {
                    self.host_senders.forget(key);
                    for cgroup in collector.release_servers(key) {
                        std::thread::spawn(move || drop(cgroup));
                    }
                    self.logs.trail_closed(key, registry.forget(key), collector);
                    self.retention.forget(key);
                    for backlog in &self.backlogs {
                        backlog.finish(writer.path(), writer.next_seq() - 1);
                    }
                    runs.trail_closed(key, *writer, registry);
                }
            }
        }
    }

    fn tick(&mut self) {
        let Daemon {
            collector,
            registry,
            discovery,
            runs,
            logs,
            host_senders,
            retention,
            backlogs,
            ..
        } = self;
        discovery.tick(registry, collector);
        let knows_all_names =
            discovery.is_initial_scan_done() || self.started.elapsed() > DISCOVERY_TIMEOUT;
        if knows_all_names {
            logs.tick(registry, collector);
        }
        host_senders.tick(knows_all_names, logs, registry, collector);
        runs.tick(collector);
        if discovery.is_initial_scan_done() {
            for (trail, last) in registry.close_orphans(collector) {
                for backlog in &*backlogs {
                    backlog.finish(&trail, last);
                }
            }
        }
        retention.tick(collector, registry);
        for backlog in backlogs {
            backlog.grow(
                collector
                    .recordings
                    .values()
                    .map(|recording| (recording.writer.path(), recording.writer.next_seq() - 1)),
            );
        }
    }

    /// A sender belongs to the sandbox that its process is in, whatever it says.
    fn accept_taps(&mut self, inbox: &Inbox) {
        let connected: usize = self
            .collector
            .recordings
            .values()
            .map(|recording| recording.ingest.connections())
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
                // One that has ended may have been in a sandbox.
                None if process::survivor(pid).is_some() => {
                    self.host_senders
                        .await_greeting(stream, peer, inbox.sender())
                }
                None => {}
            }
        }
    }

    fn sandbox_of(&mut self, pid: u32) -> Option<u32> {
        let cgroup = cgroups::id(&cgroups::folder_of(pid).ok()?)?;
        self.collector.kernel.as_mut()?.scope().sandbox_of(cgroup)
    }

    /// `None` means that the client has gone.
    fn handle_request(&mut self, client: clients::ControlClient, request: Option<Request>) {
        let reply = match request {
            Some(Request::Status) => Ok(Some(Reply::Status(Box::new(self.status())))),
            Some(Request::AmIRecorded) => {
                Ok(Some(Reply::Answer(self.sandbox_of(client.pid).is_some())))
            }
            // With no probes to offer, the daemon can do nothing for a run that its own collector
            // cannot.
            Some(Request::Offer { .. }) if self.collector.kernel.is_none() => {
                Ok(Some(Reply::Answer(false)))
            }
            // Moving its command would take it out of the trail of the sandbox that it is in.
            Some(Request::Offer { .. } | Request::Prepare(_))
                if self.sandbox_of(client.pid).is_some() =>
            {
                Err(anyhow::anyhow!(
                    "this run is inside a sandbox that it records already"
                ))
            }
            Some(Request::Offer { protocol }) if protocol == control::PROTOCOL => {
                Ok(Some(Reply::Answer(true)))
            }
            Some(Request::Offer { protocol }) => Ok(Some(Reply::Failed(format!(
                "the daemon speaks protocol {}, and this sandtrail {protocol}; restart the daemon after an upgrade",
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
        if let Some(reply) = reply.unwrap_or_else(|error| Some(Reply::Failed(format!("{error:#}"))))
        {
            client.reply(&reply);
        }
    }

    fn reload(&mut self, config: Result<Config>, inbox: &Inbox) {
        let fixed = |Config {
                         data_dir, daemon, ..
                     }: &Config| {
            let exports: Vec<_> = daemon
                .exports
                .iter()
                .map(|target| target.written.clone())
                .collect();
            (data_dir.clone(), daemon.probes, daemon.ring_size, exports)
        };
        let applied = config.and_then(|config| {
            let (selectors, readers, policy) = (
                Selectors::new(&config.daemon)?,
                readers_group(&config)?,
                load_policy(&config)?,
            );
            ensure!(
                fixed(&config) == fixed(&self.config),
                "a change to data_dir, exports, probes or ring_size needs a restart"
            );
            self.discovery
                .configure(selectors, inbox, &mut self.registry, &mut self.collector)?;
            self.logs
                .configure(&config.daemon.logs, &mut self.collector)?;
            self.registry.set_readers(readers);
            self.registry.policy = policy;
            self.retention.configure(config.retention);
            self.config = config;
            Ok(())
        });
        let error = applied
            .err()
            .map(|error| format!("{error:#}; the old config stays in force"));
        log::info!("{}", error.as_deref().unwrap_or("reloaded the config"));
        if error.is_some() || self.config_error.is_some() {
            let event = Event::health(self.collector.clock.now(), "config", error.clone());
            self.registry.broadcast(&event, &mut self.collector);
        }
        self.config_error = error;
    }

    /// Stores what the kernel has seen, and leaves the trails of running sandboxes for the next
    /// daemon.
    fn stop(mut self) -> Result<()> {
        systemd::notify("STOPPING=1");
        let (asked, began) = (self.collector.clock.now(), Instant::now());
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
        Backlog::flush_all(self.backlogs, FLUSH_MAX);
        log::info!("stopped");
        Ok(())
    }
}

fn start_exports(config: &Config, folder: &DataFolder, inbox: &Inbox) -> Result<Vec<Backlog>> {
    let by_variables = Destination::from_environment()?
        .into_iter()
        .map(Destination::wherever_it_moves);
    let named = config
        .daemon
        .exports
        .iter()
        .map(Destination::open)
        .collect::<Result<Vec<_>>>()?;
    let mut destinations: Vec<_> = named.into_iter().flatten().chain(by_variables).collect();
    let keys: foldhash::HashSet<_> = destinations
        .iter()
        .map(|destination| &destination.key)
        .collect();
    ensure!(
        keys.len() == destinations.len(),
        "two exports have one target; join their filters with +"
    );
    Destination::introduce(&mut destinations);
    Backlog::warn_of_abandoned(&destinations, folder);
    let start = |destination: Destination| {
        let sender = inbox.sender();
        destination
            .standing
            .report_to(move |health| _ = sender.send(InboxMessage::Exporter(health)));
        Backlog::start(destination, folder)
    };
    destinations.into_iter().map(start).collect()
}

fn start_probes(config: &Config, clock: Clock) -> Result<KernelSource, Lack> {
    if config.daemon.probes == ProbeMode::Off {
        return Err(host::no_kernel("the probes are turned off".into(), None));
    }
    // Only a run needs a cgroup made for it.
    let mut needs = host::needs(std::process::id())
        .into_iter()
        .filter(|need| need.name != host::WRITABLE_CGROUP);
    let unforeseen = |error: anyhow::Error| {
        host::no_kernel(format!("the probes cannot be loaded: {error:#}"), None)
    };
    needs.find_map(|need| need.lack).map_or_else(
        || KernelSource::start(config.daemon.ring_size, true, clock).map_err(unforeseen),
        Err,
    )
}

fn load_policy(config: &Config) -> Result<Arc<Policy>> {
    let baseline = config
        .daemon
        .baseline
        .as_deref()
        .map(config::load_baseline)
        .transpose()?;
    Policy::new(&config.findings, baseline.as_ref()).map(Arc::new)
}

/// The readers' group. With none, it is the daemon's own, which lets nobody else in.
fn readers_group(config: &Config) -> Result<u32> {
    let Some(name) = &config.daemon.readers else {
        return Ok(nix::unistd::getegid().as_raw());
    };
    let by_name = || Some(nix::unistd::Group::from_name(name).ok()??.gid.as_raw());
    name.parse().ok().or_else(by_name).with_context(|| {
        format!("there is no group {name}; make it with `groupadd --system {name}`")
    })
}
