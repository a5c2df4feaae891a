//! Follows each file through a trail's events: through renames of itself and of its folders, and
//! through hard links.
//!
//! A file enters the table when an event first touches it. Its *origin* is the path that it had
//! before the run, which is worked out from the folders that it is in.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

use super::listing::{Listed, Listing};
use super::path::{self, FilePath};
use super::tracked_file::{ChangeStamp, FolderMove, TrackedFile, TrackedVersion, Transition};
use crate::bounded_cache::BoundedCache;
use crate::event::{Access, Entry, Event, File, FileKind, Kind, Protocol, Source, Time};
use crate::hash::fingerprint;
use crate::model::paths::PathClass;

/// How many files are followed.
pub const FILES_MAX: usize = 500_000;
/// Forgetting one of these only makes a rename onto that path uncertain.
const PATHS_REMEMBERED: usize = 64 * 1024;

enum Presence {
    Present(Rc<TrackedFile>),
    Absent,
    /// If something is there, it came from this origin, by these moves.
    Unknown(FilePath, Vec<FolderMove>),
}

pub struct FileTable {
    start: Arc<Listing>,
    by_path: BTreeMap<FilePath, Rc<TrackedFile>>,
    /// The origins of the files that have entered the table, wherever those are now.
    pub claimed: HashSet<FilePath>,
    /// Whether something was lately seen at a path that is not in the table, by the path's hash.
    seen: BoundedCache<u64, bool>,
    last_id: u64,
    stamp: ChangeStamp,
    out: Vec<Transition>,
    pub is_truncated: bool,
}

impl FileTable {
    pub fn new(start: Arc<Listing>) -> FileTable {
        FileTable {
            start,
            by_path: BTreeMap::new(),
            claimed: HashSet::default(),
            seen: BoundedCache::new(PATHS_REMEMBERED),
            last_id: 0,
            stamp: ChangeStamp {
                seq: 0,
                first_seq: 0,
                time: Time(0),
                cause: None,
            },
            out: Vec::new(),
            is_truncated: false,
        }
    }

    /// Returns what the event changed. That includes earlier moves, if it shows that a file was in a
    /// folder that has moved.
    pub fn add(&mut self, Entry { seq, event, .. }: &Entry) -> Vec<Transition> {
        if event.source != Source::Kernel || event.is_by_runtime() {
            return Vec::new();
        }
        let is_by_wrapper = event.file.as_ref().is_some_and(|file| file.wrapper);
        self.stamp = ChangeStamp {
            seq: *seq,
            first_seq: *seq,
            time: event.time,
            cause: (!is_by_wrapper).then(|| event.cause.clone().unwrap_or_default()),
        };
        match &event.file {
            Some(file) => self.add_file_event(event, file),
            None => self.add_socket_event(event),
        }
        std::mem::take(&mut self.out)
    }

    /// The file that an event has put or found at a path, as it is now.
    pub fn version_at(&self, path: &[u8]) -> Option<TrackedVersion> {
        self.by_path.get(path).map(TrackedVersion::of)
    }

    fn add_file_event(&mut self, event: &Event, file: &File) {
        let path = path::from_text(&file.path, file.escaped);
        let to = file.to.as_ref().map(|to| path::from_text(to, file.escaped));
        let is_read = file.access == Some(Access::Read) && !file.created;
        match event.error.as_deref() {
            None if is_read => return self.seen.insert(fingerprint(&[&path]), true),
            Some("EEXIST") => return self.seen.insert(fingerprint(&[&to.unwrap_or(path)]), true),
            Some(_) => return,
            None if event.routine || (to.is_none() && is_no_file(event.kind, &file.path)) => return,
            None => {}
        }
        if self.by_path.len().max(self.claimed.len()) >= FILES_MAX {
            self.is_truncated = true;
            return;
        }
        let kind = file.folder.then_some(FileKind::Folder);
        match (event.kind, to) {
            (Kind::FileOpen, _) if file.created => self.create(path, FileKind::File),
            (Kind::FileOpen | Kind::FileTruncate, _) => self.write(&path),
            (Kind::FileChmod | Kind::FileChown, _) => self.set_attributes(&path, kind),
            (Kind::FileMkdir, _) => self.create(path, FileKind::Folder),
            (Kind::FileMknod, _) => self.create(path, FileKind::Special),
            (Kind::FileDelete, _) => self.delete(&path, kind),
            (Kind::FileLink, Some(name)) if file.symbolic == Some(true) => {
                self.create(name, FileKind::Link)
            }
            // This gives an unnamed file its first name.
            (Kind::FileLink, Some(name)) if is_unnamed(&file.path) => {
                self.create(name, FileKind::File)
            }
            (Kind::FileLink, Some(name)) => {
                let target = self.existing(&path);
                self.place(name, Some(target), false);
            }
            (Kind::FileRename, Some(to)) if file.exchanged => self.exchange(&path, &to),
            (Kind::FileRename, Some(to)) => self.rename(&path, &to, kind, file.replaced),
            _ => {}
        }
    }

