//! Handles requests to the bridge's `/mcp` endpoint, which speaks Streamable HTTP.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::response_stream::ResponseStream;
use super::router::{BridgeCaller, Dispatch};
use super::{SharedRouter, stateless};
use crate::http::{
    BODY_MAX, BODY_TIMEOUT, CLIENT_TIMEOUT, Response, error_response, header, json_response,
};
use crate::source::json::LazyObject;
use crate::source::mcp::rpc;

const SESSION_HEADER: &str = "mcp-session-id";
const BATCH_MAX: usize = 128;
/// How long a request waits for a server that is being started.
const START_TIMEOUT: Duration = Duration::from_secs(5);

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
        let reason = "the body must be a JSON-RPC message, or a batch of up to 128";
        router.lock().report_unreadable(reason);
        return json_response(
            StatusCode::BAD_REQUEST,
            rpc::error(None, rpc::PARSE_ERROR, reason, ().into()),
        );
    };
    let parsed: Vec<_> = messages
        .iter()
        .filter_map(|message| LazyObject::parse(message))
        .collect();
    let is_stateless = parsed
        .iter()
        .any(|message| stateless::is_stateless(&head.headers, message));
    if is_stateless
        && let Some(error) = parsed.iter().find_map(|message| {
            stateless::mismatch(&head.headers, message, router.lock().header_params())
        })
    {
        return json_response(StatusCode::BAD_REQUEST, error);
    }
    let is_handshake = parsed
        .iter()
        .any(|message| message.has_string("method", "initialize"));
    if is_handshake {
        session = Some(router.lock().open_session());
    }

    let accepts_sse =
        header(&head.headers, "accept").is_some_and(|types| types.contains("text/event-stream"));
    let mut responses = dispatch(
        &router,
        &messages,
        session.clone(),
        accepts_sse,
        is_stateless,
    );
    let mut response = match responses.wait_for_all(accepts_sse).await {
        None => responses.into_stream(),
        Some(all) if all.is_empty() => json_response(StatusCode::ACCEPTED, String::new()),
        Some(all) => {
            let status = if is_stateless {
                stateless::status_of(&all[0])
            } else {
                StatusCode::OK
            };
            json_response(status, rpc::join(&all, is_batch))
        }
    };
    if is_handshake
        && let Some(id) = session
        && let Ok(id) = HeaderValue::from_str(&id)
    {
        response.headers_mut().insert(SESSION_HEADER, id);
    }
    response
}

/// Gives the messages of one POST to the router, and returns where their responses will arrive.
fn dispatch(
    router: &SharedRouter,
    messages: &[String],
    session: Option<String>,
    accepts_sse: bool,
    is_stateless: bool,
) -> ResponseStream {
    let (outbox, inbox) = mpsc::channel(8 * BATCH_MAX);
    let caller = BridgeCaller {
        session,
        outbox,
        accepts_sse,
    };
    let mut responses = ResponseStream::new(router.clone(), inbox, 0);
    for message in messages {
        let dispatch = router.lock().handle_client_message(message, &caller);
        match dispatch {
            Dispatch::Forwarded(key) => {
                responses.outstanding += 1;
                // Only in the stateless revision does disconnecting cancel a request.
                if is_stateless {
                    responses.cancel_on_drop.push(key);
                }
            }
            Dispatch::Answered(response) => responses.ready.push_back(response),
            Dispatch::NoResponse => {}
        }
    }
    responses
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
