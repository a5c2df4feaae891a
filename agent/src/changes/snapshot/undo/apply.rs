//! Carries out an undo's plan.

use std::fs::File;
use std::io;

use anyhow::{Context, Result, anyhow, bail};
use foldhash::HashMap;
use rustix::fs::{
    AtFlags, Mode, OFlags, fchmod, fstat, linkat, mkdirat, openat, renameat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use super::plan::{DRAFT_NAME, UndoAction, UndoPlan, UndoStep};
use crate::changes::listing::ListingRules;
use crate::changes::path;
use crate::changes::root_folder::{FolderEntry, RootFolder};
use crate::changes::snapshot::journal::{JournalRecord, JournalWriter, RecordRole};
use crate::changes::snapshot::objects::{KeepError, ObjectStore};
use crate::changes::state::{FileState, are_alike};
use crate::event::FileKind;

impl UndoPlan<'_> {
    /// The plan must have no conflict.
    pub fn apply(&self) -> Result<()> {
        let (store, files) = (&self.history.store, &self.history.files);
        let _store_lock = store.lock_shared()?;
        let _run_lock = files
            .try_lock()?
            .context("another undo of this run is under way")?;
        if !self.has_work() && !self.is_resumed {
            return Ok(());
        }
        let root = path::to_os(&self.history.start.root);
        std::fs::create_dir_all(root).with_context(|| format!("cannot make {}", root.display()))?;
        let mut writer = FolderWriter {
            folder: RootFolder::open(&self.history.start.root)?,
            objects: store.objects(),
            restored_links: HashMap::default(),
        };
        let steps: Vec<_> = self
            .steps
            .iter()
            .filter(|step| step.changes_its_path())
            .collect();
        let prepared = self.prepare(&steps, &writer);
        store.add_usage(writer.objects.take_added_bytes());
        let mut log = prepared.map_err(|error| anyhow!("{error:#}; nothing was changed"))?;
        writer.write(&steps).map_err(|error| {
            anyhow!("{error:#}; nothing is lost, and running this again will finish it")
        })?;
        log.add(&JournalRecord::mark(RecordRole::End, b""))?;
        Ok(log.flush()?)
    }

    /// Checks what will be restored, and keeps what will be replaced.
    fn prepare(&self, steps: &[&UndoStep], writer: &FolderWriter) -> Result<JournalWriter> {
        let mut records = Vec::new();
        for step in steps {
            let context = || path::display(&step.path);
            if let Some(content) = step.target.and_then(|it| it.content) {
                writer
                    .objects
                    .verify(&content)
                    .with_context(|| format!("cannot restore {}", context()))?;
            }
            let current = writer
                .keep_current(step)
                .with_context(|| format!("cannot keep {}", context()))?;
            records.push(
                JournalRecord::of_state(&step.path, current.as_ref())
                    .with_target(step.target.as_ref()),
            );
        }
        let write = || -> io::Result<JournalWriter> {
            let mut log = JournalWriter::append_to(&self.history.files.undo())?;
            let role = if self.is_redo {
                RecordRole::Redo
            } else {
                RecordRole::Undo
            };
            log.add(&JournalRecord::mark(role, b""))?;
            for record in &records {
                log.add(record)?;
            }
            log.sync()?;
            Ok(log)
        };
        write().with_context(|| format!("cannot write to {}", self.history.store.path().display()))
    }
}

struct FolderWriter {
    folder: RootFolder,
    objects: ObjectStore,
    /// The first name that was restored of each file that had several, by its inode and content.
    restored_links: HashMap<(u64, [u8; 32]), path::FilePath>,
}

impl FolderWriter {
    /// Returns the state that the step replaces. It fails if that has changed since the plan.
    fn keep_current(&self, step: &UndoStep) -> Result<Option<FileState>> {
        let now = self.folder.state(&step.path)?;
        let is_rebuildable = !step.is_only_copy
            && step.target.is_none()
            && path::ancestors(&step.path)
                .any(|it| ListingRules::default().reason_to_skip(it, it).is_some());
        let now = match now {
            Some(state)
                if state.kind.has_content()
                    && !is_rebuildable
                    && step.action != UndoAction::MoveAway =>
            {
                match self.objects.keep(&self.folder, &step.path, state) {
                    Ok(state) => Some(state),
                    Err(KeepError::Source(error) | KeepError::Store(error)) => {
                        return Err(error.into());
                    }
                }
            }
            Some(state) if state.kind.is_folder() && step.action == UndoAction::MoveAway => {
                Some(FileState {
                    kind: FileKind::UnlistedFolder,
                    ..state
                })
            }
            other => other,
        };
        if !are_alike(now.as_ref(), step.current.as_ref()) {
            bail!("it has just changed");
        }
        Ok(now)
    }