    /// Binding a Unix socket makes a file, which is often deleted later.
    fn add_socket_event(&mut self, event: &Event) {
        if let Some(net) = &event.detail().net
            && (event.kind, net.protocol, &event.error) == (Kind::NetListen, Protocol::Unix, &None)
            && let Some(path) = net.path.as_ref().filter(|path| path.starts_with('/'))
            && self.by_path.len() < FILES_MAX
        {
            self.create(path.as_bytes().into(), FileKind::Special);
        }
    }

    fn create(&mut self, path: FilePath, kind: FileKind) {
        // If the listing has a file here, that was removed out of the probes' sight.
        self.presence(&path);
        let file = self.new_file(Vec::new(), Some(kind));
        self.place(path, Some(file), false);
    }

    fn write(&mut self, path: &FilePath) {
        let file = self.existing(path);
        file.kind.set(file.kind.get().or(Some(FileKind::File)));
        file.was_written.set(true);
        // What is written to a pipe or a device is not kept in it.
        if file.kind.get() != Some(FileKind::Special) {
            self.edit(&file);
        }
    }

    /// A file that has been deleted can still have its mode set through a descriptor.
    fn set_attributes(&mut self, path: &FilePath, kind: Option<FileKind>) {
        if !matches!(self.presence(path), Presence::Absent) {
            let file = self.existing(path);
            let holds_root = path::is_within(&self.start.root, path);
            file.kind.set(
                file.kind
                    .get()
                    .or(kind)
                    .or(holds_root.then_some(FileKind::Folder)),
            );
            self.edit(&file);
        }
    }

    fn delete(&mut self, path: &FilePath, kind: Option<FileKind>) {
        let file = self.existing(path);
        file.kind
            .set(file.kind.get().or(kind).or(Some(FileKind::File)));
        self.place(path.clone(), None, false);
    }

    fn rename(
        &mut self,
        from: &FilePath,
        to: &FilePath,
        kind: Option<FileKind>,
        replaced: Option<bool>,
    ) {
        let file = self.existing(from);
        file.kind.set(file.kind.get().or(kind));
        let was_seen = self.seen.get(&fingerprint(&[to])) == Some(&true);
        let (occupant, is_uncertain) = match self.presence(to) {
            Presence::Present(occupant) => (Some(occupant), false),
            Presence::Absent => (None, false),
            Presence::Unknown(..) if replaced.unwrap_or(was_seen) => {
                (Some(self.existing(to)), false)
            }
            Presence::Unknown(..) => (None, replaced.is_none()),
        };
        if let Some(occupant) = occupant {
            // The kernel does nothing if both names are of one file.
            if Rc::ptr_eq(&occupant, &file) {
                return;
            }
            occupant.kind.set(occupant.kind.get().or(file.kind.get()));
            if file.origins.is_empty() {
                file.lineage.set(occupant.lineage.get());
            }
        }
        let tree = self.take_tree(from);
        self.put_tree(tree, from, to, is_uncertain);
    }

