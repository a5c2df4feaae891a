//! OCSF as RFC 5424 syslog, with octet counting, over TCP or TLS.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use rustls_platform_verifier::ConfigVerifierExt;
use url::Url;

use super::{
    ExportRecord, ExportTarget, SendOutcome, Sink, Sinks, fill_batch, http, ocsf, severity,
};
use crate::event::{Entry, Severity};
use crate::http::client;

/// With its header, this fits rsyslog's 8,096 bytes. It would treat any excess as a new message.
const EVENT_MAX: usize = 7600;
const WRITE_MAX: usize = 64 * 1024;
/// Syslog has no acknowledgement, so after a break this many of the last writes are made again.
const REPLAYED_WRITES: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(15);
const LOCAL0: u8 = 16;

trait SyslogStream: Read + Write + Send + Sync {}
impl<T: Read + Write + Send + Sync> SyslogStream for T {}

struct SyslogSink {
    url: Url,
    tls: Option<Arc<ClientConfig>>,
    connection: Option<(TcpStream, Box<dyn SyslogStream>)>,
    recent_writes: VecDeque<String>,
}

pub fn open(target: &ExportTarget) -> Result<Sinks> {
    let url = target.url(["tls", "tcp"])?;
    client::install_crypto_provider();
    let tls = match &target.ca_file {
        _ if url.scheme() == "tcp" => None,
        None => Some(ClientConfig::with_platform_verifier()?),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                CertificateDer::pem_slice_iter(&http::read(path)?).flatten(),
            );
            ensure!(
                !roots.is_empty(),
                "{} holds no PEM certificate",
                path.display()
            );
            let provider = rustls::crypto::CryptoProvider::get_default()
                .context("no TLS cryptography provider is installed")?
                .clone();
            Some(
                ClientConfig::builder_with_provider(provider)
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth(),
            )
        }
    };
    Ok(vec![Box::new(SyslogSink {
        url,
        tls: tls.map(Arc::new),
        connection: None,
        recent_writes: VecDeque::new(),
    })])
}

impl SyslogSink {
    fn connect(&self) -> Result<(TcpStream, Box<dyn SyslogStream>)> {
        let addresses = self
            .url
            .socket_addrs(|| Some(if self.tls.is_some() { 6514 } else { 514 }))?;
        let none = Err(io::Error::from(ErrorKind::AddrNotAvailable));
        let socket = addresses.iter().fold(none, |made, address| {
            made.or_else(|_| TcpStream::connect_timeout(address, TIMEOUT))
        })?;
        socket
            .set_write_timeout(Some(TIMEOUT))
            .and_then(|()| socket.set_read_timeout(Some(TIMEOUT)))?;
        let mut stream: Box<dyn SyslogStream> = match &self.tls {
            None => Box::new(socket.try_clone()?),
            Some(config) => {
                let name = ServerName::try_from(
                    self.url
                        .host_str()
                        .unwrap_or_default()
                        .trim_matches(['[', ']'])
                        .to_owned(),
                )?;
                Box::new(StreamOwned::new(
                    ClientConnection::new(config.clone(), name)?,
                    socket.try_clone()?,
                ))
            }
        };
        self.recent_writes
            .iter()
            .try_for_each(|frames| stream.write_all(frames.as_bytes()))?;
        Ok((socket, stream))
    }

    fn write(&mut self, frames: String) -> Result<()> {
        let mut existing = self.connection.take();
        if existing
            .as_mut()
            .is_some_and(|connection| !is_open(connection))
        {
            existing = None;
        }
        let (socket, mut stream) = match existing {
            Some(connection) => connection,
            None => self.connect()?,
        };
        stream
            .write_all(frames.as_bytes())
            .and_then(|()| stream.flush())?;
        self.connection = Some((socket, stream));
        self.recent_writes
            .drain(..self.recent_writes.len().saturating_sub(REPLAYED_WRITES - 1));
        self.recent_writes.push_back(frames);
        Ok(())
    }
}

/// Drains the socket first. Closing it with TLS session tickets unread would reset the connection,
/// and lose what the receiver has not read yet.
impl Drop for SyslogSink {
    fn drop(&mut self) {
        if let Some((mut socket, _)) = self.connection.take() {
            let _ = socket.shutdown(std::net::Shutdown::Write);
            let _ = socket.set_read_timeout(Some(Duration::from_secs(2)));
            let _ = io::copy(&mut (&mut socket).take(1 << 20), &mut io::sink());
        }
    }
}

/// A write to a connection that the receiver has closed would seem to succeed.
fn is_open((socket, stream): &mut (TcpStream, Box<dyn SyslogStream>)) -> bool {
    let is_quiet = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
    let is_open = socket.set_nonblocking(true).is_ok()
        && stream
            .read(&mut [0; 512])
            .map_or_else(is_quiet, |len| len > 0);
    socket.set_nonblocking(false).is_ok() && is_open
}

fn frame(entry: &Entry) -> String {
    let level = match severity::of(&entry.event) {
        None => 6,
        Some(Severity::Low) => 5,
        Some(Severity::Medium) => 4,
        Some(Severity::High) => 3,
    };
    let host: String = entry
        .host
        .chars()
        .filter(char::is_ascii_graphic)
        .take(255)
        .collect();
    let host = if host.is_empty() { "-" } else { &host };
    let time = entry.event.time.timestamp();
    let kind = entry.event.kind.name();
    let message = format!(
        "<{}>1 {time:.6} {host} sandtrail - {kind} - {}",
        LOCAL0 * 8 + level,
        ocsf::line(entry, EVENT_MAX)
    );
    format!("{} {message}", message.len())
}

impl Sink for SyslogSink {
    fn send(&mut self, entries: &[ExportRecord]) -> (usize, SendOutcome) {
        let frames = fill_batch(
            entries.iter().map(|entry| frame(entry)),
            String::len,
            WRITE_MAX,
        );
        let outcome = match self.write(frames.concat()) {
            Ok(()) => SendOutcome::Accepted,
            Err(error) => SendOutcome::Retry(None, error.root_cause().to_string()),
        };
        (frames.len(), outcome)
    }
}
