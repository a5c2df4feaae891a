//! The report in Markdown, short enough for a pull request.

use super::{ChangeGroup, SandboxReport};
use crate::event::name_of;
use crate::view::summary::describe_requests;
use crate::view::text::{and_more, clip, clip_middle, count, escape};

const LINES_MAX: usize = 20;
const UNFOLDED_MAX: usize = 8;
const TEXT_WIDTH: usize = 200;

impl SandboxReport {
    pub fn markdown(&self) -> String {
        let title = format!("## sandtrail: {}", code(&self.summary.sandbox.name));
        let mut paragraphs = vec![title, self.totals().join(" · ")];
        let lists = [self.change_items(), self.host_items(), self.finding_items()];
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

    fn change_items(&self) -> Vec<String> {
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
            if is_fold {
                items.push(prose(&name));
            } else if lines.len() > UNFOLDED_MAX && !name.is_empty() {
                let files = count(lines.iter().map(|line| line.files as u64).sum(), "file");
                items.push(format!("{files} in {}{remark}", code(&name)));
            } else {
                items.extend(
                    lines
                        .iter()
                        .map(|line| format!("{} {}{remark}", line.verb, code(&line.text()))),
                );
            }
        }
        items
    }

    fn host_items(&self) -> Vec<String> {
        self.hosts()
            .into_iter()
            .map(|(name, host)| format!("{}: {}", code(name), prose(&host.outcome())))
            .collect()
    }

    fn finding_items(&self) -> Vec<String> {
        let mut items = Vec::new();
        for (event, finding) in self.trail_findings.by_severity() {
            let mut item = format!("**{}** {}", name_of(&finding.severity), code(&finding.rule));
            if let Some(call) = event.call() {
                item += &format!(" (call {})", code(call));
            }
            items.push(format!("{item}: {}", prose(&finding.summary)));
        }
        items
    }

    fn closing_notes(&self) -> String {
        let coverage = if self.trail_findings.coverage_problems.is_empty() {
            "No event was lost".to_owned()
        } else {
            let problems = prose(&self.trail_findings.coverage_problems.join("; "));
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

fn bullet_list(items: &[String]) -> String {
    let mut lines: Vec<_> = items
        .iter()
        .take(LINES_MAX)
        .map(|item| format!("- {item}"))
        .collect();
    if items.len() > LINES_MAX {
        lines.push(format!("- {}", and_more(items.len() - LINES_MAX)));
    }
    lines.join("\n")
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
