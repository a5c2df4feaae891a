//! Formats the answer of `why`: the model reply, call, process chain, events and cause.

use std::sync::Arc;

use jiff::tz::TimeZone;

use super::{Ancestor, WhyMatch, WhyResult};
use crate::event::text::file_name;
use crate::event::{Cause, Certainty, Evidence, Inference, Reason, Trust, name_of};
use crate::model::Call;
use crate::view::describe::describe_line;
use crate::view::style::{CALL, CHANGE, PLAIN, QUIET, STRONG, labelled_line, paint};
use crate::view::text::{and_more, clip, clip_middle, command_line, count, escape, number, wrap};

const LABEL_WIDTH: usize = 9;
const EVENTS_SHOWN: usize = 4;
/// How many lines a prompt or a preamble may take.
const TEXT_LINES_SHOWN: usize = 3;
const CANDIDATES_SHOWN: usize = 4;

impl WhyResult {
    /// Groups the matches by cause and process, ordered by the last event of each group.
    pub fn groups(&self) -> Vec<Vec<&WhyMatch>> {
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
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|group| group.last().map(|last| last.entry.seq));
        groups
    }

    /// The lines that explain one group of matches.
    pub fn explain(&self, group: &[&WhyMatch], width: usize) -> Vec<String> {
        let Some(WhyMatch { entry, chain }) = group.last() else {
            return Vec::new();
        };
        let time = TimeZone::system().to_datetime(entry.event.time.timestamp());
        let name = paint(STRONG, escape(&entry.sandbox.name));
        let mut lines = vec![format!(
            "{name} {}",
            paint(QUIET, time.strftime("%F %T%.3f"))
        )];
        let room = width.clamp(60, 400) - LABEL_WIDTH - 3;
        let mut add = |label: &str, style, texts: Vec<String>| {
            for (index, text) in texts.iter().enumerate() {
                let label = if index == 0 { label } else { "" };
                lines.push(labelled_line(label, LABEL_WIDTH, paint(style, text)));
            }
        };

        let call = self.call_of(&entry.event);
        if let Some(call) = call {
            if let Some(turn) = call.turn {
                add("turn", PLAIN, first_lines(&self.turns.describe(turn), room));
            }
            if let Some(reply) = self.requesting_reply(call) {
                add("model", PLAIN, vec![reply_line(reply, room)]);
            }
            if let Some(preamble) = &call.preamble {
                add("said", PLAIN, first_lines(&escape(preamble), room));
            }
            if let Some(parent) = call.parent.as_ref().and_then(|id| self.calls.get(id)) {
                add("part of", CALL, vec![call_line(parent, room)]);
            }
            add("call", CALL, vec![call_line(call, room)]);
        }
        let cause = entry.event.cause.as_deref().cloned().unwrap_or_default();
        let candidates = cause.candidates.iter().filter_map(|id| self.calls.get(id));
        let candidates = candidates.map(|call| call_line(call, room)).collect();
        add("one of", CALL, first_items(candidates, CANDIDATES_SHOWN));
        add("process", PLAIN, chain_lines(chain, room));

        let mut events: Vec<_> = group
            .iter()
            .map(|found| clip_middle(&describe_line(&found.entry.event), room))
            .collect();
        events.dedup();
        add("event", CHANGE, first_items(events, EVENTS_SHOWN));

        let (explanation, advice) = self.explain_cause(&cause, call);
        let label = match &cause.reason {
            Some(reason) => name_of(reason),
            None => name_of(&cause.certainty),
        };
        add(
            "cause",
            PLAIN,
            wrap(&format!("{label}: {explanation}"), room),
        );
        add("advice", PLAIN, wrap(advice, room));
        lines
    }

    /// Explains the evidence for a cause, and advises how to get stronger evidence.
    fn explain_cause(&self, cause: &Cause, call: Option<&Call>) -> (String, &'static str) {
        const SET_CALL_ID: &str = "make the agent or the server set SANDTRAIL_CALL to the \
            call's id when it starts the call's process";
        const NO_REMEDY: &str = "no setting can make this exact, because one long-lived \
            process does this for every call";
        if cause.outside {
            let explanation =
                "it was started from outside the container, as by `docker exec` or a health check";
            return (explanation.into(), "");
        }
        if cause.owner.as_deref() == Some(Cause::RUNTIME) {
            return (
                "the container's runtime did it, to set the container up".into(),
                "",
            );
        }
        let owner = escape(cause.owner.as_deref().unwrap_or("the agent or a server"));
        if let Some((statement, advice)) = self.call_sources.absence() {
            if cause.reason == Some(Reason::Harness) {
                return (
                    format!("it looks like housekeeping by {owner}; {statement}"),
                    advice,
                );
            }
            return (statement.to_owned(), advice);
        }
        let (explanation, advice) = match (cause.evidence, cause.reason) {
            (Some(Evidence::Id), _) => (
                "the process, an ancestor or a program that it started had the call's id",
                "",
            ),
            (Some(Evidence::Pid), _) => (
                "the call's result gives the pid of the process that ran its command",
                "",
            ),
            (Some(Evidence::Argv), _) => (
                "the process, an ancestor or a program that it started ran the call's whole command",
                "",
            ),
            (Some(Evidence::Pattern), _) => (
                "a search program was run with the call's pattern while the call was open",
                SET_CALL_ID,
            ),
            (Some(Evidence::Script), _) => (
                "the command started while this was the only open script call",
                "let sandtrail read Codex's transcript, with --log codex:GLOB",
            ),
            (Some(Evidence::Terminal), _) => (
                "this was the last call to send input to the process's terminal",
                NO_REMEDY,
            ),
            (Some(Evidence::Path), _) => (
                "this is the only open call that names the path, but \
                    the access may be unrelated",
                NO_REMEDY,
            ),
            (Some(Evidence::Host), _) => (
                "this is the only open call that names the host, but the \
                    connection may be unrelated",
                NO_REMEDY,
            ),
            (Some(Evidence::Part), _) => (
                "a kept shell ran this program, and only this open call's command has it as a part",
                NO_REMEDY,
            ),
            (Some(Evidence::SoleCall), _) => (
                "this was the only open call of the server or the kept shell, but the event may \
                    be unrelated",
                SET_CALL_ID,
            ),
            (Some(Evidence::Bridge), _) => (
                "a bridge received the call just as this connection was made",
                NO_REMEDY,
            ),
            _ if cause.certainty == Certainty::Ambiguous => {
                return (
                    format!(
                        "{} were open and match equally well",
                        count(cause.candidates.len() as u64, "call")
                    ),
                    SET_CALL_ID,
                );
            }
            (_, Some(Reason::Harness)) => {
                return (format!("housekeeping by {owner}; no call asked for it"), "");
            }
            (_, Some(Reason::Pending)) if self.call_sources.has_proxy() => {
                ("the agent's transcript may still explain it", "")
            }
            (_, Some(Reason::Pending)) => (
                "the agent's transcript may still explain it",
                "use `run --inference` to see calls without waiting for the transcript",
            ),
            _ => (
                "no open call matches its command, path or host, and \
                    it is not known housekeeping",
                "if an MCP server did it, make the agent start that server \
                    as `sandtrail mcp -- SERVER`",
            ),
        };
        let mut explanation = explanation.to_owned();
        if cause.after_return {
            explanation += ". The call had already returned";
        }
        if call.is_some_and(|call| call.trust == Trust::Sandbox) {
            explanation += ". The call was reported from inside the sandbox";
        }
        (explanation, advice)
    }
}

