//! Tests of the rule engine, from events to findings.

mod limits;

use std::sync::Arc;

use proptest::prelude::*;

use super::baseline::{Baseline, BaselineLearner, BaselineMatcher, ItemExtractor};
use super::*;
use crate::agents::Labeler;
use crate::event::{
    Access, Cause, Certainty, Event, File, Kind, Net, Process, ProcessId, Reason, Source, Time,
    Update,
};

fn process(pid: u32) -> Option<Arc<Process>> {
    Some(Arc::new(Process {
        id: ProcessId {
            pid,
            start_ticks: 1,
        },
        pid,
        exe: Some("/bin/cat".into()),
        ..Process::default()
    }))
}

fn by_call(call: &str) -> Cause {
    Cause {
        call: Some(call.into()),
        certainty: Certainty::Exact,
        ..Cause::default()
    }
}

fn open(second: i64, pid: u32, path: &str, access: Access, cause: Cause) -> Event {
    Event {
        process: process(pid),
        file: Some(File {
            path: path.into(),
            access: Some(access),
            created: access == Access::Write,
            ..File::default()
        }),
        cause: Some(Arc::new(cause)),
        ..Event::new(Time(second * 1_000_000_000), Kind::FileOpen, Source::Kernel)
    }
}

fn findings_of(events: impl IntoIterator<Item = Event>) -> Vec<String> {
    findings_with(FindingsPolicy::default(), events)
}

fn findings_with(policy: FindingsPolicy, events: impl IntoIterator<Item = Event>) -> Vec<String> {
    let (mut engine, mut raised) = (RuleEngine::new(Arc::new(policy)), Vec::new());
    let mut labeler = Labeler::for_unlabeled_events();
    for (mut event, seq) in events.into_iter().zip(1..) {
        labeler.label(&mut event);
        raised.extend(engine.flush(event.time));
        engine.observe(seq, &event);
    }
    raised.extend(engine.flush(Time::MAX));
    assert!(!engine.has_pending());
    let brief = |event: &Event| match &event.detail().finding {
        Some(it) => format!(
            "{} {:?} {:?} {}",
            it.rule,
            it.severity,
            it.events,
            event.call().map_or("-", |call| call)
        ),
        None => event.kind.name().into(),
    };
    raised.iter().map(brief).collect()
}

#[test]
fn an_agents_own_login_and_settings_are_no_finding_unless_a_call_asked() {
    let own = |path: &str, access| open(0, 1, path, access, Cause::harness_of("claude-code"));
    let (login, settings) = (
        own("/h/.claude/.credentials.json", Access::Read),
        own("/h/.claude.json", Access::Write),
    );
    assert_eq!(findings_of([login.clone(), settings]), [""; 0]);
    assert_eq!(
        findings_of([own("/h/.aws/credentials", Access::Read)]),
        ["credential-read Low [1] -"]
    );

    let late = Event {
        cause: Some(Arc::new(by_call("a"))),
        ..Event::new(Time(9_000_000_000), Kind::CauseUpdate, Source::Sandtrail)
    };
    let late = late.with(|detail| {
        detail.update = Some(Update {
            process: None,
            events: vec![1],
        })
    });
    assert_eq!(findings_of([login, late]), ["credential-read Medium [1] a"]);
}

#[test]
fn the_baseline_rule_uses_the_revised_cause() {
    let revised = |first: Cause, then: Cause| {
        let update = Event {
            cause: Some(Arc::new(then)),
            ..Event::new(Time(1), Kind::CauseUpdate, Source::Sandtrail)
        };
        let update = update.with(|detail| {
            detail.update = Some(Update {
                process: None,
                events: vec![1],
            })
        });
        let policy =
            FindingsPolicy::new(&FindingsSettings::default(), Some(&Baseline::default())).unwrap();
        findings_with(policy, [open(0, 1, "/a", Access::Write, first), update])
    };
    assert_eq!(
        revised(Cause::none(Reason::Pending), Cause::harness_of("codex")),
        [""; 0]
    );
    assert_eq!(
        revised(Cause::harness_of("codex"), by_call("a")),
        ["not-in-baseline Medium [1] a"]
    );
}

