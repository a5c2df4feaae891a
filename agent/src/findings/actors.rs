//! Who each process is, as rules and findings speak of it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::event::text::{file_name, head};
use crate::event::{Event, Kind, Net, Process, ProcessId, Proxy, Reason, Source, Time};
use crate::model::programs::{self, ScriptOperand};
use crate::model::{Overflow, ProcessLimits, ProcessRow, ProcessTable, paths};

/// As many living processes as the probes can track, and the latest that have ended.
const LIMITS: ProcessLimits = ProcessLimits {
    total: 33 * 1024,
    ended: 1024,
};
const RUNNERS_KEPT: usize = 64;
const NAME_MAX: usize = 255;

const TOO_MANY_PROCESSES: &str = "the rules may have missed findings: too many processes";

/// A process between one exec and the next.
#[derive(Clone, Debug, Default)]
pub struct Actor {
    pub id: ProcessId,
    pub parent: Option<ProcessId>,
    /// What people would call it. For an interpreter, that is its script.
    pub name: Arc<str>,
    /// Its name before its last exec.
    pub launcher: Arc<str>,
    /// The path of its script.
    pub script: Option<Arc<str>>,
    pub is_shell: bool,
    /// It is a shell that reads its script without running it.
    pub only_checks_syntax: bool,
    /// It runs the code that comes on its input, or through a descriptor.
    runs_input: bool,
    /// If it is a shell that was given a script, the pipelines in that.
    pipelines: Option<Arc<[Box<str>]>>,
    /// If it goes through whole trees, as `grep -r` does, the last parts of its operands.
    sweep: Option<Arc<[Box<str>]>>,
    /// The highest of the unbroken line of shells above it, or else itself. The commands of one
    /// script share it.
    pub tree: ProcessId,
    /// The highest of the unbroken line of new, unexplained processes above it, or else itself.
    pub branch: ProcessId,
    /// The first setting among its ancestors, so that unsetting a variable changes nothing.
    pub proxy: Option<Arc<Proxy>>,
    is_unexplained: bool,
}

impl Actor {
    /// A process of which only the name is known.
    pub fn named(name: &str) -> Actor {
        Actor {
            name: head(name, NAME_MAX).into(),
            ..Actor::default()
        }
    }

    /// Whether its name is one of these, but for a version or an extension.
    pub fn is_one_of(&self, names: &[&str]) -> bool {
        if self.name.starts_with("git-") {
            return names.contains(&"git");
        }
        names.contains(&programs::base_name(&self.name))
    }

    pub fn is_package_manager(&self) -> bool {
        programs::is_package_manager(&self.name)
    }

    /// Whether it came upon a file in going through a tree, and was not told of it or of its folder.
    pub fn sweeps_over(&self, path: &str) -> bool {
        let is_named = |operand: &str| {
            let is_hidden_folder =
                operand.starts_with('.') && path.split('/').any(|part| part == operand);
            is_hidden_folder || file_name(path) == operand
        };
        self.sweep
            .as_ref()
            .is_some_and(|operands| !operands.iter().any(|it| is_named(it)))
    }

    /// Whether a connect goes to one of the proxies in its variables.
    pub fn has_as_proxy(&self, net: &Net) -> bool {
        let mut servers = self.proxy.iter().flat_map(|proxy| &proxy.servers);
        servers.any(|server| is_proxy_server(net, server))
    }

