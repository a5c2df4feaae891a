//! Recognises what programs such as bubblewrap and runc do to set up a sandbox.

use std::sync::Arc;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, File, Kind};
use crate::model::paths::{PathClass, StartupFile, is_within};
use crate::model::{Operation, programs};

const MOUNT_POINTS_MAX: usize = 1024;
/// Where bubblewrap builds the new file system before it moves into it.
const NEW_ROOT: &str = "/newroot";
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub struct SetUpDetector {
    /// The empty files and folders that were made to mount something on. Whoever started the
    /// sandbox removes them afterwards.
    mount_points: BoundedCache<Arc<str>, ()>,
}

impl SetUpDetector {
    pub fn new() -> SetUpDetector {
        SetUpDetector {
            mount_points: BoundedCache::new(MOUNT_POINTS_MAX),
        }
    }

    pub fn is_set_up(&mut self, event: &Event, file: &File) -> bool {
        let exe = event
            .process
            .as_ref()
            .and_then(|process| process.exe.as_deref());
        // Any program can be given such a name, so it must also be an installed one.
        if !exe.is_some_and(|exe| {
            programs::sets_up_sandboxes(exe) && PathClass::of(exe) == PathClass::System
        }) {
            return self.is_clean_up(event, file);
        }
        let Some(path) = Operation::on_file(event.kind, file).changed_path() else {
            return true;
        };
        if event.error.is_some() || KERNEL_FOLDERS.iter().any(|folder| is_within(path, folder)) {
            return true;
        }
        let makes_it = file.created
            || file.symbolic == Some(true)
            || matches!(event.kind, Kind::FileMkdir | Kind::FileMknod);
        match path.strip_prefix(NEW_ROOT) {
            Some(outside) if makes_it => {
                self.mount_points.insert(outside.into(), ());
                true
            }
            // A change to a file that was there already is never a part of setting up.
            _ => makes_it && StartupFile::written_by(file).is_none(),
        }
    }

    fn is_clean_up(&mut self, event: &Event, file: &File) -> bool {
        if self.mount_points.is_empty() || event.error.is_some() {
            return false;
        }
        let Some(path) = Operation::on_file(event.kind, file).changed_path() else {
            return false;
        };
        // Once somebody has written to it, it is a file like any other.
        self.mount_points.remove(path).is_some() && event.kind == Kind::FileDelete
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Access, Process, Source, Time};

    const BWRAP: &str = "/usr/bin/bwrap";

    /// Each step is a program, what it does, a path, and whether that is setting up.
    fn check(steps: &[(&str, &str, &str, bool)]) {
        let mut detector = SetUpDetector::new();
        for &(exe, action, path, expected) in steps {
            let (kind, access) = match action {
                "delete" => (Kind::FileDelete, None),
                _ => (Kind::FileOpen, Some(Access::Write)),
            };
            let mut event = Event::new(Time(0), kind, Source::Kernel);
            event.process = Some(Arc::new(Process {
                exe: Some(exe.into()),
                ..Process::default()
            }));
            let file = File {
                path: path.into(),
                access,
                created: action == "create",
                ..File::default()
            };
            assert_eq!(
                detector.is_set_up(&event, &file),
                expected,
                "{exe} {action} {path}"
            );
        }
    }

    #[test]
    fn only_an_installed_sandbox_program_sets_up_and_only_by_making_new_files() {
        check(&[
            (BWRAP, "write", "/proc/7/uid_map", true),
            (BWRAP, "create", "/newroot/p/.bashrc", true),
            (BWRAP, "write", "/newroot/p/main.c", false),
            (BWRAP, "delete", "/newroot/p/main.c", false),
            ("/usr/sbin/runc", "create", "/run/runc/a/state.json", true),
            ("/usr/sbin/runc", "create", "/root/.bashrc", false),
            ("/tmp/bwrap", "create", "/newroot/p/a", false),
        ]);
    }

    #[test]
    fn removing_a_mount_point_is_clean_up_unless_it_has_been_written_to() {
        check(&[
            (BWRAP, "create", "/newroot/p/.bashrc", true),
            (BWRAP, "create", "/newroot/p/.gitconfig", true),
            ("/opt/agent", "delete", "/p/.bashrc", true),
            ("/opt/agent", "delete", "/p/.bashrc", false),
            ("/usr/bin/git", "write", "/p/.gitconfig", false),
            ("/opt/agent", "delete", "/p/.gitconfig", false),
        ]);
    }
}
