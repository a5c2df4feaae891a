//! Says why a trail has no calls, and what would record them.

use crate::event::{Event, Kind, Source};

const POINT_AT_PROXY: &str = "no model request came through --inference; set the agent's base URL \
    to http://127.0.0.1:PORT and add --listen PORT --upstream URL";

/// What a trail's events show of the places that calls come from.
#[derive(Default)]
pub struct CallSources {
    has_calls: bool,
    /// A transcript or a proxy has shown the conversation with the model.
    has_conversation: bool,
    has_proxy: bool,
    has_proxy_requests: bool,
}

impl CallSources {
    pub fn add(&mut self, event: &Event) {
        match event.kind {
            Kind::ToolStart | Kind::ToolEnd => self.has_calls = true,
            Kind::TurnStart | Kind::InferenceEnd => {
                self.has_conversation = true;
                self.has_proxy_requests |= event.source == Source::Proxy;
            }
            _ => {
                self.has_proxy |= event
                    .detail()
                    .coverage
                    .as_ref()
                    .is_some_and(|it| it.inference)
            }
        }
    }

    pub fn has_proxy(&self) -> bool {
        self.has_proxy || self.has_proxy_requests
    }

    /// If there are no calls: a statement of that, and its reason or the step that would fix it.
    pub fn absence(&self) -> Option<(&'static str, &'static str)> {
        const NOT_OBSERVED: &str = "calls were not observed";
        if self.has_calls {
            None
        } else if self.has_conversation {
            Some((
                "the model asked for no tool calls",
                "code that an agent takes from a reply's text has no call",
            ))
        } else if self.has_proxy {
            Some((NOT_OBSERVED, POINT_AT_PROXY))
        } else {
            Some((
                NOT_OBSERVED,
                "if this is an agent, add --inference to `sandtrail run`",
            ))
        }
    }

    /// The one line that a summary has about all this, if it needs one.
    pub fn hint(&self) -> Option<String> {
        if let Some((statement, advice)) = self.absence() {
            return Some(format!("{statement}: {advice}"));
        }
        (self.has_proxy && !self.has_proxy_requests).then(|| POINT_AT_PROXY.to_owned())
    }
}
