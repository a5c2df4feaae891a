//! The report in Markdown, short enough for a pull request.

use super::{ChangeGroup, SandboxReport};
use crate::event::{Severity, name_of};
use crate::view::changes::ChangeLine;
use crate::view::contacts::HostActivity;
use crate::view::summary::describe_requests;
use crate::view::text::{and_more, clip, clip_middle, count, escape};

const LINES_MAX: usize = 20;
const GRAVE_LINES_MAX: usize = 300;
const UNFOLDED_MAX: usize = 8;
const TEXT_WIDTH: usize = 200;

/// Whether it is grave, and its text.
type ListItem = (bool, String);

impl SandboxReport {
    pub fn markdown(&self) -> String {
        let title = format!("## sandtrail: {}", code(&self.summary.sandbox.name));
        let mut paragraphs = vec![title, self.totals().join(" · ")];
        let lists = [self.finding_items(), self.change_items(), self.host_items()];
        for ([question, answer, detail], items) in self.answers().into_iter().zip(lists) {
            if detail.is_empty() {
                paragraphs.push(format!("**{question}** {answer}."));
            } else {
                paragraphs.push(format!("**{question}** {answer} ({}).", prose(&detail)));
            }
            if !items.is_empty() {
                paragraphs.push(bullet_list(&items));
            }
        }
        paragraphs.extend(self.diffs_in_markdown());
        paragraphs.push(self.closing_notes());
        paragraphs.join("\n\n") + "\n"
    }

    fn change_items(&self) -> Vec<ListItem> {
        let mut items = Vec::new();
        for ChangeGroup {
            name,
            lines,
            is_outside,
            is_fold,
        } in self.changes()
        {
            let remark = if is_outside {
                " (**outside** the working folder)"
            } else {
                ""
            };
            let is_grave = |line: &&ChangeLine| {
                !is_fold && (line.verb == "deleted" || (is_outside && line.verb != "created"))
            };
            let item = |line: &ChangeLine| {
                (
                    is_grave(&line),
                    format!("{} {}{remark}", line.verb, code(&line.text())),
                )
            };
            if is_fold {
                items.push((false, prose(&name)));
            } else if lines.len() > UNFOLDED_MAX && !name.is_empty() {
                let (grave, rest): (Vec<&ChangeLine>, Vec<_>) =
                    lines.into_iter().partition(is_grave);
                items.extend(grave.into_iter().map(item));
                if !rest.is_empty() {
                    let files = count(rest.iter().map(|line| line.files as u64).sum(), "file");
                    items.push((false, format!("{files} in {}{remark}", code(&name))));
                }
            } else {
                items.extend(lines.into_iter().map(item));
            }
        }
        items
    }

    fn host_items(&self) -> Vec<ListItem> {
        let item = |(name, host): (&str, &HostActivity)| {
            (
                host.denials() > 0,
                format!("{}: {}", code(name), prose(&host.outcome())),
            )
        };
        self.hosts().into_iter().map(item).collect()
    }

    fn finding_items(&self) -> Vec<ListItem> {
        let mut items = Vec::new();
        for (event, finding) in self.trail_findings.by_severity() {
            let mut item = format!("**{}** {}", name_of(&finding.severity), code(&finding.rule));
            if let Some(call) = event.call() {
                item += &format!(" (call {})", code(call));
            }
            items.push((
                finding.severity > Severity::Low,
                format!("{item}: {}", sentence(&finding.summary)),
            ));
        }
        items
    }

    fn closing_notes(&self) -> String {
        let coverage = if self.blind_spots().is_empty() {
            "No event was lost".to_owned()
        } else {
            let problems = prose(&self.blind_spots().join("; "));
            format!("**Something could have gone unseen:** {problems}")
        };
        let mut notes = vec![coverage];
        notes.extend(self.host_limit_note());
        notes.extend(self.summary.explained_share());
        if self.summary.requests > 0 {
            notes.push(describe_requests(
                self.summary.requests,
                self.summary.tokens,
            ));
        }
        notes.join(". ") + "."
    }
}

/// Grave items take the room first, and have more of it.
fn bullet_list(items: &[ListItem]) -> String {
    let grave = items.iter().filter(|(is_grave, _)| *is_grave).count();
    let mut room = [
        LINES_MAX.saturating_sub(grave).max(LINES_MAX / 2),
        GRAVE_LINES_MAX,
    ];
    let mut lines = Vec::new();
    for (is_grave, text) in items {
        let room = &mut room[usize::from(*is_grave)];
        if *room > 0 {
            *room -= 1;
            lines.push(format!("- {text}"));
        }
    }
    let hidden = items.len() - lines.len();
    if grave > GRAVE_LINES_MAX {
        lines.push(format!(
            "- **{}, {} of them like those above**",
            and_more(hidden),
            grave - GRAVE_LINES_MAX
        ));
    } else if hidden > 0 {
        lines.push(format!("- {}", and_more(hidden)));
    }
    lines.join("\n")
}

/// As [`prose`], but what is between backticks stays in one piece, so that a command can be copied.
fn sentence(text: &str) -> String {
    let parts = text.split('`').enumerate();
    if text.matches('`').count() != 2 {
        return prose(text);
    }
    parts
        .map(|(index, part)| if index == 1 { code(part) } else { prose(part) })
        .collect()
}

/// Quotes text as code, inside which nothing is markup, a link or a mention.
pub(super) fn code(text: &str) -> String {
    let text = clip_middle(&escape(text), TEXT_WIDTH);
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest + 1);
    let needs_padding = longest > 0 || text.is_empty();
    let padding = if needs_padding { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

/// Escapes a sentence that may quote the sandbox: anything but a plain word becomes code.
fn prose(text: &str) -> String {
    let word = |word: &str| {
        let core = word.trim_end_matches([',', '.', ';', ':', ')']);
        let (core, end) = (core.trim_start_matches('('), &word[core.len()..]);
        let start = &word[..word.len() - core.len() - end.len()];
        let is_plain = core
            .chars()
            .all(|c| c.is_alphanumeric() || "-'".contains(c))
            || core.chars().all(|c| c.is_ascii_digit() || ".,".contains(c));
        if is_plain {
            word.to_owned()
        } else {
            format!("{start}{}{end}", code(core))
        }
    };
    clip(&escape(text), 4 * TEXT_WIDTH)
        .split(' ')
        .map(word)
        .collect::<Vec<_>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_the_sandbox_is_never_markup() {
        assert_eq!(
            prose("cat read <b>/a, (@me) www.a.example.\n"),
            r"cat read `<b>/a`, (`@me`) `www.a.example.\n`"
        );
        assert_eq!(code("a`` [b](c)"), "``` a`` [b](c) ```");
    }
}
