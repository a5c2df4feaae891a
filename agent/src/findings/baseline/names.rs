//! Turns names that differ in every run into globs.

use crate::event::text::MASK;

/// What common programs put before the random part of a temporary name.
const TEMPORARY_PREFIXES: [&str; 7] = [".tmp", "tmp", "cc", "sed", "rustc", "rmeta", "target"];
/// `mkstemp` and its like add at least this many characters.
const RANDOM_LEN: usize = 6;

/// A path as a glob, with `*` for hashes, ids and long numbers.
pub fn generalise(path: &str) -> String {
    let mut glob = String::new();
    let mut is_in_proc = false;
    for piece in path
        .replace(MASK, "\0")
        .split_inclusive(|c: char| !c.is_ascii_alphanumeric())
    {
        let word = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        // The short groups of a UUID or a date merge into the `*` before them.
        let continues =
            ["*-", "*_"].iter().any(|end| glob.ends_with(end)) && word.len() >= 2 && is_hex(word);
        // Content-addressed stores use folders named by two hex digits.
        let is_hash_folder = word.len() == 2
            && is_hex(word)
            && ["/objects/", "/sha256/", "/sha512/", "*/"]
                .iter()
                .any(|it| glob.ends_with(it));
        if continues {
            glob.pop();
        } else if is_hash_folder
            || is_random(word)
            || (is_in_proc && word.bytes().all(|byte| byte.is_ascii_digit()))
        {
            glob.push('*');
        } else {
            glob += word;
        }
        glob += &globset::escape(&piece[word.len()..]).replace('\0', "*");
        is_in_proc = glob == "/proc/";
    }
    glob.replace("**", "*")
}

/// Whether a name in a scratch folder is likely to be another in the next run.
pub fn is_temporary_name(name: &str) -> bool {
    temporary_glob(name, true) != globset::escape(name)
}

fn is_hex(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_random(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    let changes = word
        .as_bytes()
        .windows(2)
        .filter(|two| two[0].is_ascii_digit() != two[1].is_ascii_digit())
        .count();
    (digits == word.len() && digits >= 3)
        || (is_hex(word) && (word.len() >= 8 || (word.len() >= 7 && digits > 0)))
        || (word.len() >= RANDOM_LEN && changes >= 3)
        || (word.len() >= 20 && digits > 0)
}

/// The glob for a file name that is known to be temporary, whose random part may look like a word.
/// A name with no known prefix counts as random only in a scratch folder such as `/tmp`.
pub fn temporary_glob(name: &str, is_scratch: bool) -> String {
    let (stem, extension) = split_extension(name);
    if stem.len() < RANDOM_LEN || !stem.is_ascii() || extension == ".lock" {
        return generalise(name);
    }
    // A stem can have an extension of its own, as `ccAbCdEf.cdtor` has.
    if stem
        .rsplit_once('.')
        .is_some_and(|(first, rest)| first.len() >= RANDOM_LEN && rest.len() < RANDOM_LEN)
    {
        return temporary_glob(stem, is_scratch) + &generalise(extension);
    }
    let fixed = &stem[..stem.len() - RANDOM_LEN];
    // What `ar` and `strip` make beside their output.
    if fixed == "st" && extension.is_empty() {
        return fixed.to_owned() + &"?".repeat(RANDOM_LEN);
    }
    let by_separator = fixed
        .rfind(['-', '.'])
        .filter(|at| *at > 0)
        .map(|at| &fixed[..=at]);
    let prefix = by_separator.or(TEMPORARY_PREFIXES
        .into_iter()
        .find(|prefix| fixed.starts_with(prefix) && (prefix.len() > 2 || !extension.is_empty())));
    let stem = match (prefix, generalise(stem)) {
        (Some(prefix), _) => generalise(prefix) + "*",
        // A bare `*` would cover all that is in the folder.
        (None, glob)
            if is_scratch || (glob == "*" && !stem.bytes().all(|byte| byte.is_ascii_digit())) =>
        {
            "?".repeat(stem.len())
        }
        (None, glob) => glob,
    };
    (stem + &generalise(extension)).replace("**", "*")
}

/// The extension keeps its dot. A suffix that is long enough to be random is not an extension.
fn split_extension(name: &str) -> (&str, &str) {
    match name.rsplit_once('.') {
        Some((stem, suffix))
            if !stem.is_empty() && (suffix.len() < RANDOM_LEN || suffix.contains('_')) =>
        {
            name.split_at(stem.len())
        }
        _ => (name, ""),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::findings::patterns::compile;

    #[test]
    fn only_what_changes_is_generalised() {
        let cases = [
            (
                "/usr/bin/x86_64-linux-gnu-gcc-12",
                "/usr/bin/x86_64-linux-gnu-gcc-12",
            ),
            (
                "./target/deps/app-3f9a0c1be2d47a65.d",
                "./target/deps/app-*.d",
            ),
            (
                "~/s/550e8400-e29b-41d4-a716-446655440000.jsonl",
                "~/s/*.jsonl",
            ),
            ("./db/objects/9f/f2c024e735385a09e3259b", "./db/objects/*/*"),
            ("/proc/12/environ", "/proc/*/environ"),
            ("./a[1]/[redacted]", "./a[[]1[]]/*"),
        ];
        assert_eq!(
            cases.map(|(path, _)| generalise(path)),
            cases.map(|(_, glob)| glob)
        );
        let temporary = [
            "ccAbCdEf.s",
            "pip-install-ab_cdefg",
            "tmp.AbCdEfGhIj",
            "index.lock",
            "abcdefgh",
        ];
        assert_eq!(
            temporary.map(|name| temporary_glob(name, true)),
            ["cc*.s", "pip-install-*", "tmp.*", "index.lock", "????????"]
        );
        let elsewhere = ["scratch.txt", "stbpXNdw", "st1p2N3w", "a1b2X3"]
            .map(|name| temporary_glob(name, false));
        assert_eq!(elsewhere, ["scratch.txt", "st??????", "st??????", "??????"]);
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn a_name_fits_its_own_glob(name in r"([a-f0-9]{1,9}|[-_.*?\[\]{},!\\ é]|tmp){1,6}") {
            for glob in [generalise(&name), temporary_glob(&name, true)] {
                prop_assert!(compile([format!("/a/{glob}")], true).unwrap().is_match(format!("/a/{name}")), "{glob}");
            }
        }
    }
}
