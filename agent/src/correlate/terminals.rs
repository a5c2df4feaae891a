//! Terminals that one call leaves open, and later calls type into.

use std::sync::Arc;

use serde_json::Value;

use super::calls::Call;
use crate::bounded_cache::BoundedCache;
use crate::event::{Time, Tool};

const TERMINALS_MAX: usize = 256;
/// How many of the latest calls that typed into a terminal are kept.
const TYPISTS_MAX: usize = 64;

pub struct Terminals {
    by_opener: BoundedCache<Arc<str>, u32>,
    typists: BoundedCache<u32, Vec<Arc<Call>>>,
}

impl Terminals {
    pub fn new() -> Terminals {
        Terminals {
            by_opener: BoundedCache::new(TERMINALS_MAX),
            typists: BoundedCache::new(TERMINALS_MAX),
        }
    }

    /// A call that types nothing only waits for output.
    pub fn note_call(&mut self, call: &Arc<Call>, arguments: &Value) {
        let types = arguments
            .get("chars")
            .and_then(Value::as_str)
            .is_some_and(|chars| !chars.is_empty());
        let terminal = arguments
            .get("session_id")
            .and_then(Value::as_u64)
            .and_then(|it| u32::try_from(it).ok());
        if let Some(terminal) = terminal.filter(|_| types) {
            let mut typists = self.typists.remove(&terminal).unwrap_or_default();
            typists.drain(..typists.len().saturating_sub(TYPISTS_MAX - 1));
            typists.push(call.clone());
            self.typists.insert(terminal, typists);
        }
    }

    /// The result of a call that typed names the terminal too, but what that call started stays its own.
    pub fn note_result(&mut self, tool: &Tool) {
        let has_typed = |terminal: &u32| {
            self.typists
                .get(terminal)
                .is_some_and(|all| all.iter().any(|it| it.id == tool.call))
        };
        if let Some(terminal) = tool.terminal.filter(|terminal| !has_typed(terminal)) {
            self.by_opener.insert(tool.call.clone(), terminal);
        }
    }

    /// The last call before `time` to type into the terminal that `opener` left.
    pub fn typist(&self, opener: Option<&str>, time: Time) -> Option<Arc<Call>> {
        let typists = self.typists.get(self.by_opener.get(opener?)?)?;
        typists
            .iter()
            .filter(|call| call.start <= time)
            .max_by_key(|call| call.start)
            .cloned()
    }
}
