//! Lets a proxy that holds the plaintext of model traffic show it to sandtrail.
//!
//! The hook is read-only. No call here blocks, fails or changes a byte: each adds a frame to a
//! bounded queue, which a thread sends to the collector. What cannot be sent is counted, and
//! becomes a `gap` in the trail. The hook never sees credentials, because it is given no query and
//! no authentication header.
//!
//! Without the feature `inference-hook`, all of this is empty and compiles to nothing.
//!
//! ```
//! use sandtrail_common::inference::{Hook, Request};
//!
//! let hook = Hook::at("/nonexistent/ingest.sock"); // or `Hook::new()`
//! let mut exchange = hook.request(Request::new("/v1/messages").host("api.anthropic.com"));
//! exchange.request_body(r#"{"model":"m","messages":[]}"#);
//! exchange.response(200, None);
//! exchange.chunk("event: ping\n\n"); // before the bytes go on to the client
//! exchange.end();
//! ```

#[cfg(feature = "inference-hook")]
mod queue;
#[cfg(feature = "inference-hook")]
#[doc(hidden)]
pub mod wire;

use core::net::SocketAddr;
use core::time::Duration;

/// A connection to a collector. Clones share it.
#[derive(Clone)]
pub struct Hook {
    #[cfg(feature = "inference-hook")]
    queue: queue::QueueHandle,
}

/// What is known of a request before its body.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "inference-hook"), expect(dead_code))]
pub struct Request<'a> {
    path: &'a str,
    host: Option<&'a str>,
    encoding: Option<&'a str>,
    sandbox: Option<&'a str>,
    traceparent: Option<&'a str>,
    connection: Option<(SocketAddr, SocketAddr)>,
}

/// One request and its response. Dropping it without [`Exchange::end`] or [`Exchange::fail`] means
/// that the client gave up.
#[must_use = "dropping it records the request as cancelled"]
pub struct Exchange {
    #[cfg(feature = "inference-hook")]
    open: Option<queue::OpenExchange>,
}

/// Bytes that the hook can keep for a moment. A slice is copied; a `bytes::Bytes` is only cloned.
pub trait Piece: AsRef<[u8]> + sealed::Keep {}

impl<T: AsRef<[u8]> + sealed::Keep + ?Sized> Piece for T {}

mod sealed {
    pub trait Keep {
        #[cfg(feature = "inference-hook")]
        fn keep(&self) -> super::queue::Payload;
    }

    #[cfg(feature = "inference-hook")]
    impl<T: ToOwned<Owned: AsRef<[u8]> + Send + 'static> + ?Sized> Keep for T {
        fn keep(&self) -> super::queue::Payload {
            Box::new(self.to_owned())
        }
    }

    #[cfg(not(feature = "inference-hook"))]
    impl<T: ?Sized> Keep for T {}
}

impl<'a> Request<'a> {
    /// A `POST` to this path, or a message on a WebSocket that was opened at it. A query is
    /// dropped. If the path is that of no model API, the exchange does nothing.
    #[inline]
    pub fn new(path: &'a str) -> Self {
        Request {
            path,
            host: None,
            encoding: None,
            sandbox: None,
            traceparent: None,
            connection: None,
        }
    }

    /// The server that it goes to.
    #[inline]
    pub fn host(self, host: &'a str) -> Self {
        Request {
            host: Some(host),
            ..self
        }
    }

    /// Its `Content-Encoding`, if the body is given still encoded.
    #[inline]
    pub fn encoding(self, encoding: Option<&'a str>) -> Self {
        Request { encoding, ..self }
    }

    /// The name or id of the sandbox that made it. A proxy that runs inside a sandbox cannot name
    /// another.
    #[inline]
    pub fn sandbox(self, sandbox: Option<&'a str>) -> Self {
        Request { sandbox, ..self }
    }

    /// Its `traceparent` header, so that exported spans continue the agent's trace.
    #[inline]
    pub fn traceparent(self, traceparent: Option<&'a str>) -> Self {
        Request {
            traceparent,
            ..self
        }
    }

    /// The two ends of the client's connection, which let the daemon find its sandbox.
    #[inline]
    pub fn connection(self, client: SocketAddr, proxy: SocketAddr) -> Self {
        Request {
            connection: Some((client, proxy)),
            ..self
        }
    }
}

