//! Escapes, clips and formats text for a terminal.

use std::fmt::Write;
use std::time::Duration;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Escapes every character that could move the cursor, reorder the line or be invisible.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let _ = match c {
            '\n' | '\r' | '\t' => write!(safe, "{}", c.escape_default()),
            _ if c.is_ascii_control() => write!(safe, "\\x{:02x}", c as u32),
            _ if is_unsafe_char(c) => write!(safe, "{}", c.escape_unicode()),
            _ => safe.write_char(c),
        };
    }
    safe
}

/// Whether a character is DEL, a non-ASCII control, invisible, or sets the direction of text.
pub fn is_unsafe_char(c: char) -> bool {
    matches!(
        c,
        '\u{7f}'..='\u{9f}' | '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}'
    )
}

/// Cuts text to `width` columns, marking the cut.
pub fn clip(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    take_columns(text.chars(), width.saturating_sub(1))
        .chain(['…'])
        .collect()
}

/// Cuts the middle out instead, since a path's end matters most.
pub fn clip_middle(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let tail: Vec<char> = take_columns(text.chars().rev(), width * 2 / 3).collect();
    clip(text, width - width * 2 / 3) + &tail.into_iter().rev().collect::<String>()
}

fn take_columns(chars: impl Iterator<Item = char>, mut width: usize) -> impl Iterator<Item = char> {
    chars.map_while(move |c| {
        width = width.checked_sub(c.width().unwrap_or(0))?;
        Some(c)
    })
}

/// Clips or pads text to exactly `width` columns.
pub fn cell(text: &str, width: usize) -> String {
    let clipped = clip(text, width);
    let padding = width.saturating_sub(clipped.width());
    clipped + &" ".repeat(padding)
}

pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= width => *line += &format!(" {word}"),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

/// The end of a list that was cut, as in "and 3 more".
pub fn and_more(hidden: usize) -> String {
    format!("and {} more", number(hidden as u64))
}

/// Joins an argv with shell quoting.
pub fn command_line(argv: &[String]) -> String {
    let is_plain = |word: &str| {
        !word.is_empty()
            && word
                .chars()
                .all(|c| c.is_alphanumeric() || "-_./:=,@%+[]".contains(c))
    };
    let quote = |word: &String| {
        if is_plain(word) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    argv.iter().map(quote).collect::<Vec<_>>().join(" ")
}

pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match duration.as_secs_f64() {
        short if short < 0.01 => format!("{:.1} ms", short * 1000.0),
        short if short < 1.0 => format!("{:.0} ms", short * 1000.0),
        short if short < 60.0 => format!("{short:.1} s"),
        _ if seconds < 3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn milliseconds(milliseconds: f64) -> String {
    duration(crate::event::from_milliseconds(milliseconds))
}

/// Formats a number with commas between the thousands.
pub fn number(value: u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", number(thousands), value % 1000),
    }
}

pub fn bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(1, 4);
    format!(
        "{:.1} {}",
        bytes as f64 / 1024_f64.powi(power as i32),
        ["KiB", "MiB", "GiB", "TiB"][power as usize - 1]
    )
}

/// As in "1 file" and "2 files".
pub fn count(value: u64, noun: &str) -> String {
    let ending = if noun.ends_with(['s', 'x']) {
        "es"
    } else {
        "s"
    };
    format!(
        "{} {noun}{}",
        number(value),
        if value == 1 { "" } else { ending }
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(
            escape("a\n\x1b[2J\u{9b}\u{202e}é"),
            r"a\n\x1b[2J\u{9b}\u{202e}é"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn cells_are_escaped_and_line_up(text in "[a\x00-\x1f\u{80}-\u{9f}é漢 ]{0,30}", width in 3..40_usize) {
            let cell = cell(&escape(&text), width);
            prop_assert_eq!(cell.width(), width);
            prop_assert!(!cell.chars().any(char::is_control));
            prop_assert!(clip_middle(&escape(&text), width).width() <= width);
        }
    }
}
