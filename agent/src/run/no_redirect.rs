//! Stands in for the `redirect` module in a build without the proxy.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};

use super::InferenceOptions;

pub use self::NoRedirect as InferenceRedirect;

pub enum NoRedirect {}

impl NoRedirect {
    pub fn prepare(
        _: InferenceOptions,
        _: &mut Command,
        _: &mut Vec<OsString>,
    ) -> Result<NoRedirect> {
        bail!("this build has no proxy; build it with the default features")
    }

    pub fn ports(&self) -> Vec<u16> {
        match *self {}
    }

    pub fn pid(&self) -> u32 {
        match *self {}
    }

    pub fn report_to(&self, _socket: PathBuf, _sandbox_id: String, _command: u32) {}

    pub fn flush(&self) -> Option<String> {
        match *self {}
    }
}

pub fn serve_for_run() -> Result<()> {
    bail!("this build has no proxy")
}
