//! Masks a random value that stands near a word such as `login` or `password`. This finds secrets
//! in the many programs and languages that nothing else here knows.

use std::ops::Range;

use super::look::{ValueAppearance, is_path};
use super::names::{self, NameSensitivity, SecretName, is_name_character};
use crate::event::text::head;

const LEN: Range<usize> = 12..257;
const CHOSEN_LEN_MIN: usize = 10;
/// How far a name reaches forward, in bytes and in lines. Backward, it reaches along its own line.
const REACH: usize = 160;
const LINES_REACHED: usize = 3;
/// The lengths of SHA-1 and SHA-256, in hexadecimal.
const DIGEST_LENS: [usize; 2] = [40, 64];
/// Services give their objects ids such as `cus_NffrFeUfNV2Hib`. Their keys are longer.
const PREFIXED_ID_LEN_MAX: usize = 36;

/// `is_about_secret` counts as a name at the start of the text.
pub fn find(text: &str, names: &[SecretName], is_about_secret: bool) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let names: Vec<&SecretName> = names
        .iter()
        .filter(|name| !only_names_a_file(text, name))
        .collect();
    if names.is_empty() && !is_about_secret {
        return found;
    }
    let is_in_word = |c: char| is_name_character(c) || "+/~$".contains(c);
    for word in text
        .split(|c| !is_in_word(c))
        .filter(|word| word.len() >= CHOSEN_LEN_MIN)
    {
        let start = word.as_ptr() as usize - text.as_ptr() as usize;
        let word = word.trim_end_matches('.');
        let range = start..start + word.len();
        let mut secrecy = strongest_near(text, &names, &range);
        if is_about_secret && start <= REACH {
            secrecy = secrecy.max(Some(NameSensitivity::Related));
        }
        if secrecy.is_some_and(|it| may_be_secret(word, it)) && !has_public_label(&text[..start]) {
            found.push(range);
        }
    }
    found
}

/// Looks at an argv as one line, since a name and its value are usually separate items.
pub fn in_argv(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let items: Vec<&str> = argv.iter().map(|item| head(item, 2 * LEN.end)).collect();
    let line = items.join(" ");
    let mut found = Vec::new();
    let (mut position, mut start) = (0, 0);
    for range in find(&line, &names::find(&line), false) {
        while range.start > start + items[position].len() {
            start += items[position].len() + 1;
            position += 1;
        }
        found.push((position, range.start - start..range.end - start));
    }
    found
}

fn strongest_near(
    text: &str,
    names: &[&SecretName],
    word: &Range<usize>,
) -> Option<NameSensitivity> {
    let (before, after) = names.split_at(names.partition_point(|it| it.range.end <= word.start));
    let is_within = |between: Range<usize>, lines: usize| {
        between.len() <= REACH && text[between].matches('\n').count() <= lines
    };
    let before = before
        .iter()
        .rev()
        .take_while(|name| is_within(name.range.end..word.start, LINES_REACHED));
    let after = after
        .iter()
        .skip_while(|name| name.range.start < word.end)
        .take_while(|name| is_within(word.end..name.range.start, 0));
    before.chain(after).map(|name| name.secrecy).max()
}

fn may_be_secret(word: &str, secrecy: NameSensitivity) -> bool {
    if is_chosen(word, secrecy) {
        return true;
    }
    if !LEN.contains(&word.len()) || word.starts_with(['-', '/', '$']) || is_path(word) {
        return false;
    }
    match ValueAppearance::of(word) {
        ValueAppearance::Random => !is_id(word) && is_mostly_random(word),
        ValueAppearance::Hexadecimal => {
            secrecy >= NameSensitivity::Secret
                && !word.contains('-')
                && !DIGEST_LENS.contains(&word.len())
        }
        _ => false,
    }
}

/// A word and a number, as in `Summer2024`. Beside `key`, that is more often an algorithm.
fn is_chosen(word: &str, secrecy: NameSensitivity) -> bool {
    let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_a_name = letters.starts_with(char::is_uppercase)
        && letters[1..].bytes().all(|it| it.is_ascii_lowercase());
    ValueAppearance::of(word) == ValueAppearance::Mixed
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && word.len() - letters.len() >= 3
        && (secrecy >= NameSensitivity::Secret || is_a_name)
}

/// As in `--token-file` or `src/auth/`. A file that is being written may be about to get a secret.
fn only_names_a_file(text: &str, name: &SecretName) -> bool {
    let (before, after) = (tail(&text[..name.range.start]), &text[name.range.end..]);
    if !before.ends_with('/') && !after.starts_with('/') {
        let name = text[name.range.clone()].to_ascii_lowercase();
        return ["dir", "file", "path"]
            .iter()
            .any(|ending| name.ends_with(ending));
    }
    let before_path = before.trim_end_matches(|c| is_name_character(c) || "/~$".contains(c));
    let is_written = before_path.trim_end().ends_with('>');
    let is_in_url = before_path.ends_with(':');
    !is_written && !is_in_url && name.secrecy != NameSensitivity::Password
}

fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(REACH))..]
}

fn is_id(word: &str) -> bool {
    let is_ulid = word.len() == 26 && word.starts_with('0') && !word.contains(char::is_lowercase);
    let Some((prefix, _)) = word.split_once(['_', '-', '.']) else {
        return is_ulid;
    };
    let is_word = prefix.len() >= 2 && prefix.bytes().all(|byte| byte.is_ascii_lowercase());
    prefix.starts_with("sha") || (is_word && word.len() <= PREFIXED_ID_LEN_MAX)
}

/// A name with a random part, such as a pod's, is no secret.
fn is_mostly_random(word: &str) -> bool {
    let parts = word.split(|c: char| !c.is_ascii_alphanumeric());
    let random = parts.filter(|part| {
        matches!(
            ValueAppearance::of(part),
            ValueAppearance::Random | ValueAppearance::Hexadecimal
        )
    });
    random.map(str::len).sum::<usize>() * 2 > word.len()
}

/// Whether the name in front of a value, such as `client_id` or `ssh-rsa`, says that it is public.
fn has_public_label(before: &str) -> bool {
    let before = tail(before);
    let up_to_label = before.trim_end_matches([' ', '"', '\'', '\\', '=', ':', '(']);
    let label = &up_to_label[up_to_label.trim_end_matches(is_name_character).len()..];
    let is_assigned =
        label.starts_with('-') || before[up_to_label.len()..].contains(['=', ':', '(']);
    label.starts_with("ssh-") || (is_assigned && names::is_public(label))
}
