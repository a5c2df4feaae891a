//! Finds a collector for each sandbox that a shared proxy serves.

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
use crate::collector::running_sandbox::RunningSandbox;
use crate::collector::{self, control};

use crate::source::ClaimAddress;
use crate::source::socket::{self, DaemonPaths};

/// Requests under further names share the hook of those that name none.
const NAMES_MAX: usize = 24;
/// How often a request makes the proxy look for a better collector than its own.
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HookRegistry {
    sandbox: Option<String>,
    capture: Capture,
    data_folder: Option<PathBuf>,
    /// For trails that the proxy keeps itself.
    settings: collector::RecordingSettings,
    /// One for each name, since each may have a collector of its own.
    hooks: Mutex<HashMap<Option<String>, Hook>>,
    /// Each hook's latest connection to a collector in another process.
    streams: Mutex<HashMap<Option<String>, UnixStream>>,
    has_had_daemon: AtomicBool,
    is_finished: AtomicBool,
    embedded: Mutex<Vec<EmbeddedCollector>>,
}

/// A collector of the proxy's own, for requests that have nowhere better to go.
struct EmbeddedCollector {
    name: Option<String>,
    stream: UnixStream,
    collector: JoinHandle<Result<()>>,
    last_search: Instant,
}

impl HookRegistry {
    pub fn new(
        sandbox: Option<String>,
        capture: Capture,
        data_folder: Option<PathBuf>,
        settings: collector::RecordingSettings,
    ) -> Arc<HookRegistry> {
        Arc::new(HookRegistry {
            sandbox,
            capture,
            data_folder,
            settings,
            hooks: Mutex::default(),
            streams: Mutex::default(),
            has_had_daemon: false.into(),
            is_finished: false.into(),
            embedded: Mutex::default(),
        })
    }

    pub fn resolver(self: &Arc<Self>) -> HookResolver {
        let this = self.clone();
        Arc::new(move |name_in_path: Option<&str>| this.resolve(name_in_path))
    }

    fn resolve(self: &Arc<Self>, name_in_path: Option<&str>) -> HookTarget {
        let requested = self.sandbox.as_deref().or(name_in_path).map(str::to_owned);
        let sandbox = ClaimAddress::for_sandbox(requested)
            .sandbox
            .map(|name| name.to_string());
        let mut hooks = lock(&self.hooks);
        let has_room = hooks.len() < NAMES_MAX || hooks.contains_key(&sandbox);
        let name = if has_room { sandbox.clone() } else { None };
        if self.has_better_collector(name.as_deref()) {
            // The earlier trail is sealed when the requests that still use its hook are over.
            hooks.remove(&name);
        }
        let reporters = self.clone();
        let hook = hooks.entry(name.clone()).or_insert_with(|| {
            Hook::with_connector(move || reporters.connect(name.as_deref()), self.capture)
        });
        HookTarget {
            hook: hook.clone(),
            sandbox,
            may_match_connection: self.sandbox.is_none(),
        }
    }

    /// Passes on what is queued, and seals the trails that it keeps itself.
    pub fn finish(&self) {
        let hooks: Vec<_> = lock(&self.hooks).values().cloned().collect();
        let mut has_timed_out = false;
        for hook in &hooks {
            let started = Instant::now();
            hook.flush(FLUSH_TIMEOUT);
            has_timed_out |= started.elapsed() >= FLUSH_TIMEOUT;
        }
        self.is_finished.store(true, Ordering::Relaxed);
        let streams = std::mem::take(&mut *lock(&self.streams));
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        for stream in streams.values() {
            if let Err(error) = socket::close_and_wait(stream, deadline) {
                has_timed_out |= error.kind() == ErrorKind::WouldBlock;
            }
        }
        if has_timed_out {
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

    /// If a real collector for `name` has appeared, forgets the embedded one and returns true.
    fn has_better_collector(&self, name: Option<&str>) -> bool {
        let is_superseded = |own: &mut EmbeddedCollector| {
            if own.name.as_deref() != name || own.last_search.elapsed() <= SEARCH_INTERVAL {
                return false;
            }
            own.last_search = Instant::now();
            self.find(name).is_some()
        };
        lock(&self.embedded).extract_if(.., is_superseded).count() > 0
    }

    /// Tries the collector of the sandbox that the proxy is in, then that of the named sandbox, and
    /// then the daemon.
    fn find(&self, name: Option<&str>) -> Option<UnixStream> {
        let folder = self.data_folder.as_deref();
        let found = control::find_collector(folder)
            .or_else(|| RunningSandbox::find(name?, folder)?.connect());
        found.or_else(|| socket::connect_to(&DaemonPaths::for_client(folder).ingest).ok())
    }

    fn connect(&self, name: Option<&str>) -> Option<UnixStream> {
        // A hook that is still behind reconnects, and would begin a trail that nobody seals.
        if self.is_finished.load(Ordering::Relaxed) {
            return None;
        }
        let found = self.find(name);
        let daemon = DaemonPaths::for_client(self.data_folder.as_deref()).ingest;
        // A daemon that was there earlier is restarting, and will be told what it has missed.
        if found.is_some()
            || (self.has_had_daemon.load(Ordering::Relaxed)
                && daemon.parent().is_some_and(Path::exists))
        {
            self.has_had_daemon
                .fetch_or(daemon.exists(), Ordering::Relaxed);
            if let Some(stream) = &found
                && let Ok(stream) = stream.try_clone()
            {
                lock(&self.streams).insert(name.map(str::to_owned), stream);
            }
            return found;
        }
        let started = collector::standalone(
            name.unwrap_or("proxy").to_owned(),
            self.data_folder.clone(),
            self.settings.clone(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_trail_is_begun_after_the_end() {
        let folder = tempfile::tempdir().unwrap();
        let data = Some(folder.path().to_owned());
        let registry = HookRegistry::new(None, Capture::Nothing, data, Default::default());
        registry.finish();
        assert!(registry.connect(None).is_none());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
