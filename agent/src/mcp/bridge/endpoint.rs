//! `/mcp`: Streamable HTTP.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use tokio::sync::mpsc::{self, Receiver};
use tokio::time::{Instant, Interval, interval_at, sleep, timeout};

use super::router::{BridgeCaller, ClientMessage};
use super::{SharedRouter, stateless};
use crate::http::{
    self, BODY_MAX, BODY_TIMEOUT, CLIENT_TIMEOUT, Response, error_response, header, json_response,
};
use crate::source::json::Object;
use crate::source::mcp::rpc;

const SESSION_HEADER: &str = "mcp-session-id";
const BATCH_MAX: usize = 128;
/// How long a request waits for a server that is being started.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// A slow call becomes a stream after this long, and gets a comment this often, or clients and gateways would give up.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The answers that one POST is outstanding, or all that a GET is sent.
struct ResponseStream {
    router: SharedRouter,
    inbox: Receiver<ClientMessage>,
    ready: VecDeque<String>,
    outstanding: usize,
    /// The requests to cancel if the client goes.
    cancel_on_drop: Vec<u64>,
    keep_alive: Interval,
}

pub async fn handle(router: SharedRouter, request: Request<Incoming>) -> Response {
    if request.uri().path().trim_end_matches('/') != "/mcp" {
        return error_response(StatusCode::NOT_FOUND, "the endpoint is /mcp");
    }
    let session = header(request.headers(), SESSION_HEADER).map(str::to_owned);
    if session
        .as_ref()
        .is_some_and(|id| !router.lock().touch_session(id))
    {
        return error_response(
            StatusCode::NOT_FOUND,
            "there is no such session; initialize again",
        );
    }
    match (request.method(), session) {
        (&Method::POST, session) => post(router, request, session).await,
        (&Method::GET, Some(session)) => {
            let (outbox, inbox) = mpsc::channel(2 * BATCH_MAX);
            router.lock().listen(&session, outbox);
            ResponseStream::new(router, inbox, usize::MAX).into_stream()
        }
        (&Method::DELETE, Some(session)) => {
            router.lock().close_session(&session);
            json_response(StatusCode::OK, String::new())
        }
        _ => {
            let mut response = error_response(
                StatusCode::METHOD_NOT_ALLOWED,
                "use POST; GET and DELETE need a session",
            );
            response
                .headers_mut()
                .insert(header::ALLOW, HeaderValue::from_static("POST"));
            response
        }
    }
}

async fn post(
    router: SharedRouter,
    request: Request<Incoming>,
    mut session: Option<String>,
) -> Response {
    let (head, body) = request.into_parts();
    let body = match timeout(BODY_TIMEOUT, read_body(body))
        .await
        .unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
    {
        Ok(body) => body,
        Err(status) => {
            return error_response(
                status,
                "the request is over 64 MiB, came too slowly, or broke off",
            );
        }
    };
    await_server(&router).await;
    if router.lock().is_backed_up() {
        return error_response(
            StatusCode::SERVICE_UNAVAILABLE,
            "the server has 64 MiB of messages that it has not read",
        );
    }
    let Some((messages, is_batch)) =
        rpc::split(&body).filter(|(messages, _)| messages.len() <= BATCH_MAX)
    else {
        let reason = "the body is no JSON-RPC message, and no batch of up to 128";
        router.lock().report_unreadable(reason);
        return json_response(
            StatusCode::BAD_REQUEST,
            rpc::error(None, rpc::PARSE_ERROR, reason, ().into()),
        );
    };
    let parsed: Vec<_> = messages
        .iter()
        .filter_map(|message| Object::parse(message))
        .collect();
    let is_stateless = parsed
        .iter()
        .any(|message| stateless::is_stateless(&head.headers, message));
    if let Some(error) = parsed
        .iter()
        .filter(|_| is_stateless)
        .find_map(|message| stateless::mismatch(&head.headers, message))
    {
        return json_response(StatusCode::BAD_REQUEST, error);
    }
    let is_handshake = parsed
        .iter()
        .any(|message| message.is("method", "initialize"));
    if is_handshake {
        session = Some(router.lock().open_session());
    }

    let (outbox, inbox) = mpsc::channel(8 * BATCH_MAX);
    let accepts_sse =
        header(&head.headers, "accept").is_some_and(|types| types.contains("text/event-stream"));
    let (caller, mut answers) = (
        BridgeCaller {
            session: session.clone(),
            outbox,
            accepts_sse,
        },
        ResponseStream::new(router.clone(), inbox, 0),
    );
    for outcome in messages
        .iter()
        .filter_map(|message| router.lock().handle_client_line(message, &caller))
    {
        answers.outstanding += usize::from(outcome.is_ok());
        match outcome {
            // In the earlier revisions, a client that goes has not cancelled.
            Ok(key) => answers.cancel_on_drop.extend(is_stateless.then_some(key)),
            Err(answer) => answers.ready.push_back(answer),
        }
    }
    drop(caller);

    let mut response = match answers.collect(accepts_sse).await {
        None => answers.into_stream(),
        Some(all) if all.is_empty() => json_response(StatusCode::ACCEPTED, String::new()),
        Some(all) => json_response(
            if is_stateless {
                stateless::status_of(&all[0])
            } else {
                StatusCode::OK
            },
            rpc::join(&all, is_batch),
        ),
    };
    let named = session
        .filter(|_| is_handshake)
        .and_then(|id| HeaderValue::from_str(&id).ok());
    response
        .headers_mut()
        .extend(named.map(|id| (header::HeaderName::from_static(SESSION_HEADER), id)));
    response
}

async fn read_body(mut body: Incoming) -> Result<Vec<u8>, StatusCode> {
    let mut bytes = Vec::new();
    while let Some(frame) = timeout(CLIENT_TIMEOUT, body.frame())
        .await
        .map_err(|_| StatusCode::REQUEST_TIMEOUT)?
    {
        bytes.extend_from_slice(
            &frame
                .map_err(|_| StatusCode::BAD_REQUEST)?
                .into_data()
                .unwrap_or_default(),
        );
        if bytes.len() > BODY_MAX {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        }
    }
    Ok(bytes)
}

async fn await_server(router: &SharedRouter) {
    let began = Instant::now();
    while !router.lock().is_up() && began.elapsed() < START_TIMEOUT {
        router.lock().has_waiting_client = true;
        sleep(Duration::from_millis(5)).await;
    }
}

impl ResponseStream {
    fn new(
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

    /// All the answers; or `None` if they must go as a stream, because something else came first or they are slow.
    async fn collect(&mut self, may_stream: bool) -> Option<Vec<String>> {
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

    fn into_stream(self) -> Response {
        let mut response: Response = http::Response::new(self.boxed_unsync());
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
