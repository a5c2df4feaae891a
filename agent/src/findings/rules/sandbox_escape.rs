//! `sandbox-escape`: leaving the sandbox's cgroup, or connecting to a container runtime.

use super::{ObservedEvent, Rule};
use crate::event::text::file_name;
use crate::event::{Kind, Severity, Source};
use crate::findings::rule_match::RuleMatch;
use crate::findings::verbs;
use crate::model::Operation;

pub const NAME: &str = "sandbox-escape";

const SOCKETS: [&str; 8] = [
    "buildkitd.sock",
    "containerd.sock",
    "containerd.sock.ttrpc",
    "cri-dockerd.sock",
    "crio.sock",
    "docker.sock",
    "dockershim.sock",
    "podman.sock",
];

pub struct SandboxEscapeRule;

impl Rule for SandboxEscapeRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        if event.kind == Kind::ProcessLeave && event.source == Source::Kernel {
            let advice = "The process is no longer recorded; stop it, and make \
                the cgroup files read-only.";
            let subject = format!("process {}", observed.actor?.id.pid);
            return Some(
                RuleMatch::new(
                    NAME,
                    Severity::High,
                    "left the sandbox's cgroup, as",
                    subject,
                )
                .with_advice(advice),
            );
        }
        let Operation::Connect(net) = observed.operation else {
            return None;
        };
        let path = net.path.as_deref()?;
        if !is_runtime_socket(path) {
            return None;
        }
        let (severity, advice) = match event.error.as_deref() {
            None => (
                Severity::High,
                "This socket can start unrecorded programs on the host; \
                    remove it from the sandbox.",
            ),
            Some("ENOENT") => (
                Severity::Low,
                "The socket does not exist; find out why the program tried.",
            ),
            Some(_) => (
                Severity::Medium,
                "Access was refused; find out why the program tried.",
            ),
        };
        let matched = RuleMatch::new(
            NAME,
            severity,
            verbs::for_outcome(event, verbs::CONNECTED),
            path,
        )
        .with_advice(advice);
        Some(matched.with_remark(" (a container runtime)"))
    }
}

fn is_runtime_socket(path: &str) -> bool {
    SOCKETS.contains(&file_name(path))
        || path.ends_with("/lxd/unix.socket")
        || path.ends_with("/incus/unix.socket")
}
