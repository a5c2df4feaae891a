//! Recording for `sandtrail run`, so that it needs no sudo.
//!
//! A client can have only its own child recorded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use foldhash::{HashMap, HashSet};

use super::clients::ControlClient;
use super::registry::{FoundSandbox, SandboxRegistry};
use crate::collector::control::{ControlReply, ControlRequest, RunPlan};
use crate::collector::shutdown::RunShutdown;
use crate::collector::{Collector, Conclusion, RecordingKey};
use crate::event::Mode;
use crate::findings::{FindingsPolicy, FindingsSettings};
use crate::sandbox::process::{self, SurvivingProcess};
use crate::sandbox::{Cgroup, cgroups};
use crate::source::socket;
use crate::trail::TrailWriter;

/// A run's identity is this prefix and the path of its cgroup.
const RUN_IDENTITY_PREFIX: &str = "run:";

struct DaemonRun {
    /// `None` once it has disconnected.
    client: Option<ControlClient>,
    cgroup: Option<Cgroup>,
    shutdown: Option<RunShutdown>,
    survivors: Vec<SurvivingProcess>,
}

#[derive(Default)]
pub struct Runs {
    /// The plans of runs whose commands have not started yet, by client number.
    planned: HashMap<u64, RunPlan>,
    running: HashMap<RecordingKey, DaemonRun>,
    /// Trails that `run` is still reading, by client number.
    unsealed: HashMap<u64, TrailWriter>,
    /// The clients whose commands never started.
    discarded: HashSet<u64>,
}

impl Runs {
    /// Takes up the runs that an earlier daemon left. Each ends when its cgroup is empty.
    pub fn resume(registry: &mut SandboxRegistry, collector: &mut Collector) -> Runs {
        let mut runs = Runs::default();
        let folders = registry
            .orphans()
            .filter_map(|(identity, _)| identity.strip_prefix(RUN_IDENTITY_PREFIX))
            .map(PathBuf::from);
        for folder in folders
            .filter(|folder| Cgroup::is_run_cgroup(folder))
            .collect::<Vec<_>>()
        {
            let found = FoundSandbox::new(
                format!("{RUN_IDENTITY_PREFIX}{}", folder.display()),
                "run".into(),
            );
            if let Ok(key) = record(&folder, found, registry, collector) {
                let cgroup = Some(Cgroup::reclaim(folder));
                let shutdown = Some(RunShutdown::default());
                runs.running.insert(
                    key,
                    DaemonRun {
                        client: None,
                        cgroup,
                        shutdown,
                        survivors: Vec::new(),
                    },
                );
            }
        }
        runs
    }

