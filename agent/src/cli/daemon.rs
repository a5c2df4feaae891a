//! `sandtrail daemon`: adds the command line's options to the config, and starts the daemon.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::GlobalArgs;
use crate::config::{Config, ProbeMode};
use crate::source::logs::LogSpec;
use crate::{config_in_force, daemon};

#[derive(Args)]
pub struct DaemonArgs {
    /// Record each cgroup that matches this glob as a sandbox. The path starts at the cgroup v2
    /// root, and its last component names the sandbox
    #[arg(long = "cgroup", value_name = "GLOB")]
    cgroups: Vec<String>,
    /// Find containers through this Docker or Podman socket [default: their standard system
    /// sockets, and DOCKER_HOST]
    #[arg(long = "runtime-socket", value_name = "PATH", value_parser = super::absolute)]
    runtime_sockets: Vec<PathBuf>,
    /// Record containers that have this label. You can repeat this option [default: OpenShell's
    /// labels, and sandtrail.record=true]
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Record Kubernetes pods. Their names are read from the node's container log folder, which is
    /// /var/log/containers unless you give DIR
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "/var/log/containers")]
    #[arg(value_parser = super::absolute)]
    kubernetes_logs: Option<PathBuf>,
    /// Record Kubernetes pods, and ask this socket of containerd or CRI-O for their images and
    /// labels
    #[arg(long, value_name = "PATH", value_parser = super::absolute)]
    cri_socket: Option<PathBuf>,
    /// Record only the pods in this namespace. You can repeat this option
    #[arg(long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// Record only the pods that have this label. You can repeat this option
    #[arg(long = "pod-label", value_name = "KEY[=VALUE]")]
    pod_labels: Vec<String>,
    /// Follow these logs, and add each record to the trail of the sandbox that it names
    #[arg(long = "log", value_name = "FORMAT:GLOB")]
    logs: Vec<LogSpec>,
    /// Also send events to this destination, which has the form of `export --to`. You can repeat
    /// this option
    #[arg(long = "export", value_name = "KIND=TARGET")]
    exports: Vec<crate::export::ExportTarget>,
    /// Raise a finding for any activity that is not in this baseline file
    #[arg(long, value_name = "FILE", value_parser = super::absolute)]
    baseline: Option<PathBuf>,
    /// Choose whether to use the kernel probes [default: auto]
    #[arg(long, value_enum)]
    probes: Option<ProbeMode>,
    /// Also store what users ask, and the model's words before each call, with secrets masked
    #[arg(long)]
    prompts: bool,
    #[command(flatten)]
    file_bodies: super::FileBodiesArgs,
    /// Refuse to start if the probes cannot be loaded
    #[arg(long)]
    require_kernel: bool,
    /// Only test the config and these options, and exit with 1 if the daemon could not use them
    #[arg(long)]
    check: bool,
}

/// `EX_CONFIG`, after which the unit tells systemd not to try again.
const BAD_CONFIG: u8 = 78;

impl DaemonArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let checked = self.configure(global).and_then(|config| {
            daemon::check(&config)?;
            Ok(config)
        });
        let config = match checked {
            Ok(config) => config,
            Err(error) if !self.check && daemon::is_systemd_service() => {
                log::error!("{error:#}");
                return Ok(BAD_CONFIG);
            }
            Err(error) => return Err(error),
        };
        if self.check {
            log::info!("the daemon can use this config");
            return Ok(0);
        }
        let (named, data_folder) = (global.config.as_deref(), global.data_dir.as_deref());
        let served = daemon::serve(
            config,
            || self.configure(global),
            || config_in_force::save(named, data_folder),
        );
        if served.is_ok() {
            config_in_force::remove(named, data_folder);
        }
        served.map(|()| 0)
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
        config.daemon.cri_socket = self.cri_socket.clone().or(config.daemon.cri_socket);
        config.daemon.namespaces.extend(self.namespaces.clone());
        config.daemon.pod_labels.extend(self.pod_labels.clone());
        config.daemon.logs.extend(self.logs.clone());
        config.daemon.exports.extend(self.exports.clone());
        config.daemon.baseline = self.baseline.clone().or(config.daemon.baseline);
        config.daemon.probes = self.probes.unwrap_or(config.daemon.probes);
        config.daemon.require_kernel |= self.require_kernel;
        config.daemon.prompts |= self.prompts;
        config.privacy.file_bodies = self.file_bodies.or(config.privacy.file_bodies);
        Ok(config)
    }
}
