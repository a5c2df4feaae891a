//! Ids for log records that have none of their own.

use std::fmt;

/// A record's time and a hash of its content. Such ids sort by time, so they are cheap to index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordId {
    pub milliseconds: i64,
    pub content_hash: u64,
    /// OpenShell logs each event twice: as shorthand, and (the second form) as JSON.
    pub is_second_form: bool,
}

impl RecordId {
    pub fn parse(id: &str) -> Option<RecordId> {
        let (milliseconds, rest) = id.split_once('-')?;
        Some(RecordId {
            milliseconds: i64::from_str_radix(milliseconds, 16).ok()?,
            content_hash: u64::from_str_radix(rest.trim_end_matches('j'), 16).ok()?,
            is_second_form: rest.ends_with('j'),
        })
    }

    /// The ids that the same event could have in its writer's other form, whose timestamp can
    /// differ by up to two milliseconds.
    pub fn ids_in_other_form(self) -> [RecordId; 5] {
        let other = RecordId {
            is_second_form: !self.is_second_form,
            ..self
        };
        [0, -1, 1, -2, 2].map(|apart| RecordId {
            milliseconds: self.milliseconds.saturating_add(apart),
            ..other
        })
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{:x}-{:x}{}",
            self.milliseconds,
            self.content_hash,
            if self.is_second_form { "j" } else { "" }
        )
    }
}