    fn exchange(&mut self, first: &FilePath, second: &FilePath) {
        if Rc::ptr_eq(&self.existing(first), &self.existing(second)) {
            return;
        }
        let trees = (self.take_tree(first), self.take_tree(second));
        self.put_tree(trees.0, first, second, false);
        self.put_tree(trees.1, second, first, false);
    }

    /// Removes a file, and all that is known to be beneath it.
    fn take_tree(&mut self, top: &FilePath) -> Vec<(FilePath, Rc<TrackedFile>)> {
        let origin = self
            .by_path
            .get(top)
            .and_then(|file| file.origins.first().cloned());
        if let Some(origin) = origin {
            for inner in self.start.clone().paths_within(&origin) {
                if !self.claimed.contains(&inner) && self.claimed.len() < FILES_MAX {
                    self.presence(&path::moved(&inner, &origin, top));
                }
            }
        }
        let inside = self.by_path.range(path::beneath(top));
        let tree: Vec<_> = self
            .by_path
            .get_key_value(top)
            .into_iter()
            .chain(inside)
            .map(|(path, file)| (path.clone(), file.clone()))
            .collect();
        for (path, _) in &tree {
            self.place(path.clone(), None, false);
        }
        tree
    }

    fn put_tree(
        &mut self,
        tree: Vec<(FilePath, Rc<TrackedFile>)>,
        from: &[u8],
        to: &[u8],
        is_uncertain: bool,
    ) {
        for (old_path, file) in tree {
            let new_path = path::moved(&old_path, from, to);
            let may_hide_files =
                !file.origins.is_empty() && file.kind.get().is_none_or(FileKind::is_folder);
            if may_hide_files {
                file.add_move(FolderMove {
                    stamp: self.stamp.clone(),
                    from: old_path,
                    to: new_path.clone(),
                });
            }
            self.place(new_path, Some(file), is_uncertain);
        }
    }

    /// Puts a file, or nothing, at a path.
    fn place(&mut self, path: FilePath, file: Option<Rc<TrackedFile>>, is_uncertain: bool) {
        let previous = match &file {
            Some(file) => self.by_path.insert(path.clone(), file.clone()),
            None => {
                self.seen.insert(fingerprint(&[&path]), false);
                self.by_path.remove(&path)
            }
        };
        if let Some(previous) = &previous {
            previous.names.borrow_mut().retain(|name| *name != path);
            previous.add_stamp(&self.stamp);
        }
        if let Some(file) = &file {
            file.names.borrow_mut().push(path.clone());
            file.add_stamp(&self.stamp);
        }
        self.out.push(Transition {
            stamp: self.stamp.clone(),
            path,
            before: previous.as_ref().map(TrackedVersion::of),
            after: file.as_ref().map(TrackedVersion::of),
            is_uncertain,
        });
    }

    /// An edit shows under each of a file's names.
    fn edit(&mut self, file: &Rc<TrackedFile>) {
        let before = TrackedVersion::of(file);
        file.edits.set(before.edits.saturating_add(1));
        file.add_stamp(&self.stamp);
        for name in file.names.borrow().iter() {
            self.out.push(Transition {
                stamp: self.stamp.clone(),
                path: name.clone(),
                before: Some(before.clone()),
                after: Some(TrackedVersion::of(file)),
                is_uncertain: false,
            });
        }
    }

    /// The file at a path that an event has shown to exist.
    fn existing(&mut self, path: &FilePath) -> Rc<TrackedFile> {
        match self.presence(path) {
            Presence::Present(file) => file,
            Presence::Unknown(origin, moves) => self.adopt(path, origin, None, moves),
            // It was made out of the probes' sight.
            Presence::Absent => {
                let file = self.new_file(Vec::new(), None);
                self.place(path.clone(), Some(file.clone()), false);
                file
            }
        }
    }

