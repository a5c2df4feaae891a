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

use super::switchboard::{Caller, Outbound};
use super::{Shared, stateless};
use crate::http::{self, BODY_MAX, BODY_PATIENCE, PATIENCE, Response, header, refusal, whole};
use crate::source::json::Object;
use crate::source::mcp::rpc;

const SESSION: &str = "mcp-session-id";
const BATCH_MAX: usize = 128;
/// How long a request waits for a server that is being started.
const START_PATIENCE: Duration = Duration::from_secs(5);
/// A slow call becomes a stream after this long, and gets a comment this often, or clients and gateways would give up.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The answers that one POST is owed, or all that a GET is sent.
struct Answers {
    shared: Shared,
    inbox: Receiver<Outbound>,
    ready: VecDeque<String>,
    owed: usize,
    /// The requests to cancel if the client goes.
    keys: Vec<u64>,
    keep_alive: Interval,
}

pub async fn answer(shared: Shared, request: Request<Incoming>) -> Response {
    if request.uri().path().trim_end_matches('/') != "/mcp" {
        return refusal(StatusCode::NOT_FOUND, "the endpoint is /mcp");
    }
    let session = header(request.headers(), SESSION).map(str::to_owned);
    if session
        .as_ref()
        .is_some_and(|id| !shared.lock().has_session(id))
    {
        return refusal(
            StatusCode::NOT_FOUND,
            "there is no such session; initialize again",
        );
    }
    match (request.method(), session) {
        (&Method::POST, session) => post(shared, request, session).await,
        (&Method::GET, Some(session)) => {
            let (outbox, inbox) = mpsc::channel(2 * BATCH_MAX);
            shared.lock().listen(&session, outbox);
            Answers::new(shared, inbox, usize::MAX).into_stream()
        }
        (&Method::DELETE, Some(session)) => {
            shared.lock().close_session(&session);
            whole(StatusCode::OK, String::new())
        }
        _ => {
            let mut response = refusal(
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

async fn post(shared: Shared, request: Request<Incoming>, mut session: Option<String>) -> Response {
    let (head, body) = request.into_parts();
    let body = match timeout(BODY_PATIENCE, read(body))
        .await
        .unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
    {
        Ok(body) => body,
        Err(status) => {
            return refusal(
                status,
                "the request is over 64 MiB, came too slowly, or broke off",
            );
        }
    };
    await_server(&shared).await;
    if shared.lock().is_backed_up() {
        return refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            "the server has 64 MiB of messages that it has not read",
        );
    }
    let Some((messages, is_batch)) =
        rpc::split(&body).filter(|(messages, _)| messages.len() <= BATCH_MAX)
    else {
        let reason = "the body is no JSON-RPC message, and no batch of up to 128";
        shared.lock().refuse_unreadable(reason);
        return whole(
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
        return whole(StatusCode::BAD_REQUEST, error);
    }
    let is_handshake = parsed
        .iter()
        .any(|message| message.is("method", "initialize"));
    if is_handshake {
        session = Some(shared.lock().open_session());
    }

    let (outbox, inbox) = mpsc::channel(8 * BATCH_MAX);
    let takes_events =
        header(&head.headers, "accept").is_some_and(|types| types.contains("text/event-stream"));
    let (caller, mut answers) = (
        Caller {
            session: session.clone(),
            outbox,
            takes_events,
        },
        Answers::new(shared.clone(), inbox, 0),
    );
    for outcome in messages
        .iter()
        .filter_map(|message| shared.lock().client_said(message, &caller))
    {
        answers.owed += usize::from(outcome.is_ok());
        match outcome {
            // In the earlier revisions, a client that goes has not cancelled.
            Ok(key) => answers.keys.extend(is_stateless.then_some(key)),
            Err(answer) => answers.ready.push_back(answer),
        }
    }
    drop(caller);

    let mut response = match answers.gather(takes_events).await {
        None => answers.into_stream(),
        Some(all) if all.is_empty() => whole(StatusCode::ACCEPTED, String::new()),
        Some(all) => whole(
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
        .extend(named.map(|id| (header::HeaderName::from_static(SESSION), id)));
    response
}

async fn read(mut body: Incoming) -> Result<Vec<u8>, StatusCode> {
    let mut bytes = Vec::new();
    while let Some(frame) = timeout(PATIENCE, body.frame())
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

async fn await_server(shared: &Shared) {
    let began = Instant::now();
    while !shared.lock().is_up() && began.elapsed() < START_PATIENCE {
        shared.lock().is_wanted = true;
        sleep(Duration::from_millis(5)).await;
    }
}

impl Answers {
    fn new(shared: Shared, inbox: Receiver<Outbound>, owed: usize) -> Answers {
        let keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
        Answers {
            shared,
            inbox,
            ready: VecDeque::new(),
            owed,
            keys: Vec::new(),
            keep_alive,
        }
    }

    /// All the answers; or `None` if they must go as a stream, because something else came first or they are slow.
    async fn gather(&mut self, may_stream: bool) -> Option<Vec<String>> {
        while self.owed > 0 {
            match timeout(KEEP_ALIVE, self.inbox.recv()).await {
                Ok(outbound) => {
                    let is_an_answer = matches!(outbound, Some(Outbound::Answer(_)));
                    self.take(outbound);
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

    fn take(&mut self, outbound: Option<Outbound>) {
        match outbound {
            Some(Outbound::Interim(message)) => self.ready.push_back(message),
            Some(Outbound::Answer(message)) => {
                self.ready.push_back(message);
                self.owed -= 1;
            }
            Some(Outbound::Nothing) => self.owed -= 1,
            None => self.owed = 0,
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

impl Body for Answers {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let text = loop {
            match self.ready.pop_front() {
                Some(message) => break format!("event: message\ndata: {message}\n\n"),
                None if self.owed == 0 => return Poll::Ready(None),
                None => match self.inbox.poll_recv(context) {
                    Poll::Ready(outbound) => self.take(outbound),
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

impl Drop for Answers {
    fn drop(&mut self) {
        for key in &self.keys {
            self.shared.lock().cancel(*key);
        }
    }
}