fn reply_line(reply: &Inference, width: usize) -> String {
    let model = reply.model.as_deref().unwrap_or("a model");
    let mut line = format!("{model}, reply {}", reply.id);
    if let (Some(input), Some(output)) = (reply.input_tokens, reply.output_tokens) {
        line += &format!(", {} tokens in, {} out", number(input), number(output));
    }
    clip(&escape(&line), width)
}

fn call_line(call: &Call, width: usize) -> String {
    let mut line = format!("{} {}", call.id, call.tool);
    if let Some(arguments) = &call.arguments {
        line += &format!(" {arguments}");
    }
    clip(&escape(line.trim_end()), width)
}

/// Draws the processes as a tree, one on each line.
fn chain_lines(chain: &[Arc<Ancestor>], width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (depth, process) in chain.iter().enumerate() {
        let mut argv = process.argv.clone();
        if let Some(program) = argv.first_mut() {
            *program = file_name(program).to_owned();
        }
        let branch = match depth {
            0 => String::new(),
            _ => format!("{}└ ", "  ".repeat((depth - 1).min(8))),
        };
        let line = format!("{branch}{} {}", process.pid, escape(&command_line(&argv)));
        lines.push(clip(&line, width));
    }
    lines
}

fn first_lines(text: &str, width: usize) -> Vec<String> {
    let mut lines = wrap(text, width);
    if lines.len() > TEXT_LINES_SHOWN {
        let rest = lines.split_off(TEXT_LINES_SHOWN - 1).join(" ");
        lines.push(rest);
    }
    lines.iter().map(|line| clip(line, width)).collect()
}

fn first_items(mut lines: Vec<String>, limit: usize) -> Vec<String> {
    if lines.len() > limit {
        let hidden = lines.len() - limit;
        lines.truncate(limit);
        lines.push(and_more(hidden));
    }
    lines
}
