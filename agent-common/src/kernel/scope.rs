//! What the probes keep for each sandbox, and how they recognise a new one.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A sandbox's key in the kernel: the low half of its cgroup's id, which is unique among live
/// cgroups.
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
    /// Indexed by [`Loss`].
    pub losses: LossCounters,
    /// How many times the ring had wrapped around when `bytes_used` was last updated.
    pub lap: u64,
    /// The bytes that this sandbox wrote on that lap while the ring was at least a quarter full.
    pub bytes_used: u64,
}

/// When the ring fills up, records of the lowest priority, listed first, are dropped first.
#[derive(Clone, Copy, Debug)]
pub enum Priority {
    FileRead,
    Ordinary,
    /// Later events cannot be assigned to a process without these.
    Process,
}

pub const GLOBS_MAX: usize = 16;
pub const GLOB_DEPTH_MAX: usize = 8;

/// Which new cgroups the probes enrol on their own. The collector later keeps or discards each.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DiscoveryConfig {
    /// The id of the cgroup that all must be beneath, or 0 to enrol none.
    pub root: u64,
    /// Whether to enrol those with a container's id, 64 hexadecimal digits, in their names.
    pub containers: u64,
    pub globs: [GlobFilter; GLOBS_MAX],
}

/// The part of a glob that is cheap to check: its depth, and each component's literal prefix.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GlobFilter {
    /// 0 if this entry is unused.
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

impl NamePrefix {
    pub const LEN_MAX: usize = 32;
    pub const EMPTY: NamePrefix = NamePrefix {
        bytes: [0; 4],
        mask: [0; 4],
    };

    /// Keeps the first [`NamePrefix::LEN_MAX`] bytes of `text`.
    pub fn new(text: &str) -> NamePrefix {
        let mut prefix = NamePrefix::EMPTY;
        let len = text.len().min(NamePrefix::LEN_MAX);
        prefix.bytes.as_mut_bytes()[..len].copy_from_slice(&text.as_bytes()[..len]);
        prefix.mask.as_mut_bytes()[..len].fill(u8::MAX);
        prefix
    }
}
