//! What events mean. Correlation, findings, views and export all ask here, so that they agree.

mod calls;
pub mod escapes;
pub mod git;
mod operation;
mod overflow;
pub mod paths;
mod processes;
pub mod programs;
pub mod shell;

pub use calls::{Call, CallTable};
pub use operation::{Operation, OperationKind};
pub use overflow::Overflow;
pub use processes::{ProcessLimits, ProcessRow, ProcessTable};
