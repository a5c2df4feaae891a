//! The daemon's two sockets: one for commands, and a write-only one for taps.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::clients;
use super::inbox::InboxSender;
use crate::data_dir::DataDir;
use crate::source::socket::{self, DaemonPaths, PeerIdentity};

/// Finding a tap's sandbox takes several reads of procfs, so at most this many taps are accepted in
/// each window.
const ACCEPTS_MAX: usize = 32;
const WINDOW: Duration = Duration::from_millis(50);

pub struct DaemonSockets {
    pub ingest: UnixListener,
    pub ingest_path: PathBuf,
    control_path: PathBuf,
    window_start: Instant,
    accepted_in_window: usize,
}

impl DaemonSockets {
    pub fn open(data_folder: Option<&Path>, sender: InboxSender) -> Result<DaemonSockets> {
        let DaemonPaths {
            root: top,
            control,
            ingest,
        } = DaemonPaths::for_daemon(data_folder);
        ensure!(
            socket::connect_to(&control).is_err(),
            "another daemon is already listening at {}",
            control.display()
        );
        let listen = |path: &Path| -> Result<UnixListener> {
            DataDir(top.clone()).prepare(path.parent().unwrap_or(path))?;
            let _ = fs::remove_file(path);
            let listener = socket::listen_at(path)
                .with_context(|| format!("cannot listen at {}", path.display()))?;
            // Callers are told apart by who they are, not by the socket's mode.
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            Ok(listener)
        };
        let callers = listen(&control)?;
        let taps = listen(&ingest)?;
        taps.set_nonblocking(true)?;
        std::thread::spawn(move || clients::serve(callers, sender));
        Ok(DaemonSockets {
            ingest: taps,
            ingest_path: ingest,
            control_path: control,
            window_start: Instant::now(),
            accepted_in_window: 0,
        })
    }

    pub fn is_rate_limited(&self) -> bool {
        self.accepted_in_window == ACCEPTS_MAX && self.window_start.elapsed() < WINDOW
    }

    /// Accepts the waiting taps, up to the rate limit, and returns each with its credentials.
    pub fn accept_taps(&mut self) -> Vec<(UnixStream, PeerIdentity)> {
        if self.window_start.elapsed() >= WINDOW {
            self.window_start = Instant::now();
            self.accepted_in_window = 0;
        }
        let mut taps = Vec::new();
        while self.accepted_in_window < ACCEPTS_MAX
            && let Ok((stream, _)) = self.ingest.accept()
        {
            self.accepted_in_window += 1;
            if let Ok(peer) = socket::peer(&stream) {
                taps.push((stream, peer));
            }
        }
        taps
    }
}

impl Drop for DaemonSockets {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.control_path);
        let _ = fs::remove_file(&self.ingest_path);
    }
}
