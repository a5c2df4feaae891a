//! Process events, and the identity of the process behind every other event.

use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use nix::sys::signal::Signal;
use sandtrail_common::kernel::{ARGV_MAX, ExecInfo, ExitStatus, Lineage, Tag, part};

use super::path::RawPath;
use super::record::{MalformedRecord, ProbeRecord, RecordPart, process_id};
use super::variables;
use crate::bounded_cache::BoundedCache;
use crate::event::text::Encoding;
use crate::event::{Exit, Process, ProcessId, Seccomp, milliseconds};
use crate::sandbox::process;

/// Twice as many processes as the probes can track. More than this means that exits were lost.
const LIVE_MAX: usize = 64 * 1024;
/// Bounds the argument lists that wait for their exec record. There is one for each CPU, unless
/// records were lost. An exec whose list is dropped is marked as truncated.
const PENDING_ARGV_MAX: usize = 1024;

pub struct ProcessTranslator {
    live: HashMap<ProcessId, Arc<Process>>,
    /// A socket can outlive its process by a moment, and two threads can both report its exit.
    ended: BoundedCache<ProcessId, Arc<Process>>,
    arguments: HashMap<ProcessId, Vec<u8>>,
}

impl ProcessTranslator {
    pub fn new() -> ProcessTranslator {
        ProcessTranslator {
            live: HashMap::default(),
            ended: BoundedCache::new(256),
            arguments: HashMap::default(),
        }
    }

    /// The process that made a record.
    pub fn process_of(&mut self, record: &ProbeRecord) -> Arc<Process> {
        let id = record.process_id();
        let uid = Some(record.header.uid);
        match self.live.get(&id) {
            Some(known) if known.uid == uid => known.clone(),
            Some(known) => self.insert(Process {
                uid,
                ..Process::clone(known)
            }),
            None => self
                .ended
                .get(&id)
                .cloned()
                .unwrap_or_else(|| self.insert(from_record(record))),
        }
    }

    /// A process that has just been forked or moved in.
    pub fn add(&mut self, record: &ProbeRecord) -> Arc<Process> {
        self.insert(from_record(record))
    }

    /// Reads from procfs the processes that are not known yet. Returns them parents first.
    pub fn adopt(&mut self, pids: &[u32]) -> Vec<Process> {
        let mut found: Vec<_> = pids.iter().filter_map(|pid| from_procfs(*pid)).collect();
        found.retain(|(known, _)| !self.live.contains_key(&known.id));
        found.sort_by_key(|(known, _)| (known.id.start_ticks, known.pid));
        let (known, described): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        for process in known {
            self.insert(process);
        }
        described
    }

    /// Removes a process that has exited or moved out. `None` if it was removed already.
    pub fn remove(&mut self, record: &ProbeRecord) -> Option<Arc<Process>> {
        let id = record.process_id();
        let process = match self.live.remove(&id) {
            Some(process) => process,
            None if self.ended.get(&id).is_some() => return None,
            None => Arc::new(from_record(record)),
        };
        self.ended.insert(id, process.clone());
        Some(process)
    }

    pub fn add_argv_chunk(&mut self, record: &ProbeRecord) -> Result<(), MalformedRecord> {
        let start: u64 = record.value(Tag::Number).ok_or(MalformedRecord)?;
        let chunk = record.part(Tag::Argv).ok_or(MalformedRecord)?;
        if self.arguments.len() >= PENDING_ARGV_MAX {
            self.arguments.clear();
        }
        let arguments = self.arguments.entry(record.process_id()).or_default();
        if start == 0 {
            arguments.clear();
        }
        // After a lost chunk, the rest would be joined to the wrong bytes.
        if arguments.len() as u64 == start {
            arguments.extend(chunk.bytes);
        }
        Ok(())
    }

    pub fn exec(&mut self, record: &ProbeRecord, script: Option<RawPath>) -> Option<Process> {
        let program: ExecInfo = record.value(Tag::Exec)?;
        let arguments = self
            .arguments
            .remove(&record.process_id())
            .unwrap_or_default();
        let mut process = from_record(record);
        // Keep the parent that forked it, even if it has since been reparented.
        process.parent = self
            .live
            .get(&process.id)
            .and_then(|known| known.parent)
            .or(process.parent);
        self.insert(process.clone());

        let exe = path_part(record, Tag::Path);
        let cwd = path_part(record, Tag::Cwd);
        set_strings(&mut process, exe, cwd, script, Some(&arguments));
        process.truncated |= (arguments.len() as u64) < program.argv_len;
        process.euid = (Some(program.euid) != process.uid).then_some(program.euid);
        if let Some(RecordPart { bytes, .. }) = record.part(Tag::Variables) {
            process.env = variables::call_variables(bytes);
            process.proxy = variables::proxy_settings(bytes).map(Arc::new);
        }
        process.no_new_privs = Some(program.no_new_privs != 0);
        process.seccomp = Some(match program.seccomp {
            0 => Seccomp::Disabled,
            1 => Seccomp::Strict,
            _ => Seccomp::Filter,
        });
        process.capabilities = Some(format!("{:016x}", program.capabilities));
        Some(process)
    }

