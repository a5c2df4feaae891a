//! Reads the needs of a trail, event by event.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::needs::{
    Destination, NeededAccess, ObservedAccess, PolicyScope, REFUSALS, SandboxPlaces, WriteKind,
};
use crate::event::text::MASK;
use crate::event::{
    Access, Action, Cause, Event, File, Kind, Net, ProcessId, Protocol, Source, Time,
};
use crate::model::paths::{is_within, with_folders};
use crate::model::{ProcessLimits, ProcessTable};
use crate::trail::TrailReader;

/// Where bubblewrap builds a sandbox of the agent's own.
const SET_UP_FOLDERS: [&str; 2] = ["/newroot", "/oldroot"];
/// More connections than this that wait for their destination are taken by their address.
const OPEN_CONNECTIONS_MAX: usize = 16 * 1024;

const PROCESS_LIMITS: ProcessLimits = ProcessLimits {
    total: 64 * 1024,
    ended: 1024,
};

pub struct NeedReader {
    pub places: SandboxPlaces,
    /// There were no calls, so the whole sandbox stands for one command.
    pub lacks_calls: bool,
    /// Its sandbox judged single requests, by their methods and paths.
    pub had_inspected_requests: bool,
    scope: PolicyScope,
    new_folders: HashSet<Arc<str>>,
    /// The processes that are the agent itself, with its program.
    agents: HashMap<ProcessId, Option<Arc<str>>>,
    /// Each process's program.
    processes: ProcessTable<Option<Arc<str>>>,
    own_ports: HashSet<u16>,
    /// The connections that may yet name the host that they are for.
    open: HashMap<(ProcessId, u16), ObservedAccess>,
    has_own_proxy: bool,
    out: Vec<ObservedAccess>,
}

impl NeedReader {
    pub fn new(reader: &mut TrailReader, scope: PolicyScope) -> Result<NeedReader> {
        let workspace = reader.workspace_at_start()?;
        Ok(NeedReader {
            places: workspace
                .as_ref()
                .map(SandboxPlaces::of_run)
                .unwrap_or_default(),
            lacks_calls: !reader.has_call(|_| true),
            had_inspected_requests: false,
            scope,
            new_folders: HashSet::default(),
            agents: HashMap::default(),
            processes: ProcessTable::new(PROCESS_LIMITS),
            own_ports: HashSet::default(),
            open: HashMap::default(),
            has_own_proxy: false,
            out: Vec::new(),
        })
    }

    pub fn for_each(
        &mut self,
        reader: &mut TrailReader,
        mut visit: impl FnMut(ObservedAccess, &SandboxPlaces) -> Result<()>,
    ) -> Result<()> {
        reader.for_each(|entry| {
            self.add(&entry.event);
            self.out
                .drain(..)
                .try_for_each(|found| visit(found, &self.places))
        })?;
        let mut unclosed: Vec<_> = self.open.drain().collect();
        unclosed.sort_by_key(|(connection, _)| *connection);
        unclosed
            .into_iter()
            .try_for_each(|(_, found)| visit(found, &self.places))
    }

    fn add(&mut self, event: &Event) {
        self.places.learn(event);
        self.track(event);
        let has_failed = event
            .error
            .as_deref()
            .is_some_and(|it| !REFUSALS.contains(&it));
        if has_failed || !self.is_in_scope(event) {
            return;
        }
        let detail = event.detail();
        match (event.kind, &event.file, &detail.net) {
            (Kind::Finding | Kind::Gap | Kind::LogEntry, ..) => {}
            (_, Some(file), _) => self.add_file(event, file),
            (_, _, Some(net)) => self.add_net(event, net),
            (Kind::ProcessExec, ..) => {
                let Some(process) = event.process.as_ref().filter(|it| !it.in_memory) else {
                    return;
                };
                for path in process
                    .exe
                    .clone()
                    .into_iter()
                    .chain(process.script.as_deref().map(Arc::from))
                {
                    self.add_path(
                        ObservedAccess::by(event, NeededAccess::Read(path.clone())),
                        &path,
                    );
                }
            }
            // The agent reached its model through sandtrail's proxy, and without that goes there itself.
            (Kind::InferenceEnd, ..) if event.source == Source::Proxy => {
                let host = detail.inference.as_ref().and_then(|it| it.host.as_deref());
                if let Some(mut destination) =
                    host.and_then(|it| Destination::of(&Net::from_endpoint(it)))
                {
                    destination.port.get_or_insert(443);
                    self.out.push(ObservedAccess {
                        cause: Some(Arc::new(Cause::harness_of("the agent"))),
                        program: self.agents.values().flatten().min().cloned(),
                        ..ObservedAccess::new(NeededAccess::Connect(destination))
                    });
                }
            }
            _ => {}
        }
    }

