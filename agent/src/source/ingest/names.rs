//! The ids of the calls that taps report.

use std::sync::Arc;

use super::NAME_MAX;
use crate::recent::Recent;

/// Gives each call an id that no other in the sandbox has.
pub struct CallNames {
    made: u64,
    claimed: Recent<Arc<str>, ()>,
}

impl CallNames {
    pub const PREFIX: &str = "mcp-";

    pub fn new() -> CallNames {
        CallNames {
            made: 0,
            claimed: Recent::new(16 * 1024),
        }
    }

    /// Takes note of one that an earlier collector gave.
    pub fn recall(&mut self, id: &Arc<str>) {
        let number = id
            .strip_prefix(CallNames::PREFIX)
            .and_then(|number| number.parse::<u32>().ok());
        self.made = self.made.max(number.unwrap_or(0).into());
        self.claimed.insert(id.clone(), ());
    }

    /// The client's own id, if it is a plain one that is not taken.
    pub fn name(&mut self, claimed: Option<String>) -> Arc<str> {
        self.made += 1;
        let is_plain = |id: &str| {
            (1..=NAME_MAX).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let is_free =
            |id: &str| !id.starts_with(CallNames::PREFIX) && self.claimed.get(id).is_none();
        match claimed
            .filter(|id| is_plain(id) && is_free(id))
            .map(Arc::<str>::from)
        {
            Some(id) => {
                self.claimed.insert(id.clone(), ());
                id
            }
            None => format!("{}{}", CallNames::PREFIX, self.made).into(),
        }
    }
}
