//! A helper for the tests of the parsers.

use super::*;
use crate::event::name_of;

/// These fields of each event that a log gives, and what was wrong with any line.
pub fn read(format: &str, log: &str, fields: &[&str]) -> Vec<String> {
    let format = LogFormat::named(format).unwrap();
    let (mut parser, mut out) = (
        (format.parser)(Value::Null),
        ParseOutput::new(Trust::Host, false, Time(0)),
    );
    let mut problems = Vec::new();
    for line in log.lines().map(str::trim).filter(|line| !line.is_empty()) {
        match parser.parse(line, &mut out) {
            ParsedLine::Record | ParsedLine::Ignored => {}
            other => problems.push(format!("{other:?}")),
        }
        // A restart can come after any line.
        parser = (format.parser)(parser.saved_state());
    }
    parser.flush(true, &mut out);
    let brief = |claim: &Claim| {
        let json = serde_json::to_value(&claim.event).unwrap();
        let values = fields
            .iter()
            .map(|field| field.split('.').fold(&json, |value, name| &value[name]));
        let words = values
            .filter(|it| !it.is_null())
            .map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned));
        [name_of(&claim.event.kind)]
            .into_iter()
            .chain(words)
            .collect::<Vec<_>>()
            .join(" ")
    };
    out.claims.iter().map(brief).chain(problems).collect()
}
