//! What decides how one sandbox is recorded.

use std::sync::Arc;

use anyhow::Result;

use crate::agents::{Profile, Profiles};
use crate::findings::FindingsPolicy;
use crate::source::logs::LogFormat;

#[derive(Clone, Default)]
pub struct RecordingSettings {
    pub policy: Arc<FindingsPolicy>,
    pub profiles: Profiles,
}

impl RecordingSettings {
    pub fn with_policy(self, policy: Arc<FindingsPolicy>) -> RecordingSettings {
        RecordingSettings { policy, ..self }
    }

    /// Fails if one of them is not valid.
    pub fn with_profiles(self, added: &[Profile]) -> Result<RecordingSettings> {
        let profiles = self.profiles.extended(added, &LogFormat::all_names())?;
        Ok(RecordingSettings { profiles, ..self })
    }
}
