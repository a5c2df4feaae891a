//! The collector of one `run`: a process of its own, and the only one that is privileged.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;

use super::control::{self, Plan, Reply, Request};
use super::kernel::KernelSource;
use super::shutdown::RunShutdown;
use super::{Collector, CollectorNotice, Recording, RecordingKey};
use crate::clock::Clock;
use crate::correlate::profiles;
use crate::event::{Coverage, Event, Kind, Lack, Mode, Process, Source, Time};
use crate::findings::Policy;
use crate::folder::DataFolder;
use crate::sandbox::process::{self, Survivor};
use crate::sandbox::{Cgroup, User, cgroups, host};
use crate::source::ingest::{Ingest, Senders};
use crate::source::socket;
use crate::trail::{About, Redactor, Writer};

/// Records the run at the other end of `control`.
pub fn serve(control: &UnixStream, plan: &Plan) {
    if let Err(error) = record(control, plan) {
        let _ = control::send(control, &Reply::Failed(format!("{error:#}")));
    }
}

/// The run, and what the collector holds for it. Dropping this releases all of that.
struct RunResources {
    /// The `run` process.
    caller: u32,
    cgroup: Option<Cgroup>,
    socket: Option<PathBuf>,
    /// Whose rights to files root has taken on, because the data folder is theirs.
    files_as: Option<User>,
}

fn record(control: &UnixStream, plan: &Plan) -> Result<()> {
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
        cgroup: None,
        socket: None,
        files_as: None,
    };
    let (clock, policy) = (
        Clock::new(),
        Arc::new(Policy::new(&plan.findings, plan.baseline.as_ref())?),
    );
    let patterns = std::thread::Builder::new().spawn(compile_patterns);
    let probes = run.start_probes(plan, clock);
    drop(patterns.map(std::thread::JoinHandle::join));
    check_kernel_requirement(plan, &probes)?;

    let folder = DataFolder::chosen_or_default(plan.data_folder.clone())?;
    if geteuid().is_root() && user.uid != 0 && !folder.is_roots_alone() {
        user.join_groups()?;
        user.own_files();
        run.files_as = Some(user);
    }
    let about = About::new(plan.name.clone(), Some(user.name()), clock.now());
    let trails = folder.prepare_trails(&user, None)?;
    folder.prepare_sockets()?;
    let socket = folder.socket_of_run(&about.sandbox.id);
    let mut ingest = run.listen(socket.clone(), user, clock)?;
    control::send(control, &Reply::Prepared { socket })?;

    let Some(Request::Admit(command)) = control::receive(control) else {
        return Ok(());
    };
    ensure!(
        process::is_child(command, run.caller)?,
        "a run can record only its own child"
    );
    let probes = probes.and_then(|probes| run.admit(command).map(|()| probes));
    check_kernel_requirement(plan, &probes)?;
    let (mut collector, writer) = (
        Collector::new(clock, None)?,
        Writer::create(&trails, &about, None)?,
    );
    let (trail, waker) = (writer.path().to_owned(), collector.waker_handle());
    let key = match probes {
        Ok((mut kernel, token)) => {
            let packets = run
                .cgroup
                .as_ref()
                .map(|cgroup| kernel.watch_packets(cgroup.path()))
                .transpose();
            let missing = kernel
                .missing_coverage()
                .into_iter()
                .chain(packets.as_ref().err().cloned())
                .collect();
            let key = collector.open(Recording::start(
                writer,
                ingest,
                Coverage {
                    mode: Mode::Kernel,
                    missing,
                },
                policy,
                waker,
            ));
            kernel.assign(token, key, packets.unwrap_or_default());
            kernel.expect_command(key, command);
            collector.kernel = Some(kernel);
            key
        }
        Err(lack) => {
            run.release();
            ingest.senders.cgroup = None;
            collector.open(Recording::start(
                writer,
                ingest,
                Coverage {
                    mode: Mode::Logs,
                    missing: vec![lack],
                },
                policy,
                waker,
            ))
        }
    };
    let recording = collector
        .recordings
        .get_mut(&key)
        .context("the recording has vanished")?;
    recording
        .logs
        .follow(plan.log_task(user, recording.coverage.mode));
    let _ = control::send(
        control,
        &Reply::Recording {
            trail,
            coverage: recording.coverage.clone(),
        },
    );

    let survivors = run.follow(&mut collector, key, control);
    if let Some(kernel) = &mut collector.kernel {
        kernel.expect_release(key);
    }
    run.release();
    run.as_root(|_| drop(collector.release_servers(key)));
    let writer = collector.stop(key).context("the recording has vanished")?;
    drop(run.socket.take().map(fs::remove_file));
    let _ = control::send(control, &Reply::Stopped { survivors });
    while control::receive::<Request>(control).is_some() {}
    writer.seal()
}

