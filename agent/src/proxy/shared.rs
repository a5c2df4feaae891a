//! Where a proxy that serves several sandboxes reports the requests of each.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;
use sandtrail_common::inference::Hook;
use sandtrail_common::ingest::Capture;

use super::{HookResolver, HookTarget};
use crate::collector::reach::Running;
use crate::collector::{self, control};
use crate::findings::Policy;
use crate::source::Address;
use crate::source::socket::{self, DaemonPaths};

/// Requests under further names share the hook of those that name none.
const NAMES_MAX: usize = 24;
/// How often a request makes the proxy look for a better collector than its own.
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Reporters {
    sandbox: Option<String>,
    capture: Capture,
    data_folder: Option<PathBuf>,
    /// For the trails of its own.
    rules: Arc<Policy>,
    /// One for each name, since each may have a collector of its own.
    hooks: Mutex<HashMap<Option<String>, Hook>>,
    /// The newest stream of each hook to a collector in another process.
    streams: Mutex<HashMap<Option<String>, UnixStream>>,
    has_had_daemon: AtomicBool,
    embedded: Mutex<Vec<EmbeddedCollector>>,
}

/// A collector of the proxy's own, for requests that have nowhere better to go.
struct EmbeddedCollector {
    name: Option<String>,
    stream: UnixStream,
    collector: JoinHandle<Result<()>>,
    last_search: Instant,
}

impl Reporters {
    pub fn new(
        sandbox: Option<String>,
        capture: Capture,
        data_folder: Option<PathBuf>,
        rules: Arc<Policy>,
    ) -> Arc<Reporters> {
        Arc::new(Reporters {
            sandbox,
            capture,
            data_folder,
            rules,
            hooks: Mutex::default(),
            streams: Mutex::default(),
            has_had_daemon: false.into(),
            embedded: Mutex::default(),
        })
    }

    pub fn hooks(self: &Arc<Self>) -> HookResolver {
        let this = self.clone();
        Arc::new(move |named: Option<&str>| {
            let sandbox = Address::of(this.sandbox.as_deref().or(named).map(str::to_owned))
                .sandbox
                .map(|name| name.to_string());
            let mut hooks = lock(&this.hooks);
            let name = sandbox
                .clone()
                .filter(|_| hooks.len() < NAMES_MAX || hooks.contains_key(&sandbox));
            if this.has_better_collector(name.as_deref()) {
                // The earlier trail is sealed when the requests that still use its hook are over.
                hooks.remove(&name);
            }
            let (reporters, capture) = (this.clone(), this.capture);
            let hook = hooks.entry(name.clone()).or_insert_with(|| {
                Hook::through(move || reporters.connect(name.as_deref()), capture)
            });
            HookTarget {
                hook: hook.clone(),
                sandbox,
                may_match_connection: this.sandbox.is_none(),
            }
        })
    }

    /// Passes on what is queued, and seals the trails that it keeps itself.
    pub fn finish(&self) {
        let hooks: Vec<_> = lock(&self.hooks).values().cloned().collect();
        for hook in &hooks {
            hook.flush(FLUSH_TIMEOUT);
        }
        let (streams, deadline) = (
            std::mem::take(&mut *lock(&self.streams)),
            Instant::now() + FLUSH_TIMEOUT,
        );
        let failures = streams
            .values()
            .filter_map(|stream| socket::hang_up(stream, deadline).err());
        if failures
            .filter(|error| error.kind() == ErrorKind::WouldBlock)
            .count()
            > 0
        {
            log::warn!(
                "the collector is stopped or behind, so the last requests may not be recorded"
            );
        }
        for EmbeddedCollector {
            stream, collector, ..
        } in std::mem::take(&mut *lock(&self.embedded))
        {
            let _ = stream.shutdown(Shutdown::Both);
            if let Ok(Err(error)) = collector.join() {
                log::warn!("{error:#}");
            }
        }
    }

    fn has_better_collector(&self, name: Option<&str>) -> bool {
        let is_outdone = |own: &mut EmbeddedCollector| {
            let is_due = own.name.as_deref() == name && own.last_search.elapsed() > SEARCH_INTERVAL;
            own.last_search = if is_due {
                Instant::now()
            } else {
                own.last_search
            };
            is_due && self.find(name).is_some()
        };
        lock(&self.embedded).extract_if(.., is_outdone).count() > 0
    }

    /// The sandbox that the proxy is in; else the named one's collector; else the daemon.
    fn find(&self, name: Option<&str>) -> Option<UnixStream> {
        let folder = self.data_folder.as_deref();
        let found =
            control::find_collector(folder).or_else(|| Running::find(name?, folder)?.connect());
        found.or_else(|| socket::connect_to(&DaemonPaths::of(folder).ingest).ok())
    }

    fn connect(&self, name: Option<&str>) -> Option<UnixStream> {
        let (found, daemon) = (
            self.find(name),
            DaemonPaths::of(self.data_folder.as_deref()).ingest,
        );
        // A daemon that has been there is restarting, and will be told what it has missed.
        if found.is_some()
            || (self.has_had_daemon.load(Ordering::Relaxed)
                && daemon.parent().is_some_and(Path::exists))
        {
            self.has_had_daemon
                .fetch_or(daemon.exists(), Ordering::Relaxed);
            let kept = found.as_ref().and_then(|stream| stream.try_clone().ok());
            lock(&self.streams).extend(kept.map(|stream| (name.map(str::to_owned), stream)));
            return found;
        }
        let started = collector::standalone(
            name.unwrap_or("proxy").to_owned(),
            self.data_folder.clone(),
            self.rules.clone(),
        );
        let (stream, collector) = started
            .inspect_err(|error| log::warn!("requests are not recorded: {error:#}"))
            .ok()?;
        lock(&self.embedded).push(EmbeddedCollector {
            name: name.map(str::to_owned),
            stream: stream.try_clone().ok()?,
            collector,
            last_search: Instant::now(),
        });
        Some(stream)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
