//! The HTML report's timeline: model requests and calls in order, each call with its effects.

use std::sync::Arc;
use std::time::Duration;

use maud::{Markup, html};

use super::SandboxReport;
use super::facts::{PROGRAMS_PER_CALL_MAX, ProgramRun};
use crate::event::{Inference, Status, Time, from_milliseconds, name_of};
use crate::hash::fingerprint;
use crate::view::calls::CallDetails;
use crate::view::effects::Effects;
use crate::view::text::{clip, clip_middle, escape, milliseconds, number};

/// Beyond this many, the steps in the middle are left out, unless they have findings.
const STEPS_MAX: usize = 4000;
/// The lines of effects, and the bytes of arguments, for all calls together.
const LINES_MAX: usize = 40_000;
const ARGUMENTS_MAX: usize = 2 << 20;
const TEXT_WIDTH: usize = 300;
const LINK_WIDTH: usize = 22;
const DEPTH_MAX: usize = 8;

enum TimelineStep<'a> {
    Request(&'a Inference),
    ToolCall(&'a CallDetails),
}

fn anchor(call: &str) -> String {
    format!("call-{:x}", fingerprint(&[call.as_bytes()]))
}

fn to_duration(duration_ms: Option<f64>) -> Duration {
    from_milliseconds(duration_ms.unwrap_or(0.0))
}

impl SandboxReport {
    pub(super) fn link(&self, call: &str) -> Markup {
        let index = self.index_by_id.get(call).copied();
        let known = index.and_then(|at| Some((at + 1, self.calls.get(at)?)));
        html! {
            a.call href={ "#" (anchor(call)) } title=(escape(call)) {
                @if let Some((number, it)) = known {
                    "#" (number) " " (clip(&self.gist(it), LINK_WIDTH))
                } @else {
                    (clip(&escape(call), LINK_WIDTH))
                }
            }
        }
    }

    /// What a call is about, in a few escaped words.
    fn gist(&self, call: &CallDetails) -> String {
        let argument = self.shorten(&call.main_argument());
        if argument.is_empty() {
            escape(&call.tool)
        } else {
            argument
        }
    }

    /// The turn that each step begins. A model request belongs with the calls that follow it.
    fn turn_starts(steps: &[(Time, TimelineStep)]) -> foldhash::HashMap<usize, u32> {
        let mut starts = foldhash::HashMap::default();
        let (mut current, mut after_call) = (None, 0);
        for (index, (_, step)) in steps.iter().enumerate() {
            let TimelineStep::ToolCall(call) = step else {
                continue;
            };
            if let Some(turn) = call.turn.filter(|turn| Some(*turn) != current) {
                // The last request before the call asked for it. Earlier ones ended the turn before.
                starts.insert(
                    if current.is_none() {
                        0
                    } else {
                        after_call.max(index.saturating_sub(1))
                    },
                    turn,
                );
                current = Some(turn);
            }
            after_call = index + 1;
        }
        starts
    }

    pub(super) fn timeline(&self) -> Markup {
        let requests = self.facts.requests.iter().map(|(end, it)| {
            (
                *end - to_duration(it.duration_ms),
                TimelineStep::Request(it),
            )
        });
        let mut steps: Vec<_> = requests
            .chain(
                self.calls
                    .iter()
                    .map(|call| (call.time, TimelineStep::ToolCall(call))),
            )
            .collect();
        steps.sort_by_key(|(time, _)| *time);
        let mut highest = foldhash::HashMap::default();
        for (event, finding) in self.trail_findings.by_severity() {
            if let Some(call) = event.call() {
                highest.entry(call).or_insert(name_of(&finding.severity));
            }
        }
        let all = steps.len();
        let mut index: usize = 0;
        steps.retain(|(_, step)| {
            let is_near_an_end = index.min(all - 1 - index) < STEPS_MAX / 2;
            index += 1;
            is_near_an_end
                || matches!(step, TimelineStep::ToolCall(call) if highest.contains_key(&call.id))
        });
        let step_count = steps.len().max(1);
        let turn_starts = SandboxReport::turn_starts(&steps);
        html! {
            section #timeline {
                h2 { "Timeline" }
                @if steps.len() < all {
                    p.empty {
                        (number((all - steps.len()) as u64)) " steps in the middle are left out; " code {
                            "sandtrail calls"
                        }
                        " lists every call."
                    }
                }
                @if steps.is_empty() { p.empty { "No model requests or tool calls were seen." } }
                ol.rows {
                    @for (index, (time, step)) in steps.iter().enumerate() {
                        @if let Some(turn) = turn_starts.get(&index) {
                            li.item.turn { span.grow { "Turn " (clip(&self.facts.turns.describe(*turn), TEXT_WIDTH)) } }
                        }
                        @match step {
                            TimelineStep::Request(request) => (self.request(*time, request)),
                            TimelineStep::ToolCall(call) => (self.call(call, highest.get(&call.id), step_count)),
                        }
                    }
                    @if self.facts.programs.get(&None).is_some_and(|programs| !programs.is_empty()) {
                        li.item { details open[steps.is_empty()] {
                            summary { b.grow { "Programs not attributed to a single call" } }
                            dl { (self.programs(None)) }
                        } }
                    }
                }
            }
        }
    }

    fn request(&self, time: Time, request: &Inference) -> Markup {
        let tokens = [(request.input_tokens, "in"), (request.output_tokens, "out")];
        let tokens = tokens
            .iter()
            .filter_map(|(tokens, way)| Some(format!("{} {way}", number((*tokens)?))));
        let words: Vec<_> = request
            .model
            .clone()
            .into_iter()
            .chain(tokens)
            .chain(request.error.clone())
            .collect();
        html! {
            li.item.request {
                (self.clock(time)) span.tool { "model" } span.grow { (escape(&words.join(" · "))) }
                (self.bar(time, request.duration_ms, request.status.or(Some(Status::Ok))))
            }
        }
    }

    /// The page limits are divided equally among `step_count` steps.
    fn call(&self, call: &CallDetails, highest: Option<&String>, step_count: usize) -> Markup {
        let arguments = call
            .arguments
            .as_ref()
            .map(|arguments| format!("{arguments:#}"));
        let lines = arguments
            .iter()
            .flat_map(|json| json.lines().map(escape))
            .collect::<Vec<_>>()
            .join("\n");
        let has_failed = call.status.is_some_and(|status| status != Status::Ok);
        let number = self.index_by_id.get(&call.id).map_or(0, |index| index + 1);
        html! {
            li.item.failed[has_failed] id=(anchor(&call.id)) { details {
                summary {
                    (self.clock(call.time)) span.tool { span.quiet { "#" (number) " " } (escape(&call.tool)) }
                    code.grow.line { (clip(&self.shorten(&call.main_argument()), TEXT_WIDTH / 2)) }
                    @if has_failed { span.badge.high { "failed" } }
                    @if let Some(severity) = highest { span.badge.(severity) { (severity) } }
                    (self.bar(call.time, call.duration_ms, call.status))
                }
                dl {
                    dt { "call" }
                    dd {
                        code { (escape(&call.id)) }
                        @if let Some(server) = &call.server { " to " (escape(server)) }
                    }
                    @if let Some(parent) = &call.parent {
                        dt { "part of" } dd { (self.link(parent)) }
                    }
                    @if arguments.is_some() {
                        dt { "arguments" }
                        dd { pre { (clip(&lines, (ARGUMENTS_MAX / step_count).min(8000))) } }
                    }
                    (self.programs(Some(call.id.clone())))
                    (self.effects(&call.effects, "", step_count))
                    @if let Some(possible) = &call.possible_effects {
                        (self.effects(possible, "?", step_count))
                    }
                    (self.diff_in_html(&call.id))
                }
            } }
        }
    }

    fn effects(&self, effects: &Effects, mark: &str, step_count: usize) -> Markup {
        let limit = (LINES_MAX / step_count / 3).clamp(3, 200);
        // One element holds the whole list, since many elements make a large report slow to open.
        let list = |items: &[String]| {
            html! {
                pre {
                    @for item in items.iter().take(limit) {
                        (clip_middle(&self.shorten(item), TEXT_WIDTH)) "\n"
                    }
                }
                @if items.len() > limit {
                    span.quiet { "and " (number((items.len() - limit) as u64)) " more" }
                }
            }
        };
        html! {
            @for (label, items) in effects.by_label() {
                @if !items.is_empty() && (label != "ran" || !mark.is_empty()) {
                    dt { (label) (mark) } dd { (list(&items)) }
                }
            }
        }
    }

    fn programs(&self, call: Option<Arc<str>>) -> Markup {
        let programs = self
            .facts
            .programs
            .get(&call)
            .map_or(&[][..], Vec::as_slice);
        let path_to_root = |at: usize| {
            let mut line: Vec<_> =
                std::iter::successors(Some(at), |at| programs[*at].parent).collect();
            line.reverse();
            line
        };
        let mut order: Vec<_> = (0..programs.len()).collect();
        order.sort_by_cached_key(|at| path_to_root(*at));
        html! {
            @if !programs.is_empty() {
                dt { "ran" }
                dd { ul.tree {
                    @for ProgramRun { id, depth, line, exit, .. } in order.iter().map(|at| &programs[*at]) {
                        li {
                            span.branch {
                                ("  ".repeat(depth.saturating_sub(1).min(DEPTH_MAX))) @if *depth > 0 {
                                    "└ "
                                }
                            }
                            span {
                                code { (line) } " "
                                span.quiet.warn[exit.as_ref().is_some_and(|(_, is_ok)| !is_ok)] {
                                    "pid " (id.pid) @if let Some((how, _)) = exit {
                                        ", exit " (how)
                                    }
                                }
                            }
                        }
                    }
                    @if programs.len() == PROGRAMS_PER_CALL_MAX {
                        li.quiet { "These are the first " (programs.len()) "." }
                    }
                } }
            }
        }
    }

    /// The status and duration of a step, and a bar that places it in the whole run.
    fn bar(&self, start: Time, duration_ms: Option<f64>, status: Option<Status>) -> Markup {
        let whole = self
            .facts
            .ended
            .since(self.started)
            .as_secs_f64()
            .max(0.001);
        let percent = |span: Duration| (span.as_secs_f64() / whole * 100.0).min(100.0);
        let x = percent(start.since(self.started)).min(98.5);
        let width = percent(to_duration(duration_ms)).max(1.5);
        let is_ok = status == Some(Status::Ok);
        html! {
            span.took.warn[!is_ok] {
                @if !is_ok { (status.as_ref().map_or("running".into(), name_of)) " " }
                (duration_ms.map(milliseconds).unwrap_or_default())
            }
            svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                rect x=(format!("{x:.1}")) width=(format!("{width:.1}")) height="1" {}
            }
        }
    }
}
