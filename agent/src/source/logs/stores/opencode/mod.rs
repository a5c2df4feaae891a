//! opencode's database, which all of a user's sessions share: opening it, and noticing changes.

mod parts;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use self::parts::PartCursor;
use super::folder::settled_version;
use super::sqlite::{self, DatabaseFiles};
use super::{Store, StoreBatch, StoreFolder, StoreScope};
use crate::source::logs::file::FileVersion;

/// How often a read is tried while the writer keeps moving pages, and the pause between tries.
const TRIES_MAX: usize = 20;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const FOLDERS_MAX: usize = 64;

pub struct OpencodeDatabase {
    folder: StoreFolder,
    name: PathBuf,
    scope: StoreScope,
    cursor: PartCursor,
    /// Kept open, because a container's files are removed as soon as it ends.
    files: Option<Arc<DatabaseFiles>>,
    /// The versions of the files when they were last read to their end.
    versions: Option<Vec<FileVersion>>,
    has_warned: bool,
}

impl OpencodeDatabase {
    pub fn new(folder: StoreFolder, path: &Path, scope: StoreScope) -> OpencodeDatabase {
        OpencodeDatabase {
            folder,
            name: path.file_name().unwrap_or_default().into(),
            cursor: PartCursor::new(&scope),
            scope,
            files: None,
            versions: None,
            has_warned: false,
        }
    }

    fn open_files(&mut self) -> io::Result<Arc<DatabaseFiles>> {
        let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let database = match (self.folder.open(&self.name), &self.files) {
            (Err(error), Some(files)) if is_missing(&error) => return Ok(files.clone()),
            (database, _) => database?,
        };
        let mut wal_name = self.name.clone().into_os_string();
        wal_name.push("-wal");
        let wal = match self.folder.open(Path::new(&wal_name)) {
            Ok(wal) => Some(wal),
            Err(error) if is_missing(&error) => None,
            Err(error) => return Err(io::Error::other(format!("its -wal file: {error}"))),
        };
        let files = Arc::new(DatabaseFiles { database, wal });
        Ok(self.files.insert(files).clone())
    }

    /// Returns `None` if the writer moved pages meanwhile.
    fn try_read(&mut self, is_complete: bool) -> io::Result<Option<StoreBatch>> {
        let files = self.open_files()?;
        let generation = files.generation()?;
        let versions: Option<Vec<_>> = [&files.database]
            .into_iter()
            .chain(&files.wal)
            .map(|file| settled_version(&file.metadata().ok()?))
            .collect();
        if !is_complete && versions.is_some() && versions == self.versions {
            return Ok(Some(StoreBatch::default()));
        }
        let mut cursor = self.cursor.clone();
        let batch = sqlite::query(&files, |connection| {
            cursor.read(connection, &self.scope, is_complete)
        });
        if self.open_files()?.generation()? != generation {
            return Ok(None);
        }
        let batch = batch.map_err(|error| {
            io::Error::other(format!("it cannot be read as opencode's database: {error}"))
        })?;
        self.cursor = cursor;
        self.versions = versions.filter(|_| !batch.has_more && !self.cursor.is_waiting);
        Ok(Some(batch))
    }
}

impl Store for OpencodeDatabase {
    fn read(&mut self, is_complete: bool) -> io::Result<StoreBatch> {
        if self.scope.folders.as_ref().is_some_and(Vec::is_empty) {
            return Err(io::Error::other(
                "its writer ended before its working folder was known",
            ));
        }
        for _ in 0..TRIES_MAX {
            if let Some(batch) = self.try_read(is_complete)? {
                return Ok(batch);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Err(io::Error::other("it kept changing while it was read"))
    }

    fn position(&self) -> u64 {
        self.cursor.position()
    }

    fn add_working_folder(&mut self, folder: PathBuf) {
        if let Some(folders) = &mut self.scope.folders
            && folders.len() < FOLDERS_MAX
            && !folders.contains(&folder)
        {
            folders.push(folder);
        }
    }

    fn take_warning(&mut self, is_complete: bool) -> Option<String> {
        if self.has_warned || self.scope.folders.is_none() {
            return None;
        }
        let warning = if self.cursor.has_several_sessions {
            "more than one session of opencode was active in this folder; all are read, though \
             one may have run outside the sandbox"
        } else if self
            .scope
            .folders
            .as_ref()
            .is_some_and(|it| it.len() == FOLDERS_MAX)
        {
            "opencode ran in 64 folders, so its sessions in any further ones are not read; name \
             the database with --log opencode:PATH to read them all"
        } else if is_complete && self.cursor.session.is_none() && self.cursor.has_other_folders {
            "opencode's only active sessions were in other folders, so none was read; if one was \
             this sandbox's, name the database with --log opencode:PATH"
        } else {
            return None;
        };
        self.has_warned = true;
        Some(warning.to_owned())
    }
}
