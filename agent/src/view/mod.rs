//! What people read. Text from a sandbox passes through [`text::inert`] before it reaches a terminal.

pub mod calls;
mod changes;
mod describe;
pub mod diff;
mod effects;
mod filter;
pub mod findings;
mod printer;
pub mod report;
mod style;
pub mod summary;
pub mod table;
pub mod text;
pub mod top;
pub mod why;

pub use describe::sentence;
pub use filter::{Filter, is_folded};
pub use printer::{Printer, without_treachery};
pub use summary::Summary;
