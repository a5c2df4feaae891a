//! Decides from a name and a value together whether the value is a secret.

use std::ops::Range;

use super::look::ValueAppearance;
use super::names::{NameSensitivity, words_of};
use crate::event::text::head;

/// How the value is tied to its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueForm {
    /// It is surely data: it is quoted, or it follows a flag or a bare `=`.
    Literal,
    /// It is unquoted and ends its line. That is data in YAML, but code in most languages.
    Line,
    /// It only follows the name, as in `password hunter2` or `auth(user, "hunter2")`.
    Loose,
}

/// Words that begin with this many equal letters count as one word, in any language.
const STEM_LEN: usize = 7;
/// These stay in front of a masked value.
const SCHEMES: &[&str] = &["apikey ", "basic ", "bearer ", "bot ", "token ", "pass:"];

/// The range of `value` to mask, if any.
pub fn judge(
    name: &str,
    secrecy: NameSensitivity,
    value: &str,
    form: ValueForm,
) -> Option<Range<usize>> {
    let start = scheme_len(value);
    let is_prose = matches!(
        ValueAppearance::of(&value[start..]),
        ValueAppearance::Phrase | ValueAppearance::Word | ValueAppearance::Identifier
    );
    let secrecy = if start > 0 && form != ValueForm::Loose && !is_prose {
        secrecy.max(NameSensitivity::Secret)
    } else {
        secrecy
    };
    is_secret(name, secrecy, &value[start..], form).then_some(start..value.len())
}

pub fn scheme_len(value: &str) -> usize {
    let is_in_front = |scheme: &&&str| {
        let Some((start, rest)) = value.split_at_checked(scheme.len()) else {
            return false;
        };
        start.eq_ignore_ascii_case(scheme)
            && rest.starts_with(|c: char| c.is_ascii_alphanumeric() || "$<{".contains(c))
    };
    SCHEMES.iter().find(is_in_front).map_or(0, |it| it.len())
}

fn is_secret(name: &str, secrecy: NameSensitivity, value: &str, form: ValueForm) -> bool {
    if secrecy == NameSensitivity::Related {
        return false;
    }
    let is_password = secrecy == NameSensitivity::Password;
    let is_named_secret = secrecy >= NameSensitivity::Secret;
    let is_literal = form == ValueForm::Literal;
    let is_assigned = form != ValueForm::Loose;
    let has_digit = value.contains(|c: char| c.is_ascii_digit());
    match ValueAppearance::of(value) {
        ValueAppearance::Reference => false,
        ValueAppearance::Random => {
            is_assigned || (is_named_secret && !value.contains(['-', '_', '.']))
        }
        ValueAppearance::Hexadecimal => is_assigned || is_password,
        _ if !has_digit && repeats_name(name, value) => false,
        ValueAppearance::Mixed if is_named_secret && is_assigned => true,
        ValueAppearance::Mixed if is_password => has_digit && value.len() >= 6,
        ValueAppearance::Mixed => {
            (is_literal || is_named_secret)
                && has_digit
                && value.len() >= 8
                && !value.contains([':', '=', '/', '{', '-'])
        }
        ValueAppearance::Number => is_named_secret && is_assigned && value.len() >= 4,

        ValueAppearance::Word => (is_password && is_assigned) || (is_named_secret && is_literal),
        ValueAppearance::Phrase => is_named_secret && is_literal && !is_sentence(value),
        ValueAppearance::Identifier if is_variable_name(value) => false,
        ValueAppearance::Identifier if is_literal => {
            is_password || (is_named_secret && (has_digit || is_variable_name(name)))
        }
        ValueAppearance::Identifier => {
            is_password && is_assigned && (has_digit || value.contains('-'))
        }
    }
}

/// As in `"password": "Password"` or `password = user_password`.
fn repeats_name(name: &str, value: &str) -> bool {
    let is_for_the_environment = is_variable_name(name) && value.contains(['-', ' ']);
    let last = words_of(name).pop();
    !is_for_the_environment
        && last.is_some_and(|last| {
            words_of(value)
                .iter()
                .any(|word| head(word, STEM_LEN) == head(&last, STEM_LEN))
        })
}

fn is_sentence(text: &str) -> bool {
    let first = text.split_whitespace().next().unwrap_or_default();
    first.starts_with(char::is_uppercase) && !first.contains(|c: char| c.is_ascii_digit())
}

fn is_variable_name(text: &str) -> bool {
    text.contains('_') && !text.contains(char::is_lowercase)
}