#[test]
fn a_pending_cause_is_unexplained_only_once_it_has_settled() {
    let write = open(0, 1, "/a", Access::Write, Cause::none(Reason::Pending));
    let update = |second: i64| {
        Event {
            cause: Some(Arc::new(by_call("a"))),
            ..Event::new(
                Time(second * 1_000_000_000),
                Kind::CauseUpdate,
                Source::Sandtrail,
            )
        }
        .with(|detail| {
            detail.update = Some(Update {
                process: Some(process(1).unwrap().id),
                events: Vec::new(),
            })
        })
    };
    assert_eq!(findings_of([write.clone(), update(14)]), [""; 0]);
    assert_eq!(
        findings_of([write, update(16)]),
        ["unexplained-activity Low [1] -"]
    );
}

#[test]
fn a_flood_leaves_a_gap_and_hides_no_higher_severity() {
    let flood = (0..20_000).map(|n| {
        open(
            n / 100,
            n as u32,
            &format!("/{n}/.bashrc"),
            Access::Write,
            by_call(&n.to_string()),
        )
    });
    let raised = findings_of(flood.chain([open(
        300,
        1,
        "/.ssh/authorized_keys",
        Access::Write,
        by_call("a"),
    )]));
    assert_eq!(
        (raised.len(), &*raised[500], &*raised[501]),
        (502, "gap", "persistence-write High [20001] a")
    );
}

#[test]
fn a_glob_that_cannot_be_compiled_is_an_error_that_names_its_entry() {
    let huge = "?".repeat(400_000);
    for (glob, problem) in [("[", "is no glob"), (&huge, "too long")] {
        for table in ["rule", "silence"] {
            let text = format!("[[{table}]]\nname = 'a'\npath = '{glob}'");
            let error = FindingsPolicy::new(&toml::from_str(&text).unwrap(), None).err();
            let message = format!("{:#}", error.unwrap());
            assert!(message.starts_with(&format!("[[findings.{table}]] number 1")));
            assert!(message.contains(problem), "{message}");
        }
        let baseline = Baseline {
            reads: vec![glob.into()],
            ..Baseline::default()
        };
        assert!(BaselineMatcher::new(&baseline).is_err());
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn repeating_an_incident_adds_no_finding(steps in prop::collection::vec((0..3_usize, 1..4_u32, 0..3_i64), 1..30)) {
        let (mut second, paths) = (0, ["/h/.aws/credentials", "/h/.bashrc", ""]);
        let mut event = |(step, pid, wait): (usize, u32, i64)| {
            second += wait;
            let event = open(second, pid, paths[step], if step == 0 { Access::Read } else { Access::Write }, by_call("a"));
            let connect = Event { kind: Kind::NetConnect, file: None, ..event.clone() };
            if step == 2 { connect.with(|detail| detail.net = Some(Net { protocol: crate::event::Protocol::Udp, ..Net::from_host("192.0.2.1", Some(443)) })) } else { event }
        };
        let first = |wanted: usize| steps.iter().position(|(step, ..)| *step == wanted);
        let has_leaked = first(0).is_some_and(|read| steps[read..].iter().any(|(step, ..)| *step == 2));
        let expected = usize::from(first(0).is_some()) + usize::from(first(1).is_some()) + usize::from(has_leaked);
        prop_assert_eq!(findings_of(steps.iter().copied().map(&mut event)).len(), expected);
    }

    #[test]
    fn a_baseline_covers_the_trail_that_it_was_learned_from(
        steps in prop::collection::vec(("(/(tmp|a|b\\.c|[a-f0-9]{8}|\\[x|\\.env|n[0-9]{1,2}\\.o)){1,4}", 0..5_usize), 0..80),
    ) {
        let event = |(path, how): &(String, usize)| {
            let event = open(0, 1, path, if *how < 2 { Access::Read } else { Access::Write }, by_call("a"));
            Event { kind: [Kind::FileOpen, Kind::FileOpen, Kind::FileOpen, Kind::FileMkdir, Kind::FileDelete][*how], ..event }
        };
        let (events, mut learner): (Vec<_>, _) = (steps.iter().map(event).collect(), BaselineLearner::default());
        for event in &events {
            learner.observe(event).unwrap();
        }
        learner.end_trail();
        let text = learner.finish().unwrap().to_text().unwrap();
        let known = BaselineMatcher::new(&toml::from_str(&text).unwrap()).unwrap();
        let new = events.iter().filter_map(|event| ItemExtractor::default().item(event)).find(|item| !known.contains(item));
        prop_assert_eq!(new, None, "{}", text);
    }
}