    pub fn failed_exec(&mut self, record: &ProbeRecord, wanted: RawPath) -> Process {
        let mut process = Process {
            in_memory: false,
            ..Process::clone(&self.process_of(record))
        };
        let arguments = record.part(Tag::Argv);
        set_strings(
            &mut process,
            Some(wanted),
            None,
            None,
            arguments.map(|arguments| arguments.bytes),
        );
        process.truncated |= arguments.is_some_and(|arguments| arguments.has(part::TRUNCATED));
        process
    }

    fn insert(&mut self, process: Process) -> Arc<Process> {
        let process = Arc::new(process);
        if self.live.len() < LIVE_MAX || self.live.contains_key(&process.id) {
            self.live.insert(process.id, process.clone());
        }
        process
    }
}

pub fn exit(record: &ProbeRecord) -> Option<Exit> {
    let status = record.value::<ExitStatus>(Tag::Exit)?.status;
    let signal = status & 0x7f;
    let name = || {
        Signal::try_from(signal).map_or_else(
            |_| format!("SIG{signal}"),
            |known| known.as_str().to_owned(),
        )
    };
    Some(Exit {
        code: (signal == 0).then_some(status >> 8 & 0xff),
        signal: (signal != 0).then(name),
        duration_ms: milliseconds(Duration::from_nanos(
            record.header.time.saturating_sub(record.header.start_time),
        )),
    })
}

/// Builds a process from the record alone.
fn from_record(record: &ProbeRecord) -> Process {
    let mut process = Process {
        id: record.process_id(),
        pid: record.header.pid,
        uid: Some(record.header.uid),
        ..Process::default()
    };
    if let Some(lineage) = record.value::<Lineage>(Tag::Lineage) {
        process.parent = Some(process_id(lineage.parent_pid, lineage.parent_start_time));
        process.inner_pid = (lineage.inner_pid != process.pid).then_some(lineage.inner_pid);
        process.in_memory = record
            .part(Tag::Path)
            .is_some_and(|exe| exe.has(part::DETACHED) && exe.bytes.starts_with(b"memfd:"));
        set_strings(&mut process, path_part(record, Tag::Path), None, None, None);
    }
    process
}

/// Reads a running process twice over: as later events will name it, and in full, with its argv and
/// working folder.
fn from_procfs(pid: u32) -> Option<(Process, Process)> {
    let entry = procfs::process::Process::new(pid as i32).ok()?;
    let status = entry.status().ok()?;
    let path = |link: procfs::ProcResult<PathBuf>| {
        link.ok().map(|path| RawPath {
            bytes: path.into_os_string().into_vec(),
            truncated: false,
        })
    };
    let mut known = Process {
        id: process::id(pid)?,
        pid,
        inner_pid: status
            .nspid
            .and_then(|pids| Some(*pids.last()? as u32))
            .filter(|inner| *inner != pid),
        parent: process::parent(pid).and_then(process::id),
        uid: Some(status.ruid),
        ..Process::default()
    };
    set_strings(&mut known, path(entry.exe()), None, None, None);

    let mut argv = Vec::new();
    if let Ok(file) = entry.open_relative("cmdline") {
        let _ = file.take(ARGV_MAX as u64 + 1).read_to_end(&mut argv);
    }
    let mut described = known.clone();
    set_strings(
        &mut described,
        path(entry.exe()),
        path(entry.cwd()),
        None,
        Some(&argv[..argv.len().min(ARGV_MAX)]),
    );
    described.truncated |= argv.len() > ARGV_MAX;
    Some((known, described))
}

fn path_part(record: &ProbeRecord, tag: Tag) -> Option<RawPath> {
    record
        .part(tag)
        .and_then(RecordPart::readable)
        .map(RawPath::from_walk)
}

/// Sets all of a process's strings at once, since they share one encoding.
fn set_strings(
    process: &mut Process,
    exe: Option<RawPath>,
    cwd: Option<RawPath>,
    script: Option<RawPath>,
    argv: Option<&[u8]>,
) {
    let paths = || [&exe, &cwd, &script].into_iter().flatten();
    let encoding = Encoding::for_all(paths().map(|path| &path.bytes[..]).chain(argv));
    process.escaped = encoding.escaped;
    process.truncated = paths().any(|path| path.truncated);
    process.exe = exe.map(|path| encoding.text(&path.bytes).into());
    process.cwd = cwd.map(|path| encoding.text(&path.bytes));
    process.script = script.map(|path| encoding.text(&path.bytes));
    process.argv = argv.map(|argv| {
        let arguments = argv.split_inclusive(|byte| *byte == 0);
        arguments
            .map(|argument| encoding.text(argument.strip_suffix(&[0]).unwrap_or(argument)))
            .collect()
    });
}
