use std::collections::BTreeSet;

use serde_json::Value;

const COMMITTED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/event.schema.json");

/// All that a program may rely on: each field with its type, whether it is required, and each value of a set.
fn promises(schema: &Value, at: &str) -> BTreeSet<String> {
    match schema {
        Value::Object(members) => {
            let is_prose = |name: &str| {
                ["description", "title"].contains(&name) && !at.ends_with("/properties")
            };
            let place = |name: &str| match name {
                // A value moves from one of these to the other when it is given a description.
                "oneOf" => at.to_owned(),
                "const" | "enum" => format!("{at}/value"),
                _ => format!("{at}/{name}"),
            };
            members
                .iter()
                .filter(|(name, _)| !is_prose(name))
                .flat_map(|(name, inner)| promises(inner, &place(name)))
                .collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| promises(item, at)).collect(),
        plain => [format!("{at} = {plain}")].into(),
    }
}

#[test]
fn the_schema_only_grows_and_is_committed() {
    let (committed, current) = (
        std::fs::read_to_string(COMMITTED).unwrap().parse().unwrap(),
        super::schema(),
    );
    let broken = &promises(&committed, "") - &promises(&current, "");
    assert!(
        broken.is_empty(),
        "released programs may rely on {broken:#?}"
    );
    assert!(
        committed == current,
        "nothing is broken; now run `cargo run -- schema > docs/event.schema.json`"
    );
}

#[test]
fn a_removed_field_or_value_is_a_break() {
    for pointer in [
        "/$defs/File/properties/path",
        "/$defs/Access/enum/0",
        "/required/0",
    ] {
        let mut changed = super::schema();
        *changed.pointer_mut(pointer).unwrap() = Value::Null;
        assert!(
            !promises(&super::schema(), "").is_subset(&promises(&changed, "")),
            "{pointer}"
        );
    }
}