    /// Notes what later needs depend on, whoever does it.
    fn track(&mut self, event: &Event) {
        if event.error.is_some() {
            return;
        }
        if event.kind.family() == "process"
            && let Some(process) = &event.process
        {
            if matches!(event.kind, Kind::ProcessExit | Kind::ProcessLeave) {
                self.processes.end(process.id, event.time);
                while self.processes.pop_expired(Time(i64::MIN)).is_some() {}
            } else if self.processes.insert(process, event.time, None)
                && let Some(row) = self.processes.get_mut(process.id)
            {
                row.data.clone_from(&process.exe);
            }
        }
        match (event.kind, &event.file, &event.process) {
            (Kind::FileMkdir, Some(file), _) if self.new_folder_of(&file.path).is_none() => {
                self.new_folders.insert(file.path.clone());
            }
            (
                Kind::FileRename,
                Some(File {
                    path, to: Some(to), ..
                }),
                _,
            ) if self.new_folders.contains(path) => {
                self.new_folders.insert(to.clone());
            }
            (Kind::ProcessExec | Kind::ProcessJoin, _, Some(process))
                if process.agent.is_some() =>
            {
                self.agents.insert(process.id, process.exe.clone());
            }
            (Kind::NetListen, ..) => self
                .own_ports
                .extend(event.detail().net.as_ref().and_then(|net| net.port)),
            (Kind::SandboxStart, ..) => {
                self.has_own_proxy |= event
                    .detail()
                    .coverage
                    .as_ref()
                    .is_some_and(|it| it.inference);
            }
            _ => {}
        }
    }

    fn is_in_scope(&self, event: &Event) -> bool {
        let owner = event
            .cause
            .as_ref()
            .and_then(|cause| cause.owner.as_deref());
        if matches!(owner, Some("sandtrail" | Cause::RUNTIME)) {
            return false;
        }
        if self.scope == PolicyScope::Agent {
            return true;
        }
        // The agent's own sandbox makes room for its wrappers.
        if event.file.as_ref().is_some_and(|file| file.wrapper) {
            return false;
        }
        let is_by_agent = event
            .process
            .as_ref()
            .is_some_and(|it| self.agents.contains_key(&it.id));
        if is_by_agent && self.scope == PolicyScope::Commands {
            return false;
        }
        match &event.cause {
            Some(cause) if !self.lacks_calls => cause.calls().next().is_some(),
            _ => self.lacks_calls && owner.is_none() && event.kind != Kind::InferenceEnd,
        }
    }

    fn add_file(&mut self, event: &Event, file: &File) {
        let mut write = |path: &Arc<str>, write: WriteKind| {
            let is_inexact = file.truncated || file.escaped;
            self.add_path(
                ObservedAccess {
                    write,
                    is_inexact,
                    ..ObservedAccess::by(event, NeededAccess::Write(path.clone()))
                },
                path,
            );
        };
        match (event.kind, &file.to) {
            (Kind::FileRename, Some(to)) => {
                write(&file.path, WriteKind::Replace);
                write(to, WriteKind::Replace);
            }
            (Kind::FileLink, Some(to)) => write(to, WriteKind::Create),
            (Kind::FileDelete, _) => write(&file.path, WriteKind::Replace),
            (Kind::FileMkdir | Kind::FileMknod, _) => write(&file.path, WriteKind::Create),
            _ if file.created || is_nameless(&file.path) => write(&file.path, WriteKind::Create),
            _ if file.access != Some(Access::Read) => write(&file.path, WriteKind::InPlace),
            _ => {
                let is_inexact = file.truncated || file.escaped;
                self.add_path(
                    ObservedAccess {
                        is_inexact,
                        ..ObservedAccess::by(event, NeededAccess::Read(file.path.clone()))
                    },
                    &file.path,
                );
            }
        }
    }

