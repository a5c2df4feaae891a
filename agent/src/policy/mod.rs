//! Policies for the sandboxes that confine agents. sandtrail itself confines nothing.
//!
//! [`need_reader`] reads what a trail's work needed. [`draft`] generalises that into rules, and [`check`]
//! tries it against an existing policy. Each of the [`formats`] writes the one and reads the other.

pub mod check;
pub mod display;
pub mod draft;
pub mod formats;
mod grants;
pub mod need_reader;
pub mod needs;
mod places;
pub mod reasons;
#[cfg(test)]
mod tests;
