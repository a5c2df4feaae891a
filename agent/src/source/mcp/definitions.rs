//! Tracks the tools that a server lists, to report each one when it is new or has changed.

use serde_json::{Map, Value};

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Source, Time, Tool};
use crate::hash::{fingerprint, hash_json};
use crate::source::Claim;
use crate::source::json::LazyObject;

const TOOLS_MAX: usize = 4096;

/// The digest of each tool, by a fingerprint of its name.
pub struct ToolDefinitions(BoundedCache<u64, u64>);

impl ToolDefinitions {
    pub fn new() -> ToolDefinitions {
        ToolDefinitions(BoundedCache::new(TOOLS_MAX))
    }

    /// Returns a `tool.define` event for each new or changed tool that `result` lists.
    pub fn changed(&mut self, result: &LazyObject, server: &str) -> Vec<Event> {
        result
            .objects("tools")
            .iter()
            .filter_map(|listed| self.define(listed, server))
            .collect()
    }

    fn define(&mut self, listed: &LazyObject, server: &str) -> Option<Event> {
        let name = listed.text("name")?;
        let members = listed
            .keys()
            .filter_map(|key| Some((key.to_owned(), listed.value(key)?)));
        let mut whole = Value::Object(
            members
                .filter(|(key, _)| key != "name" && key != "_meta")
                .collect(),
        );
        let key = fingerprint(&[name.as_bytes()]);
        let digest = hash_json(&whole);
        if self.0.get(&key) == Some(&digest) {
            return None;
        }
        self.0.insert(key, digest);
        let rest: &mut Map<String, Value> = whole.as_object_mut()?;
        let description = listed.text("description");
        if description.is_some() {
            rest.shift_remove("description");
        }
        let tool = Tool {
            name: name.into(),
            server: Some(server.to_owned()),
            description,
            annotations: rest.shift_remove("annotations"),
            definition: (!rest.is_empty()).then_some(whole),
            digest: Some(format!("{digest:016x}")),
            ..Tool::default()
        };
        let mut claim = Claim::tool(Time::default(), Kind::ToolDefine, Source::Mcp, tool);
        claim.truncate();
        Some(claim.event)
    }
}
