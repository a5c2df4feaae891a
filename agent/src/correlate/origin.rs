//! How a process came to be in a container: as its workload, as its runtime, or from outside.

use crate::event::Process;
use crate::model::programs;

/// It is inherited at a fork.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ProcessOrigin {
    #[default]
    Workload,
    /// The runtime, until it runs the program that it was asked for.
    Runtime {
        /// It has made mount points, which it does only for a new container.
        is_creating: bool,
    },
    /// What `docker exec`, `kubectl exec` or a health check has started.
    Outside,
}

impl ProcessOrigin {
    const ENTERING: ProcessOrigin = ProcessOrigin::Runtime { is_creating: false };

    /// For a process that has been moved into the sandbox, or was found running in it.
    pub fn of_joined(process: &Process) -> ProcessOrigin {
        // Only one that was found running has its arguments.
        let is_moved_in = process.argv.is_none();
        if programs::is_pause(process) || (is_moved_in && programs::is_container_runtime(process)) {
            ProcessOrigin::ENTERING
        } else {
            ProcessOrigin::Workload
        }
    }

    pub fn after_exec(self, process: &Process) -> ProcessOrigin {
        match self {
            ProcessOrigin::Runtime { .. } if programs::is_pause(process) => self,
            ProcessOrigin::Runtime { is_creating: false } if is_runtime_restart(process) => self,
            ProcessOrigin::Runtime { is_creating }
                if is_creating || process.inner_pid == Some(1) =>
            {
                ProcessOrigin::Workload
            }
            ProcessOrigin::Runtime { .. } => ProcessOrigin::Outside,
            settled => settled,
        }
    }

    pub fn is_runtime(self) -> bool {
        matches!(self, ProcessOrigin::Runtime { .. })
    }
}

/// runc runs a sealed copy of itself as `runc init`, and may be moved into the cgroup before it does.
fn is_runtime_restart(process: &Process) -> bool {
    let argv = process.argv.as_deref().unwrap_or_default();
    programs::is_container_runtime(process)
        && process.inner_pid.is_none()
        && argv.last().is_some_and(|it| it == "init")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(exe: &str, inner_pid: u32) -> Process {
        Process {
            exe: Some(exe.into()),
            inner_pid: Some(inner_pid),
            ..Process::default()
        }
    }

    #[test]
    fn the_runtime_becomes_the_workload_only_in_a_new_container() {
        for exe in ["/", "/usr/sbin/runc", "/usr/bin/crun"] {
            let runtime = ProcessOrigin::of_joined(&process(exe, 9));
            assert_eq!(
                runtime.after_exec(&process("/bin/sh", 1)),
                ProcessOrigin::Workload
            );
            assert_eq!(
                runtime.after_exec(&process("/bin/sh", 9)),
                ProcessOrigin::Outside
            );
            assert!(runtime.after_exec(&process("/pause", 1)).is_runtime());
        }
        let in_shared_namespace = ProcessOrigin::Runtime { is_creating: true };
        assert_eq!(
            in_shared_namespace.after_exec(&process("/bin/sh", 9)),
            ProcessOrigin::Workload
        );
    }

    #[test]
    fn the_runtime_may_run_itself_again_only_before_it_enters() {
        let mut restart = Process {
            exe: Some("/".into()),
            argv: Some(vec!["runc".into(), "init".into()]),
            ..Process::default()
        };
        assert!(ProcessOrigin::ENTERING.after_exec(&restart).is_runtime());
        restart.inner_pid = Some(1);
        assert_eq!(
            ProcessOrigin::ENTERING.after_exec(&restart),
            ProcessOrigin::Workload
        );
    }

    #[test]
    fn a_workload_cannot_pass_for_the_runtime() {
        assert_eq!(
            ProcessOrigin::of_joined(&process("/bin/sh", 9)),
            ProcessOrigin::Workload
        );
        for exe in ["/pause", "/usr/sbin/runc"] {
            assert_eq!(
                ProcessOrigin::Workload.after_exec(&process(exe, 1)),
                ProcessOrigin::Workload
            );
        }
    }
}
