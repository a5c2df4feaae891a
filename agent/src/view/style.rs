//! Colours and styles. They are written only to a terminal, and never under `NO_COLOR`.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};

use super::text::cell;
use crate::event::Severity;

pub const PLAIN: Style = Style::new();
pub const QUIET: Style = Style::new().dimmed();
pub const STRONG: Style = Style::new().bold();
pub const CALL: Style = AnsiColor::Cyan.on_default();
pub const PROGRAM: Style = AnsiColor::Green.on_default();
pub const CHANGE: Style = AnsiColor::Yellow.on_default();
pub const NETWORK: Style = AnsiColor::Magenta.on_default();
pub const ERROR: Style = AnsiColor::Red.on_default();

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn severity_style(severity: Severity) -> Style {
    match severity {
        Severity::Low => PLAIN,
        Severity::Medium => CHANGE.bold(),
        Severity::High => ERROR.bold(),
    }
}

/// An indented line: a dim label in a column of `label_width`, and then the text.
pub fn labelled_line(label: &str, label_width: usize, text: impl Display) -> String {
    format!("  {} {text}", paint(QUIET, cell(label, label_width)))
}
