//! Allocates ids for the calls that taps report.

use std::sync::Arc;

use super::NAME_MAX;
use crate::bounded_cache::BoundedCache;

/// Gives each call an id that no other in the sandbox has.
pub struct CallIdAllocator {
    last_number: u64,
    used: BoundedCache<Arc<str>, ()>,
}

impl CallIdAllocator {
    pub const PREFIX: &str = "mcp-";

    pub fn new() -> CallIdAllocator {
        CallIdAllocator {
            last_number: 0,
            used: BoundedCache::new(16 * 1024),
        }
    }

    /// Marks an id that an earlier collector allocated as used.
    pub fn reserve(&mut self, id: &Arc<str>) {
        let number = id
            .strip_prefix(CallIdAllocator::PREFIX)
            .and_then(|number| number.parse::<u32>().ok());
        self.last_number = self.last_number.max(number.unwrap_or(0).into());
        self.used.insert(id.clone(), ());
    }

    /// Returns the client's own id if it is printable ASCII and unused, and otherwise a new one.
    pub fn allocate(&mut self, claimed: Option<String>) -> Arc<str> {
        self.last_number += 1;
        let is_plain = |id: &str| {
            (1..=NAME_MAX).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let is_free =
            |id: &str| !id.starts_with(CallIdAllocator::PREFIX) && self.used.get(id).is_none();
        match claimed
            .filter(|id| is_plain(id) && is_free(id))
            .map(Arc::<str>::from)
        {
            Some(id) => {
                self.used.insert(id.clone(), ());
                id
            }
            None => format!("{}{}", CallIdAllocator::PREFIX, self.last_number).into(),
        }
    }
}
