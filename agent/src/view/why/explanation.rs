//! The few lines that tell why something happened.

use super::super::calls::CallDetails;
use super::super::describe::sentence;
use super::super::style::{CALL, CHANGE, PLAIN, QUIET, STRONG, paint};
use super::super::text::{cell, clip, clip_middle, command_line, count, inert, number, wrap};
use super::{Ancestor, Answer, WhyMatch};
use crate::event::text::file_name;
use crate::event::{Cause, Certainty, Evidence, Reason, Trust, name_of};

const LABEL_WIDTH: usize = 9;
const EVENTS_SHOWN: usize = 4;
const CANDIDATES_SHOWN: usize = 4;

impl Answer {
    /// The matches, in groups that have one cause and one chain, by their last events.
    pub fn stories(&self) -> Vec<Vec<&WhyMatch>> {
        let mut groups = foldhash::HashMap::<_, Vec<&WhyMatch>>::default();
        for found in &self.matches {
            groups
                .entry((
                    &found.entry.event.cause,
                    found.chain.last().map(|link| link.id),
                ))
                .or_default()
                .push(found);
        }
        let mut stories: Vec<_> = groups.into_values().collect();
        stories.sort_by_key(|story| story.last().map(|last| last.entry.seq));
        stories
    }

    pub fn tell(&self, story: &[&WhyMatch], width: usize) -> Vec<String> {
        let Some(WhyMatch { entry, chain }) = story.last() else {
            return Vec::new();
        };
        let when = entry
            .event
            .time
            .timestamp()
            .to_zoned_datetime(jiff::tz::TimeZone::system());
        let mut lines = vec![format!(
            "{} {}",
            paint(STRONG, inert(&entry.sandbox.name)),
            paint(QUIET, when.strftime("%F %T%.3f"))
        )];
        let room = width.clamp(60, 400) - LABEL_WIDTH - 3;
        let mut add = |label: &str, style, texts: Vec<String>| {
            for (index, text) in texts.iter().enumerate() {
                lines.push(format!(
                    "  {} {}",
                    paint(
                        QUIET,
                        cell(if index == 0 { label } else { "" }, LABEL_WIDTH)
                    ),
                    paint(style, text)
                ));
            }
        };
        let brief = |call: &CallDetails| {
            let arguments = call
                .arguments
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default();
            clip(
                &inert(format!("{} {} {arguments}", call.call, call.tool).trim_end()),
                room,
            )
        };
        let cause = entry.event.cause.as_deref().cloned().unwrap_or_default();
        if let Some(call) = self.call_of(&entry.event) {
            let reply = self.requesting_reply(call).map(|reply| {
                let tokens = reply
                    .input_tokens
                    .zip(reply.output_tokens)
                    .map(|(read, written)| {
                        format!(", {} tokens in, {} out", number(read), number(written))
                    });
                let model = reply.model.as_deref().unwrap_or("a model");
                clip(
                    &inert(&format!(
                        "{model}, reply {}{}",
                        reply.id,
                        tokens.unwrap_or_default()
                    )),
                    room,
                )
            });
            add("model", PLAIN, Vec::from_iter(reply));
            add(
                "part of",
                CALL,
                call.parent
                    .iter()
                    .filter_map(|parent| self.calls.get(parent))
                    .map(brief)
                    .collect(),
            );
            add("call", CALL, vec![brief(call)]);
        }
        let candidates = cause
            .candidates
            .iter()
            .filter_map(|id| self.calls.get(id))
            .map(brief)
            .collect();
        add("one of", CALL, first_items(candidates, CANDIDATES_SHOWN));
        let step = |(depth, link): (usize, &std::sync::Arc<Ancestor>)| {
            let mut argv = link.argv.clone();
            argv.iter_mut()
                .take(1)
                .for_each(|program| *program = file_name(program).to_owned());
            let branch = if depth == 0 {
                String::new()
            } else {
                format!("{}└ ", "  ".repeat((depth - 1).min(8)))
            };
            clip(
                &format!("{branch}{} {}", link.pid, inert(&command_line(&argv))),
                room,
            )
        };
        add(
            "process",
            PLAIN,
            chain.iter().enumerate().map(step).collect(),
        );
        let mut events: Vec<_> = story
            .iter()
            .map(|found| clip_middle(&sentence(&found.entry.event), room))
            .collect();
        events.dedup();
        add("event", CHANGE, first_items(events, EVENTS_SHOWN));
        let (grounds, remedy) = self.grounds(&cause, self.call_of(&entry.event));
        let verdict = cause
            .reason
            .as_ref()
            .map_or_else(|| name_of(&cause.certainty), name_of);
        add("cause", PLAIN, wrap(&format!("{verdict}: {grounds}"), room));
        add("advice", PLAIN, wrap(remedy, room));
        lines
    }