/// The first exec needs them all. While the kernel verifies the probes a core is free, which later the command may want.
fn compile_patterns() {
    let argv = ["sh".to_owned()];
    profiles::Profile::of(&argv);
    let process = Some(Arc::new(Process {
        argv: Some(argv.into()),
        ..Process::default()
    }));
    Redactor::new().learn(&Event {
        process,
        ..Event::new(Time(0), Kind::ProcessExec, Source::Kernel)
    });
}

fn check_kernel_requirement<T>(plan: &Plan, probes: &Result<T, Lack>) -> Result<()> {
    match probes {
        Err(Lack { reason, fix, .. }) if plan.require_kernel => {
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
    fn start_probes(&mut self, plan: &Plan, clock: Clock) -> Result<(KernelSource, u32), Lack> {
        if let Some(lack) = plan.without_probes.clone().or_else(|| {
            host::needs(self.caller)
                .into_iter()
                .find_map(|need| need.lack)
        }) {
            return Err(lack);
        }
        let started = cgroups::folder_of(self.caller).and_then(|parent| {
            Cgroup::clear_abandoned(&parent);
            let cgroup = self
                .cgroup
                .insert(Cgroup::create_in(&parent, std::process::id())?);
            let mut kernel = KernelSource::start(plan.ring_bytes, false, clock)?;
            kernel.enrol(cgroup.path()).map(|token| (kernel, token))
        });
        started.map_err(unexpected_failure)
    }

    fn listen(&mut self, path: PathBuf, user: User, clock: Clock) -> Result<Ingest> {
        let listener = socket::listen_at(&path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        // Senders are told apart by who they are, not by the socket's mode.
        fs::set_permissions(self.socket.insert(path), fs::Permissions::from_mode(0o666))?;
        let mut ingest = Ingest::new(clock, clock.now());
        ingest.senders = Senders {
            uid: user.uid,
            caller: Some(self.caller),
            cgroup: self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned()),
        };
        ingest.listen(listener)?;
        let beacon =
            socket::listen_for_descendants(self.caller).and_then(|beacon| ingest.listen(beacon));
        if let Some(error) = beacon
            .err()
            .filter(|error| error.kind() != std::io::ErrorKind::Unsupported)
        {
            log::warn!("a tap that is given no environment may not find this run: {error}");
        }
        Ok(ingest)
    }

    fn admit(&mut self, command: u32) -> Result<(), Lack> {
        self.as_root(|run| {
            run.cgroup
                .as_ref()
                .map_or(Ok(()), |cgroup| cgroup.admit(command))
        })
        .map_err(unexpected_failure)
    }

    /// Records until the run is over, and returns what it leaves running.
    fn follow(
        &mut self,
        collector: &mut Collector,
        key: RecordingKey,
        control: &UnixStream,
    ) -> Vec<Survivor> {
        let (mut control, mut shutdown) = (Some(control), None::<RunShutdown>);
        let (cgroup, caller) = (
            self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned()),
            self.caller,
        );
        let members = || {
            cgroup
                .as_deref()
                .map_or_else(|| process::descendants(caller), cgroups::members)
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
                    Some(Request::Health(health)) => collector.add_exporter_health(key, health),
                    Some(Request::Finish { wait: false }) => {
                        shutdown.get_or_insert_default().stop_waiting()
                    }
                    request => {
                        shutdown.get_or_insert_default();
                        control = control.filter(|_| request.is_some());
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
        User::ROOT.own_files();
        let outcome = act(self);
        user.own_files();
        outcome
    }
}

impl Drop for RunResources {
    fn drop(&mut self) {
        self.release();
        drop(self.socket.take().map(fs::remove_file));
    }
}

fn unexpected_failure(error: anyhow::Error) -> Lack {
    host::no_kernel(
        format!("{error:#}"),
        Some(format!("{} says more", host::with_sudo("doctor"))),
    )
}
