//! Recognises secrets. Each function returns the byte ranges to mask, and is linear in its input.
//!
//! A token is known by its shape. Any other value is judged by two things together: the name that
//! it is given (`names`) and its own look (`look`). The other files find names and values in text,
//! in commands and in JSON.

mod assignments;
mod commands;
mod json;
mod look;
mod names;
mod nearby;
mod patterns;
mod secret_stores;
mod tokens;
mod verdict;
mod words;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::json::{in_field, scan_json};
pub use self::look::{is_opaque, is_placeholder};
pub use self::tokens::in_name;
use crate::bounded_cache::BoundedCache;

/// How many layers of shell quoting are taken off.
const QUOTING_DEPTH_MAX: usize = 4;
const CLEAN_TEXTS_MAX: usize = 3584;

/// Secrets anywhere in a script, a document or a header.
pub fn in_text(text: &str) -> Vec<Range<usize>> {
    in_text_about(text, false)
}

/// `is_about_secret` says that something outside the text, such as its file's name, mentions one.
fn in_text_about(text: &str, is_about_secret: bool) -> Vec<Range<usize>> {
    thread_local! {
        /// Hashes of the latest texts that held no secret. Most texts come again: a compiler's
        /// flags do, and every argument is searched once to be learned and once to be masked.
        static CLEAN: RefCell<BoundedCache<u64, ()>> = RefCell::new(BoundedCache::new(CLEAN_TEXTS_MAX));
    }
    // The seed is secret, so that no sandbox can make another's text pass for a clean one.
    static SEED: LazyLock<u64> = LazyLock::new(|| ulid::Ulid::generate().random() as u64);
    let hash = xxh3_64_with_seed(text.as_bytes(), *SEED ^ u64::from(is_about_secret));
    if CLEAN.with_borrow(|clean| clean.get(&hash).is_some()) {
        return Vec::new();
    }
    let mut found = in_plain_text(text, is_about_secret);
    let has_secret = |decoded: &str| !in_plain_text(decoded, false).is_empty();
    found.extend(tokens::in_base64(text, has_secret));
    if found.is_empty() {
        CLEAN.with_borrow_mut(|clean| clean.insert(hash, ()));
    }
    found
}

fn in_plain_text(text: &str, is_about_secret: bool) -> Vec<Range<usize>> {
    let mut found = tokens::in_name(text);
    found.extend(patterns::find(text));
    let names = names::find(text);
    found.extend(assignments::find(text, &names));
    found.extend(nearby::find(text, &names, is_about_secret));
    found.extend(in_script(text, QUOTING_DEPTH_MAX));
    found
}

/// Secrets in the commands of a text, and in the scripts that those commands quote.
fn in_script(text: &str, depth: usize) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    if depth == 0 || !commands::may_be_in(text) {
        return found;
    }
    let script = words::split(text);
    for (index, command) in script.iter().enumerate() {
        let argv = command.argv();
        let mut in_words = commands::in_arguments(&argv);
        let next = script.get(index + 1).filter(|_| command.is_piped);
        if next.is_some_and(|next| commands::reads_a_password(&next.argv())) {
            in_words.extend(commands::in_output(&argv));
        }
        for (position, range) in in_words {
            found.extend(command.words[position].source_of(range));
        }
        for input in command
            .input
            .iter()
            .filter(|_| commands::reads_a_password(&argv))
        {
            let ranges = commands::in_password_lines(&input.text);
            found.extend(ranges.into_iter().filter_map(|it| input.source_of(it)));
        }
        for word in command.words.iter().chain(&command.input) {
            if !word.is_quoted() {
                continue;
            }
            let mut ranges = assignments::find(&word.text, &names::find(&word.text));
            ranges.extend(in_script(&word.text, depth - 1));
            found.extend(ranges.into_iter().filter_map(|it| word.source_of(it)));
        }
    }
    found
}

/// The secrets in each item of an argv.
pub fn in_argv(argv: &[impl AsRef<str>]) -> Vec<Vec<Range<usize>>> {
    let argv: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
    let mut found: Vec<_> = argv.iter().map(|argument| in_text(argument)).collect();
    let across_items = [
        commands::in_arguments(&argv),
        tokens::split_in_two(&argv),
        nearby::in_argv(&argv),
    ];
    for (position, range) in across_items.into_iter().flatten() {
        found[position].push(range);
    }
    found
}

/// The here-documents that a script writes to files, in order.
pub fn file_bodies_in_script(text: &str) -> Vec<Range<usize>> {
    let mut bodies = here_documents(text, QUOTING_DEPTH_MAX);
    bodies.sort_by_key(|body| body.start);
    bodies
}

fn here_documents(text: &str, depth: usize) -> Vec<Range<usize>> {
    const WRITERS: [&str; 5] = ["apply", "apply_patch", "cat", "patch", "tee"];
    let mut found = Vec::new();
    if depth == 0 || !text.contains("<<") {
        return found;
    }
    let commands = words::split(text);
    for (index, command) in commands.iter().enumerate() {
        let next = commands.get(index + 1);
        // What `cat` prints into a pipe or a substitution may be a script, which must stay.
        let argv = command.argv();
        let only_prints = command.is_piped || argv.last() == Some(&"cat");
        let writes_input = argv
            .iter()
            .any(|word| WRITERS.contains(word) && (*word != "cat" || !only_prints))
            || argv.iter().any(|word| word.starts_with("cat >"))
            || (command.is_piped
                && next.is_some_and(|next| next.argv().iter().any(|it| WRITERS.contains(it))));
        let (body, script) = match &command.input {
            Some(input) if writes_input => (Some(input), None),
            other => (None, other.as_ref()),
        };
        found.extend(body.and_then(|body| body.source_of(0..body.text.len())));
        for word in command
            .words
            .iter()
            .chain(script)
            .filter(|word| word.is_quoted())
        {
            let inner = here_documents(&word.text, depth - 1);
            found.extend(inner.into_iter().filter_map(|range| word.source_of(range)));
        }
    }
    found
}

fn compile(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern)
        .unwrap_or_else(|error| unreachable!("the patterns are constant, and tested: {error}"))
}
