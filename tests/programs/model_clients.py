"""The official OpenAI and Anthropic clients, each asked for a tool call and given its result, streamed and not."""

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {}}
ASK = {"role": "user", "content": "go"}


def chat(stream: bool) -> None:
    completions = openai.OpenAI().chat.completions
    options = {"model": "m", "tools": [{"type": "function", "function": {"name": "sh", "parameters": SCHEMA}}]}
    if stream:
        with completions.stream(messages=[ASK], **options) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = completions.create(messages=[ASK], **options).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    print(completions.create(messages=[ASK, message, result], **options).choices[0].message.content)


def responses(stream: bool) -> None:
    api = openai.OpenAI().responses
    options = {"model": "m", "tools": [{"type": "function", "name": "sh", "parameters": SCHEMA}]}
    reply = api.create(input=[ASK], stream=stream, **options)
    call = (list(reply)[-1].response if stream else reply).output[0]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
    print(api.create(input=[ASK, call, result], **options).output_text)


def messages(stream: bool) -> None:
    api = anthropic.Anthropic().messages
    options = {"model": "m", "max_tokens": 9, "tools": [{"name": "sh", "input_schema": SCHEMA}]}
    if stream:
        with api.stream(messages=[ASK], **options) as events:
            reply = events.get_final_message()
    else:
        reply = api.create(messages=[ASK], **options)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "ok"}]}
    print(api.create(messages=[ASK, {"role": "assistant", "content": reply.content}, result], **options).content[0].text)


for converse in (chat, responses, messages):
    converse(False)
    converse(True)
