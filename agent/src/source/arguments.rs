//! The limits on a call's arguments.

use serde_json::Value;

use crate::event::text::head;

const DEPTH_MAX: usize = 32;
/// As JSON.
const TOTAL_MAX: usize = 512 * 1024;
/// Strings are cut at the first of these that makes the whole fit. The first is the limit on an argv.
const STRING_LIMITS: [usize; 3] = [128 * 1024, 4096, 128];

/// Cuts arguments down to the limits, and says whether it had to.
pub fn fit(arguments: &mut Option<Value>) -> bool {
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

/// As JSON, it is at most six times this.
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
    let cut_all = |inner: &mut dyn Iterator<Item = &mut Value>| {
        inner
            .filter_map(|value| truncate_value(value, limit, depth - 1).then_some(()))
            .count()
            > 0
    };
    match value {
        Value::String(text) if text.len() > limit => {
            text.truncate(head(text, limit).len());
            true
        }
        Value::Array(_) | Value::Object(_) if depth == 0 => {
            *value = Value::Null;
            true
        }
        Value::Array(items) => cut_all(&mut items.iter_mut()),
        Value::Object(members) => cut_all(&mut members.values_mut()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_over_a_limit_is_cut() {
        let mut small = Some(json!({"a": ["é"]}));
        assert!(!fit(&mut small));

        let mut long = Some(json!({"path": "/a", "text": "é".repeat(1 << 20)}));
        assert!(fit(&mut long));
        assert_eq!(
            long,
            Some(json!({"path": "/a", "text": "é".repeat(64 * 1024)}))
        );

        let mut deep = Some((0..100).fold(json!(1), |inner, _| json!([inner])));
        assert!(fit(&mut deep));
        assert_eq!(deep.unwrap().to_string().matches('[').count(), DEPTH_MAX);
    }
}
