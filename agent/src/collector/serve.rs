//! The collector of one `run`: a process of its own, and the only one that is privileged.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;

use super::Collector;
use super::control::{self, Plan, Reply, Request};
use super::kernel::Kernel;
use crate::clock::Clock;
use crate::event::{Coverage, Lack, Mode, Time};
use crate::sandbox::process::{self, Survivor};
use crate::sandbox::{Cgroup, User, host};
use crate::source::ingest::{Ingest, Senders};
use crate::source::socket;
use crate::trail::{About, DataFolder, Writer};

/// A command's children often end just after it does, and are not worth reporting as left behind.
const GRACE: Duration = Duration::from_millis(200);
/// How often a finishing run is looked at.
const CHECK_EVERY: Duration = Duration::from_millis(20);
/// How many survivors are named to `run`.
const SURVIVORS_MAX: usize = 4096;

/// Records the run at the other end of `control`.
pub fn serve(control: &UnixStream, plan: &Plan) {
    if let Err(error) = record(control, plan) {
        let _ = control::send(control, &Reply::Failed(format!("{error:#}")));
    }
}

/// The run, and what the collector holds for it. Dropping this releases all of that.
struct Run {
    /// The `run` process.
    caller: u32,
    cgroup: Option<Cgroup>,
    socket: Option<PathBuf>,
    /// Whose rights to files root has taken on, because the data folder is theirs.
    files_as: Option<User>,
}

fn record(control: &UnixStream, plan: &Plan) -> Result<()> {
    let peer = socket::peer(control)?;
    let user = if peer.uid() == 0 { plan.user } else { User { uid: peer.uid(), gid: peer.gid() } };
    let mut run = Run { caller: peer.pid() as u32, cgroup: None, socket: None, files_as: None };
    let clock = Clock::new();
    let probes = run.start_probes(plan, clock);
    refuse_without_kernel(plan, &probes)?;

    let folder = plan.data_folder.clone().map_or_else(DataFolder::default_for_writing, |path| Ok(DataFolder(path)))?;
    if geteuid().is_root() && user.uid != 0 && !folder.is_roots_alone() {
        user.join_groups()?;
        user.own_files();
        run.files_as = Some(user);
    }
    let about = About::new(plan.name.clone(), Some(user.name()), clock.now());
    let trails = folder.prepare_trails(&user)?;
    let socket = folder.prepare_sockets()?.join(format!("{}.sock", about.sandbox.id));
    let mut ingest = run.listen(socket.clone(), user, clock)?;
    control::send(control, &Reply::Prepared { socket })?;

    let Some(Request::Admit(command)) = control::receive(control) else { return Ok(()) };
    ensure!(process::parent(command) == Some(run.caller), "a run can record only its own child");
    let probes = probes.and_then(|probes| run.admit(command).map(|()| probes));
    refuse_without_kernel(plan, &probes)?;
    let (kernel, coverage) = match probes {
        Ok((mut kernel, missing)) => {
            kernel.expect_command(command);
            (Some(kernel), Coverage { mode: Mode::Kernel, missing })
        }
        Err(lack) => {
            run.release();
            ingest.senders.cgroup = None;
            (None, Coverage { mode: Mode::Logs, missing: vec![lack] })
        }
    };
    let writer = Writer::create(&trails, &about)?;
    let trail = writer.path().to_owned();
    let mut collector = Collector::start(clock, writer, kernel, ingest, coverage.clone(), Time(about.started));
    let _ = control::send(control, &Reply::Recording { trail, coverage });

    let survivors = run.follow(&mut collector, control);
    if let Some(kernel) = &mut collector.kernel {
        kernel.expect_release(clock.now());
    }
    run.release();
    let writer = collector.stop();
    drop(run.socket.take().map(fs::remove_file));
    let _ = control::send(control, &Reply::Stopped { survivors });
    while control::receive::<Request>(control).is_some() {}
    writer.seal()
}

