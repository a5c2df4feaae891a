//! Running what came over the network, or what is in no file.

use std::sync::Arc;
use std::time::Duration;

use super::{ObservedEvent, Rule};
use crate::event::text::file_name;
use crate::event::{Kind, Net, Process, ProcessId, Severity, Time};
use crate::findings::deed::Deed;
use crate::findings::family::Member;
use crate::findings::rule_match::{Grouping, RuleMatch};
use crate::findings::verbs::RAN;
use crate::hash::fingerprint;
use crate::recent::Recent;

pub const NAME: &str = "dropped-executable";

const FILES_KEPT: usize = 16 * 1024;
const PROCESSES_KEPT: usize = 512;
/// A shell opens the file of a redirection no longer than this before its command connects.
const REDIRECTION_LEAD: Duration = Duration::from_secs(2);
const FETCHERS: &[&str] = &["curl", "nc", "ncat", "wget"];
/// They copy themselves into memory, so that a container cannot overwrite them.
const RUNTIMES: &[&str] = &["crun", "runc"];

/// A connection, by a process that may go on to write what it gets.
struct DownloadSource {
    seq: u64,
    program: Arc<str>,
    net: Net,
    call: Option<Arc<str>>,
    is_a_package: bool,
}

#[derive(Clone)]
struct ShellRedirect {
    file: u64,
    seq: u64,
    time: Time,
}

pub struct DroppedExecutableRule {
    connected: Recent<ProcessId, Arc<DownloadSource>>,
    /// The last file that each shell opened, which its next command may have as its output.
    outputs: Recent<ProcessId, ShellRedirect>,
    /// By a fingerprint of the path, each with the `seq` of its write.
    downloads: Recent<u64, (Arc<DownloadSource>, u64)>,
}

impl DroppedExecutableRule {
    pub fn new() -> DroppedExecutableRule {
        let (connected, outputs) = (Recent::new(PROCESSES_KEPT), Recent::new(PROCESSES_KEPT));
        DroppedExecutableRule {
            connected,
            outputs,
            downloads: Recent::new(FILES_KEPT),
        }
    }

    fn record_connect(
        &mut self,
        ObservedEvent { seq, event, .. }: &ObservedEvent,
        actor: &Member,
        net: &Net,
    ) {
        let (program, call, is_a_package) = (
            actor.name.clone(),
            event.call().cloned(),
            actor.is_package_manager(),
        );
        let origin = Arc::new(DownloadSource {
            seq: *seq,
            program,
            net: net.clone(),
            call,
            is_a_package,
        });
        let output = self
            .outputs
            .take(&actor.id)
            .filter(|output| event.time.since(output.time) < REDIRECTION_LEAD);
        if let Some(output) = output.filter(|_| actor.is_one_of(FETCHERS)) {
            self.downloads
                .insert(output.file, (origin.clone(), output.seq));
        }
        self.connected.insert(actor.id, origin);
    }

    fn record_write(
        &mut self,
        ObservedEvent { seq, event, .. }: &ObservedEvent,
        actor: &Member,
        path: &str,
    ) {
        let (Some(file), key) = (&event.file, name(path)) else {
            return;
        };
        // A long-lived server writes for one call, and connects for another.
        let own = self
            .connected
            .get(&actor.id)
            .filter(|origin| origin.call.as_ref() == event.call());
        let earlier = file
            .to
            .as_ref()
            .and_then(|_| self.downloads.get(&name(&file.path)).cloned());
        match earlier.or(own
            .filter(|_| file.symbolic != Some(true))
            .map(|origin| (origin.clone(), *seq)))
        {
            Some(download) => self.downloads.insert(key, download),
            None if file.created || file.emptied || file.to.is_some() => {
                drop(self.downloads.take(&key))
            }
            None => {}
        }
        if actor.is_shell && event.kind == Kind::FileOpen {
            self.outputs.insert(
                actor.id,
                ShellRedirect {
                    file: key,
                    seq: *seq,
                    time: event.time,
                },
            );
        }
    }

    fn run(&self, process: &Process, actor: &Member) -> Option<RuleMatch> {
        let script_in_memory = actor
            .script
            .as_ref()
            .filter(|script| script.starts_with("/memfd:"));
        if let Some(path) = script_in_memory.or(process.exe.as_ref().filter(|_| process.in_memory))
        {
            let called = process
                .argv
                .iter()
                .flatten()
                .next()
                .map(|program| file_name(program));
            let is_a_runtime = RUNTIMES.iter().any(|it| {
                called == Some(it)
                    || process
                        .name()
                        .is_some_and(|name| name.starts_with(&format!("memfd:{it}_cloned")))
            });
            let severity = if is_a_runtime {
                Severity::Low
            } else {
                Severity::High
            };
            let advice =
                "That is memory, and no file that could be examined; find out what put it there.";
            return Some(RuleMatch::new(NAME, severity, RAN[0], path.clone()).with_advice(advice));
        }
        actor
            .script
            .iter()
            .chain(&process.exe)
            .find_map(|path| self.run_file(path))
    }

    fn run_file(&self, path: &Arc<str>) -> Option<RuleMatch> {
        let (origin, written) = self.downloads.get(&name(path))?;
        let severity = if origin.is_a_package {
            Severity::Low
        } else {
            Severity::Medium
        };
        let matched =
            RuleMatch::new(NAME, severity, RAN[0], path.clone()).grouped_by(Grouping::Subject);
        Some(RuleMatch {
            remark: format!(
                ", which {} wrote after connecting to {}",
                origin.program,
                origin.net.endpoint()
            ),
            origin: Some(Box::new(origin.net.clone())),
            earlier_events: vec![origin.seq, *written],
            ..matched.with_advice("Check that you trust that source.")
        })
    }
}

fn name(path: &str) -> u64 {
    fingerprint(&[path.as_bytes()])
}

impl Rule for DroppedExecutableRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let actor = observed.actor.filter(|_| observed.event.error.is_none())?;
        match observed.deed {
            Deed::Run(process) => return self.run(process, actor),
            // As by `. ./setup.sh`.
            Deed::Read(path) if actor.is_shell && path.ends_with(".sh") => {
                return self.run_file(path);
            }
            Deed::Write(path) => self.record_write(observed, actor, path),
            Deed::Nothing if observed.event.kind == Kind::ProcessFork => {
                let output = self.outputs.take(&actor.parent?)?;
                self.outputs.insert(actor.id, output);
            }
            // An agent's talk with its model does not make a download of each file that it writes.
            deed => self.record_connect(
                observed,
                actor,
                deed.egress()
                    .filter(|_| !observed.event.is_housekeeping())?,
            ),
        }
        None
    }
}
