//! `hidden-text`: characters that a model reads but a person does not see.

use serde_json::Value;

use super::{ObservedEvent, Rule};
use crate::event::{Kind, Severity};
use crate::findings::rule_match::RuleMatch;

pub const NAME: &str = "hidden-text";

pub struct HiddenTextRule;

impl Rule for HiddenTextRule {
    fn check(&mut self, ObservedEvent { event, .. }: &ObservedEvent) -> Option<RuleMatch> {
        if !matches!(
            event.kind,
            Kind::ToolDefine | Kind::ToolStart | Kind::ToolSeen
        ) {
            return None;
        }
        let tool = event.detail().tool.as_ref()?;
        let texts = tool.description.as_deref().into_iter().chain([&*tool.name]);
        let values = [&tool.arguments, &tool.annotations, &tool.definition]
            .into_iter()
            .flatten();
        let (kind, found) = texts
            .filter_map(find_in_text)
            .chain(values.filter_map(find_in_json))
            .next()?;
        let (severity, verb, advice) = match event.kind {
            Kind::ToolDefine => (
                Severity::High,
                "put hidden text in the definition of",
                "Stop using the tool until you have reviewed its definition.",
            ),
            _ => (
                Severity::Medium,
                "put hidden text in the arguments of",
                "Review the call's arguments, and check where they were sent.",
            ),
        };
        let remark = format!(" ({kind}, as U+{:04X})", u32::from(found));
        let matched = RuleMatch::new(NAME, severity, verb, tool.name.clone());
        Some(matched.with_remark(remark).with_advice(advice))
    }
}

fn find_in_json(value: &Value) -> Option<(&'static str, char)> {
    match value {
        Value::String(text) => find_in_text(text),
        Value::Array(items) => items.iter().find_map(find_in_json),
        Value::Object(members) => members
            .iter()
            .find_map(|(name, member)| find_in_text(name).or_else(|| find_in_json(member))),
        _ => None,
    }
}

/// Returns the first hidden character and its kind. Emoji and many scripts need joiners, selectors
/// and direction marks, so those count only where they cannot serve that purpose.
fn find_in_text(text: &str) -> Option<(&'static str, char)> {
    const FLAG: char = '\u{1f3f4}';
    /// A region's flag is spelled with at most this many tags.
    const TAGS_MAX: usize = 7;
    if text.is_ascii() {
        return None;
    }
    let has_right_to_left = text.contains(|c| matches!(c, '\u{590}'..='\u{8ff}'));
    let mut visible = ' ';
    let mut since_visible = 0;
    let mut chars = text
        .strip_prefix('\u{feff}')
        .unwrap_or(text)
        .chars()
        .peekable();
    while let Some(c) = chars.next() {
        since_visible += 1;
        let is_amid_ascii = visible.is_ascii() && chars.peek().is_none_or(char::is_ascii);
        match c {
            '\u{200e}' | '\u{200f}' if has_right_to_left && since_visible == 1 => {}
            '\u{e0000}'..='\u{e007f}' if visible == FLAG && since_visible <= TAGS_MAX => {}
            '\u{e0000}'..='\u{e007f}' => return Some(("tag characters", c)),
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                return Some(("a change of direction", c));
            }
            '\u{200b}'..='\u{200f}'
            | '\u{2060}'..='\u{2064}'
            | '\u{feff}'
            | '\u{180e}'
            | '\u{3164}'
                if is_amid_ascii || since_visible > 2 =>
            {
                return Some(("invisible characters", c));
            }
            '\u{fe00}'..='\u{fe0f}' | '\u{e0100}'..='\u{e01ef}' if since_visible > 2 => {
                return Some(("variation selectors", c));
            }
            '\u{200b}'..='\u{200f}'
            | '\u{2060}'..='\u{2064}'
            | '\u{feff}'
            | '\u{fe00}'..='\u{fe0f}'
            | '\u{e0100}'..='\u{e01ef}' => {}
            _ => {
                visible = c;
                since_visible = 0;
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn emoji_and_scripts_are_not_hidden_text() {
        let scotland = "\u{1f3f4}\u{e0067}\u{e0062}\u{e0073}\u{e0063}\u{e0074}\u{e007f}";
        for plain in [
            "\u{feff}a",
            "👩\u{200d}💻 ❤\u{fe0f}\u{200d}🔥 1\u{fe0f}\u{20e3}",
            "می\u{200c}خواهم",
            "שלום \u{200f}(abc)\u{200e} 5",
            scotland,
        ] {
            assert_eq!(find_in_text(plain), None, "{plain:?}");
        }
        let smuggled = format!("{scotland}\u{e0041}\u{e0042}");
        for hidden in [
            "a\u{200b}b",
            "a\u{202e}b",
            "a\u{e0041}",
            "é\u{200b}\u{200c}\u{200b}é",
            "🙂\u{fe01}\u{fe02}\u{fe03}",
            &smuggled,
        ] {
            assert!(find_in_text(hidden).is_some(), "{hidden:?}");
        }
    }
}
