//! `sandtrail daemon`: adds the command line's options to the config, and starts the daemon.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::GlobalArgs;
use crate::config::{Config, ProbeMode};
use crate::source::logs::LogSpec;

#[derive(Args)]
pub struct DaemonArgs {
    /// Record each cgroup that matches, from the cgroup v2 root, as a sandbox named by its last
    /// component
    #[arg(long = "cgroup", value_name = "GLOB")]
    cgroups: Vec<String>,
    /// Find containers through this Docker or Podman socket [default: the usual ones]
    #[arg(long = "runtime-socket", value_name = "PATH", value_parser = super::absolute)]
    runtime_sockets: Vec<PathBuf>,
    /// Record containers that have any of these labels [default: OpenShell's, and
    /// sandtrail.record=true]
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Record Kubernetes pods, named from the node's log folder
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "/var/log/containers", value_parser = super::absolute)]
    kubernetes_logs: Option<PathBuf>,
    /// Follow these logs, and give each record to the sandbox that it names
    #[arg(long = "log", value_name = "FORMAT:GLOB")]
    logs: Vec<LogSpec>,
    /// Send events there as they settle; see `export --help`. Can be repeated
    #[arg(long = "export", value_name = "KIND=TARGET")]
    exports: Vec<crate::export::Target>,
    /// Raise a finding for whatever a sandbox does that this baseline does not have
    #[arg(long, value_name = "FILE", value_parser = super::absolute)]
    baseline: Option<PathBuf>,
    /// Whether to record from the kernel [default: auto]
    #[arg(long, value_enum)]
    probes: Option<ProbeMode>,
    /// Refuse to start if the probes cannot be loaded
    #[arg(long)]
    require_kernel: bool,
}

impl DaemonArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        crate::daemon::serve(|| self.configure(global))
    }

    fn configure(&self, global: &GlobalArgs) -> Result<Config> {
        let mut config = Config::load(global.config.as_deref())?;
        config.data_dir = global.data_dir.clone().or(config.data_dir);
        config.daemon.cgroups.extend(self.cgroups.clone());
        config
            .daemon
            .runtime_sockets
            .extend(self.runtime_sockets.clone());
        config.daemon.labels.extend(self.labels.clone());
        config.daemon.kubernetes_logs = self
            .kubernetes_logs
            .clone()
            .or(config.daemon.kubernetes_logs);
        config.daemon.logs.extend(self.logs.clone());
        config.daemon.exports.extend(self.exports.clone());
        config.daemon.baseline = self.baseline.clone().or(config.daemon.baseline);
        config.daemon.probes = self.probes.unwrap_or(config.daemon.probes);
        config.daemon.require_kernel |= self.require_kernel;
        Ok(config)
    }
}