#[cfg_attr(not(feature = "inference-hook"), expect(unused_variables))]
impl Hook {
    /// Reports to the socket in `SANDTRAIL_SOCKET`, or else to the daemon's, which need not be
    /// there yet.
    #[inline]
    #[expect(clippy::new_without_default, reason = "it starts a thread")]
    pub fn new() -> Hook {
        Hook {
            #[cfg(feature = "inference-hook")]
            queue: queue::QueueHandle::to_path(queue::default_socket()),
        }
    }

    /// Reports to this ingest socket.
    #[inline]
    pub fn at(socket: &str) -> Hook {
        Hook {
            #[cfg(feature = "inference-hook")]
            queue: queue::QueueHandle::to_path(socket.into()),
        }
    }

    #[cfg(feature = "inference-hook")]
    #[doc(hidden)]
    pub fn with_connector(
        connect: impl FnMut() -> Option<std::os::unix::net::UnixStream> + Send + 'static,
        capture: crate::ingest::Capture,
    ) -> Hook {
        Hook {
            queue: queue::QueueHandle::start(Box::new(connect), capture),
        }
    }

    #[inline]
    pub fn request(&self, request: Request<'_>) -> Exchange {
        Exchange {
            #[cfg(feature = "inference-hook")]
            open: self.queue.open(request),
        }
    }

    /// How many exchanges were not sent to the collector in full.
    #[inline]
    pub fn dropped(&self) -> u64 {
        #[cfg(feature = "inference-hook")]
        return self.queue.dropped();
        #[cfg(not(feature = "inference-hook"))]
        0
    }

    /// Waits, for at most `timeout`, until the queue is empty. Call it before the process exits.
    #[inline]
    pub fn flush(&self, timeout: Duration) {
        #[cfg(feature = "inference-hook")]
        self.queue.flush(timeout);
    }
}

#[cfg_attr(not(feature = "inference-hook"), expect(unused_variables))]
impl Exchange {
    /// The request's body, or its next part.
    #[inline]
    pub fn request_body(&mut self, bytes: &(impl Piece + ?Sized)) {
        #[cfg(feature = "inference-hook")]
        self.send_frame(wire::FrameKind::RequestBody, || bytes.keep());
    }

    /// The response's status, and its `Content-Encoding` if its chunks are given still encoded.
    #[inline]
    pub fn response(&mut self, status: u16, encoding: Option<&str>) {
        #[cfg(feature = "inference-hook")]
        self.send_frame(wire::FrameKind::Response, || {
            Box::new(
                [
                    &status.to_le_bytes(),
                    encoding.unwrap_or_default().as_bytes(),
                ]
                .concat(),
            )
        });
    }

    /// The next bytes of the response's body, split anywhere. Call this before forwarding them: it
    /// records the time, and an agent starts a tool as soon as it has read the call.
    #[inline]
    pub fn chunk(&mut self, bytes: &(impl Piece + ?Sized)) {
        #[cfg(feature = "inference-hook")]
        self.send_frame(wire::FrameKind::Chunk, || bytes.keep());
    }

    /// The response has ended.
    #[inline]
    pub fn end(self) {
        #[cfg(feature = "inference-hook")]
        if let Some(open) = self.open {
            open.close(wire::FrameKind::End);
        }
    }

    /// The server could not be reached, or broke off.
    #[inline]
    pub fn fail(self) {
        #[cfg(feature = "inference-hook")]
        if let Some(open) = self.open {
            open.close(wire::FrameKind::Failed);
        }
    }

    #[cfg(feature = "inference-hook")]
    fn send_frame(&mut self, kind: wire::FrameKind, payload: impl FnOnce() -> queue::Payload) {
        let Some(open) = &self.open else {
            return;
        };
        let is_queued = open.send_frame(kind, payload());
        if !is_queued && let Some(open) = self.open.take() {
            open.close(wire::FrameKind::Lost);
        }
    }
}

#[cfg(not(feature = "inference-hook"))]
const _: () = assert!(
    size_of::<Hook>() == 0
        && size_of::<Exchange>() == 0
        && !core::mem::needs_drop::<(Hook, Exchange)>()
);
