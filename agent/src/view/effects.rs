//! What a number of events add up to.

use foldhash::HashSet;
use serde::{Serialize, Serializer};

use super::describe::{endpoint, sentence};
use super::text::{clip, command_line};
use crate::event::{Access, Action, Event, Kind, Source};

/// How many distinct things of one sort are kept, and how long each may be.
const ITEMS_MAX: usize = 100_000;
const ITEM_WIDTH_MAX: usize = 4096;

/// Distinct things, in the order in which they first came.
#[derive(Debug, Default)]
pub struct Items {
    pub list: Vec<String>,
    seen: HashSet<String>,
}

impl Serialize for Items {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.list.serialize(serializer)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Effects {
    pub ran: Items,
    /// Files opened for writing, made, or changed in any other way.
    pub wrote: Items,
    /// Files deleted, or renamed to something else.
    pub deleted: Items,
    pub read: Items,
    pub contacted: Items,
    /// Attempts that failed.
    pub refused: Items,
    /// A list was cut at its limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

impl Effects {
    pub fn add(&mut self, event: &Event) {
        let mut is_cut = false;
        let mut note = |items: &mut Items, item: &str| {
            let item = clip(item, ITEM_WIDTH_MAX);
            if items.list.len() >= ITEMS_MAX {
                is_cut = true;
            } else if items.seen.insert(item.clone()) {
                items.list.push(item);
            }
        };
        let argv = event.process.as_ref().and_then(|process| process.argv.as_deref());
        match (event.kind, &event.file, &event.detail().net, argv) {
            _ if event.detail().policy.as_ref().is_some_and(|policy| policy.action == Action::Deny) => {
                note(&mut self.refused, &sentence(event))
            }
            // What a log says of files and programs was not observed.
            _ if event.source != Source::Kernel => {}
            (Kind::Gap | Kind::NetClose, ..) => {}
            _ if event.error.is_some() => note(&mut self.refused, &sentence(event)),
            (Kind::ProcessExec, _, _, Some(argv)) => note(&mut self.ran, &command_line(argv)),
            (Kind::NetConnect, _, Some(net), _) => note(&mut self.contacted, &endpoint(net)),
            (_, Some(file), ..) if file.access == Some(Access::Read) && !file.created => {
                note(&mut self.read, &file.path)
            }
            (Kind::FileDelete, Some(file), ..) => note(&mut self.deleted, &file.path),
            (kind, Some(file), ..) => {
                if kind == Kind::FileRename {
                    note(if file.exchanged { &mut self.wrote } else { &mut self.deleted }, &file.path);
                }
                note(&mut self.wrote, file.to.as_ref().unwrap_or(&file.path));
            }
            _ => {}
        }
        self.truncated |= is_cut;
    }

    pub fn labelled(&self) -> [(&'static str, &[String]); 6] {
        let Effects { ran, wrote, deleted, read, contacted, refused, .. } = self;
        [
            ("ran", ran),
            ("wrote", wrote),
            ("deleted", deleted),
            ("read", read),
            ("contacted", contacted),
            ("refused", refused),
        ]
        .map(|(label, items)| (label, &items.list[..]))
    }

    pub fn is_empty(&self) -> bool {
        self.labelled().iter().all(|(_, items)| items.is_empty())
    }
}
