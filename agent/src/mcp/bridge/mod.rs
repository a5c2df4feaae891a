//! The bridge: one stdio server on the host, served to any number of clients over Streamable HTTP.

mod endpoint;
mod queue;
mod server;
mod stateless;
mod switchboard;

use std::ffi::OsString;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

pub use self::server::Placement;
use self::switchboard::Switchboard;
use crate::http::{self, Guard};
use crate::source::mcp::Policy;
use crate::source::mcp::session::Session;
use crate::supervise::{Ending, Termination, program_name};

pub struct Bridge {
    pub command: Vec<OsString>,
    pub name: Option<String>,
    pub policy: Policy,
    pub placement: Placement,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Switchboard>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Switchboard> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Bridge {
    /// Serves until it is told to end, or its sandbox has. `announce` is called once it is listening.
    pub fn serve(
        self,
        listener: TcpListener,
        guard: Guard,
        announce: impl FnOnce() -> Result<()>,
    ) -> Result<Ending> {
        let termination = Termination::hold()?;
        let session = Session::new(
            self.name.clone(),
            self.command
                .first()
                .map(|it| program_name(it))
                .unwrap_or_default(),
        );
        let shared = Shared(Arc::new(Mutex::new(Switchboard::new(session, self.policy))));
        let served = shared.clone();
        http::serve(listener, guard, move |request, _| {
            endpoint::answer(served.clone(), request)
        })?;
        let (supervised, name) = (shared.clone(), self.name);
        let supervisor = std::thread::spawn(move || {
            let ending = server::supervise(&self.command, name, &self.placement, &supervised);
            Termination::ask();
            ending
        });
        announce()?;
        termination.wait();
        shared.lock().is_closing = true;
        supervisor
            .join()
            .map_err(|_| anyhow::anyhow!("the server's supervisor failed"))
    }
}
