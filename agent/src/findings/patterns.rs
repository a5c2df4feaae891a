//! Compiles the globs of the config and of baselines.

use anyhow::{Context, Result, anyhow};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

/// One glob, or a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "give a glob in quotes, or a list of them")]
pub enum GlobList {
    One(String),
    Many(Vec<String>),
}

impl GlobList {
    pub fn list(&self) -> &[String] {
        match self {
            GlobList::One(one) => std::slice::from_ref(one),
            GlobList::Many(many) => many,
        }
    }
}

/// With `stops_at_slash`, only `**` matches across folders.
pub fn compile(
    globs: impl IntoIterator<Item = impl AsRef<str>>,
    stops_at_slash: bool,
) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for text in globs {
        let text = text.as_ref();
        let glob = GlobBuilder::new(text)
            .literal_separator(stops_at_slash)
            .backslash_escape(false)
            .build()
            .map_err(|error| anyhow!("{text:?} is no glob: {}", error.kind()))?;
        set.add(glob);
    }
    set.build().context("the globs are too many or too long")
}
