//! Who each process is, as rules and findings speak of it.

use std::sync::Arc;

use crate::event::text::{file_name, head};
use crate::event::{Event, Kind, Net, Process, ProcessId, Proxy, Reason, Source, Time};
use crate::model::programs::{self, ScriptOperand};
use crate::model::{Overflow, ProcessLimits, ProcessTable, paths};

/// As many living processes as the probes can track, and the latest that have ended.
const LIMITS: ProcessLimits = ProcessLimits {
    total: 33 * 1024,
    ended: 1024,
};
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
        self.launcher = std::mem::replace(&mut self.name, head(name, NAME_MAX).into());
        if self.proxy.is_none() {
            self.proxy = process.proxy.clone();
        }
    }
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
    /// When the sandbox was first seen to use tools.
    pub first_call: Option<Time>,
}

impl Actors {
    pub fn new() -> Actors {
        Actors {
            processes: ProcessTable::new(LIMITS),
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
