//! The files that a credential was copied or packed into, so that sending one later is noticed.

use std::sync::Arc;

use super::actors::Actor;
use crate::bounded_cache::BoundedCache;
use crate::event::{File, ProcessId};
use crate::model::programs;

/// Far more than a sandbox has credentials.
const KEPT: usize = 1024;

pub struct CredentialCopies {
    /// The credential in each copy.
    originals: BoundedCache<Arc<str>, Arc<str>>,
    /// The file that each process writes its output to, and the process that opened that.
    outputs: BoundedCache<ProcessId, (ProcessId, Arc<str>)>,
    /// The credential that a program such as `cp` has just read.
    carried: BoundedCache<ProcessId, Arc<str>>,
}

impl CredentialCopies {
    pub fn new() -> CredentialCopies {
        CredentialCopies {
            originals: BoundedCache::new(KEPT),
            outputs: BoundedCache::new(KEPT),
            carried: BoundedCache::new(KEPT),
        }
    }

    pub fn original_of(&self, path: &Arc<str>) -> Option<Arc<str>> {
        self.originals.get(path).cloned()
    }

    /// `cp` opens its output after its input. An archiver, or a redirection, has opened it before.
    pub fn add_read(&mut self, reader: &Actor, credential: Arc<str>) {
        if reader.is_one_of(&["cp", "install", "rsync"]) {
            self.carried.insert(reader.id, credential);
        } else if let Some((_, output)) = self.outputs.get(&reader.id) {
            self.originals.insert(output.clone(), credential);
        } else if programs::is_copier(&reader.name) {
            self.carried.insert(reader.id, credential);
        }
    }

    /// A shell's child gets the redirection that the shell has just opened.
    pub fn add_fork(&mut self, child: &Actor) {
        if let Some(parent) = child.parent
            && let Some((opener, output)) = self.outputs.get(&parent).cloned()
            && opener == parent
            && child.is_shell
        {
            self.outputs.remove(&parent);
            self.outputs.insert(child.id, (opener, output));
        }
    }

    pub fn add_write(&mut self, writer: &Actor, file: &File) {
        let path = file.to.as_ref().unwrap_or(&file.path);
        let moved = file.to.as_ref().and_then(|_| self.original_of(&file.path));
        // `tar` has a child of its own open a compressed archive, before or after it has begun to read.
        let archiver = writer.parent.filter(|_| writer.is_one_of(&["tar"]));
        let carried = || {
            [Some(writer.id), archiver]
                .into_iter()
                .flatten()
                .find_map(|id| self.carried.get(&id).cloned())
        };
        match moved.or_else(carried) {
            Some(credential) => self.originals.insert(path.clone(), credential),
            None if file.created || file.emptied => drop(self.originals.remove(path)),
            None => {}
        }
        self.carried.remove(&writer.id);
        if writer.is_shell || programs::is_copier(&writer.name) {
            self.outputs.insert(writer.id, (writer.id, path.clone()));
        }
        if let Some(parent) = archiver {
            self.outputs.insert(parent, (writer.id, path.clone()));
        }
    }
}
