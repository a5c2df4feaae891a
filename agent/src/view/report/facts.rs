//! Collects the hosts, programs, model requests and problems that the report shows.

use std::sync::Arc;

use foldhash::HashMap;

use crate::event::{Access, Action, Coverage, Event, Inference, Kind, ProcessId, Source, Time};
use crate::findings::baseline::ItemExtractor;
use crate::model::programs::argv_without_wrapper;
use crate::view::describe::{describe, describe_line};
use crate::view::filter::is_hidden_by_default;
use crate::view::text::{self, clip, command_line, count, escape, number};

pub const HOSTS_MAX: usize = 2000;
const PATHS_MAX: usize = 100_000;
pub const PROGRAMS_PER_CALL_MAX: usize = 200;
const PROGRAMS_MAX: usize = 20_000;
const CALLS_PER_HOST_MAX: usize = 3;
const PROBLEMS_MAX: usize = 200;
const LINE_WIDTH: usize = 400;

#[derive(Default)]
pub struct ReportFacts {
    pub ended: Time,
    pub paths: ItemExtractor,
    pub coverage: Option<Coverage>,
    pub requests: Vec<(Time, Inference)>,
    /// The call that last changed each path.
    pub last_changed_by: HashMap<Arc<str>, Arc<str>>,
    pub hosts: HashMap<String, HostActivity>,
    /// By call. `None` holds those that belong to no call and are not housekeeping.
    pub programs: HashMap<Option<Arc<str>>, Vec<ProgramRun>>,
    running: HashMap<ProcessId, (Option<Arc<str>>, usize)>,
    programs_kept: usize,
    /// Gaps, and changes of health.
    pub problems: Vec<(Time, String)>,
}

#[derive(Default)]
pub struct HostActivity {
    pub first: Time,
    pub connections: u64,
    pub failures: u64,
    pub last_error: Option<Arc<str>>,
    /// Bytes sent and received.
    pub bytes: [u64; 2],
    /// The first few calls that contacted it.
    pub calls: Vec<Arc<str>>,
    /// The agent that contacted it as housekeeping.
    pub owner: Option<Arc<str>>,
}

pub struct ProgramRun {
    pub id: ProcessId,
    pub depth: usize,
    pub parent: Option<usize>,
    pub line: String,
    /// How it ended, and whether its exit code was 0.
    pub exit: Option<(String, bool)>,
}

impl HostActivity {
    pub fn outcome(&self) -> String {
        let mut parts = Vec::new();
        if self.connections > 0 {
            parts.push(count(self.connections, "connection"));
        }
        if let Some(error) = &self.last_error {
            parts.push(format!(
                "{} failed ({})",
                number(self.failures),
                escape(error)
            ));
        }
        if self.bytes != [0, 0] {
            let [sent, received] = self.bytes.map(|bytes| match bytes {
                ..1024 => format!("{bytes} B"),
                _ => text::bytes(bytes),
            });
            parts.push(format!("{sent} sent, {received} received"));
        }
        if parts.is_empty() {
            "looked up".into()
        } else {
            parts.join(", ")
        }
    }
}

impl ReportFacts {
    pub fn add(&mut self, event: &Event) {
        let detail = event.detail();
        self.ended = self.ended.max(event.time);
        self.paths.record_start_folder(event);
        match (event.kind, &event.file) {
            (Kind::SandboxStart | Kind::SandboxStop, _) => {
                self.coverage.clone_from(&detail.coverage)
            }
            (Kind::InferenceEnd, _) => self.requests.extend(
                detail
                    .inference
                    .clone()
                    .map(|request| (event.time, request)),
            ),
            (Kind::Gap | Kind::Health, _) if self.problems.len() < PROBLEMS_MAX => {
                self.problems.push((event.time, describe_line(event)))
            }
            (Kind::NetConnect | Kind::NetClose | Kind::DnsQuery | Kind::PolicyDecision, _) => {
                self.add_host(event)
            }
            _ if event.source != Source::Kernel || event.error.is_some() => {}
            (Kind::ProcessExec, _) => self.add_exec(event),
            (Kind::ProcessExit, _) => self.add_exit(event),
            (_, Some(file))
                if file.access != Some(Access::Read) && self.last_changed_by.len() < PATHS_MAX =>
            {
                if let Some(call) = event.call() {
                    for path in file.to.iter().chain([&file.path]) {
                        self.last_changed_by.insert(path.clone(), call.clone());
                    }
                }
            }
            _ => {}
        }
    }

