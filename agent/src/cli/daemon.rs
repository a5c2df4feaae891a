use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Global;
use crate::config::Config;

/// These add to what the config selects.
#[derive(Args)]
pub struct Daemon {
    /// Record each cgroup that matches, from the cgroup v2 root, as a sandbox named by its last component
    #[arg(long = "cgroup", value_name = "GLOB")]
    cgroups: Vec<String>,
    /// Find containers through this Docker or Podman socket [default: the usual ones]
    #[arg(long = "runtime-socket", value_name = "PATH", value_parser = super::absolute)]
    runtime_sockets: Vec<PathBuf>,
    /// Record containers that have any of these labels [default: OpenShell's, and sandtrail.record=true]
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Record Kubernetes pods, named from the node's log folder
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "/var/log/containers", value_parser = super::absolute)]
    kubernetes_logs: Option<PathBuf>,
}

impl Daemon {
    #[cfg(feature = "ebpf")]
    pub fn execute(self, global: &Global) -> Result<()> {
        crate::daemon::serve(|| self.configure(global))
    }

    #[cfg(not(feature = "ebpf"))]
    pub fn execute(self, _: &Global) -> Result<()> {
        anyhow::bail!(
            "the daemon needs the kernel's probes, and this build has none; build it with the default features"
        )
    }

    fn configure(&self, global: &Global) -> Result<Config> {
        let mut config = Config::load(global.config.as_deref())?;
        config.data_dir = global.data_dir.clone().or(config.data_dir);
        config.daemon.cgroups.extend(self.cgroups.clone());
        config.daemon.runtime_sockets.extend(self.runtime_sockets.clone());
        config.daemon.labels.extend(self.labels.clone());
        config.daemon.kubernetes_logs = self.kubernetes_logs.clone().or(config.daemon.kubernetes_logs);
        Ok(config)
    }
}
