//! Reduces an event to the program, host or path that a baseline lists.

use serde::Serialize;

use crate::correlate::profiles;
use crate::event::{Event, Process};
use crate::findings::deed::Deed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    Program,
    Host,
    /// A name that was looked up in DNS.
    Name,
    Write,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BaselineItem {
    pub kind: ItemKind,
    pub text: String,
}

/// Extracts the items of one trail.
#[derive(Default)]
pub struct ItemExtractor {
    /// The working folder of the sandbox's first program.
    start: Option<String>,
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
        let program = event
            .process
            .as_deref()
            .and_then(Process::name)
            .unwrap_or_default();
        let (kind, text) = match Deed::of(event) {
            _ if event.routine => return None,
            Deed::Connect(net)
                if net.is_dns_lookup() || (net.path.is_none() && net.address.is_none()) =>
            {
                return None;
            }
            Deed::Connect(net) => (ItemKind::Host, self.portable_path(&net.endpoint())),
            Deed::Resolve(name) => (ItemKind::Name, name.to_owned()),
            Deed::Run(process) => (
                ItemKind::Program,
                self.portable_path(process.script.as_deref().or(process.exe.as_deref())?),
            ),
            Deed::Read(path) | Deed::Write(path) | Deed::Alter(path)
                if profiles::is_scaffolding(program, path) =>
            {
                return None;
            }
            Deed::Read(path) => (ItemKind::Read, self.portable_path(path)),
            Deed::Write(path) | Deed::Alter(path) => (ItemKind::Write, self.portable_path(path)),
            Deed::Nothing => return None,
        };
        Some(BaselineItem { kind, text })
    }

    pub fn record_start_folder(&mut self, event: &Event) {
        if self.start.is_none() {
            self.start = event
                .process
                .as_ref()
                .and_then(|process| process.cwd.clone());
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
    event.is_housekeeping() && !matches!(Deed::of(event), Deed::Connect(_) | Deed::Resolve(_))
}

pub fn without_port(host: &str) -> &str {
    host.rsplit_once(':').map_or(host, |(name, _)| name)
}
