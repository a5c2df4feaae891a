//! The net effect of file events: what is different at the end from how it was at the start.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::event::{Access, File, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Created,
    Changed,
    /// It was renamed into place, and the kernel does not say whether a file had that name before.
    Placed,
    Deleted,
}

#[derive(Debug, Default)]
pub struct Changes {
    fates: BTreeMap<Arc<str>, Fate>,
    /// The last temporary file to go, which may still be open.
    last_folded: Option<Arc<str>>,
}

impl Changes {
    pub fn len(&self) -> usize {
        self.fates.len()
    }

    /// `has_read` says whether a path is known to have been there.
    pub fn add(&mut self, kind: Kind, file: &File, has_read: impl Fn(&str) -> bool) {
        // The kernel calls a file that has no name by its inode's number.
        let is_nameless = file
            .path
            .rsplit_once("/#")
            .is_some_and(|(_, inode)| inode.parse::<u64>().is_ok())
            && kind != Kind::FileDelete;
        match (kind, &file.to) {
            (_, None) if is_nameless => {}
            (Kind::FileChmod | Kind::FileChown | Kind::FileTruncate, _)
                if self.last_folded.as_ref() == Some(&file.path)
                    && !self.fates.contains_key(&file.path) => {}
            (Kind::FileOpen, _) if file.created => self.arrive(&file.path, Fate::Created),
            (Kind::FileOpen, _) if file.access == Some(Access::Read) => {}
            (Kind::FileMkdir, _) => self.arrive(&file.path, Fate::Created),
            (Kind::FileLink, Some(name)) => self.arrive(name, Fate::Created),
            (Kind::FileDelete, _) => self.depart(&file.path),
            (Kind::FileRename, Some(to)) if !file.exchanged => {
                self.depart(&file.path);
                self.arrive(
                    to,
                    if has_read(to) {
                        Fate::Changed
                    } else {
                        Fate::Placed
                    },
                );
                self.move_contents(&file.path, to);
            }
            (_, to) => to
                .iter()
                .chain([&file.path])
                .for_each(|path| self.arrive(path, Fate::Changed)),
        }
    }

    pub fn has_created(&self, path: &str) -> bool {
        self.fates.get(path) == Some(&Fate::Created)
    }

    pub fn with_fate(&self, fates: &[Fate]) -> Vec<String> {
        self.fates
            .iter()
            .filter(|(_, fate)| fates.contains(fate))
            .map(|(path, _)| path.to_string())
            .collect()
    }

    fn arrive(&mut self, path: &Arc<str>, fate: Fate) {
        let known = self.fates.entry(path.clone()).or_insert(fate);
        if *known == Fate::Deleted {
            *known = Fate::Changed;
        }
    }

    fn depart(&mut self, path: &Arc<str>) {
        if self.fates.remove(path) == Some(Fate::Created) {
            self.last_folded = Some(path.clone());
        } else {
            self.fates.insert(path.clone(), Fate::Deleted);
        }
    }

    /// What was written in a folder goes with it.
    fn move_contents(&mut self, from: &str, to: &str) {
        // `0` is the character after `/`.
        let inside = Arc::<str>::from(format!("{from}/"))..Arc::from(format!("{from}0"));
        let moved: Vec<_> = self
            .fates
            .extract_if(inside, |_, fate| *fate != Fate::Deleted)
            .collect();
        self.fates.extend(
            moved
                .into_iter()
                .map(|(path, fate)| (format!("{to}{}", &path[from.len()..]).into(), fate)),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(steps: &str) -> String {
        let mut changes = Changes::default();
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
            .fates
            .iter()
            .map(|(path, fate)| format!("{fate:?} {path}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn temporary_files_fold_away() {
        assert_eq!(net("create a, write a, delete a"), "");
        assert_eq!(net("create t, rename t a"), "Placed a");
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
