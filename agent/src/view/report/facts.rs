//! What the report needs of the events, beyond the summary and the calls.

use std::sync::Arc;

use foldhash::HashMap;

use crate::correlate::profiles;
use crate::event::{Access, Action, Coverage, Event, Inference, Kind, ProcessId, Source, Time};
use crate::findings::baseline::ItemExtractor;
use crate::view::describe::{describe, sentence};
use crate::view::filter::is_folded;
use crate::view::text::{self, clip, command_line, count, inert, number};

const HOSTS_MAX: usize = 2000;
const PATHS_MAX: usize = 100_000;
/// Of one call, and of all.
pub const PROGRAMS_MAX: [usize; 2] = [200, 20_000];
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
    /// By call; with `None`, those that are no call's and no known housekeeping.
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
    /// Sent, and received.
    pub bytes: [u64; 2],
    /// The first few.
    pub calls: Vec<Arc<str>>,
    /// The agent that went there for its own purposes.
    pub owner: Option<Arc<str>>,
}

pub struct ProgramRun {
    pub id: ProcessId,
    pub depth: usize,
    pub parent: Option<usize>,
    pub line: String,
    /// How it ended, and whether that was well.
    pub exit: Option<(String, bool)>,
}

impl HostActivity {
    pub fn outcome(&self) -> String {
        let refusal = self
            .last_error
            .as_ref()
            .map(|error| format!("{} failed ({})", number(self.failures), inert(error)));
        let made = (self.connections > 0).then(|| count(self.connections, "connection"));
        let [sent, received] = self.bytes.map(|bytes| {
            if bytes < 1024 {
                format!("{bytes} B")
            } else {
                text::bytes(bytes)
            }
        });
        let traffic = (self.bytes != [0, 0]).then(|| format!("{sent} sent, {received} received"));
        let parts: Vec<_> = [made, refusal, traffic].into_iter().flatten().collect();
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
                self.problems.push((event.time, sentence(event)))
            }
            (Kind::NetConnect | Kind::NetClose | Kind::DnsQuery | Kind::PolicyDecision, _) => {
                self.add_host(event)
            }
            _ if event.source != Source::Kernel || event.error.is_some() => {}
            (Kind::ProcessExec | Kind::ProcessExit, _) => self.add_program(event),
            (_, Some(file))
                if file.access != Some(Access::Read) && self.last_changed_by.len() < PATHS_MAX =>
            {
                let paths = file.to.iter().chain([&file.path]).cloned();
                self.last_changed_by
                    .extend(paths.filter_map(|path| Some((path, event.call()?.clone()))));
            }
            _ => {}
        }
    }

    fn add_host(&mut self, event: &Event) {
        let detail = event.detail();
        let net = detail.net.as_ref().filter(|net| !net.is_a_lookup());
        let Some(name) = net
            .map(|net| net.endpoint())
            .or(detail.dns.as_ref().map(|dns| dns.name.clone()))
        else {
            return;
        };
        // The kernel has told of a connection that a verdict is joined to.
        let is_denial = detail
            .policy
            .as_ref()
            .map(|policy| policy.action == Action::Deny);
        let may_be_new = event.kind != Kind::NetClose && self.hosts.len() < HOSTS_MAX;
        if !(may_be_new || self.hosts.contains_key(&name))
            || (is_denial == Some(false) && event.cause.is_some())
        {
            return;
        }
        let host = self.hosts.entry(name).or_insert_with(|| HostActivity {
            first: event.time,
            ..HostActivity::default()
        });
        match (
            event.kind,
            event
                .error
                .clone()
                .or(is_denial.filter(|it| *it).map(|_| "denied".into())),
        ) {
            (Kind::NetClose, _) => {
                let moved = net.map_or([None; 2], |net| [net.bytes_sent, net.bytes_received]);
                host.bytes =
                    [0, 1].map(|way| host.bytes[way].saturating_add(moved[way].unwrap_or(0)));
            }
            (Kind::DnsQuery, _) => {}
            (_, Some(error)) => (host.failures, host.last_error) = (host.failures + 1, Some(error)),
            (_, None) => host.connections += 1,
        }
        host.owner = host
            .owner
            .take()
            .or_else(|| event.cause.as_ref()?.owner.clone());
        host.calls.extend(
            event
                .call()
                .filter(|call| host.calls.len() < 3 && !host.calls.contains(call))
                .cloned(),
        );
    }

    fn add_program(&mut self, event: &Event) {
        let Some(process) = &event.process else {
            return;
        };
        if let Some(exit) = &event.detail().exit {
            let program = self
                .running
                .remove(&process.id)
                .and_then(|(call, at)| self.programs.get_mut(&call)?.get_mut(at));
            return program
                .into_iter()
                .for_each(|it| it.exit = Some((describe(event).object, exit.code == Some(0))));
        }
        let Some(argv) = process
            .argv
            .as_deref()
            .and_then(profiles::without_wrapper)
            .filter(|_| !is_folded(event))
        else {
            return;
        };
        let call = event.call().cloned();
        let list = self.programs.entry(call.clone()).or_default();
        if list.len() < PROGRAMS_MAX[0] && self.programs_kept < PROGRAMS_MAX[1] {
            // A process that runs one program after another is shown beneath itself.
            let place = |id: &ProcessId| {
                self.running
                    .get(id)
                    .filter(|(its, _)| *its == call)
                    .map(|(_, at)| *at)
            };
            let parent = place(&process.id).or_else(|| place(process.parent.as_ref()?));
            let depth = parent
                .and_then(|parent| list.get(parent))
                .map_or(0, |parent| parent.depth + 1);
            list.push(ProgramRun {
                id: process.id,
                depth,
                parent,
                line: clip(&inert(&command_line(&argv)), LINE_WIDTH),
                exit: None,
            });
            self.running.insert(process.id, (call, list.len() - 1));
            self.programs_kept += 1;
        }
    }
}
