//! How changes to files are shown: as a list, as a diff, and as the plan of an undo.

mod coverage;
mod diff;
mod folds;
mod list;
mod rows;
pub mod undo;

pub use self::coverage::coverage_lines;
pub use self::diff::{DiffLine, DiffLineKind, diff_lines, remark_on};
pub use self::list::{ChangeLine, ChangeList, MovedFolders, label_style};
pub use self::rows::change_rows;
