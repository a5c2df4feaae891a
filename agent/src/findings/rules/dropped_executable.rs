//! `dropped-executable`: running a downloaded file, or a program that exists only in memory.

use std::sync::Arc;
use std::time::Duration;

use super::{ObservedEvent, Rule};
use crate::event::text::file_name;
use crate::event::{File, Kind, Net, Process, ProcessId, Severity, Time};
use crate::findings::deed::Deed;
use crate::findings::family::Member;
use crate::findings::rule_match::{Grouping, RuleMatch};
use crate::findings::verbs::RAN;
use crate::hash::fingerprint;
use crate::recent::Recent;

pub const NAME: &str = "dropped-executable";

const FILES_KEPT: usize = 16 * 1024;
const PROCESSES_KEPT: usize = 512;
/// The longest time between a shell opening a redirection's file and its command connecting.
const REDIRECTION_LEAD: Duration = Duration::from_secs(2);
const FETCHERS: &[&str] = &["curl", "nc", "ncat", "wget"];
/// These copy themselves into memory, so that a container cannot overwrite them.
const RUNTIMES: &[&str] = &["crun", "runc"];

/// A process's latest connection. Files that it then writes count as downloads.
struct DownloadSource {
    seq: u64,
    program: Arc<str>,
    net: Net,
    call: Option<Arc<str>>,
    is_package_manager: bool,
}

#[derive(Clone)]
struct ShellRedirect {
    file: u64,
    seq: u64,
    time: Time,
}

#[derive(Clone)]
struct Download {
    source: Arc<DownloadSource>,
    write_seq: u64,
}

pub struct DroppedExecutableRule {
    connected: Recent<ProcessId, Arc<DownloadSource>>,
    /// The last file that each shell opened for writing, as in `curl URL > file`.
    redirects: Recent<ProcessId, ShellRedirect>,
    /// Downloaded files, by a fingerprint of the path.
    downloads: Recent<u64, Download>,
}

impl DroppedExecutableRule {
    pub fn new() -> DroppedExecutableRule {
        DroppedExecutableRule {
            connected: Recent::new(PROCESSES_KEPT),
            redirects: Recent::new(PROCESSES_KEPT),
            downloads: Recent::new(FILES_KEPT),
        }
    }

    fn record_connect(&mut self, observed: &ObservedEvent, actor: &Member, net: &Net) {
        let source = Arc::new(DownloadSource {
            seq: observed.seq,
            program: actor.name.clone(),
            net: net.clone(),
            call: observed.event.call().cloned(),
            is_package_manager: actor.is_package_manager(),
        });
        if let Some(redirect) = self.redirects.take(&actor.id)
            && observed.event.time.since(redirect.time) < REDIRECTION_LEAD
            && actor.is_one_of(FETCHERS)
        {
            let download = Download {
                source: source.clone(),
                write_seq: redirect.seq,
            };
            self.downloads.insert(redirect.file, download);
        }
        self.connected.insert(actor.id, source);
    }

    fn record_write(&mut self, observed: &ObservedEvent, actor: &Member, path: &str) {
        let event = observed.event;
        let Some(file) = &event.file else { return };
        let key = path_key(path);
        if let Some(download) = self.written_download(observed, actor, file) {
            self.downloads.insert(key, download);
        } else if file.created || file.emptied || file.to.is_some() {
            self.downloads.take(&key);
        }
        if actor.is_shell && event.kind == Kind::FileOpen {
            let redirect = ShellRedirect {
                file: key,
                seq: observed.seq,
                time: event.time,
            };
            self.redirects.insert(actor.id, redirect);
        }
    }

    /// A write is a download if it renames or links one, or if its process has connected.
    fn written_download(
        &self,
        observed: &ObservedEvent,
        actor: &Member,
        file: &File,
    ) -> Option<Download> {
        if file.to.is_some()
            && let Some(download) = self.downloads.get(&path_key(&file.path))
        {
            return Some(download.clone());
        }
        let source = self.connected.get(&actor.id)?;
        // A long-lived server may connect for one call and write for another.
        if file.symbolic == Some(true) || source.call.as_ref() != observed.event.call() {
            return None;
        }
        Some(Download {
            source: source.clone(),
            write_seq: observed.seq,
        })
    }

    /// A shell's child inherits the redirection that the shell has just opened.
    fn record_fork(&mut self, child: &Member) {
        if let Some(parent) = &child.parent
            && let Some(redirect) = self.redirects.take(parent)
        {
            self.redirects.insert(child.id, redirect);
        }
    }

    fn check_exec(&self, process: &Process, actor: &Member) -> Option<RuleMatch> {
        let Some(path) = in_memory_path(process, actor) else {
            let mut paths = actor.script.iter().chain(&process.exe);
            return paths.find_map(|path| self.check_file(path));
        };
        let severity = if is_container_runtime(process) {
            Severity::Low
        } else {
            Severity::High
        };
        let advice =
            "That is memory, and no file that could be examined; find out what put it there.";
        Some(RuleMatch::new(NAME, severity, RAN[0], path.clone()).with_advice(advice))
    }

    fn check_file(&self, path: &Arc<str>) -> Option<RuleMatch> {
        let Download { source, write_seq } = self.downloads.get(&path_key(path))?;
        let severity = if source.is_package_manager {
            Severity::Low
        } else {
            Severity::Medium
        };
        let (program, endpoint) = (&source.program, source.net.endpoint());
        let mut matched = RuleMatch::new(NAME, severity, RAN[0], path.clone())
            .grouped_by(Grouping::Subject)
            .with_remark(format!(
                ", which {program} wrote after connecting to {endpoint}"
            ))
            .with_advice("Check that you trust that source.");
        matched.origin = Some(Box::new(source.net.clone()));
        matched.earlier_events = vec![source.seq, *write_seq];
        Some(matched)
    }
}

fn path_key(path: &str) -> u64 {
    fingerprint(&[path.as_bytes()])
}

/// The path of the process's script or program, if that exists only in memory.
fn in_memory_path<'a>(process: &'a Process, actor: &'a Member) -> Option<&'a Arc<str>> {
    match &actor.script {
        Some(script) if script.starts_with("/memfd:") => Some(script),
        _ if process.in_memory => process.exe.as_ref(),
        _ => None,
    }
}

fn is_container_runtime(process: &Process) -> bool {
    let argv0 = process.argv.iter().flatten().next();
    let invoked_as = argv0.map(|program| file_name(program));
    let name = process.name().unwrap_or_default();
    RUNTIMES.iter().any(|runtime| {
        invoked_as == Some(runtime) || name.starts_with(&format!("memfd:{runtime}_cloned"))
    })
}

impl Rule for DroppedExecutableRule {
    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        let actor = observed.actor?;
        if event.error.is_some() {
            return None;
        }
        match observed.deed {
            Deed::Run(process) => return self.check_exec(process, actor),
            // A sourced script, as in `. ./setup.sh`.
            Deed::Read(path) if actor.is_shell && path.ends_with(".sh") => {
                return self.check_file(path);
            }
            Deed::Write(path) => self.record_write(observed, actor, path),
            Deed::Nothing if event.kind == Kind::ProcessFork => self.record_fork(actor),
            // An agent's connection to its model does not make its files downloads.
            _ if event.is_housekeeping() => {}
            deed => self.record_connect(observed, actor, deed.egress()?),
        }
        None
    }
}
