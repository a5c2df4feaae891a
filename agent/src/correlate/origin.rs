//! How a process came to be in a container: as its workload, as its runtime, or from outside.

use crate::event::Process;
use crate::model::programs;

/// It is inherited at a fork.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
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

impl Origin {
    const ENTERING: Origin = Origin::Runtime { is_creating: false };

    /// For a process that has been moved into the sandbox, or was found running in it.
    pub fn of_joined(process: &Process) -> Origin {
        // Only one that was found running has its arguments.
        let is_moved_in = process.argv.is_none();
        if programs::is_pause(process) || (is_moved_in && programs::is_container_runtime(process)) {
            Origin::ENTERING
        } else {
            Origin::Workload
        }
    }

    pub fn after_exec(self, process: &Process) -> Origin {
        match self {
            Origin::Runtime { .. } if programs::is_pause(process) => self,
            Origin::Runtime { is_creating: false } if is_runtime_restart(process) => self,
            Origin::Runtime { is_creating } if is_creating || process.inner_pid == Some(1) => {
                Origin::Workload
            }
            Origin::Runtime { .. } => Origin::Outside,
            settled => settled,
        }
    }

    pub fn is_runtime(self) -> bool {
        matches!(self, Origin::Runtime { .. })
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
            let runtime = Origin::of_joined(&process(exe, 9));
            assert_eq!(runtime.after_exec(&process("/bin/sh", 1)), Origin::Workload);
            assert_eq!(runtime.after_exec(&process("/bin/sh", 9)), Origin::Outside);
            assert!(runtime.after_exec(&process("/pause", 1)).is_runtime());
        }
        let in_shared_namespace = Origin::Runtime { is_creating: true };
        assert_eq!(
            in_shared_namespace.after_exec(&process("/bin/sh", 9)),
            Origin::Workload
        );
    }

    #[test]
    fn the_runtime_may_run_itself_again_only_before_it_enters() {
        let mut restart = Process {
            exe: Some("/".into()),
            argv: Some(vec!["runc".into(), "init".into()]),
            ..Process::default()
        };
        assert!(Origin::ENTERING.after_exec(&restart).is_runtime());
        restart.inner_pid = Some(1);
        assert_eq!(Origin::ENTERING.after_exec(&restart), Origin::Workload);
    }

    #[test]
    fn a_workload_cannot_pass_for_the_runtime() {
        assert_eq!(Origin::of_joined(&process("/bin/sh", 9)), Origin::Workload);
        for exe in ["/pause", "/usr/sbin/runc"] {
            assert_eq!(
                Origin::Workload.after_exec(&process(exe, 1)),
                Origin::Workload
            );
        }
    }
}
