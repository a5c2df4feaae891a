//! Request and response bodies that are copied to the inference hook as they stream.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use tokio::time::{Instant, Sleep};

use super::SharedExchange;
use crate::http::{BODY_MAX, BODY_TIMEOUT, CLIENT_TIMEOUT};

type FramePoll = Poll<Option<io::Result<Frame<Bytes>>>>;

pub struct ObservedRequestBody {
    /// What the client did wrong, if it did.
    pub client_error: Arc<OnceLock<(StatusCode, &'static str)>>,
    body: Incoming,
    exchange: SharedExchange,
    len: usize,
    began: Instant,
    /// Runs while the body waits for the client.
    timer: Option<Pin<Box<Sleep>>>,
}

pub struct ObservedResponseBody {
    body: reqwest::Body,
    exchange: SharedExchange,
}

impl ObservedRequestBody {
    pub fn new(body: Incoming, exchange: SharedExchange) -> ObservedRequestBody {
        ObservedRequestBody {
            client_error: Arc::default(),
            body,
            exchange,
            len: 0,
            began: Instant::now(),
            timer: None,
        }
    }

    fn refuse(&self, status: StatusCode, reason: &'static str) -> FramePoll {
        let _ = self.client_error.set((status, reason));
        Poll::Ready(Some(Err(io::Error::other(reason))))
    }
}

impl Body for ObservedRequestBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> FramePoll {
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) else {
            let deadline = (Instant::now() + CLIENT_TIMEOUT).min(self.began + BODY_TIMEOUT);
            ready!(
                self.timer
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)))
                    .as_mut()
                    .poll(context)
            );
            return self.refuse(StatusCode::REQUEST_TIMEOUT, "the request came too slowly");
        };
        self.timer = None;
        let Ok(frame) = frame.transpose() else {
            return self.refuse(StatusCode::BAD_REQUEST, "the request broke off");
        };
        if let Some(bytes) = frame.as_ref().and_then(Frame::data_ref) {
            self.len += bytes.len();
            if self.len > BODY_MAX {
                return self.refuse(StatusCode::PAYLOAD_TOO_LARGE, "the request is over 64 MiB");
            }
            self.exchange.with(|exchange| exchange.request_body(bytes));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl ObservedResponseBody {
    pub fn new(body: reqwest::Body, exchange: SharedExchange) -> ObservedResponseBody {
        ObservedResponseBody { body, exchange }
    }
}

impl Body for ObservedResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> FramePoll {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => {
                if let Some(bytes) = frame.data_ref() {
                    // A copy, or each small chunk would keep its whole read buffer alive.
                    self.exchange.with(|exchange| exchange.chunk(&bytes[..]));
                }
            }
            Some(Err(_)) => self.exchange.fail(),
            None => self.exchange.end(),
        }
        Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A body of known length is not polled again after its last byte, so it ends here.
impl Drop for ObservedResponseBody {
    fn drop(&mut self) {
        if self.body.is_end_stream() {
            self.exchange.end();
        } else {
            self.exchange.cancel();
        }
    }
}
