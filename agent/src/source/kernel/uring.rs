//! io_uring requests that have been submitted, waiting for their outcome.

use std::time::Duration;

use foldhash::HashMap;

use crate::event::{Event, Time};

/// An open of a FIFO can wait for ever, and a request can ask for no completion. After this long,
/// it becomes a gap.
const TIMEOUT: Duration = Duration::from_secs(5);
const PENDING_MAX: usize = 4096;

pub struct PendingUringRequest {
    /// The time and the process.
    pub template: Event,
    pub record: Box<[u8]>,
}

#[derive(Default)]
pub struct UringRequests {
    /// By the request's address in the kernel.
    pending: HashMap<u64, PendingUringRequest>,
}

impl UringRequests {
    /// Returns a request whose outcome will never be known: this one, or the one whose address it
    /// has taken over.
    pub fn submit(
        &mut self,
        address: u64,
        request: PendingUringRequest,
    ) -> Option<PendingUringRequest> {
        if self.pending.len() >= PENDING_MAX {
            Some(request)
        } else {
            self.pending.insert(address, request)
        }
    }

    pub fn complete(&mut self, address: u64) -> Option<PendingUringRequest> {
        self.pending.remove(&address)
    }

    pub fn expire(&mut self, now: Time) -> Vec<PendingUringRequest> {
        self.pending
            .extract_if(|_, request| request.template.time + TIMEOUT <= now)
            .map(|(_, request)| request)
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}