    fn add_host(&mut self, event: &Event) {
        let detail = event.detail();
        let net = detail.net.as_ref().filter(|net| !net.is_dns_lookup());
        let name = match (net, &detail.dns) {
            (Some(net), _) => net.endpoint(),
            (None, Some(dns)) => dns.name.clone(),
            (None, None) => return,
        };
        let is_denied = detail
            .policy
            .as_ref()
            .is_some_and(|policy| policy.action == Action::Deny);
        // An allow decision with a cause belongs to a connection that the kernel has reported.
        if detail.policy.is_some() && !is_denied && event.cause.is_some() {
            return;
        }
        let may_add = event.kind != Kind::NetClose && self.hosts.len() < HOSTS_MAX;
        if !may_add && !self.hosts.contains_key(&name) {
            return;
        }
        let host = self.hosts.entry(name).or_insert_with(|| HostActivity {
            first: event.time,
            ..HostActivity::default()
        });
        match (event.kind, net) {
            (Kind::NetClose, Some(net)) => {
                let [sent, received] = &mut host.bytes;
                *sent = sent.saturating_add(net.bytes_sent.unwrap_or(0));
                *received = received.saturating_add(net.bytes_received.unwrap_or(0));
            }
            (Kind::NetClose | Kind::DnsQuery, _) => {}
            _ if is_denied || event.error.is_some() => {
                host.failures += 1;
                host.last_error = Some(event.error.clone().unwrap_or("denied".into()));
            }
            _ => host.connections += 1,
        }
        if host.owner.is_none()
            && let Some(cause) = &event.cause
        {
            host.owner.clone_from(&cause.owner);
        }
        if let Some(call) = event.call()
            && host.calls.len() < CALLS_PER_HOST_MAX
            && !host.calls.contains(call)
        {
            host.calls.push(call.clone());
        }
    }

    fn add_exit(&mut self, event: &Event) {
        if let Some(process) = &event.process
            && let Some(exit) = &event.detail().exit
            && let Some((call, index)) = self.running.remove(&process.id)
            && let Some(programs) = self.programs.get_mut(&call)
            && let Some(program) = programs.get_mut(index)
        {
            program.exit = Some((describe(event).object, exit.code == Some(0)));
        }
    }

    fn add_exec(&mut self, event: &Event) {
        if is_hidden_by_default(event) {
            return;
        }
        let Some(process) = &event.process else {
            return;
        };
        let Some(argv) = argv_without_wrapper(process) else {
            return;
        };
        let call = event.call().cloned();
        let list = self.programs.entry(call.clone()).or_default();
        if list.len() >= PROGRAMS_PER_CALL_MAX || self.programs_kept >= PROGRAMS_MAX {
            return;
        }
        let index_in_call = |id: &ProcessId| match self.running.get(id) {
            Some((its_call, index)) if *its_call == call => Some(*index),
            _ => None,
        };
        // A process that runs one program after another is shown beneath itself.
        let parent = index_in_call(&process.id).or_else(|| index_in_call(process.parent.as_ref()?));
        let depth = parent
            .and_then(|parent| list.get(parent))
            .map_or(0, |parent| parent.depth + 1);
        list.push(ProgramRun {
            id: process.id,
            depth,
            parent,
            line: clip(&escape(&command_line(&argv)), LINE_WIDTH),
            exit: None,
        });
        self.running.insert(process.id, (call, list.len() - 1));
        self.programs_kept += 1;
    }
}