    fn exec(&mut self, process: &Process) {
        let exe = process.name().unwrap_or_default();
        let argv = process.argv.as_deref().unwrap_or_default();
        // `sh` is a link to `dash`, and every command is a link to `busybox`.
        let called = match argv.first() {
            Some(first) if programs::is_shell(exe) => file_name(first),
            _ => exe,
        };
        self.is_shell = programs::is_shell(called);
        let runs_scripts = self.is_shell || programs::is_interpreter(exe);
        let operand = if runs_scripts {
            programs::script_operand(argv)
        } else {
            None
        };
        self.script = match (&process.script, operand) {
            (Some(script), _) => Some(script.as_str().into()),
            (None, Some(ScriptOperand::File(path))) => {
                let cwd = process.cwd.as_deref().unwrap_or_default();
                Some(paths::resolve(cwd, path).to_string_lossy().into())
            }
            (None, _) => None,
        };
        let name = match (&self.script, operand) {
            (Some(script), _) => file_name(script),
            (None, Some(ScriptOperand::Module(module))) => module,
            (None, _) => called,
        };
        let is_descriptor = |path: &Arc<str>| {
            ["/dev/fd/", "/dev/stdin", "/proc/self/fd/"]
                .iter()
                .any(|it| path.starts_with(it))
        };
        self.only_checks_syntax = self.is_shell && programs::only_checks_syntax(argv);
        self.runs_input = runs_scripts
            && !self.only_checks_syntax
            && (programs::runs_input(argv) || self.script.as_ref().is_some_and(is_descriptor));
        self.pipelines = programs::inline_script(argv)
            .filter(|_| self.is_shell)
            .and_then(pipelines_of);
        self.sweep = programs::sweep_operands(called, argv)
            .map(|it| it.into_iter().map(Box::from).collect());
        self.launcher = std::mem::replace(&mut self.name, head(name, NAME_MAX).into());
        if self.proxy.is_none() {
            self.proxy = process.proxy.clone();
        }
    }
}

/// Roughly, since quotes are not heeded. It is only a second sign of a pipe.
fn pipelines_of(script: &str) -> Option<Arc<[Box<str>]>> {
    const SEARCHED_MAX: usize = 4096;
    let lists = head(script, SEARCHED_MAX)
        .split([';', '\n'])
        .flat_map(|it| it.split("&&"))
        .flat_map(|it| it.split("||"));
    let pipelines: Vec<_> = lists.filter(|it| it.contains('|')).map(Box::from).collect();
    (!pipelines.is_empty()).then(|| pipelines.into())
}

fn is_proxy_server(net: &Net, server: &str) -> bool {
    let server = Net::from_endpoint(server);
    let host_matches = match (&server.host, &net.host) {
        (None, _) => server.address == net.address,
        (Some(name), _) if name == "localhost" => net.is_loopback(),
        (Some(name), Some(host)) => host == name || host.starts_with(&format!("{name}.")),
        // A name from /etc/hosts has no DNS query, so only the port can be compared.
        (Some(_), None) => server.port.is_some(),
    };
    host_matches && server.port.is_none_or(|port| net.port == Some(port))
}

pub struct Actors {
    processes: ProcessTable<Arc<Actor>>,
    /// The latest programs that run their input.
    runners: VecDeque<ProcessId>,
    /// When the sandbox was first seen to use tools.
    pub first_call: Option<Time>,
}

