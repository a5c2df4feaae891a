//! `dropped-executable`: running a downloaded file, or a program that exists only in memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{ObservedEvent, Rule, RuleContext};
use crate::bounded_cache::BoundedCache;
use crate::event::text::file_name;
use crate::event::{File, Kind, Net, Process, ProcessId, Severity, Time};
use crate::findings::actors::Actor;
use crate::findings::bounded_map::BoundedMap;
use crate::findings::rule_match::{Grouping, PendingFinding, RuleMatch};
use crate::findings::verbs::RAN;
use crate::hash::fingerprint;
use crate::model::{Operation, programs};

pub const NAME: &str = "dropped-executable";

const FILES_KEPT: usize = 16 * 1024;
const PIPED: &str = "piped into an interpreter";
const FETCHERS_KEPT: usize = 16;
const PROCESSES_KEPT: usize = 1024;
/// The longest time between a shell opening a redirection's file and its command connecting.
const REDIRECTION_LEAD: Duration = Duration::from_secs(2);
/// These copy themselves into memory, so that a container cannot overwrite them.
const RUNTIMES: &[&str] = &["crun", "runc"];

/// A process's latest connection. Files that it then writes count as downloads, and so do the files
/// that are copied or unpacked from those.
#[derive(Clone)]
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

/// Downloaded files, by a fingerprint of the path.
struct DownloadTable {
    /// What package managers wrote. An ordinary install overflows this, and running such a file is
    /// only a low finding, so these are kept apart and forgotten without a gap.
    packages: BoundedCache<u64, Download>,
    others: BoundedMap<u64, Download>,
}

impl DownloadTable {
    fn is_empty(&self) -> bool {
        self.others.is_empty() && self.packages.is_empty()
    }

    fn get(&self, key: &u64) -> Option<&Download> {
        self.others.get(key).or_else(|| self.packages.get(key))
    }

    fn remove(&mut self, key: &u64) {
        self.packages.remove(key);
        self.others.remove(key);
    }

    fn insert(&mut self, key: u64, download: Download, context: &RuleContext) {
        self.remove(&key);
        if download.source.is_package_manager {
            self.packages.insert(key, download);
        } else if self.others.insert(key, download).is_some() {
            context.report_overflow(NAME, "downloaded files", 1);
        }
    }
}

pub struct DroppedExecutableRule {
    connected: BoundedMap<ProcessId, Arc<DownloadSource>>,
    /// The last file that each shell opened for writing, as in `curl URL > file`.
    redirects: BoundedMap<ProcessId, ShellRedirect>,
    downloads: DownloadTable,
    /// The latest fetchers, whose output may be piped into a program that unpacks it.
    fetchers: VecDeque<(ProcessId, Arc<DownloadSource>)>,
}

impl DroppedExecutableRule {
    pub fn new() -> DroppedExecutableRule {
        DroppedExecutableRule {
            connected: BoundedMap::new(PROCESSES_KEPT),
            redirects: BoundedMap::new(PROCESSES_KEPT),
            fetchers: VecDeque::new(),
            downloads: DownloadTable {
                packages: BoundedCache::new(FILES_KEPT),
                others: BoundedMap::new(2 * FILES_KEPT),
            },
        }
    }

    fn record_connect(&mut self, observed: &ObservedEvent, actor: &Actor, net: &Net) {
        let source = Arc::new(DownloadSource {
            seq: observed.seq,
            program: actor.name.clone(),
            net: net.clone(),
            call: observed.event.call().cloned(),
            is_package_manager: actor.is_package_manager(),
        });
        if programs::is_fetcher(&actor.name) {
            self.fetchers.truncate(FETCHERS_KEPT);
            self.fetchers.push_front((actor.id, source.clone()));
        }
        self.set_source(observed, actor, source);
    }

    /// A program that copies or unpacks a download passes its source on.
    fn record_read(&mut self, observed: &ObservedEvent, actor: &Actor, path: &str) {
        let Some(Download { source, .. }) = self.downloads.get(&path_key(path)) else {
            return;
        };
        let source = Arc::new(DownloadSource {
            call: observed.event.call().cloned(),
            ..DownloadSource::clone(source)
        });
        // `tar` has a child of its own open a compressed archive.
        let parent = actor.parent.and_then(|it| observed.context.actors.get(it));
        if let Some(parent) = parent.filter(|it| programs::is_copier(&it.name)) {
            self.set_source(observed, parent, source.clone());
        }
        self.fetchers.truncate(FETCHERS_KEPT);
        self.fetchers.push_front((actor.id, source.clone()));
        self.set_source(observed, actor, source);
    }

    fn set_source(&mut self, observed: &ObservedEvent, actor: &Actor, source: Arc<DownloadSource>) {
        // The redirection is kept, since a destination may follow and name the real host.
        if let Some(redirect) = self.redirects.get(&actor.id)
            && observed.event.time.since(redirect.time) < REDIRECTION_LEAD
            && (programs::is_fetcher(&actor.name) || programs::is_copier(&actor.name))
        {
            let download = Download {
                source: source.clone(),
                write_seq: redirect.seq,
            };
            self.downloads
                .insert(redirect.file, download, observed.context);
        }
        if self.connected.insert(actor.id, source).is_some() {
            observed
                .context
                .report_overflow(NAME, "connected processes", 1);
        }
    }

