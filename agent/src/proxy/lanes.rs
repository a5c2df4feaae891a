//! Pairs the messages of a Responses WebSocket with their requests.
//!
//! Each `stream_id` is a lane. Lanes overlap, and the requests of one lane are answered in order.

use std::collections::VecDeque;

use foldhash::HashMap;
use sandtrail_common::inference::Exchange;

use crate::source::json::LazyObject;

/// With more requests open on one socket, a new one is reported as a gap.
const OPEN_MAX: usize = 256;
/// No collector can decode this, so a response that is said to have it becomes a gap.
const UNREADABLE_ENCODING: &str = "invalid-websocket-frame";
const LAST_EVENTS: [&str; 4] = [
    "error",
    "response.completed",
    "response.failed",
    "response.incomplete",
];

struct OpenRequest {
    exchange: Exchange,
    has_response: bool,
}

pub struct RequestLanes {
    open_exchange: Box<dyn Fn() -> Exchange + Send>,
    lanes: HashMap<Option<String>, VecDeque<OpenRequest>>,
}

impl RequestLanes {
    pub fn new(open_exchange: impl Fn() -> Exchange + Send + 'static) -> RequestLanes {
        RequestLanes {
            open_exchange: Box::new(open_exchange),
            lanes: HashMap::default(),
        }
    }

    pub fn add_client_message(&mut self, message: &[u8]) {
        let (kind, lane) = kind_and_lane(message);
        // The others steer a response that is under way.
        if kind.is_none_or(|kind| kind == "response.create") {
            self.open(lane, message);
        }
    }

    pub fn add_server_message(&mut self, message: &[u8]) {
        let (kind, lane) = kind_and_lane(message);
        // The server continues a response that was steered, without a new request.
        if kind.as_deref() == Some("response.created") && !self.lanes.contains_key(&lane) {
            self.open(lane.clone(), b"{}");
        }
        let Some(requests) = self.lanes.get_mut(&lane) else {
            return;
        };
        if let Some(request) = requests.front_mut() {
            if !std::mem::replace(&mut request.has_response, true) {
                request.exchange.response(200, None);
            }
            request.exchange.chunk(message);
        }
        if kind.is_some_and(|kind| LAST_EVENTS.contains(&&*kind))
            && let Some(request) = requests.pop_front()
        {
            request.exchange.end();
        }
        if requests.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    /// Reports traffic that cannot be read, as an exchange that is lost.
    pub fn report_gap(&self) {
        let mut exchange = (self.open_exchange)();
        exchange.response(200, Some(UNREADABLE_ENCODING));
        exchange.end();
    }

    /// The hook reports an exchange that is dropped before its end as cancelled.
    pub fn cancel_all(&mut self) {
        self.lanes.clear();
    }

    pub fn end_all(&mut self) {
        for request in self.lanes.drain().flat_map(|(_, requests)| requests) {
            request.exchange.end();
        }
    }

    fn open(&mut self, lane: Option<String>, body: &[u8]) {
        if self.lanes.values().map(VecDeque::len).sum::<usize>() >= OPEN_MAX {
            return self.report_gap();
        }
        let mut exchange = (self.open_exchange)();
        exchange.request_body(body);
        self.lanes.entry(lane).or_default().push_back(OpenRequest {
            exchange,
            has_response: false,
        });
    }
}

fn kind_and_lane(message: &[u8]) -> (Option<String>, Option<String>) {
    let object = str::from_utf8(message)
        .ok()
        .and_then(LazyObject::parse)
        .unwrap_or_default();
    (object.text("type"), object.text("stream_id"))
}