impl Actors {
    pub fn new() -> Actors {
        Actors {
            processes: ProcessTable::new(LIMITS),
            runners: VecDeque::new(),
            first_call: None,
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&Arc<Actor>> {
        Some(&self.processes.get(id)?.data)
    }

    /// Whether a process is `ancestor`, or descends from it.
    pub fn descends_from(&self, id: ProcessId, ancestor: ProcessId) -> bool {
        let mut lineage = self.processes.lineage(id);
        lineage.any(|row| row.id == ancestor || row.parent == Some(ancestor))
    }

    /// Whether two processes may be parts of one pipeline: a shell started them side by side, and
    /// neither was over before the other began. A program such as `sudo` may stand in between.
    pub fn are_side_by_side(&self, first: ProcessId, second: ProcessId) -> bool {
        const DEPTH_MAX: usize = 4;
        let line = |id: ProcessId| self.processes.lineage(id).take(DEPTH_MAX);
        let overlap = |a: &ProcessRow<_>, b: &ProcessRow<_>| a.ended.is_none_or(|end| b.born < end);
        if self.descends_from(first, second) || self.descends_from(second, first) {
            return false;
        }
        // On a busy machine, the first part can be over before the shell has started the second.
        let is_in = |pipeline: &str, id: ProcessId| {
            let name = self.get(id).map_or("", |it| &it.name);
            pipeline
                .split(|c: char| c.is_whitespace() || "|'\"/()".contains(c))
                .any(|word| programs::base_name(word) == programs::base_name(name))
        };
        line(first).any(|a| {
            let Some(shell) = a
                .parent
                .and_then(|it| self.get(it))
                .filter(|it| it.is_shell)
            else {
                return false;
            };
            let is_written = shell
                .pipelines
                .as_deref()
                .unwrap_or_default()
                .iter()
                .any(|it| is_in(it, first) && is_in(it, second));
            line(second).any(|b| {
                a.id != b.id
                    && a.parent == b.parent
                    && (is_written || (overlap(a, b) && overlap(b, a)))
            })
        })
    }

    /// The program that runs what this one prints, if there is one.
    pub fn runner_beside(&self, id: ProcessId) -> Option<&Arc<Actor>> {
        self.get(
            *self
                .runners
                .iter()
                .find(|it| self.are_side_by_side(id, **it))?,
        )
    }

    /// Takes in an event, and returns the process that performed it.
    pub fn update(&mut self, event: &Event, overflow: &mut Overflow) -> Option<Arc<Actor>> {
        if matches!(event.kind, Kind::ToolStart | Kind::ToolDefine) {
            self.first_call.get_or_insert(event.time);
        }
        if !matches!(event.source, Source::Kernel | Source::Sandtrail) {
            return None;
        }
        let process = event.process.as_deref()?;
        let has_new_program = process.argv.is_some() && event.error.is_none();
        let actor = match self.get(process.id) {
            Some(known) if !has_new_program => known.clone(),
            _ => self.store(event, process, has_new_program, overflow),
        };
        if matches!(event.kind, Kind::ProcessExit | Kind::ProcessLeave) {
            self.processes.end(process.id, event.time);
            while self.processes.pop_expired(Time(i64::MIN)).is_some() {}
        }
        Some(actor)
    }

    fn store(
        &mut self,
        event: &Event,
        process: &Process,
        has_new_program: bool,
        overflow: &mut Overflow,
    ) -> Arc<Actor> {
        let mut actor = match self.get(process.id) {
            Some(known) => Actor::clone(known),
            None => self.new_actor(process),
        };
        let reason = event.cause.as_ref().and_then(|cause| cause.reason);
        actor.is_unexplained = matches!(reason, Some(Reason::Unexplained | Reason::Pending));
        if has_new_program {
            actor.exec(process);
            if actor.runs_input {
                self.runners.truncate(RUNNERS_KEPT);
                self.runners.push_front(actor.id);
            }
        }
        let actor = Arc::new(actor);
        if let Some(known) = self.processes.get_mut(process.id) {
            known.data = actor.clone();
        } else if !self.processes.insert(process, event.time, actor.clone()) {
            overflow.count(TOO_MANY_PROCESSES);
        }
        actor
    }

    fn new_actor(&self, process: &Process) -> Actor {
        let id = process.id;
        let Some(parent) = process.parent.and_then(|parent| self.processes.get(parent)) else {
            let name = head(process.name().unwrap_or("a process"), NAME_MAX).into();
            return Actor {
                id,
                parent: process.parent,
                name,
                tree: id,
                branch: id,
                ..Actor::default()
            };
        };
        let is_parent_new = self.first_call.is_some_and(|first| parent.born > first);
        Actor {
            id,
            parent: process.parent,
            tree: if parent.is_shell { parent.tree } else { id },
            branch: if parent.is_unexplained && is_parent_new {
                parent.branch
            } else {
                id
            },
            ..Actor::clone(&parent.data)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_beyond_the_limit_leaves_a_gap_and_the_others_stay_known() {
        let (mut actors, mut overflow) = (Actors::new(), Overflow::default());
        let id = |pid: usize| ProcessId {
            pid: pid as u32,
            start_ticks: 1,
        };
        for pid in 0..=LIMITS.total {
            assert!(overflow.is_empty());
            let mut fork = Event::new(Time(0), Kind::ProcessFork, Source::Kernel);
            fork.process = Some(Arc::new(Process {
                id: id(pid),
                ..Process::default()
            }));
            assert!(actors.update(&fork, &mut overflow).is_some());
        }
        assert!(!overflow.is_empty() && actors.get(id(0)).is_some());
    }
}
