//! Stands in for `kernel.rs` in a build without probes, where there can be no such source.

use std::os::fd::BorrowedFd;

use anyhow::{Result, bail};

use crate::clock::Clock;
use crate::event::{Event, Lack, Time};
use crate::sandbox::Cgroup;

pub enum Kernel {}

impl Kernel {
    pub fn start(_: &Cgroup, _ring_bytes: u32, _: Clock) -> Result<(Kernel, Vec<Lack>)> {
        bail!("this build has no probes")
    }

    pub fn rehearse() -> Result<Vec<Lack>> {
        bail!("this build has no probes")
    }

    pub fn expect_command(&mut self, _pid: u32) {}

    pub fn expect_release(&mut self, _: Time) {}

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        match *self {}
    }

    pub fn drain(&mut self, _: Time, _: &mut Vec<Event>) -> bool {
        match *self {}
    }

    pub fn is_waiting(&self) -> bool {
        match *self {}
    }

    pub fn finish(&mut self, _: &mut Vec<Event>) {}
}
