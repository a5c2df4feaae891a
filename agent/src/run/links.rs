//! Finds the symbolic links among a folder's hidden settings, as in `~/.aws` or `~/.config/gh`.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;

use crate::event::KnownLink;
use crate::model::paths::folders;

/// Deep enough for `~/.config/gh/hosts.yml` and `.git/hooks/pre-commit`.
const DEPTH_MAX: usize = 3;
/// These keep the search to a few milliseconds.
const ENTRIES_MAX: usize = 4000;
const ENTRIES_PER_FOLDER_MAX: usize = 300;

/// The shallowest come first. A link that leads nowhere is left out.
pub fn settings_links(top: &Path) -> Vec<KnownLink> {
    let mut links = Vec::new();
    let mut queue = VecDeque::from([(top.to_owned(), 1)]);
    let mut room = ENTRIES_MAX;
    while let Some((folder, depth)) = queue.pop_front() {
        for entry in fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .take(room.min(ENTRIES_PER_FOLDER_MAX))
        {
            room -= 1;
            let (path, name) = (entry.path(), entry.file_name().into_encoded_bytes());
            let Ok(kind) = entry.file_type() else {
                continue;
            };
            if kind.is_symlink() {
                links.extend(known_link(&path));
            }
            let holds_settings = (depth > 1 || name.starts_with(b"."))
                && !folders::is_generated(b"", &name)
                && name != b"objects";
            if depth < DEPTH_MAX && holds_settings && kind.is_dir() {
                queue.push_back((path, depth + 1));
            }
        }
    }
    links
}

fn known_link(path: &Path) -> Option<KnownLink> {
    Some(KnownLink {
        path: path.to_str()?.to_owned(),
        target: path.canonicalize().ok()?.to_str()?.to_owned(),
    })
}