    /// The order clears each path, and makes each folder, before anything goes there.
    fn write(&mut self, steps: &[&UndoStep]) -> Result<()> {
        let is_folder = |state: Option<FileState>| state.is_some_and(|it| it.kind.is_folder());
        let is_file = |state: Option<FileState>| state.is_some_and(|it| !it.kind.is_folder());
        let plain = || {
            steps
                .iter()
                .copied()
                .filter(|it| matches!(it.action, UndoAction::Restore | UndoAction::Remove))
        };
        for step in plain().filter(|it| is_file(it.current) && !is_file(it.target)) {
            self.change(step, |_, entry| {
                unlinkat(&entry.folder, entry.name, AtFlags::empty()).map_err(Into::into)
            })?;
        }
        for step in plain().filter(|it| is_folder(it.target) && !is_folder(it.current)) {
            self.change(step, |_, entry| {
                mkdirat(&entry.folder, entry.name, Mode::RWXU).map_err(Into::into)
            })?;
        }
        for step in steps {
            if let UndoAction::MoveBack(source) = &step.action {
                self.change(step, |writer, entry| {
                    let source = writer.folder.entry(source)?;
                    Ok(renameat(
                        &source.folder,
                        source.name,
                        &entry.folder,
                        entry.name,
                    )?)
                })?;
            }
        }
        for step in plain()
            .rev()
            .filter(|it| is_folder(it.current) && !is_folder(it.target))
        {
            self.change(step, |writer, entry| {
                let _ = unlinkat(
                    writer.folder.open_folder(&step.path)?,
                    DRAFT_NAME,
                    AtFlags::empty(),
                );
                Ok(unlinkat(&entry.folder, entry.name, AtFlags::REMOVEDIR)?)
            })?;
        }
        for step in plain() {
            if let Some(target) = step.target.filter(|it| it.kind.has_content()) {
                self.change(step, |writer, entry| {
                    writer.restore_file(entry, step, &target)
                })?;
            }
        }
        for step in plain().rev() {
            if let Some(target) = step.target.filter(|it| it.kind.is_folder()) {
                self.change(step, |writer, _| {
                    set_attributes(&writer.folder.open_folder(&step.path)?.into(), &target)
                })?;
            }
        }
        Ok(())
    }

    /// A folder of the user's own that is read-only is made writable for as long as this takes.
    fn change(
        &mut self,
        step: &UndoStep,
        mut act: impl FnMut(&mut Self, &FolderEntry) -> io::Result<()>,
    ) -> Result<()> {
        let mut attempt = || -> io::Result<()> {
            let entry = self.folder.entry(&step.path)?;
            match act(self, &entry) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => {
                    let mode = Mode::from_raw_mode(fstat(&entry.folder)?.st_mode);
                    fchmod(&entry.folder, mode | Mode::RWXU).map_err(|_| error)?;
                    let outcome = act(self, &entry);
                    fchmod(&entry.folder, mode)?;
                    outcome
                }
                outcome => outcome,
            }
        };
        attempt().with_context(|| format!("cannot put back {}", path::display(&step.path)))
    }

    fn restore_file(
        &mut self,
        entry: &FolderEntry,
        step: &UndoStep,
        target: &FileState,
    ) -> io::Result<()> {
        let content = target.content.ok_or(io::ErrorKind::NotFound)?;
        let remove_draft = || unlinkat(&entry.folder, DRAFT_NAME, AtFlags::empty());
        let _ = remove_draft();
        let placed = self.write_draft(entry, target, content).and_then(|()| {
            Ok(renameat(
                &entry.folder,
                DRAFT_NAME,
                &entry.folder,
                entry.name,
            )?)
        });
        if placed.is_err() {
            let _ = remove_draft();
        } else if target.is_linked {
            self.restored_links
                .entry((target.inode, content))
                .or_insert(step.path.clone());
        }
        placed
    }

    fn write_draft(
        &self,
        entry: &FolderEntry,
        target: &FileState,
        content: [u8; 32],
    ) -> io::Result<()> {
        if let Some(first) = self.restored_links.get(&(target.inode, content)) {
            let first = self.folder.entry(first)?;
            return Ok(linkat(
                &first.folder,
                first.name,
                &entry.folder,
                DRAFT_NAME,
                AtFlags::empty(),
            )?);
        }
        if target.kind == FileKind::Link {
            return Ok(symlinkat(
                self.objects.read(&content)?,
                &entry.folder,
                DRAFT_NAME,
            )?);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut draft = File::from(openat(
            &entry.folder,
            DRAFT_NAME,
            flags,
            Mode::RUSR | Mode::WUSR,
        )?);
        self.objects.copy_to(&content, &mut draft)?;
        set_attributes(&draft, target)
    }
}

/// Only root can give a file to another user. The time is left as now, so that a build notices.
fn set_attributes(file: &File, target: &FileState) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    if target.inode != 0 {
        let _ = std::os::unix::fs::fchown(file, Some(target.uid), Some(target.gid));
    }
    file.set_permissions(std::fs::Permissions::from_mode(target.mode))
}
