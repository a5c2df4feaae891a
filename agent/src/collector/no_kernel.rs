//! Stands in for `kernel.rs` in a build without probes, where there can be no such source.

use std::os::fd::BorrowedFd;
use std::path::Path;

use anyhow::{Result, bail};

use super::{KernelBatch, RecordingKey};
use crate::clock::Clock;
use crate::event::{Event, MissingCoverage, Time};

pub enum KernelSource {}

pub struct PacketLinks;

pub enum ScopeMaps {}

impl ScopeMaps {
    pub fn sandbox_of(&self, _cgroup_id: u64) -> Option<u32> {
        match *self {}
    }

    pub fn sandboxes(&self) -> Vec<u32> {
        match *self {}
    }

    pub fn enable_discovery(
        &mut self,
        _root: &Path,
        _containers: bool,
        _globs: &[Vec<&str>],
    ) -> Result<()> {
        match *self {}
    }
}

impl KernelSource {
    pub fn start(_ring_bytes: u32, _is_shared: bool, _: Clock) -> Result<KernelSource> {
        bail!("this build has no probes")
    }

    pub fn dry_run() -> Result<Vec<MissingCoverage>> {
        bail!("this build has no probes")
    }

    pub fn missing_coverage(&self) -> Vec<MissingCoverage> {
        match *self {}
    }

    pub fn watch_packets(&mut self, _: &Path) -> Result<PacketLinks, MissingCoverage> {
        match *self {}
    }

    pub fn enrol(&mut self, _: &Path) -> Result<u32> {
        match *self {}
    }

    pub fn assign(&mut self, _token: u32, _: RecordingKey, _: Option<PacketLinks>) {}

    pub fn scope(&mut self) -> &mut ScopeMaps {
        match *self {}
    }

    pub fn discard(&mut self, _token: u32) {}

    pub fn set_folder(&mut self, _token: u32, _: &Path) {}

    pub fn has_token(&self, _token: u32) -> bool {
        match *self {}
    }

    pub fn expect_command(&mut self, _: RecordingKey, _pid: u32) {}

    pub fn expect_release(&mut self, _: RecordingKey) {}

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        match *self {}
    }

    pub(super) fn drain(&mut self, _: Time) -> KernelBatch {
        match *self {}
    }

    pub(super) fn is_waiting(&self) -> bool {
        match *self {}
    }

    pub(super) fn finish(&mut self, _: RecordingKey) -> Vec<Event> {
        match *self {}
    }
}
