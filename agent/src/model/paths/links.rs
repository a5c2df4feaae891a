//! The second names that symbolic links give credentials and start-up files.
//!
//! The kernel reports where a link leads. People who keep their settings in one folder know the
//! file as `~/.bashrc` all the same, and so does the shell that runs it.

use super::{Credential, is_within, startup};
use crate::event::{Event, KnownLink};

/// Sets `file.alias` if one of these links gives the event's file a name that matters.
pub fn add_alias(event: &mut Event, links: &[KnownLink]) {
    let Some(file) = &mut event.file else {
        return;
    };
    let path = file.to.as_ref().unwrap_or(&file.path);
    for link in links.iter().filter(|link| is_within(path, &link.target)) {
        let alias = format!("{}{}", link.path, &path[link.target.len()..]);
        let is_credential = Credential::at(&alias).is_some();
        if is_credential || startup::by_name(&alias).is_some() {
            event.routine &= !is_credential;
            file.alias = Some(alias.into());
            return;
        }
    }
}
