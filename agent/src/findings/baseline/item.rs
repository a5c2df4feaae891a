//! Reduces an event to the program, host or path that a baseline lists.

use serde::Serialize;

use crate::event::{Event, File};
use crate::model::Operation;
use crate::model::paths::{Credential, StartupFile};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    Program,
    Host,
    /// A host that a proxy denied.
    Denied,

    /// A name that was looked up in DNS.
    Name,
    Write,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BaselineItem {
    pub kind: ItemKind,
    pub text: String,
    /// It is a credential, or a write to a start-up file. No wildcard covers those.
    pub is_sensitive: bool,
}

/// Extracts the items of one trail.
#[derive(Default)]
pub struct ItemExtractor {
    /// The working folder of the sandbox's first program.
    start: Option<String>,
    /// Leave out the names that direct connections give their servers.
    pub(super) skips_server_names: bool,
}

impl ItemExtractor {
    /// `None` for routine events, and for a known agent's housekeeping other than its connections.
    pub fn item(&mut self, event: &Event) -> Option<BaselineItem> {
        let item = self.item_of_any_cause(event)?;
        if is_ignored_housekeeping(event) {
            return None;
        }
        Some(item)
    }

    /// Keeps housekeeping too, for an event whose cause may still change.
    pub fn item_of_any_cause(&mut self, event: &Event) -> Option<BaselineItem> {
        self.record_start_folder(event);
        let is_by_wrapper = event.file.as_ref().is_some_and(|file| file.wrapper);
        if event.routine || is_by_wrapper || event.is_by_runtime() {
            return None;
        }
        let (kind, text) = match Operation::observed(event) {
            Operation::Connect(net)
                if net.is_dns_lookup() || (net.path.is_none() && net.peer().is_none()) =>
            {
                return None;
            }
            Operation::Connect(net)
                if self.skips_server_names && net.via.is_some() && net.proxy.is_none() =>
            {
                return None;
            }
            Operation::Connect(net) if event.is_denial() => (ItemKind::Denied, net.endpoint()),
            Operation::Connect(net) => (ItemKind::Host, self.portable_path(&net.endpoint())),
            Operation::Resolve(name) => (ItemKind::Name, name.to_owned()),
            Operation::Exec(process) => (
                ItemKind::Program,
                self.portable_path(process.script.as_deref().or(process.exe.as_deref())?),
            ),
            Operation::Read(path) => (ItemKind::Read, self.portable_path(path)),
            Operation::Write(path) | Operation::Alter(path) | Operation::MakeFolder(path) => {
                (ItemKind::Write, self.portable_path(path))
            }
            Operation::Exit | Operation::Socket | Operation::Other => return None,
        };
        let is_sensitive = event
            .file
            .as_ref()
            .is_some_and(|file| is_sensitive(file, kind));
        Some(BaselineItem {
            kind,
            text,
            is_sensitive,
        })
    }

    pub fn record_start_folder(&mut self, event: &Event) {
        if self.start.is_none() {
            self.start = event.start_folder().cloned();
        }
    }

    /// Rewrites a path to start with `.`, `~` or `..`, so that it is the same in another checkout
    /// and for another user.
    pub fn portable_path(&self, path: &str) -> String {
        let start = self.start.as_deref().filter(|start| *start != "/");
        if let Some(start) = start
            && let Some(rest) = strip_folder(path, start)
        {
            return format!(".{rest}");
        }
        if let Some(rest) = strip_home(path) {
            return format!("~{rest}");
        }
        // A top-level parent such as `/tmp` does not move with the checkout.
        if let Some((parent, _)) = start.and_then(|start| start.rsplit_once('/'))
            && parent.matches('/').count() > 1
            && let Some(rest) = strip_folder(path, parent)
        {
            return format!("..{rest}");
        }
        path.to_owned()
    }
}

fn strip_folder<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    path.strip_prefix(folder)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn strip_home(path: &str) -> Option<&str> {
    match path.strip_prefix("/home/") {
        Some(rest) => Some(rest.find('/').map_or("", |slash| &rest[slash..])),
        None => strip_folder(path, "/root"),
    }
}

/// Baselines ignore an agent's housekeeping, except for its connections and look-ups.
pub fn is_ignored_housekeeping(event: &Event) -> bool {
    event.is_housekeeping()
        && !matches!(
            Operation::observed(event),
            Operation::Connect(_) | Operation::Resolve(_)
        )
}

pub fn without_port(host: &str) -> &str {
    host.rsplit_once(':').map_or(host, |(name, _)| name)
}

fn is_sensitive(file: &File, kind: ItemKind) -> bool {
    let is_credential = match &file.to {
        Some(new_name) => Credential::at(new_name).is_some(),
        None => Credential::of(file).is_some(),
    };
    is_credential || (kind == ItemKind::Write && StartupFile::written_by(file).is_some())
}
