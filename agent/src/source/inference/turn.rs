//! Finds the user's new message in a request, which repeats the whole conversation. The APIs differ
//! only in the names of their fields, so one reading serves them all.

use crate::source::json::LazyObject;
use crate::source::typed_text::{is_injected, is_interruption, typed_text};

pub struct RequestedTurn {
    pub prompt: String,
    /// The request holds no earlier reply.
    pub opens_conversation: bool,
    /// A request without tools is usually the agent's own, such as one for a title.
    pub offers_tools: bool,
}

pub fn find_turn(request: &LazyObject) -> Option<RequestedTurn> {
    // Google's Code Assist wraps the request.
    let inner = request.get::<LazyObject>("request");
    let request = inner.as_ref().unwrap_or(request);
    let key = ["messages", "contents", "input"]
        .into_iter()
        .find(|key| request.raw(key).is_some())?;
    let messages = request.objects(key);
    let last_reply = messages.iter().rposition(is_from_model);
    let prompt = match request.text(key) {
        Some(text) => typed_text(&[text])?,
        None => typed_in(&messages[last_reply.map_or(0, |index| index + 1)..])?,
    };
    let continues = ["previous_response_id", "previous_interaction_id"]
        .iter()
        .any(|key| request.text(key).is_some());
    Some(RequestedTurn {
        prompt,
        opens_conversation: last_reply.is_none() && !continues,
        offers_tools: has_tools(request) || messages.iter().any(has_tools),
    })
}

/// The last thing that the user typed in the messages since the model's reply.
fn typed_in(messages: &[LazyObject]) -> Option<String> {
    let is_users = |message: &&LazyObject| message.text("role").is_none_or(|role| role == "user");
    // Lazily and latest first, since nearly always the last message decides.
    let texts = || messages.iter().rev().filter(is_users).map(text_parts);
    // Text that comes with a tool's result is the agent's, unless the user broke in.
    if messages.iter().any(has_result) && !texts().flatten().any(|text| is_interruption(&text)) {
        return None;
    }
    if let Some(typed) = texts().find_map(|parts| typed_text(&parts)) {
        return Some(typed);
    }
    // An image, or a text that is all in tags, has no words that are surely the user's. It still
    // starts a turn, or else its calls would be put down to the last prompt.
    let last = texts().next()?;
    let may_be_users = !last.iter().any(|text| is_injected(text));
    may_be_users.then(String::new)
}

fn has_tools(object: &LazyObject) -> bool {
    !object.objects("tools").is_empty()
}

fn is_from_model(message: &LazyObject) -> bool {
    message.has_string("role", "assistant")
        || message.has_string("role", "model")
        || message
            .text("type")
            .is_some_and(|kind| kind.ends_with("_call") || kind == "model_output")
}

fn has_result(message: &LazyObject) -> bool {
    let is_result = |part: &LazyObject| {
        part.has_string("type", "tool_result")
            || part.has_string("type", "function_result")
            || part
                .raw("functionResponse")
                .or(part.raw("function_response"))
                .is_some()
    };
    message.has_string("role", "tool")
        || message.has_string("role", "function")
        || message
            .text("type")
            .is_some_and(|kind| kind.ends_with("_output") || kind == "function_result")
        || parts(message).iter().any(is_result)
}

fn text_parts(message: &LazyObject) -> Vec<String> {
    match message.text("content") {
        Some(text) => vec![text],
        None => parts(message)
            .iter()
            .filter_map(|part| part.text("text"))
            .collect(),
    }
}

fn parts<'a>(message: &LazyObject<'a>) -> Vec<LazyObject<'a>> {
    message.objects(if message.raw("parts").is_some() {
        "parts"
    } else {
        "content"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_is_what_the_user_typed_since_the_last_reply() {
        let result = r#"{"type":"tool_result","content":"out"}"#;
        let cases = [
            (r#""input":"hi""#.to_owned(), Some("hi")),
            (r#""input":[{"role":"user","content":[{"text":"hi"}]},{"role":"developer","content":"no"}]"#.into(), Some("hi")),
            (r#""input":[{"role":"user","content":"old"},{"type":"function_call"},{"type":"function_call_output"}]"#.into(), None),
            (r#""messages":[{"role":"user","content":"old"},{"role":"assistant"},{"role":"user","content":"hi"}]"#.into(), Some("hi")),
            (r#""messages":[{"role":"assistant"},{"role":"tool"},{"role":"user","content":"an image"}]"#.into(), None),
            (format!(r#""messages":[{{"role":"user","content":[{result},{{"text":"a skill"}}]}}]"#), None),
            (format!(r#""messages":[{{"role":"user","content":[{result},{{"text":"[Request interrupted by user]"}},{{"text":"hi"}}]}}]"#), Some("hi")),
            (r#""request":{"contents":[{"parts":[{"text":"<a_b></a_b>"},{"text":"hi"}]}]}"#.into(), Some("hi")),
            (r#""messages":[{"role":"assistant"},{"role":"user","content":"<a_b>hi</a_b>"}]"#.into(), Some("")),
            (r#""messages":[{"role":"assistant"},{"role":"user","content":"Observation: 3"}]"#.into(), None),
            (r#""contents":[{"role":"model"},{"parts":[{"functionResponse":{}},{"text":"a file"}]}]"#.into(), None),
        ];
        for (members, expected) in cases {
            let request = format!("{{{members}}}");
            let turn = find_turn(&LazyObject::parse(&request).unwrap());
            assert_eq!(
                turn.map(|turn| turn.prompt).as_deref(),
                expected,
                "{request}"
            );
        }
    }
}
