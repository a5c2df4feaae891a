//! The report as a summary for a pull request.

use super::{ChangedFolder, Report, verb};
use crate::event::name_of;
use crate::view::summary::requests;
use crate::view::text::{clip, clip_middle, count, inert, number};

const LINES_MAX: usize = 20;
const UNFOLDED_MAX: usize = 8;
const TEXT_WIDTH: usize = 200;

impl Report {
    pub fn markdown(&self) -> String {
        let findings = self
            .verdict
            .by_severity()
            .into_iter()
            .map(|(event, finding)| {
                let call = event
                    .call()
                    .map(|call| format!(" (call {})", code(call)))
                    .unwrap_or_default();
                format!(
                    "**{}** {}{call}: {}",
                    name_of(&finding.severity),
                    code(&finding.rule),
                    prose(&finding.summary)
                )
            });
        let changes = self
            .changes()
            .into_iter()
            .flat_map(|ChangedFolder { name, files }| match files.len() {
                len if len > UNFOLDED_MAX && !name.is_empty() => {
                    vec![format!("{} in {}", count(len as u64, "file"), code(&name))]
                }
                _ => files
                    .iter()
                    .map(|(change, path, _)| format!("{} {}", verb(*change), code(path)))
                    .collect(),
            });
        let hosts = self
            .hosts()
            .into_iter()
            .map(|(name, host)| format!("{}: {}", code(name), prose(&host.outcome())));

        let mut lines = vec![
            format!("## sandtrail: {}", code(&self.summary.sandbox.name)),
            String::new(),
            self.totals().join(" · "),
        ];
        for ([question, answer, more], items) in self.answers().into_iter().zip([
            changes.collect(),
            hosts.collect(),
            Vec::from_iter(findings),
        ]) {
            let more = if more.is_empty() {
                more
            } else {
                format!(" ({})", prose(&more))
            };
            lines.extend([String::new(), format!("**{question}** {answer}{more}.")]);
            lines.extend((!items.is_empty()).then(String::new));
            lines.extend(items.iter().take(LINES_MAX).map(|item| format!("- {item}")));
            lines.extend(
                (items.len() > LINES_MAX)
                    .then(|| format!("- and {} more", number((items.len() - LINES_MAX) as u64))),
            );
        }
        let coverage = match &self.verdict.doubts[..] {
            [] => "No event was lost".to_owned(),
            doubts => format!(
                "**Something could have gone unseen:** {}",
                prose(&doubts.join("; "))
            ),
        };
        let tokens = (self.summary.requests > 0)
            .then(|| requests(self.summary.requests, self.summary.tokens));
        let notes: Vec<_> = [Some(coverage), self.summary.explained_share(), tokens]
            .into_iter()
            .flatten()
            .collect();
        lines.extend([String::new(), notes.join(". ") + ".\n"]);
        lines.join("\n")
    }
}

/// Within this, nothing is markup, a link or a mention.
fn code(text: &str) -> String {
    let text = clip_middle(&inert(text), TEXT_WIDTH);
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, padding) = (
        "`".repeat(longest + 1),
        if longest > 0 || text.is_empty() {
            " "
        } else {
            ""
        },
    );
    format!("{fence}{padding}{text}{padding}{fence}")
}

/// A sentence that may quote the sandbox: whatever is not a plain word becomes code.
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
    clip(&inert(text), 4 * TEXT_WIDTH)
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
