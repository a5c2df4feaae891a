//! An event as a baseline would list it.

use serde::Serialize;

use crate::correlate::profiles;
use crate::event::{Event, Process};
use crate::findings::deed::Deed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    Program,
    Host,
    /// One that was looked up.
    Name,
    Write,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BaselineItem {
    pub kind: ItemKind,
    pub text: String,
}

/// Follows one trail.
#[derive(Default)]
pub struct ItemExtractor {
    /// The working folder of the sandbox's first program.
    start: Option<String>,
}

impl ItemExtractor {
    /// `None` for what is routine, and for a known agent's housekeeping other than its connections.
    pub fn item(&mut self, event: &Event) -> Option<BaselineItem> {
        self.item_of_any_cause(event)
            .filter(|_| !is_ignored_housekeeping(event))
    }

    /// For an event whose cause may yet change.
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
                if net.is_a_lookup() || (net.path.is_none() && net.address.is_none()) =>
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

    /// A path as it would be in another checkout, or for another user.
    pub fn portable_path(&self, path: &str) -> String {
        let beneath = |folder: &str| {
            path.strip_prefix(folder)
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let in_home = || {
            path.strip_prefix("/home/")
                .map(|rest| rest.find('/').map_or("", |at| &rest[at..]))
        };
        let start = self.start.as_deref().filter(|start| *start != "/");
        // Not `/tmp` or its like, which are in the same place wherever the checkout is.
        let above = start
            .and_then(|start| Some(start.rsplit_once('/')?.0))
            .filter(|above| above.matches('/').count() > 1);
        let forms = [
            (".", start.and_then(beneath)),
            ("~", beneath("/root").or_else(in_home)),
            ("..", above.and_then(beneath)),
        ];
        forms
            .into_iter()
            .find_map(|(lead, rest)| Some([lead, rest?].concat()))
            .unwrap_or_else(|| path.to_owned())
    }
}

pub fn is_ignored_housekeeping(event: &Event) -> bool {
    event.is_housekeeping() && !matches!(Deed::of(event), Deed::Connect(_) | Deed::Resolve(_))
}

pub fn without_port(host: &str) -> &str {
    host.rsplit_once(':').map_or(host, |(name, _)| name)
}
