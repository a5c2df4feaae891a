//! Commands that put a value into a store of secrets, such as `gh secret set` or `fly secrets set`.
//! Their words say that the value is a secret, whatever it is called.

use std::ops::Range;

use super::commands::shifted;
use super::names::{NameSensitivity, is_name_character};
use super::verdict::{ValueForm, judge};

const NOUNS: &[&str] = &["secret", "secrets"];
const VERBS: &[&str] = &["add", "create", "put", "set", "update"];
const VALUE_FLAGS: &[&str] = &["-b", "--body", "--data", "--value"];
/// This one takes `NAME=VALUE`.
const PAIR_FLAG: &str = "--from-literal";
/// These take pairs that describe the secret, or say where it is.
const METADATA_FLAGS: &[&str] = &[
    "-l",
    "--annotations",
    "--from-file",
    "--label",
    "--labels",
    "--tags",
];

pub fn stores_a_secret(argv: &[&str]) -> bool {
    start_of_operands(argv).is_some()
}

/// The position after the words that say that a secret is stored, if there are any.
fn start_of_operands(argv: &[&str]) -> Option<usize> {
    // Other types of AWS's parameters are plain settings.
    let is_secure_parameter = argv.iter().any(|word| word.ends_with("SecureString"));
    (0..argv.len()).find_map(|start| match argv[start..] {
        ["put-parameter", ..] if is_secure_parameter => Some(start + 1),
        ["create", "secret", ..] => Some(start + 2),
        ["secrets", "versions", "add", ..] => Some(start + 3),
        [noun, verb, ..] if NOUNS.contains(&noun) && VERBS.contains(&verb) => Some(start + 2),
        _ => None,
    })
}

/// The position of each argument that holds such a value, and the value's range in it.
pub fn in_arguments(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let mut found = Vec::new();
    let Some(start) = start_of_operands(argv) else {
        return found;
    };
    let mut is_metadata = false;
    for position in start..argv.len() {
        let (previous, argument) = (argv[position - 1], argv[position]);
        if argument.starts_with('-') {
            is_metadata = METADATA_FLAGS.contains(&argument);
        }
        let secret = match argument.split_once('=') {
            _ if is_metadata => None,
            _ if VALUE_FLAGS.contains(&previous) => whole(argument),
            Some((flag, value)) if VALUE_FLAGS.contains(&flag) => {
                whole(value).map(|it| shifted(it, flag.len() + 1))
            }
            Some((PAIR_FLAG, pair)) => {
                value_of_pair(pair).map(|it| shifted(it, PAIR_FLAG.len() + 1))
            }
            _ => match argument.strip_prefix("-b") {
                Some(value) => whole(value).map(|it| shifted(it, 2)),
                None => value_of_pair(argument),
            },
        };
        found.extend(secret.map(|range| (position, range)));
    }
    found
}

fn value_of_pair(pair: &str) -> Option<Range<usize>> {
    let (name, value) = pair.split_once('=')?;
    if name.starts_with('-') || !name.chars().all(is_name_character) {
        return None;
    }
    Some(shifted(whole(value)?, name.len() + 1))
}

/// Stores also hold names, such as `postgres-primary`, which must stay readable in later events.
fn whole(value: &str) -> Option<Range<usize>> {
    judge("", NameSensitivity::Secret, value, ValueForm::Literal)
}
