//! The daemon's two sockets: one for commands, and a write-only one for taps.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::clients;
use super::inbox::InboxSender;
use crate::folder::DataFolder;
use crate::source::socket::{self, DaemonPaths, Peer};

/// Placing a tap takes several reads of procfs, so no more than this many are taken in each window.
const ACCEPTS_MAX: usize = 32;
const WINDOW: Duration = Duration::from_millis(50);

pub struct DaemonSockets {
    pub ingest: UnixListener,
    pub ingest_path: PathBuf,
    control_path: PathBuf,
    /// When the window began, and how many have been taken in it.
    window: (Instant, usize),
}

impl DaemonSockets {
    pub fn open(data_folder: Option<&Path>, sender: InboxSender) -> Result<DaemonSockets> {
        let DaemonPaths {
            top,
            control,
            ingest,
        } = DaemonPaths::to_listen(data_folder);
        ensure!(
            socket::connect_to(&control).is_err(),
            "another daemon is already listening at {}",
            control.display()
        );
        let listen = |path: &Path| -> Result<UnixListener> {
            DataFolder(top.clone()).prepare(path.parent().unwrap_or(path))?;
            let _ = fs::remove_file(path);
            let listener = socket::listen_at(path)
                .with_context(|| format!("cannot listen at {}", path.display()))?;
            // Callers are told apart by who they are, not by the socket's mode.
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            Ok(listener)
        };
        let (callers, taps) = (listen(&control)?, listen(&ingest)?);
        taps.set_nonblocking(true)?;
        std::thread::spawn(move || clients::serve(callers, sender));
        Ok(DaemonSockets {
            ingest: taps,
            ingest_path: ingest,
            control_path: control,
            window: (Instant::now(), 0),
        })
    }

    pub fn is_rate_limited(&self) -> bool {
        self.window.1 == ACCEPTS_MAX && self.window.0.elapsed() < WINDOW
    }

    /// The taps that are waiting, with who they are.
    pub fn accept_taps(&mut self) -> Vec<(UnixStream, Peer)> {
        if self.window.0.elapsed() >= WINDOW {
            self.window = (Instant::now(), 0);
        }
        let waiting = self
            .ingest
            .incoming()
            .map_while(Result::ok)
            .take(ACCEPTS_MAX - self.window.1)
            .inspect(|_| self.window.1 += 1);
        waiting
            .filter_map(|stream| socket::peer(&stream).ok().map(|peer| (stream, peer)))
            .collect()
    }
}

impl Drop for DaemonSockets {
    fn drop(&mut self) {
        let _ = (
            fs::remove_file(&self.control_path),
            fs::remove_file(&self.ingest_path),
        );
    }
}
