//! Recording a server that runs on the host, behind a bridge, as a part of the sandbox that it
//! serves.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::kernel::{KernelSource, PacketLinks};
use super::{Collector, RecordingKey};
use crate::event::{Event, GapReason, Source, Time};
use crate::sandbox::{Cgroup, cgroups};

const SERVERS_MAX: usize = 64;

/// A server is not recorded because a limit was reached.
#[derive(Debug)]
struct NoRoomForServer;

impl std::fmt::Display for NoRoomForServer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("there is no room for it")
    }
}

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
            for event in refusal_events(self.clock.now(), &error) {
                self.add_event(key, event);
            }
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
            ensure_room(self.servers.iter().filter(|it| it.key == key).count())?;
            let cgroup = Cgroup::create_in(&parent, bridge)?;
            let token = kernel.enrol(cgroup.path()).context(NoRoomForServer)?;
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

fn ensure_room(servers: usize) -> Result<()> {
    if servers < SERVERS_MAX {
        return Ok(());
    }
    Err(anyhow!("the sandbox has {SERVERS_MAX} servers already").context(NoRoomForServer))
}

/// Only a limit is a gap. The other causes come from how the host is set up.
fn refusal_events(now: Time, error: &anyhow::Error) -> Vec<Event> {
    let reason = format!("not recording the processes of a bridge's server: {error:#}");
    let mut events = vec![Event::health(now, "coverage", Some(reason.clone()))];
    if error.is::<NoRoomForServer>() {
        let gap = Event::gap(now, Source::Kernel, GapReason::TableFull, None);
        events.push(gap.with_problem(reason));
    }
    events
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Kind;

    #[test]
    fn only_a_server_beyond_the_limit_leaves_a_gap() {
        let kinds = |error| -> Vec<Kind> {
            let events = refusal_events(Time(0), &error);
            events.iter().map(|event| event.kind).collect()
        };
        assert!(ensure_room(SERVERS_MAX - 1).is_ok());
        let full = ensure_room(SERVERS_MAX).unwrap_err();
        assert_eq!(kinds(full), [Kind::Health, Kind::Gap]);
        assert_eq!(kinds(anyhow!("it is in another cgroup")), [Kind::Health]);
    }
}
