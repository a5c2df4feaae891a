//! Collects the hosts, programs, model requests and problems that the report shows.

use std::sync::Arc;

use foldhash::HashMap;

use crate::event::{Coverage, Event, Inference, Kind, ProcessId, Source, Time};
use crate::model::programs::argv_without_wrapper;
use crate::view::contacts::ContactTable;
use crate::view::describe::{describe, describe_line};
use crate::view::filter::is_hidden_by_default;
use crate::view::text::{clip, command_line, escape};
use crate::view::turns::TurnTable;

pub const HOSTS_MAX: usize = 2000;
pub const PROGRAMS_PER_CALL_MAX: usize = 200;
const PROGRAMS_MAX: usize = 20_000;

const PROBLEMS_MAX: usize = 200;
const LINE_WIDTH: usize = 400;

#[derive(Default)]
pub struct ReportFacts {
    pub ended: Time,
    pub turns: TurnTable,
    pub coverage: Option<Coverage>,
    pub requests: Vec<(Time, Inference)>,
    pub contacts: ContactTable,
    /// By call. `None` holds those that belong to no call and are not housekeeping.
    pub programs: HashMap<Option<Arc<str>>, Vec<ProgramRun>>,
    running: HashMap<ProcessId, (Option<Arc<str>>, usize)>,
    programs_kept: usize,
    /// Gaps, and changes of health.
    pub problems: Vec<(Time, String)>,
}

pub struct ProgramRun {
    pub id: ProcessId,
    pub depth: usize,
    pub parent: Option<usize>,
    pub line: String,
    /// How it ended, and whether its exit code was 0.
    pub exit: Option<(String, bool)>,
}

impl ReportFacts {
    pub fn add(&mut self, event: &Event) {
        let detail = event.detail();
        self.ended = self.ended.max(event.time);
        self.turns.add(event);
        match event.kind {
            Kind::SandboxStart | Kind::SandboxStop => self.coverage.clone_from(&detail.coverage),
            Kind::InferenceEnd => self.requests.extend(
                detail
                    .inference
                    .clone()
                    .map(|request| (event.time, request)),
            ),
            Kind::Gap | Kind::Health if self.problems.len() < PROBLEMS_MAX => {
                self.problems.push((event.time, describe_line(event)))
            }
            _ if detail.net.is_some() || detail.dns.is_some() => self.contacts.add(event),
            _ if event.source != Source::Kernel || event.error.is_some() => {}
            Kind::ProcessExec => self.add_exec(event),
            Kind::ProcessExit => self.add_exit(event),
            _ => {}
        }
    }

    fn add_exit(&mut self, event: &Event) {
        if let Some(process) = &event.process
            && let Some(exit) = &event.detail().exit
            && let Some((call, index)) = self.running.remove(&process.id)
            && let Some(programs) = self.programs.get_mut(&call)
            && let Some(program) = programs.get_mut(index)
        {
            program.exit = Some((describe(event).object, exit.code == Some(0)));
        }
    }

    fn add_exec(&mut self, event: &Event) {
        if is_hidden_by_default(event) {
            return;
        }
        let Some(process) = &event.process else {
            return;
        };
        let Some(argv) = argv_without_wrapper(process) else {
            return;
        };
        let call = event.call().cloned();
        let list = self.programs.entry(call.clone()).or_default();
        if list.len() >= PROGRAMS_PER_CALL_MAX || self.programs_kept >= PROGRAMS_MAX {
            return;
        }
        let index_in_call = |id: &ProcessId| match self.running.get(id) {
            Some((its_call, index)) if *its_call == call => Some(*index),
            _ => None,
        };
        // A process that runs one program after another is shown beneath itself.
        let parent = index_in_call(&process.id).or_else(|| index_in_call(process.parent.as_ref()?));
        let depth = parent
            .and_then(|parent| list.get(parent))
            .map_or(0, |parent| parent.depth + 1);
        list.push(ProgramRun {
            id: process.id,
            depth,
            parent,
            line: clip(&escape(&command_line(&argv)), LINE_WIDTH),
            exit: None,
        });
        self.running.insert(process.id, (call, list.len() - 1));
        self.programs_kept += 1;
    }
}
