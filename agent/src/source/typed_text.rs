//! Finds what the user typed in a message, among all that agents send in the user's name.

/// How the texts begin that agents write themselves, outside any tag.
const INJECTED_STARTS: &[&str] = &[
    "# AGENTS.md instructions",
    "(no content)",
    "Base directory for this skill:",
    "CRITICAL: Respond with TEXT ONLY",
    "Call id:",
    "Caveat: The messages below",
    "Observation:",
    "Stop hook feedback:",
    "System: Please continue.",
    "This session is being continued from",
    "Your task is to create a detailed summary",
    "[SUGGESTION MODE",
    INTERRUPTED,
];
const INTERRUPTED: &str = "[Request interrupted by user";
/// The files that the user has mentioned follow this.
const ATTACHMENTS_START: &str = "--- Content from referenced files";
/// Tags that hold the user's own words.
const USER_TAGS: [&str; 4] = ["user_input", "user_message", "user_query", "user_request"];
/// How many tagged passages are taken off each end of a text. Each costs a pass.
const PASSAGES_MAX: usize = 64;

/// The user's words in the text parts of one message, if there are any.
pub fn typed_text(parts: &[String]) -> Option<String> {
    if let Some(command) = parts.iter().find_map(|part| slash_command(part)) {
        return Some(command);
    }
    let own = parts
        .iter()
        .take_while(|part| !part.trim_start().starts_with(ATTACHMENTS_START));
    let typed: Vec<_> = own
        .map(|part| without_tagged_context(part))
        .filter(|text| is_typed(text))
        .collect();
    (!typed.is_empty()).then(|| typed.join("\n"))
}

/// Whether a text says that the user stopped the agent.
#[cfg(feature = "inference")]
pub fn is_interruption(text: &str) -> bool {
    text.starts_with(INTERRUPTED) || text.starts_with("<turn_aborted>")
}

/// Whether a text is one that agents are known to write in the user's name.
pub fn is_injected(text: &str) -> bool {
    INJECTED_STARTS.iter().any(|start| text.starts_with(start))
}

fn is_typed(text: &str) -> bool {
    !text.is_empty() && !is_injected(text)
}

/// A command that stands for a prompt, such as `/review 12`.
fn slash_command(text: &str) -> Option<String> {
    let inside = |tag: &str| {
        let (_, rest) = text.split_once(&format!("<{tag}>"))?;
        Some(rest.split_once(&format!("</{tag}>"))?.0)
    };
    if !text.starts_with("<command-message>") {
        return None;
    }
    let command = format!(
        "{} {}",
        inside("command-name")?,
        inside("command-args").unwrap_or_default()
    );
    Some(command.trim().to_owned())
}

/// Takes passages such as `<system-reminder>…</system-reminder>` off both ends.
fn without_tagged_context(text: &str) -> &str {
    let mut text = text.trim();
    for _ in 0..PASSAGES_MAX {
        if let Some((tag, inside, rest)) = leading_passage(text) {
            text = if USER_TAGS.contains(&tag) {
                inside
            } else {
                rest
            }
            .trim();
        } else if let Some(rest) = before_trailing_passage(text) {
            text = rest.trim();
        } else {
            break;
        }
    }
    text
}

/// The tag that a text starts with, what it encloses, and what follows.
fn leading_passage(text: &str) -> Option<(&str, &str, &str)> {
    let (opening, rest) = text.strip_prefix('<')?.split_once('>')?;
    let tag = opening.split(' ').next().filter(|tag| is_agents_tag(tag))?;
    let (inside, rest) = rest.split_once(&format!("</{tag}>"))?;
    Some((tag, inside, rest))
}

fn before_trailing_passage(text: &str) -> Option<&str> {
    let (_, tag) = text.strip_suffix('>')?.rsplit_once("</")?;
    if !is_agents_tag(tag) || USER_TAGS.contains(&tag) {
        return None;
    }
    Some(text.rsplit_once(&format!("\n<{tag}>"))?.0)
}

/// Agents name their tags with several words, which HTML and most people do not.
fn is_agents_tag(tag: &str) -> bool {
    let is_name = tag
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    is_name && (tag.contains(['-', '_']) || tag == "skill")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_users_words_are_left() {
        let cases: [(&[&str], Option<&str>); 9] = [
            (
                &["<system-reminder>a</system-reminder>\n", "fix it"],
                Some("fix it"),
            ),
            (
                &["<current_time>1</current_time>\n\nfix it\n<a_b>c</a_b>"],
                Some("fix it"),
            ),
            (&["<user_query>fix it</user_query>"], Some("fix it")),
            (&["<div>why?</div>"], Some("<div>why?</div>")),
            (
                &["see @a", "\n--- Content from referenced files ---", "text"],
                Some("see @a"),
            ),
            (
                &[
                    "<command-message>r</command-message><command-name>/r</command-name>",
                    "long",
                ],
                Some("/r"),
            ),
            (
                &["<command-name>/exit</command-name> <command-args></command-args>"],
                None,
            ),
            (&["Observation:\n3"], None),
            (&["[Request interrupted by user]"], None),
        ];
        for (parts, expected) in cases {
            let parts: Vec<_> = parts.iter().map(|part| part.to_string()).collect();
            assert_eq!(typed_text(&parts).as_deref(), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn the_result_is_a_part_of_the_text(text in "(<a-b>|</a-b>|<|>|/|é|\n| ){0,12}") {
            let typed = typed_text(std::slice::from_ref(&text));
            prop_assert!(text.contains(&typed.unwrap_or_default()));
        }
    }
}
