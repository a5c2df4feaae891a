//! A run as the correlator's tests replay it: short, with neutral paths, and with filler for the
//! agent's own scripts.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::truth::{GroundTruth, TrueCause};
use crate::harness::field_text;

/// Words that the profiles look for, or that the workload chose, are not the agent's.
const KEPT: &[&str] = &[
    include_str!("../../../agent/src/agents/claude-code.toml"),
    include_str!("../../../agent/src/agents/codex.toml"),
    include_str!("../../../agent/src/agents/gemini.toml"),
    include_str!("../../../agent/src/agents/mini-swe-agent.toml"),
    include_str!("../../../agent/src/agents/opencode.toml"),
    include_str!("workload.rs"),
    include_str!("../harness/agent/codex.rs"),
];
const SCRIPT_LEN_MIN: usize = 120;
/// How many characters are kept at each end of a script.
const END_LEN: usize = 300;
/// How many arguments are kept at each end of an argv.
const ARGV_END_LEN: usize = 6;
/// How many of a process's events of one type are kept, besides the effects.
const SAMPLES_MAX: usize = 2;

pub fn lines(
    ground_truth: &GroundTruth,
    events: &[Value],
    replacements: &[(String, &str)],
) -> String {
    let sources: Vec<_> = KEPT
        .iter()
        .map(|source| source.replace("\\n", " "))
        .collect();
    let kept: HashSet<_> = sources
        .iter()
        .flat_map(|source| source.split(|c: char| !c.is_ascii_alphabetic()))
        .collect();
    let (mut counts, mut lines) = (HashMap::<_, usize>::new(), String::new());
    for (event, truth) in events.iter().zip(&ground_truth.causes) {
        let kind = field_text(event, "type");
        let seen = counts
            .entry((
                field_text(event, "process.id"),
                kind.clone(),
                event["routine"] == true,
            ))
            .or_default();
        *seen += 1;
        let is_needed = matches!(
            &*kind,
            "process.fork"
                | "process.join"
                | "process.exec"
                | "tool.start"
                | "tool.end"
                | "tool.seen"
        );
        let is_sample =
            kind.starts_with(['f', 'n']) && event["routine"] != true && *seen <= SAMPLES_MAX;
        if !(is_needed || is_sample || matches!(truth, TrueCause::Effect { .. })) {
            continue;
        }
        let neutral = replacements
            .iter()
            .fold(event.to_string(), |json, (real, neutral)| {
                json.replace(real, neutral)
            });
        let mut event: Value = neutral.parse().unwrap();
        event
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["v", "seq", "host", "sandbox", "cause"].contains(&&**key));
        if let Some(process) = event.get_mut("process").and_then(Value::as_object_mut) {
            process.retain(|key, _| {
                ["id", "pid", "inner_pid", "parent", "argv", "cwd", "env"].contains(&&**key)
            });
            if let Some(argv) = process.get_mut("argv").and_then(Value::as_array_mut) {
                shorten_argv(argv, &kept);
            }
        }
        event["truth"] = match truth {
            TrueCause::Effect {
                call,
                is_duplicate: false,
            } => json!(["names", call]),
            TrueCause::Effect { call, .. } => json!(["lists", call]),
            TrueCause::InCallTree(call) | TrueCause::IncidentalAccess(call) => {
                json!(["no other", call])
            }
            TrueCause::OneOf(calls) if calls.len() == 1 => json!(["no other", calls[0]]),
            TrueCause::OneOf(_) | TrueCause::KeptShell(_) => {
                panic!("a recording has no way to say {truth:?}")
            }
            TrueCause::Housekeeping => json!(["housekeeping", ""]),
        };
        lines += &format!("{event}\n");
    }
    lines
}

/// Keeps both ends of an argv, and replaces the words of long scripts with filler.
fn shorten_argv(argv: &mut Vec<Value>, kept: &HashSet<&str>) {
    if argv.len() > 2 * ARGV_END_LEN {
        argv.drain(ARGV_END_LEN..argv.len() - ARGV_END_LEN);
    }
    for argument in argv {
        let script = argument.as_str().unwrap();
        if script.len() >= SCRIPT_LEN_MIN {
            *argument = filler(script, kept).into();
        }
    }
}

fn filler(script: &str, kept: &HashSet<&str>) -> String {
    let letters: Vec<_> = script.chars().collect();
    let fill = |word: &[char]| {
        let is_kept = word.len() < 3
            || !word[0].is_ascii_alphabetic()
            || kept.contains(&*String::from_iter(word));
        if is_kept {
            word.to_vec()
        } else {
            vec!['x'; word.len()]
        }
    };
    let mut filled: Vec<_> = letters
        .chunk_by(|a, b| a.is_ascii_alphabetic() == b.is_ascii_alphabetic())
        .flat_map(fill)
        .collect();
    if filled.len() > 2 * END_LEN {
        filled.drain(END_LEN..filled.len() - END_LEN);
    }
    String::from_iter(filled)
}