    fn presence(&mut self, path: &FilePath) -> Presence {
        if let Some(file) = self.by_path.get(path) {
            return Presence::Present(file.clone());
        }
        let Some((origin, moves)) = self
            .origin_of(path)
            .filter(|(it, _)| !self.claimed.contains(it))
        else {
            return Presence::Absent;
        };
        let start = self.start.clone();
        match start.at(&origin) {
            Listed::Present(state) if state.is_linked => {
                Presence::Present(self.adopt_names(path, start.names_of(state)))
            }
            Listed::Present(state) => {
                Presence::Present(self.adopt(path, origin, Some(state.kind), Vec::new()))
            }
            Listed::Absent => Presence::Absent,
            Listed::Unknown if self.seen.get(&fingerprint(&[path])) == Some(&false) => {
                Presence::Absent
            }
            Listed::Unknown => Presence::Unknown(origin, moves),
        }
    }

    /// Where something at this path was before the run. `None` if it is in a new folder.
    fn origin_of(&self, path: &FilePath) -> Option<(FilePath, Vec<FolderMove>)> {
        let Some((place, folder)) =
            path::ancestors(path).find_map(|it| self.by_path.get_key_value(it))
        else {
            return Some((path.clone(), Vec::new()));
        };
        // The collector could not resolve a link on the way, so the table knows nothing of this path.
        if folder.kind.get() == Some(FileKind::Link) {
            return Some((path.clone(), Vec::new()));
        }
        folder
            .kind
            .set(folder.kind.get().or(Some(FileKind::Folder)));
        let origin = path::moved(path, place, folder.origins.first()?);
        let with_file = |it: &FolderMove| FolderMove {
            stamp: it.stamp.clone(),
            from: path::moved(path, place, &it.from),
            to: path::moved(path, place, &it.to),
        };
        Some((
            origin,
            folder.moves.borrow().iter().map(with_file).collect(),
        ))
    }

    /// Enters a file from before the run, with the moves that its folders have taken it through.
    fn adopt(
        &mut self,
        path: &FilePath,
        origin: FilePath,
        kind: Option<FileKind>,
        moves: Vec<FolderMove>,
    ) -> Rc<TrackedFile> {
        let file = self.new_file(vec![origin], kind);
        for FolderMove { stamp, from, to } in &moves {
            file.add_stamp(stamp);
            let version = Some(TrackedVersion::of(&file));
            for (path, before, after) in [(from, version.clone(), None), (to, None, version)] {
                self.out.push(Transition {
                    stamp: stamp.clone(),
                    path: path.clone(),
                    before,
                    after,
                    is_uncertain: false,
                });
            }
        }
        file.moves.replace(moves);
        file.names.borrow_mut().push(path.clone());
        self.by_path.insert(path.clone(), file.clone());
        file
    }

    /// Enters a file with all its listed names. None of them has moved, or it would be here already.
    fn adopt_names(&mut self, path: &FilePath, names: Vec<FilePath>) -> Rc<TrackedFile> {
        let file = self.new_file(names.clone(), Some(FileKind::File));
        for name in &names {
            self.by_path.insert(name.clone(), file.clone());
        }
        self.by_path.insert(path.clone(), file.clone());
        file.names.replace(names);
        file
    }

    fn new_file(&mut self, origins: Vec<FilePath>, kind: Option<FileKind>) -> Rc<TrackedFile> {
        self.last_id += 1;
        self.claimed.extend(origins.iter().cloned());
        Rc::new(TrackedFile {
            id: self.last_id,
            lineage: self.last_id.into(),
            origins,
            kind: kind.into(),
            ..TrackedFile::default()
        })
    }
}

/// The kernel shows a file that was opened with `O_TMPFILE` as `#` and its inode's number.
fn is_unnamed(path: &str) -> bool {
    let inode = path
        .rsplit_once("/#")
        .map(|(_, inode)| inode.parse::<u64>());
    matches!(inode, Some(Ok(_))) || path.starts_with("/memfd:")
}

/// Such an entry as `/proc/7/uid_map` ends with its process, so writing it changes no file.
fn is_no_file(kind: Kind, path: &str) -> bool {
    let pid = path
        .strip_prefix("/proc/")
        .and_then(|rest| rest.split_once('/'));
    let is_process_setting = pid.is_some_and(|(pid, _)| pid.parse::<u32>().is_ok());
    (is_unnamed(path) && kind != Kind::FileDelete)
        || (is_process_setting && PathClass::of(path) != PathClass::Sensitive)
}
