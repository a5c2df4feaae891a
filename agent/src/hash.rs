//! Hashes that are the same in every release, since trails hold some of them.

use serde_json::Value;

/// Hashes a sequence of byte strings.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    parts.iter().fold(0, |seed, part| {
        xxhash_rust::xxh3::xxh3_64_with_seed(part, seed)
    })
}

/// Hashes a JSON value. The order of an object's members makes no difference.
pub fn hash_json(value: &Value) -> u64 {
    match value {
        Value::String(text) => fingerprint(&[text.as_bytes()]),
        Value::Array(items) => items.iter().fold(1, |sum, item| {
            fingerprint(&[&sum.to_le_bytes(), &hash_json(item).to_le_bytes()])
        }),
        Value::Object(members) => {
            let member = |(name, value): (&String, &Value)| {
                fingerprint(&[name.as_bytes(), &hash_json(value).to_le_bytes()])
            };
            members.iter().map(member).fold(2, u64::wrapping_add)
        }
        other => fingerprint(&[b"plain", other.to_string().as_bytes()]),
    }
}