    fn add_path(&mut self, mut found: ObservedAccess, path: &str) {
        let is_no_file = path.starts_with("/memfd:")
            || path.starts_with("/pipe:")
            || path.starts_with("/socket:");
        if !path.starts_with('/')
            || is_no_file
            || SET_UP_FOLDERS.iter().any(|it| is_within(path, it))
        {
            return;
        }
        found.is_inexact |= path.contains(MASK);
        found.new_folder = self.new_folder_of(path).cloned();
        self.out.push(found);
    }

    fn new_folder_of(&self, path: &str) -> Option<&Arc<str>> {
        if self.new_folders.is_empty() {
            return None;
        }
        with_folders(path)
            .filter_map(|folder| self.new_folders.get(folder))
            .last()
    }

    fn add_net(&mut self, event: &Event, net: &Net) {
        if event.kind == Kind::NetClose {
            self.out
                .extend(event.connection().and_then(|it| self.open.remove(&it)));
            return;
        }
        if let Some(path) = &net.path {
            if !event.routine && matches!(event.kind, Kind::NetConnect | Kind::NetListen) {
                self.out.push(ObservedAccess::by(
                    event,
                    NeededAccess::UnixSocket(path.clone()),
                ));
            }
            return;
        }
        let is_contact = matches!(
            event.kind,
            Kind::NetConnect | Kind::NetDestination | Kind::PolicyDecision
        );
        let is_own_server = net.is_loopback()
            && net.proxy.is_none()
            && (net.port.is_some_and(|port| self.own_ports.contains(&port))
                || (self.has_own_proxy && event.is_housekeeping()));
        // A program connects a datagram socket to port 0 only to learn its own address.
        if !is_contact || is_own_server || net.relayed || net.is_dns_lookup() || net.port == Some(0)
        {
            return;
        }
        let Some(destination) = Destination::of(net) else {
            return;
        };
        let lineage = event
            .process
            .iter()
            .flat_map(|it| self.processes.lineage(it.id).skip(1));
        let mut found = ObservedAccess {
            ancestors: lineage.filter_map(|row| row.data.clone()).collect(),
            address: net.address.filter(|_| net.proxy.is_none()),
            is_tcp: net.protocol == Protocol::Tcp,
            can_use_proxy: event.kind != Kind::NetConnect,
            ..ObservedAccess::by(event, NeededAccess::Connect(destination))
        };
        if let Some(policy) = &event.detail().policy {
            // The connection itself was allowed, and has a verdict of its own.
            if policy
                .engine
                .as_ref()
                .is_some_and(|engine| engine.starts_with("l7"))
            {
                self.had_inspected_requests = true;
                return;
            }
            found.was_denied = policy.action == Action::Deny;
            found.program = found.program.or(policy.program.as_deref().map(Arc::from));
        }
        match event.connection() {
            Some(connection)
                if event.kind == Kind::NetConnect && self.open.len() < OPEN_CONNECTIONS_MAX =>
            {
                self.out.extend(self.open.insert(connection, found));
            }
            connection => {
                let connect = connection.and_then(|it| self.open.remove(&it));
                if net.proxy.is_none() {
                    found.address = found.address.or(connect.and_then(|it| it.address));
                }
                self.out.push(found);
            }
        }
    }
}

/// The kernel names a file that was opened with `O_TMPFILE` by its inode.
fn is_nameless(path: &str) -> bool {
    path.rsplit_once("/#")
        .is_some_and(|(_, inode)| inode.parse::<u64>().is_ok())
}