    /// Why the cause is what it is, and what would make it surer.
    fn grounds(&self, cause: &Cause, call: Option<&CallDetails>) -> (String, &'static str) {
        const NAME_IT: &str = "have the agent or the server start each call's process with SANDTRAIL_CALL set to the call's id";
        const NOTHING: &str = "no setting helps: one long-lived process does this for every call";
        let owner = inert(cause.owner.as_deref().unwrap_or("the agent or a server"));
        let (grounds, remedy) = match (cause.evidence, cause.reason) {
            (Some(Evidence::Id), _) => (
                "the process, an ancestor or a program that it started had the call's id",
                "",
            ),
            (Some(Evidence::Pid), _) => (
                "the call's result names the process, which ran its command",
                "",
            ),
            (Some(Evidence::Argv), _) => (
                "the process, an ancestor or a program that it started ran the call's whole command",
                "",
            ),
            (Some(Evidence::Pattern), _) => (
                "a search program was given the call's pattern while it was open",
                NAME_IT,
            ),
            (Some(Evidence::Script), _) => (
                "the command started while this script alone was open",
                "let sandtrail read Codex's transcript, with --log codex:GLOB",
            ),
            (Some(Evidence::Terminal), _) => (
                "this call was the last to type into the process's terminal",
                NOTHING,
            ),
            (Some(Evidence::Path), _) => (
                "no other open call names this path, but the process may have had its own reason",
                NOTHING,
            ),
            (Some(Evidence::Host), _) => (
                "no other open call names this host, but the process may have had its own reason",
                NOTHING,
            ),
            (Some(Evidence::SoleCall), _) => (
                "its server had no other call open, but may have had its own reason",
                NAME_IT,
            ),
            (Some(Evidence::Bridge), _) => (
                "a bridge took up the call just as this connection was made",
                NOTHING,
            ),
            _ if cause.certainty == Certainty::Ambiguous => {
                return (
                    format!(
                        "{} were open, and fit alike",
                        count(cause.candidates.len() as u64, "call")
                    ),
                    NAME_IT,
                );
            }
            (_, Some(Reason::Harness)) => {
                return (format!("housekeeping by {owner}; no call asked for it"), "");
            }
            (_, Some(Reason::Pending)) => (
                "the agent's transcript may yet explain it",
                "`run --inference` sees calls at once",
            ),
            _ if self.calls.is_empty() => (
                "no tool calls were seen in this sandbox",
                "record them with `run --inference`, `sandtrail hook` or `sandtrail mcp -- SERVER`",
            ),
            _ => (
                "no open call had its command, path or host, and it is no known housekeeping",
                "if an MCP server did it, have the agent start that as `sandtrail mcp -- SERVER`",
            ),
        };
        let late = if cause.after_return {
            ". The call had already returned"
        } else {
            ""
        };
        let is_hearsay = call.is_some_and(|call| call.trust == Trust::Sandbox);
        let word = if is_hearsay {
            ". The call was reported from inside the sandbox"
        } else {
            ""
        };
        (format!("{grounds}{late}{word}"), remedy)
    }
}

fn first_items(mut lines: Vec<String>, shown: usize) -> Vec<String> {
    let more = lines.split_off(shown.min(lines.len())).len();
    lines.extend((more > 0).then(|| format!("and {} more", number(more as u64))));
    lines
}
