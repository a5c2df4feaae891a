//! The limits on a call's arguments.

use serde_json::Value;

use crate::event::text::head;

const DEPTH_MAX: usize = 32;
/// The size limit of the arguments, serialised as JSON.
const TOTAL_MAX: usize = 512 * 1024;
/// String lengths to try in turn until the whole fits. The first equals the limit on an argv.
const STRING_LIMITS: [usize; 3] = [128 * 1024, 4096, 128];

/// Truncates arguments to the limits. Returns whether anything was removed.
pub fn truncate(arguments: &mut Option<Value>) -> bool {
    truncate_to(arguments, TOTAL_MAX)
}

pub fn truncate_to(arguments: &mut Option<Value>, total: usize) -> bool {
    let Some(value) = arguments else { return false };
    let mut is_cut = false;
    for limit in STRING_LIMITS {
        is_cut |= truncate_value(value, limit, DEPTH_MAX);
        if rough_size(value) * 6 <= total || value.to_string().len() <= total {
            return is_cut;
        }
    }
    *arguments = None;
    true
}

/// A cheap estimate. Escaping makes the JSON at most six times this size.
fn rough_size(value: &Value) -> usize {
    4 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(rough_size).sum(),
        Value::Object(members) => members
            .iter()
            .map(|(name, member)| name.len() + rough_size(member))
            .sum(),
        _ => 0,
    }
}

fn truncate_value(value: &mut Value, limit: usize, depth: usize) -> bool {
    match value {
        Value::String(text) if text.len() > limit => {
            text.truncate(head(text, limit).len());
            true
        }
        Value::Array(_) | Value::Object(_) if depth == 0 => {
            *value = Value::Null;
            true
        }
        Value::Array(items) => truncate_each(items.iter_mut(), limit, depth - 1),
        Value::Object(members) => truncate_each(members.values_mut(), limit, depth - 1),
        _ => false,
    }
}

fn truncate_each<'a>(
    values: impl Iterator<Item = &'a mut Value>,
    limit: usize,
    depth: usize,
) -> bool {
    let mut is_cut = false;
    for value in values {
        is_cut |= truncate_value(value, limit, depth);
    }
    is_cut
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_over_a_limit_is_cut() {
        let mut small = Some(json!({"a": ["é"]}));
        assert!(!truncate(&mut small));

        let mut long = Some(json!({"path": "/a", "text": "é".repeat(1 << 20)}));
        assert!(truncate(&mut long));
        assert_eq!(
            long,
            Some(json!({"path": "/a", "text": "é".repeat(64 * 1024)}))
        );

        let mut deep = Some((0..100).fold(json!(1), |inner, _| json!([inner])));
        assert!(truncate(&mut deep));
        assert_eq!(deep.unwrap().to_string().matches('[').count(), DEPTH_MAX);
    }
}
