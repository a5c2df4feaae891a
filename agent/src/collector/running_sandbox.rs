//! Finding a running sandbox by name, so that a bridge or a proxy can report to its collector.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::data_dir::DataDir;
use crate::event::Kind;
use crate::source::socket::{self, DaemonPaths};
use crate::trail::{Catalog, TrailReader};

/// A sandbox that is being recorded.
#[derive(Clone)]
pub struct RunningSandbox {
    pub id: String,
    trail: PathBuf,
    data_folder: Option<PathBuf>,
}

impl RunningSandbox {
    /// Finds a sandbox by its name, or by at least the first eight characters of its id.
    pub fn find(name: &str, data_folder: Option<&Path>) -> Option<RunningSandbox> {
        let id_prefix = name.to_ascii_uppercase();
        for trail in Catalog::new(data_folder.map(Path::to_owned)).trails() {
            if !crate::trail::lock::is_held(&trail) {
                continue;
            }
            let Ok(sandbox) = TrailReader::open(&trail).map(|reader| reader.header.sandbox) else {
                continue;
            };
            let has_id = id_prefix.len() >= 8 && sandbox.id.starts_with(&id_prefix);
            if sandbox.name != name && !has_id {
                continue;
            }
            let running = RunningSandbox {
                id: sandbox.id,
                trail,
                data_folder: data_folder.map(Path::to_owned),
            };
            if !running.has_ended() && running.socket().exists() {
                return Some(running);
            }
        }
        None
    }

    pub fn connect(&self) -> Option<UnixStream> {
        socket::connect_to(&self.socket()).ok()
    }

    /// A stopped daemon resumes its trails when it restarts, so they do not count as ended.
    pub fn has_ended(&self) -> bool {
        let Ok(mut reader) = TrailReader::open(&self.trail) else {
            return !self.trail.exists();
        };
        let will_go_on =
            reader.is_live() || (reader.is_unfinished() && reader.header.identity.is_some());
        !will_go_on
            || reader
                .last()
                .ok()
                .flatten()
                .is_some_and(|last| last.event.kind == Kind::SandboxStop)
    }

    /// Whether the probes record this sandbox.
    pub fn has_probes(&self) -> bool {
        TrailReader::open(&self.trail)
            .is_ok_and(|mut reader| reader.mode() != Some(crate::event::Mode::Logs))
    }

    /// The socket of the run's own collector if there is one, or else the daemon's.
    fn socket(&self) -> PathBuf {
        let own = DataDir::containing(&self.trail)
            .map(|folder| folder.run_socket(&self.id))
            .unwrap_or_default();
        let is_the_daemons = !own.exists()
            && TrailReader::open(&self.trail).is_ok_and(|reader| reader.header.identity.is_some());
        if is_the_daemons {
            DaemonPaths::for_client(self.data_folder.as_deref()).ingest
        } else {
            own
        }
    }
}
