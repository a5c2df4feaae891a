//! Formats rows as a table with aligned columns.

use unicode_width::UnicodeWidthStr;

use super::style::{PLAIN, STRONG, paint};
use super::text::{cell, escape};

pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows: Vec<[String; N]> = [heading.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|text| escape(&text)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].width())
            .max()
            .unwrap_or(0)
    });
    let mut lines = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(text, width)| cell(text, width))
            .collect();
        let style = if index == 0 { STRONG } else { PLAIN };
        lines.push(paint(style, cells.join("  ").trim_end()));
    }
    lines
}