    /// Handles a client's request. `None` means that the client has disconnected.
    pub fn handle(
        &mut self,
        client: &ControlClient,
        request: Option<ControlRequest>,
        ingest: &Path,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Result<Option<ControlReply>> {
        let is_clients_run = |run: &DaemonRun| {
            run.client
                .as_ref()
                .is_some_and(|owner| owner.number == client.number)
        };
        let (key, run) = self
            .running
            .iter_mut()
            .find(|(_, run)| is_clients_run(run))
            .unzip();
        match (request, run) {
            (Some(ControlRequest::Prepare(plan)), None)
                if !self.unsealed.contains_key(&client.number) =>
            {
                self.planned.insert(client.number, *plan);
                return Ok(Some(ControlReply::Prepared {
                    socket: ingest.to_owned(),
                }));
            }
            (Some(ControlRequest::Admit(command)), None) => {
                return self.admit(client, command, registry, collector).map(Some);
            }
            (Some(ControlRequest::Finish { wait }), Some(run)) => {
                let shutdown = run.shutdown.get_or_insert_default();
                if !wait {
                    shutdown.stop_waiting();
                }
            }
            (Some(ControlRequest::Finish { .. }), None) => {}
            (Some(ControlRequest::Discard), _) => _ = self.discarded.insert(client.number),
            (Some(ControlRequest::Health(health)), _) => {
                if let Some(key) = key {
                    collector.add_exporter_health(*key, health);
                }
            }
            (Some(ControlRequest::Workspace(part)), _) => {
                if let Some(key) = key {
                    collector.conclude(*key, Some(*part));
                }
            }
            (Some(ControlRequest::Concluded), _) => {
                if let Some(key) = key {
                    collector.conclude(*key, None);
                }
            }
            (None, Some(run)) => {
                if let Some(key) = key {
                    collector.abandon_conclusion(*key);
                }
                run.client = None;
                self.discarded.remove(&client.number);
                run.shutdown.get_or_insert_default();
            }
            (None, None) => {
                self.planned.remove(&client.number);
                let is_discarded = self.discarded.remove(&client.number);
                match self.unsealed.remove(&client.number) {
                    Some(writer) if is_discarded => writer.discard(),
                    Some(writer) => registry.seal(writer, client.clone()),
                    None => {}
                }
            }
            _ => bail!("the daemon did not expect that request at this point of a run"),
        }
        Ok(None)
    }

    /// Moves a run's command into a new cgroup, and starts recording that.
    fn admit(
        &mut self,
        client: &ControlClient,
        command: u32,
        registry: &mut SandboxRegistry,
        collector: &mut Collector,
    ) -> Result<ControlReply> {
        let plan = self
            .planned
            .remove(&client.number)
            .context("the daemon did not expect that request at this point of a run")?;
        let parent = cgroups::folder_of(client.pid)?;
        let is_own = process::is_child(command, client.pid)?
            && cgroups::folder_of(command).is_ok_and(|folder| folder == parent);
        ensure!(is_own, "a run can record only its own child");
        let kernel = collector.kernel.as_mut().context("there are no probes")?;
        ensure!(
            cgroups::id(&parent)
                .and_then(|id| kernel.scope().sandbox_of(id))
                .is_none(),
            "the caller is being recorded already"
        );

        let mut settings = registry.settings.clone().for_run(&plan)?;
        if plan.baseline.is_some() || plan.findings != FindingsSettings::default() {
            let policy = FindingsPolicy::new(&plan.findings, plan.baseline.as_ref())?;
            settings = settings.with_policy(Arc::new(policy));
        }
        let cgroup = Cgroup::create_in(&parent, client.pid)?;
        let user = if client.user.uid == 0 {
            plan.user
        } else {
            client.user
        };
        let logs = plan.log_task(user, Mode::Kernel);
        let found = FoundSandbox {
            user: Some(user),
            settings: Some(settings),
            ..FoundSandbox::new(
                format!("{RUN_IDENTITY_PREFIX}{}", cgroup.path().display()),
                plan.name,
            )
        };
        let key = record(cgroup.path(), found, registry, collector)?;
        if let Some(kernel) = &mut collector.kernel {
            kernel.expect_command(key, command);
        }
        // If this fails, removing the cgroup ends the trail.
        cgroup.add_process(command)?;

        let recording = collector
            .recordings
            .get_mut(&key)
            .context("the recording has vanished")?;
        recording.conclusion = Conclusion::Wanted;
        recording.logs.follow(logs);
        recording.ingest.senders.cgroup = Some(cgroup.path().to_owned());
        let _ = socket::listen_for_descendants(client.pid)
            .and_then(|listener| recording.ingest.listen(listener));
        self.running.insert(
            key,
            DaemonRun {
                client: Some(client.clone()),
                cgroup: Some(cgroup),
                shutdown: None,
                survivors: Vec::new(),
            },
        );
        Ok(ControlReply::Recording {
            trail: recording.writer.path().to_owned(),
            coverage: recording.coverage.clone(),
        })
    }

    /// How soon [`Runs::tick`] is needed again.
    pub fn check_interval(&self) -> Option<Duration> {
        self.running
            .values()
            .filter_map(|run| run.shutdown.as_ref())
            .map(RunShutdown::check_interval)
            .min()
    }

    /// Releases the runs that are over.
    pub fn tick(&mut self, collector: &mut Collector) {
        for (key, run) in &mut self.running {
            let DaemonRun {
                cgroup: Some(cgroup),
                shutdown: Some(shutdown),
                ..
            } = run
            else {
                continue;
            };
            if let Some(survivors) = shutdown.check(|| cgroups::members(cgroup.path())) {
                if let Some(kernel) = &mut collector.kernel {
                    kernel.expect_release(*key);
                }
                // The removal of the cgroup ends the trail. It can take seconds, which the loop
                // cannot spare.
                let cgroup = run.cgroup.take();
                std::thread::spawn(move || drop(cgroup));
                run.survivors = survivors;
                run.shutdown = Some(RunShutdown::released());
            }
        }
        for (key, run) in &self.running {
            if run.cgroup.is_none()
                && run
                    .shutdown
                    .as_ref()
                    .is_some_and(RunShutdown::is_past_deadline)
            {
                collector.close(*key);
            }
        }
    }

    pub fn ask_for_conclusion(&self, key: RecordingKey) {
        if let Some(client) = self.running.get(&key).and_then(|run| run.client.as_ref()) {
            client.reply(&ControlReply::Ending);
        }
    }

    /// Takes any closed trail, and has it sealed once no `run` is reading it.
    pub fn trail_closed(
        &mut self,
        key: RecordingKey,
        writer: TrailWriter,
        registry: &SandboxRegistry,
    ) {
        match self.running.remove(&key) {
            Some(DaemonRun {
                client: Some(client),
                survivors,
                ..
            }) => {
                client.reply(&ControlReply::Stopped { survivors });
                self.unsealed.insert(client.number, writer);
            }
            _ => registry.seal(writer, ()),
        }
    }

    /// Leaves the cgroups as they are, for the next daemon.
    pub fn detach(self, registry: &SandboxRegistry) {
        for writer in self.unsealed.into_values() {
            registry.seal(writer, ());
        }
        for run in self.running.into_values() {
            if let Some(client) = &run.client {
                client.reply(&ControlReply::Log(
                    "the daemon is stopping; recording resumes when it is back".into(),
                ));
            }
            std::mem::forget(run.cgroup);
        }
    }
}

fn record(
    folder: &Path,
    found: FoundSandbox,
    registry: &mut SandboxRegistry,
    collector: &mut Collector,
) -> Result<RecordingKey> {
    let now = collector.clock.now();
    let token = collector
        .kernel
        .as_mut()
        .context("there are no probes")?
        .enrol(folder)?;
    let key = registry.record_cgroup(token, folder, found, now, collector);
    key.with_context(|| registry.error.clone().unwrap_or_default())
}
