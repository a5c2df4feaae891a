//! The collector of one `run`. It is a separate process, and the only privileged one.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;

use super::RecordingSettings;
use super::control::{self, ControlReply, ControlRequest, RunPlan};
use super::kernel::{KernelSource, PacketLinks};
use super::shutdown::RunShutdown;
use super::{Collector, CollectorNotice, Conclusion, Recording, RecordingKey};
use crate::agents::{Labeler, Profiles};
use crate::clock::Clock;
use crate::data_dir::DataDir;
use crate::event::{Coverage, Event, Kind, MissingCoverage, Mode, Process, Source, Time};
use crate::findings::FindingsPolicy;
use crate::sandbox::process::{self, SurvivingProcess};
use crate::sandbox::{Cgroup, User, cgroups, host};
use crate::source::ingest::{AllowedSenders, Ingest};
use crate::source::socket;
use crate::trail::{Redactor, TrailHeader, TrailWriter};

/// Records the run at the other end of `control`.
pub fn serve(control: &UnixStream, plan: &RunPlan) {
    if let Err(error) = record(control, plan) {
        let _ = control::send(control, &ControlReply::Failed(format!("{error:#}")));
    }
}

/// What the collector holds for a run. Dropping it removes the cgroup and the socket.
struct RunResources {
    /// The `run` process.
    caller: u32,
    /// The process of its proxy.
    proxy: Option<u32>,
    /// The command never started.
    is_discarded: bool,
    cgroup: Option<Cgroup>,
    socket: Option<PathBuf>,
    /// The user whose file permissions root has taken on, because they control the data folder.
    files_as: Option<User>,
}

fn record(control: &UnixStream, plan: &RunPlan) -> Result<()> {
    let peer = socket::peer(control)?;
    let user = if peer.uid == 0 {
        plan.user
    } else {
        User {
            uid: peer.uid,
            gid: peer.gid,
        }
    };
    let mut run = RunResources {
        caller: peer.pid,
        proxy: plan
            .proxy_pid
            .filter(|pid| process::parent(*pid) == Some(peer.pid)),
        is_discarded: false,
        cgroup: None,
        socket: None,
        files_as: None,
    };
    let clock = Clock::new();
    let policy = Arc::new(FindingsPolicy::new(&plan.findings, plan.baseline.as_ref())?);
    let settings = RecordingSettings {
        policy,
        size_limit: Some(plan.size_limit),
        ..RecordingSettings::default()
    };
    let settings = settings.for_run(plan)?;
    let profiles = settings.profiles.clone();
    let patterns = std::thread::Builder::new().spawn(move || compile_patterns(profiles));
    let probes = run.start_probes(plan, clock);
    if let Ok(thread) = patterns {
        let _ = thread.join();
    }
    check_kernel_requirement(plan, &probes)?;

    let folder = DataDir::chosen_or_default(plan.data_folder.clone())?;
    if geteuid().is_root() && user.uid != 0 && !folder.is_controlled_by_root() {
        user.join_groups()?;
        user.switch_file_identity()?;
        run.files_as = Some(user);
    }
    let header = TrailHeader::new(plan.name.clone(), Some(user.name()), clock.now());
    let trails = folder.prepare_trails(&user, None)?;
    folder.prepare_sockets()?;
    let socket = folder.run_socket(&header.sandbox.id);
    let mut ingest = run.listen(socket.clone(), user, clock)?;
    control::send(control, &ControlReply::Prepared { socket })?;

    let Some(ControlRequest::Admit(command)) = control::receive(control) else {
        return Ok(());
    };
    ensure!(
        process::is_child(command, run.caller)?,
        "a run can record only its own child"
    );
    let probes = probes.and_then(|probes| run.admit(command).map(|()| probes));
    check_kernel_requirement(plan, &probes)?;
    let mut collector = Collector::new(clock, None)?;
    let writer = TrailWriter::create(&trails, &header, None)?;
    let trail = writer.path().to_owned();
    let waker = collector.waker_handle();
    let key = match probes {
        Ok((mut kernel, token)) => {
            let (packets, coverage) = run.watch_packets(&mut kernel);
            let key = collector.open(Recording::start(writer, ingest, coverage, settings, waker));
            kernel.assign(token, key, packets);
            kernel.expect_command(key, command);
            collector.kernel = Some(kernel);
            key
        }
        Err(missing) => {
            run.release();
            ingest.senders.cgroup = None;
            let coverage = Coverage {
                mode: Mode::Logs,
                inference: false,
                missing: vec![missing],
            };
            collector.open(Recording::start(writer, ingest, coverage, settings, waker))
        }
    };
    let recording = collector
        .recordings
        .get_mut(&key)
        .context("the recording has vanished")?;
    recording.conclusion = Conclusion::Wanted;
    let coverage = recording.coverage.clone();
    recording.logs.follow(plan.log_task(user, coverage.mode));
    let _ = control::send(control, &ControlReply::Recording { trail, coverage });

    let survivors = run.follow(&mut collector, key, control);
    if let Some(kernel) = &mut collector.kernel {
        kernel.expect_release(key);
    }
    run.release();
    run.as_root(|_| drop(collector.release_servers(key)));
    let writer = collector.stop(key, |collector| conclude(collector, key, control));
    let writer = writer.context("the recording has vanished")?;
    run.remove_socket();
    let _ = control::send(control, &ControlReply::Stopped { survivors });
    // `run` reads the trail until it closes the connection. Only then can the trail be sealed.
    while control::receive::<ControlRequest>(control).is_some() {}
    if run.is_discarded {
        writer.discard();
        return Ok(());
    }
    writer.seal()
}

