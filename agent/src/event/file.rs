use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_false;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// Absolute, as the process sees it. For a rename the old name, for a link its target.
    pub path: Arc<str>,
    /// The new name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub created: bool,
    /// On `file.open`: it had `O_TRUNC`, and the file was there already.
    #[serde(default, skip_serializing_if = "is_false")]
    pub emptied: bool,
    /// On `file.link`: whether it is a symbolic link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symbolic: Option<bool>,
    /// On `file.rename`: the two names were swapped.
    #[serde(default, skip_serializing_if = "is_false")]
    pub exchanged: bool,
    /// The permissions asked for, as four octal digits. Absent where an access control list was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
}
