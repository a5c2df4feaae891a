//! Output for people. Text from a sandbox is escaped (see [`text`]) before it reaches a terminal.

mod call_lines;
pub mod call_sources;
pub mod calls;
pub mod changes;
pub mod completeness;
mod contacts;
mod describe;
pub mod diff;
mod effects;
mod filter;
mod finding_lines;
pub mod findings;

mod printer;
pub mod report;
mod style;
pub mod summary;
pub mod table;
pub mod text;
pub mod top;
pub mod turns;
pub mod why;

pub use describe::describe_line;
pub use filter::{EventFilter, is_hidden_by_default};
pub use printer::{Printer, escape_json};
pub use summary::RunSummary;
