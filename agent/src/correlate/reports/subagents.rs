//! Gives a subagent's calls their parent: the call that started the subagent.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Source, Time, Tool};
use crate::model::Overflow;

const STARTERS_MAX: usize = 1024;
const ORPHANS_MAX: usize = 4096;

const TOO_MANY_ORPHANS: &str =
    "too many calls of subagents waited for their parent, so some have none";

/// A subagent's call whose parent has yet to come, since each subagent has a log of its own.
struct Orphan {
    /// The fingerprints by which its subagent may be known.
    subagent: [Option<u64>; 2],
    call: Arc<str>,
    tool: Arc<str>,
    time: Time,
    source: Source,
}

pub struct SubagentLinks {
    /// The call that started each subagent; `None` if two could have.
    starters: BoundedCache<u64, Option<Arc<str>>>,
    orphans: VecDeque<Orphan>,
    links: Vec<Event>,
}

impl SubagentLinks {
    pub fn new() -> SubagentLinks {
        SubagentLinks {
            starters: BoundedCache::new(STARTERS_MAX),
            orphans: VecDeque::new(),
            links: Vec::new(),
        }
    }

    pub fn take_links(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.links)
    }

    /// Sets the parent of a call that `subagent` makes, or has the call wait for one.
    pub fn find_parent(
        &mut self,
        tool: &mut Tool,
        subagent: [Option<u64>; 2],
        time: Time,
        source: Source,
        overflow: &mut Overflow,
    ) {
        if tool.parent.is_some() || subagent == [None; 2] {
            return;
        }
        tool.parent = subagent
            .iter()
            .flatten()
            .find_map(|key| self.starters.get(key)?.clone());
        if tool.parent.is_some() {
            return;
        }
        if self.orphans.len() >= ORPHANS_MAX {
            self.orphans.pop_front();
            overflow.count(TOO_MANY_ORPHANS);
        }
        self.orphans.push_back(Orphan {
            subagent,
            call: tool.call.clone(),
            tool: tool.name.clone(),
            time,
            source,
        });
    }

    pub fn add_starter(
        &mut self,
        subagent: u64,
        starter: &Arc<str>,
        is_open: impl Fn(&Arc<str>) -> bool,
    ) {
        if let Some(Some(other)) = self.starters.get(&subagent)
            && other != starter
            && is_open(other)
        {
            self.starters.insert(subagent, None);
            return;
        }
        self.starters.insert(subagent, Some(starter.clone()));
        self.orphans.retain(|orphan| {
            let is_its = orphan.subagent.contains(&Some(subagent));
            if is_its {
                self.links.push(orphan.link_to(starter));
            }
            !is_its
        });
    }
}

impl Orphan {
    fn link_to(&self, parent: &Arc<str>) -> Event {
        let tool = Tool {
            call: self.call.clone(),
            name: self.tool.clone(),
            parent: Some(parent.clone()),
            ..Tool::default()
        };
        let event = Event {
            routine: true,
            ..Event::new(self.time, Kind::ToolSeen, self.source)
        };
        event.with(|detail| detail.tool = Some(tool))
    }
}
