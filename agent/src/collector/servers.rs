//! Recording a server that runs on the host, behind a bridge, as a part of the sandbox that it
//! serves.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::kernel::{KernelSource, PacketLinks};
use super::{Collector, RecordingKey};
use crate::event::Event;
use crate::sandbox::{Cgroup, cgroups};

const SERVERS_MAX: usize = 64;

/// The cgroup of one bridge's server. It is kept when the server restarts.
pub struct HostServer {
    pub(super) key: RecordingKey,
    bridge: u32,
    pub(super) cgroup: Cgroup,
}

impl Collector {
    /// Moves the server `pid` into a cgroup that is recorded as part of a sandbox. `packets`
    /// attaches the packet probes to a new cgroup, unless they cover it already.
    pub fn record_server(
        &mut self,
        key: RecordingKey,
        bridge: u32,
        pid: u32,
        packets: impl FnOnce(&mut KernelSource, &Path) -> Option<PacketLinks>,
    ) {
        if self.kernel.is_none() {
            return;
        }
        if let Err(error) = self.admit_server(key, bridge, pid, packets) {
            let reason = format!("not recording the processes of a bridge's server: {error:#}");
            self.add_event(
                key,
                Event::health(self.clock.now(), "coverage", Some(reason)),
            );
        }
    }

    fn admit_server(
        &mut self,
        key: RecordingKey,
        bridge: u32,
        pid: u32,
        packets: impl FnOnce(&mut KernelSource, &Path) -> Option<PacketLinks>,
    ) -> Result<()> {
        let kernel = self.kernel.as_mut().context("there are no probes")?;
        let parent = cgroups::folder_of(bridge)?;
        let is_unrecorded = cgroups::id(&parent)
            .and_then(|id| kernel.scope().sandbox_of(id))
            .is_none();
        ensure!(
            is_unrecorded && cgroups::folder_of(pid)? == parent,
            "it is in another sandbox or cgroup"
        );
        let is_this_server = |server: &&HostServer| (server.key, server.bridge) == (key, bridge);
        if !self.servers.iter().any(|server| is_this_server(&server)) {
            ensure!(
                self.servers
                    .iter()
                    .filter(|server| server.key == key)
                    .count()
                    < SERVERS_MAX,
                "the sandbox has {SERVERS_MAX} servers already"
            );
            let cgroup = Cgroup::create_in(&parent, bridge)?;
            let token = kernel.enrol(cgroup.path())?;
            let links = packets(kernel, cgroup.path());
            kernel.assign(token, key, links);
            self.servers.push(HostServer {
                key,
                bridge,
                cgroup,
            });
        }
        kernel.expect_command(key, pid);
        self.servers
            .iter()
            .find(is_this_server)
            .map_or(Ok(()), |server| server.cgroup.add_process(pid))
    }

    /// Gives up the servers' cgroups of a sandbox that has ended. Dropping one can take seconds.
    pub fn release_servers(&mut self, key: RecordingKey) -> Vec<Cgroup> {
        self.servers
            .extract_if(.., |server| server.key == key)
            .map(|server| server.cgroup)
            .collect()
    }
}
