//! Puts what the profiles know on the events, so that nothing later needs a profile.

use std::sync::Arc;

use super::set_up::SetUpDetector;
use super::{Profile, Profiles, command_line};
use crate::event::{Event, File, Process, Source};
use crate::model::{Operation, programs};

pub struct Labeler {
    profiles: Profiles,
    /// The agents that have run in this sandbox. Only their files are looked for, so that a
    /// sandbox with no agent pays nothing for them.
    seen: Vec<Arc<Profile>>,
    /// How the path of each agent's login ends.
    logins: Vec<String>,
    /// The events are being recorded now, so it is not too late to decide which are routine.
    is_recording: bool,
    set_up: SetUpDetector,
}

impl Labeler {
    /// For a sandbox whose events come in order.
    pub fn new(profiles: Profiles) -> Labeler {
        let ends = profiles.iter().flat_map(|profile| &profile.files.logins);
        let logins = ends.map(|end| format!("/{end}")).collect();
        Labeler {
            profiles,
            seen: Vec::new(),
            logins,
            is_recording: true,
            set_up: SetUpDetector::new(),
        }
    }

    /// For events that were recorded without labels, and may be read in any order.
    pub fn for_unlabeled_events() -> Labeler {
        let profiles = Profiles::built_in();
        Labeler {
            seen: profiles.iter().cloned().collect(),
            is_recording: false,
            ..Labeler::new(profiles.clone())
        }
    }

    pub fn label(&mut self, event: &mut Event) {
        if !matches!(event.source, Source::Kernel | Source::Sandtrail) {
            return;
        }
        if let Some(process) = &mut event.process {
            self.label_program(process);
        }
        if let Some(mut file) = event.file.take() {
            self.label_file(event, &mut file);
            event.file = Some(file);
        }
    }

    fn label_file(&mut self, event: &mut Event, file: &mut File) {
        let path = self.profiles.usual_path(&file.path);
        // The last byte rules out nearly every path, and saves comparing them.
        let last = path.as_bytes().last();
        let mut logins = self
            .logins
            .iter()
            .filter(|end| end.as_bytes().last() == last);
        file.agent_login |= logins.any(|end| path.ends_with(end.as_str()));
        if file.agent_login && self.is_recording {
            event.routine = false;
        }
        if event.routine && !file.agent_login {
            return;
        }
        // An old trail must read as it did.
        if self.is_recording {
            file.wrapper = self.set_up.is_set_up(event, file);
        }
        if let Some(changed) = Operation::on_file(event.kind, file).changed_path().cloned() {
            let changed = self.profiles.usual_path(&changed);
            for profile in self.profiles.watching(&changed) {
                file.agent_settings |= profile.files.settings.is_match(&changed);
                if profile.files.markers.is_match(&changed) {
                    add_once(&mut self.seen, profile);
                }
            }
        }
        if !self.seen.is_empty() {
            let program = event.process.as_deref().and_then(Process::name);
            self.label_agent_file(file, program.unwrap_or_default());
        }
    }

    fn label_program(&mut self, process: &mut Arc<Process>) {
        let Some(argv) = &process.argv else {
            return;
        };
        let agent = self.profiles.recognise(argv).cloned();
        let command = self.wrapped_command(argv);
        let is_wrapper = command.is_none() && self.is_wrapper(argv);
        if let Some(agent) = agent {
            Arc::make_mut(process).agent = Some(agent.name.as_str().into());
            add_once(&mut self.seen, &agent);
        }
        if command.is_some() {
            Arc::make_mut(process).command = command;
        }
        if is_wrapper {
            Arc::make_mut(process).wrapper = true;
        }
    }

    fn wrapped_command(&self, argv: &[String]) -> Option<String> {
        let script = argv.last()?;
        let mut wrappers = self.profiles.iter().map(|profile| &profile.wrapper);
        wrappers.find_map(|wrapper| wrapper.command.as_ref()?.find_in(script))
    }

    fn is_wrapper(&self, argv: &[String]) -> bool {
        if self.is_recording
            && argv
                .first()
                .is_some_and(|it| programs::is_sandbox_wrapper(it))
        {
            return true;
        }
        let line = command_line(argv);
        self.profiles
            .iter()
            .any(|profile| profile.wrapper.programs.is_match(&line))
    }

    fn label_agent_file(&self, file: &mut File, program: &str) {
        let touched = self
            .profiles
            .usual_path(file.to.as_ref().unwrap_or(&file.path));
        let touched = format!("{program} {touched}");
        let path = self.profiles.usual_path(&file.path);
        file.wrapper |= self
            .seen
            .iter()
            .any(|agent| agent.wrapper.files.is_match(&touched));
        if let Some(agent) = self
            .seen
            .iter()
            .find(|agent| agent.files.own.is_match(&path))
        {
            file.agent.get_or_insert_with(|| agent.name.as_str().into());
        }
    }
}

fn add_once(seen: &mut Vec<Arc<Profile>>, agent: &Arc<Profile>) {
    if !seen.iter().any(|known| Arc::ptr_eq(known, agent)) {
        seen.push(agent.clone());
    }
}
