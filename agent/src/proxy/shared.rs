//! Where a proxy that serves several sandboxes reports the requests of each.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use sandtrail_common::inference::Hook;
use sandtrail_common::ingest::Capture;

use super::{Hooks, Placing};
use crate::collector::reach::Running;
use crate::collector::{self, control};
use crate::source::Address;
use crate::source::socket::{self, DaemonPaths};

/// Requests under further names share the hook of those that name none.
const NAMES_MAX: usize = 24;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Reporters {
    sandbox: Option<String>,
    capture: Capture,
    data_folder: Option<PathBuf>,
    /// One for each name, since each may have a collector of its own.
    hooks: Mutex<HashMap<Option<String>, Hook>>,
    has_had_daemon: AtomicBool,
    embedded: Mutex<Vec<(UnixStream, JoinHandle<Result<()>>)>>,
}

impl Reporters {
    pub fn new(sandbox: Option<String>, capture: Capture, data_folder: Option<PathBuf>) -> Arc<Reporters> {
        Arc::new(Reporters {
            sandbox,
            capture,
            data_folder,
            hooks: Mutex::default(),
            has_had_daemon: false.into(),
            embedded: Mutex::default(),
        })
    }

    pub fn hooks(self: &Arc<Self>) -> Hooks {
        let this = self.clone();
        Arc::new(move |named: Option<&str>| {
            let sandbox =
                Address::of(this.sandbox.as_deref().or(named).map(str::to_owned)).sandbox.map(|name| name.to_string());
            let mut hooks = lock(&this.hooks);
            let name = sandbox.clone().filter(|_| hooks.len() < NAMES_MAX || hooks.contains_key(&sandbox));
            let (reporters, capture) = (this.clone(), this.capture);
            let hook = hooks
                .entry(name.clone())
                .or_insert_with(|| Hook::through(move || reporters.connect(name.as_deref()), capture));
            Placing { hook: hook.clone(), sandbox, is_open: this.sandbox.is_none() }
        })
    }

    /// Passes on what is queued, and seals the trails that it keeps itself.
    pub fn finish(&self) {
        let hooks: Vec<_> = lock(&self.hooks).values().cloned().collect();
        hooks.iter().for_each(|hook| hook.flush(FLUSH_PATIENCE));
        for (line, collector) in std::mem::take(&mut *lock(&self.embedded)) {
            let _ = line.shutdown(Shutdown::Both);
            if let Ok(Err(error)) = collector.join() {
                log::warn!("{error:#}");
            }
        }
    }

    /// The sandbox that the proxy is in; else the named one's collector; else the daemon; else one of its own.
    fn connect(&self, name: Option<&str>) -> Option<UnixStream> {
        let folder = self.data_folder.as_deref();
        let daemon = DaemonPaths::of(folder).ingest;
        let found = control::find_collector(folder).or_else(|| Running::find(name?, folder)?.connect());
        let found = found.or_else(|| socket::connect_to(&daemon).ok());
        // A daemon that has been there is restarting, and will be told what it has missed.
        if found.is_some() || (self.has_had_daemon.load(Ordering::Relaxed) && daemon.parent().is_some_and(Path::exists))
        {
            self.has_had_daemon.fetch_or(daemon.exists(), Ordering::Relaxed);
            return found;
        }
        let started = collector::standalone(name.unwrap_or("proxy").to_owned(), self.data_folder.clone());
        let (line, collector) = started.inspect_err(|error| log::warn!("requests are not recorded: {error:#}")).ok()?;
        lock(&self.embedded).push((line.try_clone().ok()?, collector));
        Some(line)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