/// Stores what `run` has to say of its folder.
fn conclude(collector: &mut Collector, key: RecordingKey, control: &UnixStream) {
    let _ = control::send(control, &ControlReply::Ending);
    loop {
        match control::receive(control) {
            Some(ControlRequest::Workspace(part)) => collector.conclude(key, Some(*part)),
            Some(ControlRequest::Concluded) => return collector.conclude(key, None),
            None => return collector.abandon_conclusion(key),
            Some(_) => {}
        }
    }
}

/// Compiles the patterns that the first exec needs. This runs while the kernel verifies the probes,
/// so that it does not compete with the command later.
fn compile_patterns(profiles: Profiles) {
    let process = Process {
        argv: Some(vec!["sh".to_owned()]),
        ..Process::default()
    };
    let mut exec = Event::new(Time(0), Kind::ProcessExec, Source::Kernel);
    exec.process = Some(Arc::new(process));
    Labeler::new(profiles).label(&mut exec);
    Redactor::new().learn(&exec);
}

fn check_kernel_requirement<T>(plan: &RunPlan, probes: &Result<T, MissingCoverage>) -> Result<()> {
    match probes {
        Err(MissingCoverage { reason, fix, .. }) if plan.require_kernel => {
            let fix = fix
                .as_ref()
                .map(|fix| format!("; to get it: {fix}"))
                .unwrap_or_default();
            bail!("--require-kernel was given, but {reason}{fix}")
        }
        _ => Ok(()),
    }
}

impl RunResources {
    /// Creates the run's cgroup and enrols it. Returns the probes and the cgroup's token.
    fn start_probes(
        &mut self,
        plan: &RunPlan,
        clock: Clock,
    ) -> Result<(KernelSource, u32), MissingCoverage> {
        if let Some(missing) = &plan.without_probes {
            return Err(missing.clone());
        }
        if let Some(missing) = host::requirements(self.caller)
            .into_iter()
            .find_map(|need| need.missing)
        {
            return Err(missing);
        }
        self.load_and_enrol(plan, clock).map_err(unexpected_failure)
    }

    fn load_and_enrol(&mut self, plan: &RunPlan, clock: Clock) -> Result<(KernelSource, u32)> {
        let parent = cgroups::folder_of(self.caller)?;
        Cgroup::remove_abandoned(&parent);
        let cgroup = self
            .cgroup
            .insert(Cgroup::create_in(&parent, std::process::id())?);
        let mut kernel = KernelSource::start(plan.ring_bytes, false, clock)?;
        let token = kernel.enrol(cgroup.path())?;
        Ok((kernel, token))
    }

