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
pub struct Changes(BTreeMap<Arc<str>, Fate>);

impl Changes {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// `has_read` says whether a path is known to have been there.
    pub fn add(&mut self, kind: Kind, file: &File, has_read: impl Fn(&str) -> bool) {
        match (kind, &file.to) {
            (Kind::FileOpen, _) if file.created => self.arrive(&file.path, Fate::Created),
            (Kind::FileOpen, _) if file.access == Some(Access::Read) => {}
            (Kind::FileMkdir, _) => self.arrive(&file.path, Fate::Created),
            (Kind::FileLink, Some(name)) => self.arrive(name, Fate::Created),
            (Kind::FileDelete, _) => self.depart(&file.path),
            (Kind::FileRename, Some(to)) if !file.exchanged => {
                self.depart(&file.path);
                self.arrive(to, if has_read(to) { Fate::Changed } else { Fate::Placed });
                self.move_contents(&file.path, to);
            }
            (_, to) => to.iter().chain([&file.path]).for_each(|path| self.arrive(path, Fate::Changed)),
        }
    }

    pub fn with_fate(&self, fates: &[Fate]) -> Vec<String> {
        self.0.iter().filter(|(_, fate)| fates.contains(fate)).map(|(path, _)| path.to_string()).collect()
    }

    fn arrive(&mut self, path: &Arc<str>, fate: Fate) {
        let known = self.0.entry(path.clone()).or_insert(fate);
        if *known == Fate::Deleted {
            *known = Fate::Changed;
        }
    }

    fn depart(&mut self, path: &Arc<str>) {
        // A name that was only passed through is taken to have been free.
        if !matches!(self.0.remove(path), Some(Fate::Created | Fate::Placed)) {
            self.0.insert(path.clone(), Fate::Deleted);
        }
    }

    /// What was written in a folder goes with it.
    fn move_contents(&mut self, from: &str, to: &str) {
        // `0` is the character after `/`.
        let inside = Arc::<str>::from(format!("{from}/"))..Arc::from(format!("{from}0"));
        let moved: Vec<_> = self.0.extract_if(inside, |_, fate| *fate != Fate::Deleted).collect();
        self.0.extend(moved.into_iter().map(|(path, fate)| (format!("{to}{}", &path[from.len()..]).into(), fate)));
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
            changes.add(kind, &File { path, to, created: words[0] == "create", ..File::default() }, |it| it == "read");
        }
        changes.0.iter().map(|(path, fate)| format!("{fate:?} {path}")).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn temporary_files_fold_away() {
        assert_eq!(net("create a, write a, delete a"), "");
        assert_eq!(net("create t, rename t a"), "Placed a");
        assert_eq!(net("create t, rename t read"), "Changed read");
        assert_eq!(net("rename a a~, create a, delete a~"), "Changed a");
        assert_eq!(net("write a, delete a, create b, write b"), "Deleted a, Created b");
        assert_eq!(net("mkdir t, create t/a, create t2, rename t d"), "Placed d, Created d/a, Created t2");
    }
}
