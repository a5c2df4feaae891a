//! io_uring requests that have been submitted, waiting for their outcome.

use std::time::Duration;

use foldhash::HashMap;

use crate::event::{Event, Time};

/// An open of a FIFO can wait for ever, and a request can ask for no completion. After this long, it becomes a gap.
const PATIENCE: Duration = Duration::from_secs(5);
const WAITING_MAX: usize = 4096;

pub struct Submitted {
    /// The time and the process.
    pub blank: Event,
    pub record: Box<[u8]>,
}

#[derive(Default)]
pub struct Requests {
    /// By the request's address in the kernel.
    waiting: HashMap<u64, Submitted>,
}

impl Requests {
    /// Returns a request whose outcome will never be known: this one, or the one whose address it has taken over.
    pub fn submit(&mut self, address: u64, request: Submitted) -> Option<Submitted> {
        if self.waiting.len() >= WAITING_MAX {
            Some(request)
        } else {
            self.waiting.insert(address, request)
        }
    }

    pub fn complete(&mut self, address: u64) -> Option<Submitted> {
        self.waiting.remove(&address)
    }

    pub fn expire(&mut self, now: Time) -> Vec<Submitted> {
        self.waiting
            .extract_if(|_, request| request.blank.time + PATIENCE <= now)
            .map(|(_, request)| request)
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}
