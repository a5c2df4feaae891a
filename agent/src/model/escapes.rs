//! Backslash escapes, as Python, JavaScript and a shell's `$'…'` have them.

/// An escape that is not known stays as it is written, as it does in Python.
pub fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('\\') {
        plain.push_str(before);
        let (character, length) = match after.chars().next() {
            Some('n') => (Some('\n'), 1),
            Some('t') => (Some('\t'), 1),
            Some('r') => (Some('\r'), 1),
            Some(same @ ('\\' | '\'' | '"' | '`' | '/')) => (Some(same), 1),
            Some('x') => (from_hex(after.get(1..3)), 3),
            Some('u') => (from_hex(after.get(1..5)), 5),
            _ => (None, 0),
        };
        plain.push(character.unwrap_or('\\'));
        rest = if character.is_some() {
            &after[length..]
        } else {
            after
        };
    }
    plain + rest
}

fn from_hex(digits: Option<&str>) -> Option<char> {
    char::from_u32(u32::from_str_radix(digits?, 16).ok()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn known_escapes_are_replaced_and_others_stay() {
        assert_eq!(
            super::unescape(r"a\n\\n\'\x41\u00e9\d\xé\"),
            "a\n\\n'Aé\\d\\xé\\"
        );
    }
}
