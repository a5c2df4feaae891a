//! What the probes keep for each sandbox, and how they recognise a new one.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What a sandbox is known by in the kernel: the half of its cgroup's id that is unique among living cgroups.
#[inline(always)]
pub const fn token(cgroup_id: u64) -> u32 {
    cgroup_id as u32
}

/// Why the probes could not record something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    RingFull,
    /// No room to track another cgroup, process or socket.
    TableFull,
}

pub type LossCounters = [u64; 2];

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SandboxCounters {
    /// By [`Loss`].
    pub losses: LossCounters,
    /// How many times the ring had been gone round when `bytes_used` was last added to.
    pub lap: u64,
    /// The bytes of a crowded ring that this sandbox has taken on that lap.
    pub bytes_used: u64,
}

/// What is given up first when the ring is crowded.
#[derive(Clone, Copy, Debug)]
pub enum Priority {
    FileRead,
    Ordinary,
    /// Without these, no later event can be placed.
    Process,
}

pub const GLOBS_MAX: usize = 16;
pub const GLOB_DEPTH_MAX: usize = 8;

/// Which new cgroups are enrolled before the collector has heard of them. It then keeps or discards each.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DiscoveryConfig {
    /// The id of the cgroup that all must be beneath, or 0 to enrol none.
    pub root: u64,
    /// Whether to enrol those with a container's id, 64 hexadecimal digits, in their names.
    pub containers: u64,
    pub globs: [GlobFilter; GLOBS_MAX],
}

/// As much of a glob as is cheap to check: its depth, and how each of its components starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GlobFilter {
    /// 0 for an unused place.
    pub depth: u64,
    /// Leaf first.
    pub prefixes: [NamePrefix; GLOB_DEPTH_MAX],
}

/// The first bytes of a name, of which only those under the mask count.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct NamePrefix {
    pub bytes: [u64; 4],
    pub mask: [u64; 4],
}