    /// Attaches the packet probes to the run's cgroup. Also returns what the probes then cover.
    fn watch_packets(&self, kernel: &mut KernelSource) -> (Option<PacketLinks>, Coverage) {
        let mut coverage = Coverage {
            mode: Mode::Kernel,
            inference: false,
            missing: kernel.missing_coverage(),
        };
        let mut links = None;
        if let Some(cgroup) = &self.cgroup {
            match kernel.watch_packets(cgroup.path()) {
                Ok(attached) => links = Some(attached),
                Err(missing) => coverage.missing.push(missing),
            }
        }
        (links, coverage)
    }

    fn remove_socket(&mut self) {
        if let Some(socket) = self.socket.take() {
            let _ = fs::remove_file(socket);
        }
    }

    fn listen(&mut self, path: PathBuf, user: User, clock: Clock) -> Result<Ingest> {
        let listener = socket::listen_at(&path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        // Senders are told apart by who they are, not by the socket's mode.
        let mut ingest = Ingest::new(clock, clock.now());
        ingest.expected.listen_at(&path);
        fs::set_permissions(self.socket.insert(path), fs::Permissions::from_mode(0o666))?;
        ingest.senders = AllowedSenders {
            uid: user.uid,
            on_host: [self.caller].into_iter().chain(self.proxy).collect(),
            cgroup: self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned()),
        };
        ingest.listen(listener)?;
        let listener = socket::listen_for_descendants(self.caller)
            .and_then(|listener| ingest.listen(listener));
        if let Err(error) = listener
            && error.kind() != std::io::ErrorKind::Unsupported
        {
            log::warn!("a tap that is given no environment may not find this run: {error}");
        }
        Ok(ingest)
    }

    fn admit(&mut self, command: u32) -> Result<(), MissingCoverage> {
        self.as_root(|run| {
            run.cgroup
                .as_ref()
                .map_or(Ok(()), |cgroup| cgroup.add_process(command))
        })
        .map_err(unexpected_failure)
    }

    /// Records until the run is over, and returns what it leaves running.
    fn follow(
        &mut self,
        collector: &mut Collector,
        key: RecordingKey,
        control: &UnixStream,
    ) -> Vec<SurvivingProcess> {
        let mut control = Some(control);
        let mut shutdown: Option<RunShutdown> = None;
        let cgroup = self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned());
        let (caller, proxy) = (self.caller, self.proxy);
        let members = || {
            let mut members = cgroup
                .as_deref()
                .map_or_else(|| process::descendants(caller), cgroups::members);
            members.retain(|pid| Some(*pid) != proxy);
            members
        };
        loop {
            let has_request = collector.wait(
                control.map(AsFd::as_fd).as_slice(),
                shutdown.as_ref().map(RunShutdown::check_interval),
            );
            for notice in collector.collect() {
                if let CollectorNotice::ServerWaiting(key, bridge, pid) = notice {
                    self.as_root(|_| {
                        collector.record_server(key, bridge, pid, |kernel, folder| {
                            kernel.watch_packets(folder).ok()
                        })
                    });
                }
            }
            if has_request {
                match control.and_then(control::receive) {
                    Some(ControlRequest::Health(health)) => {
                        collector.add_exporter_health(key, health)
                    }
                    Some(ControlRequest::Discard) => self.is_discarded = true,
                    Some(ControlRequest::Finish { wait: false }) => {
                        shutdown.get_or_insert_default().stop_waiting()
                    }
                    request => {
                        shutdown.get_or_insert_default();
                        if request.is_none() {
                            control = None;
                        }
                    }
                }
            }
            if let Some(survivors) = shutdown
                .as_mut()
                .and_then(|shutdown| shutdown.check(members))
            {
                return survivors;
            }
        }
    }

    /// Sends what is left in the cgroup back to the caller's, and removes it.
    fn release(&mut self) {
        self.as_root(|run| run.cgroup = None);
    }

    fn as_root<T>(&mut self, act: impl FnOnce(&mut RunResources) -> T) -> T {
        let Some(user) = self.files_as else {
            return act(self);
        };
        User::ROOT.switch_file_identity_or_exit();
        let outcome = act(self);
        user.switch_file_identity_or_exit();
        outcome
    }
}

impl Drop for RunResources {
    fn drop(&mut self) {
        self.release();
        self.remove_socket();
    }
}

fn unexpected_failure(error: anyhow::Error) -> MissingCoverage {
    host::missing_kernel_events(
        format!("{error:#}"),
        Some(format!("{} says more", host::with_sudo("doctor"))),
    )
}
