//! Globs, as the config and baselines write them.

use anyhow::{Context, Result};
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

/// With `stops_at_slash`, only `**` crosses folders.
pub fn compile(
    globs: impl IntoIterator<Item = impl AsRef<str>>,
    stops_at_slash: bool,
) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        let built = GlobBuilder::new(glob.as_ref())
            .literal_separator(stops_at_slash)
            .backslash_escape(false)
            .build();
        set.add(built.map_err(|error| {
            anyhow::anyhow!("{:?} is no glob: {}", glob.as_ref(), error.kind())
        })?);
    }
    set.build().context("there are too many globs, or too long")
}
