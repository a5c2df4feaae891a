//! What people read. Text from a sandbox passes through [`text::inert`] before it reaches a terminal.

pub mod calls;
mod describe;
mod effects;
mod filter;
mod printer;
mod style;
pub mod summary;
pub mod table;
pub mod text;

pub use describe::sentence;
pub use filter::Filter;
pub use printer::Printer;
pub use summary::Summary;
