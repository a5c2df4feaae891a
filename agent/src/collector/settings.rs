//! What decides how one sandbox is recorded.

use std::sync::Arc;

use anyhow::Result;

use super::control::RunPlan;
use crate::agents::{Profile, Profiles};
use crate::event::Workspace;
use crate::findings::FindingsPolicy;
use crate::source::logs::LogFormat;
use crate::trail::FileBodies;

#[derive(Clone, Default)]
pub struct RecordingSettings {
    pub policy: Arc<FindingsPolicy>,
    pub profiles: Profiles,
    pub lacks_built_in_profiles: bool,
    pub keeps_prompts: bool,
    pub file_bodies: FileBodies,
    /// For a trail that no daemon keeps within its limits.
    pub size_limit: Option<u64>,
    /// `run` points the command at a proxy for its model requests.
    pub has_proxy: bool,
    pub proxy_ports: Vec<u16>,
    pub workspace: Option<Workspace>,
}

impl RecordingSettings {
    pub fn with_policy(self, policy: Arc<FindingsPolicy>) -> RecordingSettings {
        RecordingSettings { policy, ..self }
    }

    /// Fails if an added profile is not valid.
    pub fn with_profiles(
        mut self,
        keeps_built_in: bool,
        added: &[Profile],
    ) -> Result<RecordingSettings> {
        let formats = LogFormat::all_names();
        if !keeps_built_in {
            let users = self.profiles.iter().filter(|profile| !is_built_in(profile));
            let users: Vec<_> = users.map(|profile| Profile::clone(profile)).collect();
            self.profiles = Profiles::none().extended(&users, &formats)?;
            self.lacks_built_in_profiles = true;
        }
        self.profiles = self.profiles.extended(added, &formats)?;
        Ok(self)
    }

    pub fn for_run(self, plan: &RunPlan) -> Result<RecordingSettings> {
        let mut settings = self.with_profiles(!plan.without_built_in_profiles, &plan.profiles)?;
        settings.keeps_prompts |= plan.keeps_prompts;
        settings.file_bodies = settings.file_bodies.max(plan.file_bodies);
        settings.has_proxy = plan.has_proxy;
        settings.proxy_ports.clone_from(&plan.proxy_ports);
        settings.workspace.clone_from(&plan.workspace);
        if let Some(home) = &plan.moved_home {
            settings.profiles = settings.profiles.with_moved_home(&home.real, &home.usual);
        }
        Ok(settings)
    }
}

fn is_built_in(profile: &Arc<Profile>) -> bool {
    Profiles::built_in()
        .iter()
        .any(|known| Arc::ptr_eq(known, profile))
}
