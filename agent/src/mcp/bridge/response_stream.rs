//! Collects the messages for one HTTP request, as a single body or as server-sent events.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use hyper::header::{self, HeaderValue};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, Interval, interval_at, timeout};

use super::SharedRouter;
use super::router::ClientMessage;
use crate::http::Response;

/// A slow call becomes a stream after this long, and then gets a comment this often. Otherwise
/// clients and gateways would time out.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The responses to one POST, or all the messages for one GET.
pub struct ResponseStream {
    router: SharedRouter,
    inbox: Receiver<ClientMessage>,
    pub ready: VecDeque<String>,
    /// How many responses have yet to arrive.
    pub outstanding: usize,
    /// The requests to cancel if the client disconnects.
    pub cancel_on_drop: Vec<u64>,
    keep_alive: Interval,
}

impl ResponseStream {
    pub fn new(
        router: SharedRouter,
        inbox: Receiver<ClientMessage>,
        outstanding: usize,
    ) -> ResponseStream {
        let keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
        ResponseStream {
            router,
            inbox,
            ready: VecDeque::new(),
            outstanding,
            cancel_on_drop: Vec::new(),
            keep_alive,
        }
    }

    /// Waits for all the responses. Returns `None` if they must be streamed, because another
    /// message came first or they are slow.
    pub async fn wait_for_all(&mut self, may_stream: bool) -> Option<Vec<String>> {
        while self.outstanding > 0 {
            match timeout(KEEP_ALIVE, self.inbox.recv()).await {
                Ok(outbound) => {
                    let is_an_answer = matches!(outbound, Some(ClientMessage::Response(_)));
                    self.push(outbound);
                    if may_stream && !is_an_answer {
                        return None;
                    }
                }
                Err(_) if may_stream => return None,
                Err(_) => {}
            }
        }
        Some(self.ready.drain(..).collect())
    }

    fn push(&mut self, outbound: Option<ClientMessage>) {
        match outbound {
            Some(ClientMessage::Interim(message)) => self.ready.push_back(message),
            Some(ClientMessage::Response(message)) => {
                self.ready.push_back(message);
                self.outstanding -= 1;
            }
            Some(ClientMessage::Cancelled) => self.outstanding -= 1,
            None => self.outstanding = 0,
        }
    }

    pub fn into_stream(self) -> Response {
        let mut response = Response::new(self.boxed_unsync());
        response.headers_mut().insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("text/event-stream"),
        );
        response
            .headers_mut()
            .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }
}

impl Body for ResponseStream {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let text = loop {
            match self.ready.pop_front() {
                Some(message) => break format!("event: message\ndata: {message}\n\n"),
                None if self.outstanding == 0 => return Poll::Ready(None),
                None => match self.inbox.poll_recv(context) {
                    Poll::Ready(outbound) => self.push(outbound),
                    Poll::Pending if self.keep_alive.poll_tick(context).is_ready() => {
                        break ":\n\n".into();
                    }
                    Poll::Pending => return Poll::Pending,
                },
            }
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}

impl Drop for ResponseStream {
    fn drop(&mut self) {
        for key in &self.cancel_on_drop {
            self.router.lock().cancel(*key);
        }
    }
}
