//! The copy that the daemon keeps of its config.
//!
//! If the file has since been given a mistake, other commands go on with the copy. The defaults
//! would not do, since they would drop the operator's rules and limits on what is stored.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::hash::fingerprint;
use crate::source::socket::DaemonPaths;

/// `data_folder` is the one on the command line, since a broken config cannot say where it is.
pub fn save(named: Option<&Path>, data_folder: Option<&Path>) {
    let Some(original) = Config::path(named) else {
        return;
    };
    let copy = copy_of(original, &DaemonPaths::for_daemon(data_folder));
    // The copy gets the original's mode, so it shows its secrets to nobody new.
    if let Err(error) = fs::copy(original, copy) {
        log::debug!("cannot keep a copy of the config: {error}");
    }
}

pub fn load(named: Option<&Path>, data_folder: Option<&Path>) -> Option<Config> {
    let original = Config::path(named)?;
    let copy = copy_of(original, &DaemonPaths::for_client(data_folder));
    Config::read(&copy, original).ok()
}

pub fn remove(named: Option<&Path>, data_folder: Option<&Path>) {
    if let Some(original) = Config::path(named) {
        let _ = fs::remove_file(copy_of(original, &DaemonPaths::for_daemon(data_folder)));
    }
}

fn copy_of(original: &Path, daemon: &DaemonPaths) -> PathBuf {
    let original = std::path::absolute(original).unwrap_or_default();
    let id = fingerprint(&[original.as_os_str().as_bytes()]);
    daemon
        .control
        .with_file_name(format!("config-{id:016x}.toml"))
}
