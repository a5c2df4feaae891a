use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_false;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// Absolute, as the process sees it. For a rename the old name, for a link its target.
    pub path: Arc<str>,
    /// The new name.
    pub to: Option<Arc<str>>,
    /// Another name that a symbolic link gives the path that was read or written, if that is the name
    /// of a credential or a start-up file.
    pub alias: Option<Arc<str>>,
    pub access: Option<Access>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub created: bool,
    /// On `file.open`: it had `O_TRUNC`, and the file was there already.
    #[serde(default, skip_serializing_if = "is_false")]
    pub emptied: bool,
    /// On `file.link`: whether it is a symbolic link.
    pub symbolic: Option<bool>,
    /// On `file.rename`: the two names were swapped.
    #[serde(default, skip_serializing_if = "is_false")]
    pub exchanged: bool,
    /// On `file.rename`: false if the rename was told not to replace anything.
    pub replaced: Option<bool>,
    /// On `file.delete`, `file.rename`, `file.chmod` and `file.chown`: it is known to be a folder.
    #[serde(default, skip_serializing_if = "is_false")]
    pub folder: bool,
    /// The permissions asked for, as four octal digits. Absent where an access control list was set.
    pub mode: Option<Box<str>>,
    pub owner: Option<Owner>,
    /// The agent that keeps `path` for its own purposes.
    pub agent: Option<Arc<str>>,
    /// `path` holds an agent's credentials.
    #[serde(default, skip_serializing_if = "is_false")]
    pub agent_login: bool,
    /// The event changes an agent's settings, which can make it run something later.
    #[serde(default, skip_serializing_if = "is_false")]
    pub agent_settings: bool,
    /// A wrapper touched the file for its own purposes, on the way to a call's command.
    #[serde(default, skip_serializing_if = "is_false")]
    pub wrapper: bool,
    /// A path here was cut at a limit.
    #[serde(default, skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// Some bytes were not UTF-8: in the strings here, `\xNN` and `\\` are escapes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub escaped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

/// The ids that were asked for. One that stays as it is, is absent.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}
