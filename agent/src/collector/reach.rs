//! How a bridge or a proxy on the host reaches the collector of a sandbox that it names.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::event::Kind;
use crate::folder::DataFolder;
use crate::source::socket::{self, DaemonPaths};
use crate::trail::{Catalog, Reader};

/// A sandbox that is being recorded.
#[derive(Clone)]
pub struct Running {
    pub id: String,
    trail: PathBuf,
    data_folder: Option<PathBuf>,
}

impl Running {
    /// By its name, or its id or the start of that.
    pub fn find(name: &str, data_folder: Option<&Path>) -> Option<Running> {
        let (trails, id) = (
            Catalog::new(data_folder.map(Path::to_owned)).trails(),
            name.to_ascii_uppercase(),
        );
        let live = trails
            .into_iter()
            .filter(|trail| crate::trail::lock::is_held(trail));
        let running = |trail: PathBuf| {
            let sandbox = Reader::open(&trail).ok()?.about.sandbox;
            let is_it = sandbox.name == name || (id.len() >= 8 && sandbox.id.starts_with(&id));
            is_it.then(|| Running {
                id: sandbox.id,
                trail,
                data_folder: data_folder.map(Path::to_owned),
            })
        };
        live.filter_map(running)
            .find(|running| !running.has_ended() && running.socket().exists())
    }

    pub fn connect(&self) -> Option<UnixStream> {
        socket::connect_to(&self.socket()).ok()
    }

    /// A daemon that is away will go on with its trails.
    pub fn has_ended(&self) -> bool {
        let Ok(mut reader) = Reader::open(&self.trail) else {
            return !self.trail.exists();
        };
        let will_go_on =
            reader.is_live() || (reader.is_unfinished() && reader.about.identity.is_some());
        !will_go_on
            || reader
                .last()
                .ok()
                .flatten()
                .is_some_and(|last| last.event.kind == Kind::SandboxStop)
    }

    pub fn is_observed(&self) -> bool {
        Reader::open(&self.trail)
            .is_ok_and(|mut reader| reader.mode() != Some(crate::event::Mode::Logs))
    }

    /// That of a run's own collector, beside its trails; or else the daemon's.
    fn socket(&self) -> PathBuf {
        let own = DataFolder::holding(&self.trail)
            .map(|folder| folder.socket_of_run(&self.id))
            .unwrap_or_default();
        let is_the_daemons = !own.exists()
            && Reader::open(&self.trail).is_ok_and(|reader| reader.about.identity.is_some());
        if is_the_daemons {
            DaemonPaths::of(self.data_folder.as_deref()).ingest
        } else {
            own
        }
    }
}
