//! How far one destination has got: a small file for each trail.

use std::fs;
use std::path::{Path, PathBuf};

use crate::data_dir::DataDir;

#[derive(Clone)]
pub struct ExportCursors(PathBuf);

impl ExportCursors {
    pub(super) fn new(folder: PathBuf) -> ExportCursors {
        ExportCursors(folder)
    }

    /// The cursors of `run` and `export`. They are kept in the user's data folder, since the user
    /// may not be able to write beside the trail.
    pub fn of_user(key: &str, data_folder: Option<&Path>) -> ExportCursors {
        let own = DataDir::user_default().map(|folder| folder.0);
        ExportCursors(
            data_folder
                .map(Path::to_owned)
                .or(own)
                .unwrap_or_default()
                .join("sent")
                .join(key),
        )
    }

    fn file_for(&self, trail: &Path) -> PathBuf {
        self.0.join(trail.file_stem().unwrap_or_default())
    }

    pub fn save(&self, trail: &Path, sent: u64) {
        let file = self.file_for(trail);
        let draft = file.with_extension("new");
        // A cursor that could not be moved only causes duplicates.
        let written =
            fs::create_dir_all(&self.0).and_then(|()| fs::write(&draft, sent.to_string()));
        let _ = written.and_then(|()| fs::rename(draft, file));
    }

    pub fn load(&self, trail: &Path) -> Option<u64> {
        fs::read_to_string(self.file_for(trail))
            .ok()
            .map(|sent| sent.parse().unwrap_or(0))
    }

    pub(super) fn remove(&self, trail: &Path) {
        let _ = fs::remove_file(self.file_for(trail));
    }
}
