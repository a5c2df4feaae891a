//! What a sandbox is made of, and what this host allows.

mod cgroup;
pub mod cgroups;
mod guest;
pub mod host;
pub mod process;
mod user;

pub use cgroup::Cgroup;
pub use user::User;
