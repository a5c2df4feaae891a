//! What a sandbox is made of, and what this host allows.

#[cfg(target_os = "linux")]
pub mod capabilities;
#[cfg(not(target_os = "linux"))]
pub mod capabilities {
    pub fn may_trace() -> bool {
        false
    }

    pub fn clear_ambient() {}
}
mod cgroup;
pub mod cgroups;
mod guest;
pub mod host;
pub mod process;
mod user;

pub use cgroup::Cgroup;
pub use user::User;
