//! The bridge: one stdio server on the host, served to any number of clients over Streamable HTTP.

mod endpoint;
mod queue;
mod response_stream;
mod router;
mod stateless;
mod supervisor;

use std::ffi::OsString;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use self::router::BridgeRouter;
pub use self::supervisor::RecordingTarget;
use crate::http::{self, AccessGuard};
use crate::source::mcp::ToolPolicy;
use crate::source::mcp::session::McpSession;
use crate::supervise::{CommandExit, ShutdownSignals, program_name};

pub struct Bridge {
    pub command: Vec<OsString>,
    pub name: Option<String>,
    pub policy: ToolPolicy,
    pub target: RecordingTarget,
}

#[derive(Clone)]
struct SharedRouter(Arc<Mutex<BridgeRouter>>);

impl SharedRouter {
    fn lock(&self) -> MutexGuard<'_, BridgeRouter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Bridge {
    /// Serves until it is terminated, or its sandbox ends. Calls `announce` once it is listening.
    pub fn serve(
        self,
        listener: TcpListener,
        guard: AccessGuard,
        announce: impl FnOnce() -> Result<()>,
    ) -> Result<CommandExit> {
        let termination = ShutdownSignals::block()?;
        let program = self
            .command
            .first()
            .map(|program| program_name(program))
            .unwrap_or_default();
        let session = McpSession::new(self.name.clone(), program);
        let router = SharedRouter(Arc::new(Mutex::new(BridgeRouter::new(
            session,
            self.policy,
        ))));
        let endpoint_router = router.clone();
        http::serve(listener, guard, move |request, _| {
            endpoint::handle(endpoint_router.clone(), request)
        })?;
        let supervisor_router = router.clone();
        let supervisor = std::thread::spawn(move || {
            let exit =
                supervisor::supervise(&self.command, self.name, &self.target, &supervisor_router);
            ShutdownSignals::request();
            exit
        });
        announce()?;
        termination.wait();
        router.lock().is_closing = true;
        supervisor
            .join()
            .map_err(|_| anyhow::anyhow!("the server's supervisor failed"))
    }
}
