//! Tests of what is recognised as a secret.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::event::{Cause, Kind, Process, Source, Time, Tool};

fn call(arguments: Value) -> Event {
    let tool = Tool {
        call: "c1".into(),
        arguments: Some(arguments),
        ..Tool::default()
    };
    Event::new(Time(0), Kind::ToolStart, Source::Mcp).with(|detail| detail.tool = Some(tool))
}

fn masked_argv(redactor: &Redactor, call: &str, argv: &[&str]) -> Vec<String> {
    let process = Process {
        argv: Some(argv.iter().map(|argument| argument.to_string()).collect()),
        ..Process::default()
    };
    let cause = Some(Arc::new(Cause {
        call: Some(call.into()),
        ..Cause::default()
    }));
    let event = Event {
        cause,
        ..Event::new(Time(0), Kind::ProcessExec, Source::Kernel)
    };
    redactor.scope(&event).process(&process).argv.unwrap()
}

#[test]
fn secrets_in_text_are_masked_and_the_rest_stays() {
    let token = ["gh", "p_", &"a1B2".repeat(9)].concat();
    let with_token = format!("echo «{token}» é«{token}»é");
    let mut wrong = Vec::new();
    let cases = include_str!("cases.txt").trim_end().split("\n\n").skip(1);
    for case in cases.chain([&*with_token]) {
        let case = case.replace("@@", "q7Vd2LxZp9Rt4Kw8Hn3B");
        let text = case.replace(['«', '»'], "");
        let pieces: Vec<&str> = case.split(['«', '»']).step_by(2).collect();
        let masked = mask(&text, detect::in_text(&text));
        if masked != pieces.join(MASK) {
            wrong.push(masked.into_owned());
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n\n"));
}

#[test]
fn an_identifier_beside_a_secret_word_stays_in_paths() {
    let mut redactor = Redactor::new();
    let event =
        call(json!({"path": "a.ts", "content": "auth: oauth2Client\ntoken: accessToken2\n"}));
    redactor.learn(&event);
    let scope = redactor.scope(&event);
    for path in ["src/oauth2Client.ts", "src/accessToken2.ts"] {
        assert_eq!(scope.name(&scope.mask_call_secrets(path)), path);
    }
}

/// Quadratic work on any of these would take hours.
#[test]
fn repetitive_text_is_masked_to_its_end() {
    let pieces = [
        "token=",
        "token=/",
        "key='",
        "password: ",
        " -p ",
        "<<A\n",
        "\"'",
        "://a:",
        "echo a | chpasswd;",
        "key q7Vd2LxZp9Rt4K ",
        "password=\\\"",
        "://hook/",
    ];
    for piece in pieces {
        let text = piece.repeat(10_000) + "\nDB_PASSWORD=letmein";
        assert!(
            !mask(&text, detect::in_text(&text)).contains("letmein"),
            "{piece}"
        );
    }
}

#[test]
fn a_flag_marks_its_whole_argument() {
    let argv = [
        "tool",
        "--api-key",
        "two words",
        "--password=a b;c",
        "--token",
        "--verbose",
        "KEY=1",
        "file",
    ];
    let expected = [
        "tool",
        "--api-key",
        MASK,
        "--password=[redacted]",
        "--token",
        "--verbose",
        "KEY=1",
        "file",
    ];
    assert_eq!(masked_argv(&Redactor::new(), "c1", &argv), expected);
}

#[test]
fn json_keys_mark_their_values() {
    let event = call(json!({
        "env": {"GH_TOKEN": "abc", "PATH": "/bin"}, "secrets": {"db": "x", "name": "n"}, "pin_secret": 1234, "max_tokens": 5, "args": ["--token", "t"],
        "headers": [{"name": "Authorization", "value": "Bearer abc"}],
    }));
    let expected = json!({
        "env": {"GH_TOKEN": MASK, "PATH": "/bin"}, "secrets": {"db": MASK, "name": "n"}, "pin_secret": MASK, "max_tokens": 5, "args": ["--token", MASK],
        "headers": [{"name": "Authorization", "value": "Bearer [redacted]"}],
    });
    assert_eq!(
        Redactor::new()
            .scope(&event)
            .to_json("", event.detail())
            .unwrap()["tool"]["arguments"],
        expected
    );
}

#[test]
fn a_short_secret_is_masked_in_its_own_call_alone() {
    let mut redactor = Redactor::new();
    redactor.learn(&call(
        json!({"password": "postgres", "token": "/etc/passwd-file"}),
    ));
    assert_eq!(
        masked_argv(&redactor, "c1", &["login", "postgres", "/etc/passwd-file"]),
        ["login", MASK, "/etc/passwd-file"]
    );
    assert_eq!(
        masked_argv(&redactor, "c2", &["login", "postgres"]),
        ["login", "postgres"]
    );
}

#[test]
fn ordinary_words_never_vanish_from_paths() {
    let mut redactor = Redactor::new();
    let event =
        call(json!({"command": "TOKEN=exfiltrate.sh PASSWORD=customer_orders SECRET=a1b2c3d4 x"}));
    redactor.learn(&event);
    let scope = redactor.scope(&event);
    let masked = |path: &str| scope.name(&scope.mask_call_secrets(path)).into_owned();
    assert_eq!(
        masked("/exfiltrate.sh/customer_orders/a1b2c3d4"),
        "/exfiltrate.sh/customer_orders/[redacted]"
    );
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_learned_secret_is_found_under_any_quoting(
        middle in r#"[a-z '"\\$!&é\n]{0,12}"#,
        layers in prop::collection::vec(0..4_u8, 0..4),
        is_in_url: bool,
    ) {
        let secret = format!("Zq7{middle}Xk9");
        let mut redactor = Redactor::new();
        redactor.learn(&call(json!({"password": secret})));
        let encoded = percent_encoding::utf8_percent_encode(&secret, percent_encoding::NON_ALPHANUMERIC).to_string();
        let quoted = layers.iter().fold(if is_in_url { encoded } else { secret }, |text, layer| match layer {
            0 => format!("'{}'", text.replace('\'', r"'\''")),
            1 => format!("'{}'", text.replace('\'', r#"'"'"'"#)),
            2 => json!(text).to_string(),
            _ => shlex::try_quote(&text).unwrap().into_owned(),
        });
        let masked = &masked_argv(&redactor, "c1", &["sh", "-c", &format!("login {quoted} now")])[2];
        prop_assert!(!masked.contains("Zq7") && !masked.contains("Xk9") && masked.ends_with(" now"), "{masked}");
    }

        #[test]
    fn any_text_can_be_masked(pieces in prop::collection::vec(prop::sample::select(&[
        "password", "key", "é", "鍵", "=", ": ", " ", "\n", "'", "\"", "\\", "-p", "<<", "A", "|", "echo ", "chpasswd", "mysql ",
        "q7Vd2LxZp9Rt4K", ";", "$(", "Bearer ", "cat ", "*** Begin Patch", "printf ", "%s", "<", ">", "b",
    ][..]), 0..24)) {
        let mut event = call(json!({"command": pieces.concat(), "argv": pieces}));
        prop_assert_eq!(redacted(event.clone()).detail().tool.is_some(), true);
        omit_file_bodies(&mut event);
    }

    #[test]
    fn text_without_a_secret_is_untouched(text in r#"[b-o0-9 '"\\=:/é%\n-]{0,40}"#) {
        prop_assert_eq!(masked_argv(&Redactor::new(), "c1", &["x", &text]), ["x", &text]);
    }
}
