//! Commands that put a value into a store of secrets, such as `gh secret set` or `fly secrets set`.
//! Their words say that the value is a secret, whatever it is called.

use std::ops::Range;

use super::commands::shifted;
use super::names::{NameSensitivity, is_name_character};
use super::verdict::{ValueForm, judge};

const NOUNS: &[&str] = &["secret", "secrets"];
const VERBS: &[&str] = &["add", "create", "put", "set", "update"];
/// The type that makes one of AWS's parameters a secret.
const SECURE_TYPE: &str = "SecureString";
const VALUE_FLAGS: &[&str] = &["-b", "--body", "--data", "--value"];
/// This one takes `NAME=VALUE`.
const PAIR_FLAG: &str = "--from-literal";

pub fn stores_a_secret(argv: &[&str]) -> bool {
    let is_phrase = |words: &[&str]| match words {
        ["create", "secret"] => true,
        [noun, verb] | [noun, "versions", verb] => NOUNS.contains(noun) && VERBS.contains(verb),
        _ => false,
    };
    argv.windows(2).chain(argv.windows(3)).any(is_phrase)
        || argv.iter().any(|word| word.ends_with(SECURE_TYPE))
}

/// The position of each argument that holds such a value, and the value's range in it.
pub fn in_arguments(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let mut found = Vec::new();
    if !stores_a_secret(argv) {
        return found;
    }
    for (pair, position) in argv.windows(2).zip(1..) {
        let (previous, argument) = (pair[0], pair[1]);
        let secret = match argument.split_once('=') {
            _ if VALUE_FLAGS.contains(&previous) => whole(argument),
            Some((flag, value)) if VALUE_FLAGS.contains(&flag) => {
                whole(value).map(|it| shifted(it, flag.len() + 1))
            }
            Some((PAIR_FLAG, pair)) => after_name(pair).map(|it| shifted(it, PAIR_FLAG.len() + 1)),
            // The pair that another flag takes is a label, or says where a file is.
            _ if previous.starts_with('-') && !previous.contains('=') && previous != PAIR_FLAG => {
                None
            }
            _ => after_name(argument),
        };
        found.extend(secret.map(|range| (position, range)));
    }
    found
}

fn after_name(pair: &str) -> Option<Range<usize>> {
    let (name, value) = pair.split_once('=')?;
    if name.starts_with('-') || !name.chars().all(is_name_character) {
        return None;
    }
    Some(shifted(whole(value)?, name.len() + 1))
}

fn whole(value: &str) -> Option<Range<usize>> {
    judge("", NameSensitivity::Password, value, ValueForm::Literal)
}