fn refuse_without_kernel<T>(plan: &Plan, probes: &Result<T, Lack>) -> Result<()> {
    match probes {
        Err(Lack { reason, fix, .. }) if plan.require_kernel => {
            let fix = fix.as_ref().map(|fix| format!("; to get it: {fix}")).unwrap_or_default();
            bail!("--require-kernel was given, but {reason}{fix}")
        }
        _ => Ok(()),
    }
}

impl Run {
    fn start_probes(&mut self, plan: &Plan, clock: Clock) -> Result<(Kernel, Vec<Lack>), Lack> {
        if let Some(lack) =
            plan.without_probes.clone().or_else(|| host::needs(self.caller).into_iter().find_map(|need| need.lack))
        {
            return Err(lack);
        }
        let started = Cgroup::folder_of(self.caller).and_then(|parent| {
            Cgroup::clear_abandoned(&parent);
            Kernel::start(self.cgroup.insert(Cgroup::create_in(&parent)?), plan.ring_bytes, clock)
        });
        // A busy sandbox must not starve its own recorder.
        let _ = rustix::process::nice(-10);
        started.map_err(unforeseen)
    }

    fn listen(&mut self, path: PathBuf, user: User, clock: Clock) -> Result<Ingest> {
        let listener = socket::listen_at(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        // Senders are told apart by who they are, not by the socket's mode.
        fs::set_permissions(self.socket.insert(path), fs::Permissions::from_mode(0o666))?;
        let mut ingest = Ingest::new(clock);
        ingest.senders = Senders { uid: user.uid, cgroup: self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned()) };
        ingest.listen(listener)?;
        if let Err(error) = socket::listen_for_descendants(self.caller).and_then(|beacon| ingest.listen(beacon)) {
            log::warn!("a tap that is given no environment may not find this run: {error}");
        }
        Ok(ingest)
    }

    fn admit(&mut self, command: u32) -> Result<(), Lack> {
        self.as_root(|run| run.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.admit(command))).map_err(unforeseen)
    }

    /// Records until the run is over, and returns what it leaves running.
    fn follow(&self, collector: &mut Collector, control: &UnixStream) -> Vec<Survivor> {
        while !collector.turn(Some(control.as_fd()), None) {}
        let (mut control, mut deadline) = (Some(control), None);
        let (mut has_request, mut next_check) = (true, Instant::now());
        loop {
            if has_request {
                match control.and_then(control::receive) {
                    Some(Request::Finish { wait: false }) => deadline = Some(Instant::now() + GRACE),
                    Some(_) => {}
                    // The sandbox can kill `run`, its own parent. That must not end the recording.
                    None => control = None,
                }
            }
            if Instant::now() >= next_check {
                let survivors = self.survivors();
                if survivors.is_empty() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    return survivors;
                }
                next_check = Instant::now() + CHECK_EVERY;
            }
            has_request = collector.turn(control.map(AsFd::as_fd), Some(CHECK_EVERY));
        }
    }

    fn survivors(&self) -> Vec<Survivor> {
        let pids = self.cgroup.as_ref().map_or_else(|| process::descendants(self.caller), Cgroup::members);
        let others = pids.into_iter().filter(|pid| *pid != std::process::id());
        others.filter_map(process::survivor).take(SURVIVORS_MAX).collect()
    }

    /// Sends what is left in the cgroup back to the caller's, and removes it.
    fn release(&mut self) {
        self.as_root(|run| run.cgroup = None);
    }

    fn as_root<T>(&mut self, act: impl FnOnce(&mut Run) -> T) -> T {
        let Some(user) = self.files_as else { return act(self) };
        User::ROOT.own_files();
        let outcome = act(self);
        user.own_files();
        outcome
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.release();
        drop(self.socket.take().map(fs::remove_file));
    }
}

fn unforeseen(error: anyhow::Error) -> Lack {
    host::no_kernel(format!("{error:#}"), Some("`sudo sandtrail doctor` says more".into()))
}
