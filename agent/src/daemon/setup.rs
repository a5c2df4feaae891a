//! Building the daemon from its config, and applying a reloaded config.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::discovery::Discovery;
use super::exports::DaemonExporters;
use super::host_senders::HostSenders;
use super::inbox::Inbox;
use super::logs::HostLogs;
use super::registry::SandboxRegistry;
use super::retention::RetentionManager;
use super::runs::Runs;
use super::selectors::Selectors;
use super::sockets::DaemonSockets;
use super::{Daemon, systemd};
use crate::clock::Clock;
use crate::collector::Collector;
use crate::collector::RecordingSettings;
use crate::collector::kernel::KernelSource;
use crate::config::{self, Config, ProbeMode};
use crate::data_dir::DataDir;
use crate::event::MissingCoverage;

use crate::findings::FindingsPolicy;
use crate::sandbox::{cgroups, host};

impl Daemon {
    pub(super) fn start(config: Config, inbox: &Inbox) -> Result<Daemon> {
        let selectors = Selectors::new(&config.daemon)?;
        let readers = readers_group(&config)?;
        let settings = load_settings(&config)?;
        let folder = DataDir::chosen_or_default(config.data_dir.clone())?;
        let clock = Clock::new();
        let (kernel, no_probes) = match start_probes(&config, clock) {
            Ok(kernel) => (Some(kernel), None),
            Err(MissingCoverage { reason, .. }) if config.daemon.require_kernel => {
                bail!(
                    "the kernel's probes are required, but {reason}; \
                     `sandtrail doctor` says how to get them"
                )
            }
            Err(missing) => (None, Some(missing)),
        };
        let sockets = DaemonSockets::open(config.data_dir.as_deref(), inbox.sender())?;
        for MissingCoverage { what, reason, .. } in kernel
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
        let exports = DaemonExporters::start(&config, &folder, inbox.sender());
        let mut registry = SandboxRegistry::new(folder.clone(), root, readers, no_probes)?;
        registry.settings = settings;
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
            exited_senders: Default::default(),
            retention,
            sockets,
            exports,
            config,
            config_error: None,
            taps_max: descriptors / 3,
            started: Instant::now(),
        })
    }

    pub(super) fn reload(&mut self, config: Result<Config>, inbox: &Inbox) {
        let applied = config.and_then(|config| self.apply(config, inbox));
        let error = applied
            .err()
            .map(|error| format!("{error:#}; the old config stays in force"));
        match &error {
            Some(error) => log::warn!("{error}"),
            None => log::info!("reloaded the config"),
        }
        if error.is_some() || self.config_error.is_some() {
            self.broadcast_health("config", error.clone());
        }
        self.config_error = error;
    }

    fn apply(&mut self, config: Config, inbox: &Inbox) -> Result<()> {
        let selectors = Selectors::new(&config.daemon)?;
        let readers = readers_group(&config)?;
        let settings = load_settings(&config)?;
        ensure!(
            !needs_restart(&self.config, &config),
            "a change to data_dir, exports, probes or ring_size needs a restart"
        );
        self.discovery
            .configure(selectors, inbox, &mut self.registry, &mut self.collector)?;
        self.logs
            .configure(&config.daemon.logs, &mut self.collector)?;
        self.registry.set_readers(readers);
        self.registry.settings = settings;
        self.retention.configure(config.retention);
        self.config = config;
        Ok(())
    }
}

fn needs_restart(old: &Config, new: &Config) -> bool {
    let old_exports = old.daemon.exports.iter().map(|target| &target.spec);
    let new_exports = new.daemon.exports.iter().map(|target| &target.spec);
    old.data_dir != new.data_dir
        || old.daemon.probes != new.daemon.probes
        || old.daemon.ring_size != new.daemon.ring_size
        || old_exports.ne(new_exports)
        || old.privacy.file_bodies != new.privacy.file_bodies
}

/// Finds the mistakes in a config that can be found without starting anything.
pub fn check(config: &Config) -> Result<()> {
    Selectors::new(&config.daemon)?;
    readers_group(config)?;
    load_settings(config)?;
    DaemonExporters::check(config)?;
    let folder = DataDir::chosen_or_default(config.data_dir.clone())?;
    folder.check_writable().map_err(|error| {
        if systemd::is_confined() {
            let folder = folder.0.display();
            anyhow!("{error:#}; make that folder, then run `systemctl edit sandtrail` and add ReadWritePaths={folder} under [Service]")
        } else {
            anyhow!("{error:#}; choose another folder with --data-dir")
        }
    })
}

fn start_probes(config: &Config, clock: Clock) -> Result<KernelSource, MissingCoverage> {
    if config.daemon.probes == ProbeMode::Off {
        return Err(host::missing_kernel_events(
            "the probes are turned off".into(),
            None,
        ));
    }
    // Only a run needs a cgroup made for it.
    for need in host::requirements(std::process::id()) {
        if need.name != host::WRITABLE_CGROUP
            && let Some(missing) = need.missing
        {
            return Err(missing);
        }
    }
    KernelSource::start(config.daemon.ring_size, true, clock).map_err(|error| {
        host::missing_kernel_events(format!("the probes cannot be loaded: {error:#}"), None)
    })
}

fn load_settings(config: &Config) -> Result<RecordingSettings> {
    let baseline = config
        .daemon
        .baseline
        .as_deref()
        .map(config::load_baseline)
        .transpose()?;
    let policy = FindingsPolicy::new(&config.findings, baseline.as_ref())?;
    let settings = RecordingSettings {
        keeps_prompts: config.daemon.prompts,
        file_bodies: config.privacy.file_bodies,
        ..RecordingSettings::default()
    };
    settings
        .with_policy(Arc::new(policy))
        .with_profiles(config.agents.built_in, &config.agents.profiles)
}

/// The group that may read every trail. By default it is the daemon's own, which lets nobody else
/// in.
fn readers_group(config: &Config) -> Result<u32> {
    let Some(name) = &config.daemon.readers else {
        return Ok(nix::unistd::getegid().as_raw());
    };
    let by_name = || Some(nix::unistd::Group::from_name(name).ok()??.gid.as_raw());
    name.parse().ok().or_else(by_name).with_context(|| {
        format!("there is no group {name}; make it with `groupadd --system {name}`")
    })
}
