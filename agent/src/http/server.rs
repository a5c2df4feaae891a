//! The HTTP/1.1 server of the proxy and the bridge.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::{AccessGuard, CLIENT_TIMEOUT, ConnectionAddresses, Response, error_response};

/// Further connections wait in the listener's backlog.
const CONNECTIONS_MAX: usize = 512;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

struct HttpServer<H> {
    guard: AccessGuard,
    handler: H,
}

/// Serves on a new thread, until the process ends. `handler` gets what `guard` lets through.
pub fn serve<F>(
    listener: std::net::TcpListener,
    guard: AccessGuard,
    handler: impl Fn(Request<Incoming>, ConnectionAddresses) -> F + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Response> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let server = Arc::new(HttpServer { guard, handler });
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(server.run(listener)))?;
    Ok(())
}

impl<H, F> HttpServer<H>
where
    H: Fn(Request<Incoming>, ConnectionAddresses) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, addresses)) = accept(&listener).await else {
                // The process is probably out of descriptors.
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let server = self.clone();
            tokio::spawn(async move {
                server.serve_connection(stream, addresses).await;
                drop(permit);
            });
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, addresses: ConnectionAddresses) {
        let service =
            hyper::service::service_fn(move |request| self.clone().handle(request, addresses));
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .auto_date_header(false);
        let _ = builder
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await;
    }

    async fn handle(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        addresses: ConnectionAddresses,
    ) -> Result<Response, Infallible> {
        Ok(match self.guard.authorize(&mut request) {
            Ok(()) => (self.handler)(request, addresses).await,
            Err((status, reason)) => error_response(status, reason),
        })
    }
}

async fn accept(listener: &TcpListener) -> io::Result<(TcpStream, ConnectionAddresses)> {
    let (stream, client) = listener.accept().await?;
    let local = stream.local_addr()?;
    let _ = stream.set_nodelay(true);
    // Closes the connection of a client that has stopped reading.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::socket::setsockopt(
        &stream,
        nix::sys::socket::sockopt::TcpUserTimeout,
        &(4 * CLIENT_TIMEOUT.as_millis() as u32),
    );
    Ok((stream, ConnectionAddresses { client, local }))
}
