//! The truth about a folder: every path in it, with its type, its mode and a hash of its content.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub struct TreeEntry {
    /// With the bits of its type.
    mode: u32,
    content: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Tree(pub BTreeMap<PathBuf, TreeEntry>);

impl Tree {
    /// Sockets and pipes are left out.
    pub fn of(root: &Path) -> Tree {
        let mut tree = Tree::default();
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).unwrap() {
                let path = entry.unwrap().path();
                let status = fs::symlink_metadata(&path).unwrap();
                let bytes = if status.is_dir() {
                    folders.push(path.clone());
                    None
                } else if status.is_symlink() {
                    Some(
                        fs::read_link(&path)
                            .unwrap()
                            .into_os_string()
                            .into_encoded_bytes(),
                    )
                } else if status.is_file() {
                    Some(fs::read(&path).unwrap())
                } else {
                    continue;
                };
                let content = bytes
                    .map(|bytes| BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes));
                tree.0.insert(
                    path.strip_prefix(root).unwrap().into(),
                    TreeEntry {
                        mode: status.mode(),
                        content,
                    },
                );
            }
        }
        tree
    }

    /// Files and links.
    pub fn files(&self) -> Tree {
        let mut files = self.clone();
        files.0.retain(|_, entry| entry.content.is_some());
        files
    }

    /// As far as a patch can carry it.
    pub fn as_git_sees_it(&self) -> Tree {
        let mut files = self.files();
        files
            .0
            .retain(|path, _| !path.iter().any(|part| part == ".git"));
        files
            .0
            .values_mut()
            .for_each(|entry| entry.mode &= libc::S_IFMT | libc::S_IXUSR);
        files
    }

    pub fn differences(&self, other: &Tree) -> BTreeSet<PathBuf> {
        let paths = self.0.keys().chain(other.0.keys());
        paths
            .filter(|path| self.0.get(*path) != other.0.get(*path))
            .cloned()
            .collect()
    }

    #[track_caller]
    pub fn assert_same(&self, other: &Tree, what: &str) {
        let differences = self.differences(other);
        assert!(differences.is_empty(), "{what}: {differences:?} differ");
    }
}
