//! OpenAI's Responses, over HTTP or a WebSocket.

use serde_json::json;

use super::{Call, Outcome, Reply};
use crate::event::Status;
use crate::source::json::{Object, value_or_text};

/// Calls and their outputs can alternate, so the last reply's cannot be told from the rest. Known ids are what counts.
const RESULTS_MAX: usize = 64;

pub fn results(request: &Object) -> Vec<Outcome> {
    let is_output = |item: &Object| {
        item.text("type")
            .is_some_and(|kind| kind.ends_with("_call_output"))
    };
    let mut outputs: Vec<_> = request
        .objects("input")
        .into_iter()
        .filter(is_output)
        .collect();
    let latest = outputs.split_off(outputs.len().saturating_sub(RESULTS_MAX));
    let outcome = |item: &Object| Outcome {
        id: item.text("call_id"),
        terminal: item.raw("output").and_then(crate::source::result::terminal),
        ..Outcome::default()
    };
    latest.iter().map(outcome).collect()
}

pub fn read(event: &Object, reply: &mut Reply) {
    let (kind, index) = (
        event.text("type").unwrap_or_default(),
        event.get("output_index").unwrap_or(0),
    );
    match kind.strip_prefix("response.") {
        // Not streamed.
        None if event.raw("output").is_some() => {
            let texts = event
                .objects("output")
                .into_iter()
                .filter(|item| item.is("type", "message"))
                .flat_map(|it| it.objects("content"));
            texts.for_each(|part| reply.say(part.text("text")));
            whole(event, reply);
        }
        Some("created") => reply.name(
            event.object("response").text("id"),
            event.object("response").text("model"),
        ),
        Some("output_item.added") if event.object("item").is("type", "function_call") => {
            call(&event.object("item"))
                .into_iter()
                .for_each(|call| reply.begin(index, call))
        }
        Some("function_call_arguments.delta") => reply.extend(index, event.text("delta")),
        Some("output_item.done") => item(&event.object("item"), index, reply),
        Some("output_text.delta") => reply.say(event.text("delta")),
        Some("completed" | "incomplete" | "failed") => whole(&event.object("response"), reply),
        Some(other) => reply.has_output |= other.ends_with(".delta"),
        None => {}
    }
}

fn whole(response: &Object, reply: &mut Reply) {
    reply.name(response.text("id"), response.text("model"));
    (0..)
        .zip(response.objects("output"))
        .for_each(|(index, output)| item(&output, index, reply));
    let usage = response.object("usage");
    let details = usage.object("input_tokens_details");
    (reply.inference.input_tokens, reply.inference.output_tokens) =
        (usage.get("input_tokens"), usage.get("output_tokens"));
    (
        reply.inference.cache_read_tokens,
        reply.inference.cache_write_tokens,
    ) = (
        details.get("cached_tokens"),
        details.get("cache_write_tokens"),
    );
    if !reply.read_error(response) && response.is("status", "failed") {
        reply.inference.status = Some(Status::Error);
    }
    (reply.has_finished, reply.is_over) = (true, true);
}

/// An item comes whole when it is done, and again in the last event.
fn item(item: &Object, index: u64, reply: &mut Reply) {
    let Some(call) = call(item) else { return };
    let known = reply
        .partial
        .iter_mut()
        .find(|(_, partial)| partial.id == call.id);
    let index = known.map_or(index, |(index, partial)| {
        partial.text.clear();
        if let Some(known) = &mut partial.call {
            known.arguments = call.arguments.clone();
        }
        *index
    });
    reply.begin(index, call);
    reply.close(index);
}

/// Tools that the server runs itself have no `call_id`.
fn call(item: &Object) -> Option<Call> {
    let kind = item.text("type").filter(|kind| kind.ends_with("_call"))?;
    let arguments = item
        .text("arguments")
        .filter(|text| !text.is_empty())
        .map(|text| value_or_text(&text));
    let arguments = arguments
        .or(item.text("input").map(|input| json!({"input": input})))
        .or(item.value("action"))
        .or(item.value("operation"));
    let name = item
        .text("name")
        .unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
    Some(Call {
        id: Some(item.text("call_id")?),
        name,
        namespace: item.text("namespace"),
        arguments,
    })
}
