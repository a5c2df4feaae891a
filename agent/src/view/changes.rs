//! The net effect of file events: which paths differ between the start and the end.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::event::{Access, File, Kind};
use crate::model::paths::PathClass;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Created,
    Changed,
    /// It was renamed into place, and the kernel does not say whether a file had that name before.
    Placed,
    Deleted,
}

#[derive(Debug, Default)]
pub struct FileChanges {
    by_path: BTreeMap<Arc<str>, ChangeKind>,
    /// The last file that was created and then removed. It may still be open.
    last_temporary: Option<Arc<str>>,
}

impl FileChanges {
    pub fn len(&self) -> usize {
        self.by_path.len()
    }

    /// `has_read` says whether a path was read earlier, and so already existed.
    pub fn add(&mut self, kind: Kind, file: &File, has_read: impl Fn(&str) -> bool) {
        // The kernel shows an unnamed file as `#` and its inode number.
        let is_nameless = file
            .path
            .rsplit_once("/#")
            .is_some_and(|(_, inode)| inode.parse::<u64>().is_ok())
            && kind != Kind::FileDelete;
        match (kind, &file.to) {
            (_, None) if is_nameless || is_process_setting(&file.path) => {}
            (Kind::FileChmod | Kind::FileChown | Kind::FileTruncate, _)
                if self.last_temporary.as_ref() == Some(&file.path)
                    && !self.by_path.contains_key(&file.path) => {}
            (Kind::FileOpen, _) if file.created => {
                self.record_write(&file.path, ChangeKind::Created)
            }
            (Kind::FileOpen, _) if file.access == Some(Access::Read) => {}
            (Kind::FileMkdir, _) => self.record_write(&file.path, ChangeKind::Created),
            (Kind::FileLink, Some(name)) => self.record_write(name, ChangeKind::Created),
            (Kind::FileDelete, _) => self.record_removal(&file.path),
            (Kind::FileRename, Some(to)) if !file.exchanged => {
                self.record_removal(&file.path);
                let change = if has_read(to) {
                    ChangeKind::Changed
                } else {
                    ChangeKind::Placed
                };
                self.record_write(to, change);
                self.move_contents(&file.path, to);
            }
            (_, to) => {
                for path in to.iter().chain([&file.path]) {
                    self.record_write(path, ChangeKind::Changed);
                }
            }
        }
    }

    pub fn has_created(&self, path: &str) -> bool {
        self.by_path.get(path) == Some(&ChangeKind::Created)
    }

    pub fn paths_with(&self, kinds: &[ChangeKind]) -> Vec<String> {
        self.by_path
            .iter()
            .filter(|(_, change)| kinds.contains(change))
            .map(|(path, _)| path.to_string())
            .collect()
    }

    fn record_write(&mut self, path: &Arc<str>, change: ChangeKind) {
        let known = self.by_path.entry(path.clone()).or_insert(change);
        if *known == ChangeKind::Deleted {
            *known = ChangeKind::Changed;
        }
    }

    fn record_removal(&mut self, path: &Arc<str>) {
        if self.by_path.remove(path) == Some(ChangeKind::Created) {
            self.last_temporary = Some(path.clone());
        } else {
            self.by_path.insert(path.clone(), ChangeKind::Deleted);
        }
    }

    /// When a folder is renamed, the changes inside it move with it.
    fn move_contents(&mut self, from: &str, to: &str) {
        // `0` is the character after `/`.
        let inside = Arc::<str>::from(format!("{from}/"))..Arc::from(format!("{from}0"));
        let moved: Vec<_> = self
            .by_path
            .extract_if(inside, |_, change| *change != ChangeKind::Deleted)
            .collect();
        for (path, change) in moved {
            let new_path = format!("{to}{}", &path[from.len()..]);
            self.by_path.insert(new_path.into(), change);
        }
    }
}

/// Such an entry as `/proc/7/uid_map` ends with its process, so writing it changes no file.
fn is_process_setting(path: &str) -> bool {
    let Some((pid, _)) = path
        .strip_prefix("/proc/")
        .and_then(|rest| rest.split_once('/'))
    else {
        return false;
    };
    pid.parse::<u32>().is_ok() && PathClass::of(path) != PathClass::Sensitive
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(steps: &str) -> String {
        let mut changes = FileChanges::default();
        for step in steps.split(", ") {
            let words: Vec<_> = step.split(' ').collect();
            let kind = match words[0] {
                "create" | "write" => Kind::FileOpen,
                "mkdir" => Kind::FileMkdir,
                "delete" => Kind::FileDelete,
                _ => Kind::FileRename,
            };
            let (path, to) = (words[1].into(), words.get(2).map(|to| (*to).into()));
            changes.add(
                kind,
                &File {
                    path,
                    to,
                    created: words[0] == "create",
                    ..File::default()
                },
                |it| it == "read",
            );
        }
        changes
            .by_path
            .iter()
            .map(|(path, change)| format!("{change:?} {path}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn temporary_files_leave_no_change() {
        assert_eq!(net("create a, write a, delete a"), "");
        assert_eq!(net("create t, rename t a"), "Placed a");
        assert_eq!(
            net("write /proc/7/uid_map, write /proc/7/mem"),
            "Changed /proc/7/mem"
        );
        assert_eq!(net("create t, rename t read"), "Changed read");
        assert_eq!(net("create t, rename t a, delete a"), "Deleted a");
        assert_eq!(net("delete a, create a, create /t/#12"), "Changed a");
        assert_eq!(
            net("write a, delete a, create b, write b"),
            "Deleted a, Created b"
        );
        assert_eq!(
            net("mkdir t, create t/a, create t2, rename t d"),
            "Placed d, Created d/a, Created t2"
        );
    }
}
