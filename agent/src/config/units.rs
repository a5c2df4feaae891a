//! Sizes and ages, as the config and the flags write them.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, de};

/// A number of bytes such as `16M`, `16 MB` or `16MiB`, which all mean the same.
fn parse_size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
    let unit = text[digits.len()..].trim().to_ascii_uppercase();
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == unit.trim_end_matches('B').trim_end_matches('I'))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

pub fn parse_ring_size(text: &str) -> Result<u32> {
    let bytes = parse_size(text)
        .filter(|bytes| bytes.is_power_of_two() && (4096..=1 << 30).contains(bytes));
    Ok(bytes.context("give a power of two from 4K to 1G, such as 16M")? as u32)
}

pub fn ring_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    parse_ring_size(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let bytes = parse_size(&String::deserialize(deserializer)?).filter(|bytes| *bytes >= 1 << 20);
    bytes
        .ok_or_else(|| de::Error::custom("give a size of at least 1M, such as \"500M\" or \"10G\""))
}

pub fn age<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let span = String::deserialize(deserializer)?
        .parse::<jiff::Span>()
        .ok();
    let duration = span.and_then(|span| {
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours())
            .ok()?
            .try_into()
            .ok()
    });
    let duration = duration.filter(|duration| *duration >= Duration::from_secs(1));
    duration.ok_or_else(|| {
        de::Error::custom("give an age from seconds to weeks, such as \"12h\" or \"30d\"")
    })
}
