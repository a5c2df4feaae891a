//! The correlator's tests. Most are scenarios, in the small language that `scenario.rs` describes.

mod agents;
mod general;
mod limits;
mod properties;
mod recordings;
pub mod scenario;
mod shells;
mod wrappers;
