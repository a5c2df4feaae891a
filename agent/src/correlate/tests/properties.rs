//! Random sessions, in which the true call of each event is known.

use proptest::prelude::*;

use super::scenario::{PROLOGUE, causes};

/// A session in which a server runs calls that overlap. Returns its steps, and the call of each.
fn session(choices: &[(u8, u8)]) -> Vec<(String, Option<usize>)> {
    let mut lines: Vec<_> = PROLOGUE
        .lines()
        .map(|line| (line.to_owned(), None))
        .collect();
    let (mut open, mut processes) = (Vec::new(), Vec::new());
    for (&(action, pick), next) in choices.iter().zip(11..) {
        let pick = usize::from(pick);
        let call = open.get(pick % open.len().max(1)).copied();
        let process = processes.get(pick % processes.len().max(1)).copied();
        match (action, call, process) {
            (0, ..) => {
                let job = pick % 3;
                open.push((next, job));
                let arguments = format!(r#"{{"command":"job {job}","path":"/{next}"}}"#);
                lines.push((format!("call c{next} '{arguments}'"), None));
            }
            (1, Some((call, job)), _) => {
                processes.push((next, call));
                lines.push((format!("fork {next} 3"), Some(call)));
                lines.push((format!("exec {next} /srv sh -c 'job {job}'"), Some(call)));
            }
            (2, Some((call, _)), _) => {
                let folder = if pick % 2 == 0 { call } else { 0 };
                lines.push((format!("open 3 /{folder}/file"), Some(call)));
            }
            (3, Some((call, _)), _) => {
                open.retain(|(other, _)| *other != call);
                lines.push((format!("end c{call}"), None));
            }
            (4, _, Some((parent, call))) => {
                processes.push((next, call));
                lines.push((format!("fork {next} {parent}"), Some(call)));
                lines.push((format!("exec {next} /srv job {}", pick % 3), Some(call)));
            }
            (5, _, Some((pid, call))) => {
                lines.push((format!("open {pid} /{call}/file"), Some(call)))
            }
            _ => {}
        }
    }
    lines
}

/// Any steps at all, by the agent, the server and their descendants.
fn any_steps(choices: &[(u8, u8, u8)]) -> Vec<String> {
    let mut lines: Vec<_> = PROLOGUE.lines().map(str::to_owned).collect();
    let (mut open, mut processes) = (Vec::new(), vec![1, 3]);
    for (&(action, pick, job), next) in choices.iter().zip(11..) {
        let process = processes[usize::from(pick) % processes.len()];
        match action {
            0 | 1 => {
                let prefix = if action == 0 { "agent-" } else { "" };
                let key = if pick % 3 == 0 { "path" } else { "command" };
                open.push(format!("{prefix}end c{next}"));
                lines.push(format!(r#"{prefix}call c{next} '{{"{key}":"/job{job}"}}'"#));
            }
            2 if !open.is_empty() => lines.push(open.remove(usize::from(pick) % open.len())),
            3 | 4 => {
                processes.push(next);
                lines.push(format!("fork {next} {process}"));
            }
            5 => lines.push(format!("exec {process} / /job{job}")),
            6 => lines.push(format!("exec {process} / cat /job{job}")),
            _ => lines.push(format!("open {process} /job{job}")),
        }
    }
    lines
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn the_true_call_is_named_however_late_it_is_reported(
        choices in prop::collection::vec((0..6_u8, any::<u8>()), 0..60),
        delay in 1..40_usize,
    ) {
        let session = session(&choices);
        let lines: Vec<&str> = session.iter().map(|(line, _)| line.as_str()).collect();
        let on_time = causes(&lines, 0);
        for (index, (line, truth)) in session.iter().enumerate() {
            if let Some(truth) = truth {
                let cause = &on_time[&index];
                let is_named = cause.split([' ', ',']).any(|word| word == format!("c{truth}"));
                prop_assert!(is_named, "{line}: {cause} is not c{truth}");
            }
        }
        prop_assert_eq!(causes(&lines, delay), on_time);
    }

    #[test]
    fn the_causes_of_any_steps_do_not_depend_on_when_calls_are_reported(
        choices in prop::collection::vec((0..8_u8, any::<u8>(), 0..3_u8), 0..80),
        delay in 1..60_usize,
    ) {
        let steps = any_steps(&choices);
        let lines: Vec<&str> = steps.iter().map(String::as_str).collect();
        prop_assert_eq!(causes(&lines, delay), causes(&lines, 0), "{}", steps.join("\n"));
    }
}
