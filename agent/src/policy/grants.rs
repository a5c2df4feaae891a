//! The paths that a draft opens for one kind of access. Each covers all that is beneath it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::needs::{ObservedAccess, SandboxPlaces, WriteKind};
use super::places::{is_among_credentials, is_credential_file, parent};
use super::reasons::GrantReasons;
use crate::event::text::file_name;
use crate::findings::baseline::{ENTRIES_LISTED_MAX, is_temporary_name};
use crate::model::paths::{self, with_folders};
use crate::view::text::is_unsafe_char;

#[derive(Clone, Debug, Default)]
pub struct PathGrant {
    pub reasons: GrantReasons,
    /// The run made it, and its folder may not be opened, so it must be made beforehand.
    pub must_be_made: bool,
}

#[derive(Clone, Debug, Default)]
pub struct PathGrants {
    pub by_path: BTreeMap<String, PathGrant>,
    /// How many grants each folder holds directly.
    counts: HashMap<String, usize>,
}

impl PathGrants {
    /// The grant that covers a path.
    pub fn covering<'a>(&self, path: &'a str) -> Option<&'a str> {
        with_folders(path).find(|it| self.by_path.contains_key(*it))
    }

    /// Adds a grant, which takes over those beneath it. A folder of many becomes one grant.
    pub fn add(&mut self, path: &str, places: &SandboxPlaces) -> &mut PathGrant {
        let folder = parent(path);
        let siblings = self.counts.entry(folder.to_owned()).or_default();
        *siblings += 1;
        if *siblings > ENTRIES_LISTED_MAX && may_fold_into(folder, places) {
            return self.add(folder, places);
        }
        self.take_over(path)
    }

    /// For a path that the run made and removed again, such as a lock. To make it beforehand would
    /// not help the next run.
    pub fn remove_if_new(&mut self, path: &str) {
        if self.by_path.get(path).is_some_and(|it| it.must_be_made) {
            self.by_path.remove(path);
            if let Some(siblings) = self.counts.get_mut(parent(path)) {
                *siblings = siblings.saturating_sub(1);
            }
        }
    }

    /// Replaces the grants in the fullest folder with that folder. Returns it, if there is one.
    pub fn fold_fullest(&mut self, places: &SandboxPlaces) -> Option<String> {
        let mut counts = BTreeMap::<&str, usize>::new();
        for folder in self
            .by_path
            .keys()
            .flat_map(|path| with_folders(path).skip(1))
        {
            *counts.entry(folder).or_default() += 1;
        }
        counts.retain(|folder, count| *count > 1 && may_fold_into(folder, places));
        // Of the deepest folders, which widen least.
        let (folder, _) = counts
            .into_iter()
            .max_by_key(|(folder, count)| (folder.matches('/').count(), *count))?;
        let folder = folder.to_owned();
        self.take_over(&folder);
        Some(folder)
    }

    fn take_over(&mut self, path: &str) -> &mut PathGrant {
        // `0` is the character after the slash.
        let beneath = self
            .by_path
            .extract_if(format!("{path}/")..format!("{path}0"), |_, _| true);
        let mut reasons = GrantReasons::default();
        beneath.for_each(|(_, grant)| reasons.merge(grant.reasons));
        let grant = self.by_path.entry(path.to_owned()).or_default();
        grant.reasons.merge(reasons);
        grant
    }
}

fn may_fold_into(folder: &str, places: &SandboxPlaces) -> bool {
    let is_top_level = parent(folder).is_empty();
    (!is_top_level || folder == places.root) && !places.is_too_wide(folder)
}

/// Whether a policy can hold a path as it is.
pub fn is_writable_text(path: &str) -> bool {
    // Some formats drop this ending, and would open the folder above.
    !path.ends_with("/**")
        && !path.contains(is_unsafe_char)
        && !path.contains(crate::event::text::MASK)
}

/// The narrowest path whose grant lets a write happen again, or else why there is none.
pub fn path_to_write<'a>(
    path: &'a str,
    found: &ObservedAccess,
    places: &SandboxPlaces,
) -> Result<&'a str, &'static str> {
    let made = found
        .new_folder
        .as_ref()
        .map(|folder| &path[..folder.len()]);
    let widest = match (places.scratch_folder_of(path), made) {
        (Some(scratch), _) => scratch,
        (None, Some(made)) => parent(made),
        (None, None) if found.write == WriteKind::InPlace => path,
        (None, None) => parent(path),
    };
    // From the folder that was there before the run, down to the path itself.
    let mut candidates: Vec<&str> = with_folders(path)
        .filter(|it| it.len() >= widest.len())
        .collect();
    candidates.reverse();
    let is_top_of_system = |folder: &str| paths::system_folder(folder) == Some(folder);
    let Some(chosen) = candidates
        .into_iter()
        .find(|it| !places.is_too_wide(it) && !is_top_of_system(it))
    else {
        return Err("it is a home, or is among credentials or start-up files");
    };
    let is_replaced = chosen == path && found.write == WriteKind::Replace;
    let has_random_name = file_name(chosen).contains("tmp") && is_temporary_name(file_name(chosen));
    let is_temporary = has_random_name || places.scratch_folder_of(chosen).is_some();
    if (chosen != widest && (is_replaced || is_temporary)) || (chosen == path && has_random_name) {
        return Err("its whole folder would have to be opened");
    }
    Ok(chosen)
}

/// The path whose grant lets a read happen again, with the like reads of the next run.
pub fn path_to_read<'a>(
    path: &'a str,
    found: &ObservedAccess,
    places: &'a SandboxPlaces,
) -> Result<&'a str, &'static str> {
    let root = Some(&*places.root).filter(|_| places.is_in_root(path));
    let system = paths::system_folder(path).filter(|it| !matches!(*it, "/dev" | "/opt"));
    let made_in = found
        .new_folder
        .as_ref()
        .map(|folder| parent(&path[..folder.len()]));
    let wider = [
        root,
        system,
        paths::toolchain_folder(path),
        places.scratch_folder_of(path),
        made_in,
    ];
    if let Some(folder) = wider
        .into_iter()
        .flatten()
        .find(|it| !places.is_too_wide(it))
    {
        return Ok(folder);
    }
    // A program opens a folder to list it, but a rule would open all that is in it.
    let is_above_root = !places.root.is_empty() && paths::is_within(&places.root, path);
    let may_be_wide_folder = is_among_credentials(path)
        || (places.is_too_wide(path) && !is_in_guarded_folder(path, places));
    if !is_credential_file(path) && (is_above_root || may_be_wide_folder) {
        return Err("it is a folder that was only listed, and holds too much");
    }
    Ok(path)
}

/// Whether a path is something in a folder of start-up files, and not such a folder.
fn is_in_guarded_folder(path: &str, places: &SandboxPlaces) -> bool {
    places.is_too_wide(&format!("{}/other", parent(path)))
}