    fn record_write(&mut self, observed: &ObservedEvent, actor: &Actor, path: &str) {
        let event = observed.event;
        let Some(file) = &event.file else { return };
        let key = path_key(path);
        if let Some(download) = self.written_download(observed, actor, file) {
            self.downloads.insert(key, download, observed.context);
        } else if file.created || file.emptied || file.to.is_some() {
            self.downloads.remove(&key);
        }
        if actor.is_shell && event.kind == Kind::FileOpen {
            let redirect = ShellRedirect {
                file: key,
                seq: observed.seq,
                time: event.time,
            };
            self.record_redirect(observed, actor, redirect);
        }
    }

    fn record_redirect(
        &mut self,
        observed: &ObservedEvent,
        actor: &Actor,
        redirect: ShellRedirect,
    ) {
        if let Some(evicted) = self.redirects.insert(actor.id, redirect)
            && observed.event.time.since(evicted.time) < REDIRECTION_LEAD
        {
            observed.context.report_overflow(NAME, "redirections", 1);
        }
    }

    /// A write is a download if it renames or links one, or if its process has connected.
    fn written_download(
        &self,
        observed: &ObservedEvent,
        actor: &Actor,
        file: &File,
    ) -> Option<Download> {
        if file.to.is_some()
            && let Some(download) = self.downloads.get(&path_key(&file.path))
        {
            return Some(download.clone());
        }
        let piped = || {
            let is_beside =
                |fetcher: ProcessId| observed.context.actors.are_side_by_side(fetcher, actor.id);
            let found = self
                .fetchers
                .iter()
                .find(|(id, _)| programs::is_copier(&actor.name) && is_beside(*id));
            found.map(|(_, source)| source)
        };
        let source = self.connected.get(&actor.id).or_else(piped)?;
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
    fn record_fork(&mut self, observed: &ObservedEvent, child: &Actor) {
        if let Some(parent) = &child.parent
            && let Some(redirect) = self.redirects.remove(parent)
        {
            self.record_redirect(observed, child, redirect);
        }
    }

    fn check_exec(&self, process: &Process, actor: &Actor) -> Option<RuleMatch> {
        let Some(path) = in_memory_path(process, actor) else {
            let script = actor.script.iter().filter(|_| !actor.only_checks_syntax);
            let mut paths = script.chain(&process.exe);
            return paths.find_map(|path| self.check_file(path));
        };
        let severity = if is_container_runtime(process) {
            Severity::Low
        } else {
            Severity::High
        };
        let advice = "The program exists only in memory, so it cannot be \
                examined; find out what created it.";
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
            .with_remark(format!(", which {program} downloaded from {endpoint}"))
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
fn in_memory_path<'a>(process: &'a Process, actor: &'a Actor) -> Option<&'a Arc<str>> {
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
    /// By now, the other end of a pipe has started too.
    fn confirm(&self, pending: &mut PendingFinding, context: &RuleContext) -> bool {
        let reader = pending
            .actor
            .as_ref()
            .filter(|_| pending.matched.verb == PIPED);
        reader.is_none_or(|it| context.actors.runner_beside(it.id).is_some())
    }

    fn is_sampled(&self) -> bool {
        true
    }

    fn check(&mut self, observed: &ObservedEvent) -> Option<RuleMatch> {
        let event = observed.event;
        let actor = observed.actor?;
        if event.error.is_some() {
            return None;
        }
        match observed.operation {
            Operation::Exec(process) => return self.check_exec(process, actor),
            Operation::Read(_) if actor.only_checks_syntax => {}
            // A sourced script, as in `. ./setup.sh`, or one that is a shell's input.
            Operation::Read(path)
                if actor.is_shell && (path.ends_with(".sh") || !file_name(path).contains('.')) =>
            {
                return self.check_file(path);
            }
            Operation::Read(path)
                if !self.downloads.is_empty() && programs::is_copier(&actor.name) =>
            {
                self.record_read(observed, actor, path);
                return self
                    .check_file(path)
                    .map(|it| RuleMatch { verb: PIPED, ..it });
            }
            // What an agent keeps for itself is not a download.
            Operation::Write(_) if event.is_housekeeping() => {}
            Operation::Write(path) => self.record_write(observed, actor, path),
            _ if event.kind == Kind::ProcessFork => self.record_fork(observed, actor),
            Operation::Exit => {
                self.connected.remove(&actor.id);
                self.redirects.remove(&actor.id);
            }
            // An agent's connection to its model does not make its files downloads.
            _ if event.is_housekeeping() => {}
            operation => self.record_connect(observed, actor, operation.egress()?),
        }
        None
    }
}
