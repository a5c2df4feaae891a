//! Tests of what is recognised as a secret.

use proptest::prelude::*;
use serde_json::json;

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

/// `<` and `>` mark what must be masked.
#[test]
fn secrets_in_text_are_masked_and_the_rest_stays() {
    let token = ["gh", "p_", &"a1B2".repeat(9)].concat();
    let cases = [
        &format!("echo <{token}> é<{token}>é"),
        "git clone https://bot:<p@ss:w0rd>@example.org/x.git",
        "curl -H 'Authorization: Basic <dXNlcjpwYXNz>' https://example.org",
        "curl -H \"X-Api-Key: <abc123>\" -u bot:<hunter2> 'https://example.org/?page=2&access_token=<abc>&x=1'",
        "DB_PASSWORD='<it'\\''s a secret>' OPENAI_API_KEY=<abc> make --token <xyz> --jobs 4",
        r#"{"user": "a", "clientSecret": "<a \"b\" c>", "max_tokens": 100}"#,
        r#"curl -d "{\"password\":\"<abc>\"}""#,
        "-----BEGIN OPENSSH PRIVATE KEY-----<\nb3BlbnNzaC1rZXk\n>-----END OPENSSH PRIVATE KEY-----",
        "-----BEGIN RSA PRIVATE KEY-----<\ncut short>",
        "DB_PASSWORD_PROD=<a> TOKEN_GITHUB=<b> mysql -u root -p<c> db; docker login -u me -p <d> host; redis-cli -a <e>",
        "aws configure set aws_secret_access_key <f>\nmachine h login me password <g>\npassword: <yaml>\n",
        "git commit -m 'fix auth: handle expired sessions'; AUTH=true docker run -p 80:80 x; TOKEN_FILE=t",
        "def f(password: str, auth: Optional[str]):\n  token = get_access_token()\n  PRIMARY_KEY = \"orders\"",
        "git show 3f2a9c1d5e7b8a6f4c0d2e1b9a8c7d6e5f4a3b2c 123e4567-e89b-12d3-a456-426614174000",
        "PWD=/work login --password-stdin --token-file /run/t --token \"$TOKEN\" --no-auth next task-force-of-twenty-letters",
        "ssh://git@example.org:22/x http://example.org:8080/a@b Token::new() if token == other",
    ];
    for case in cases {
        let text = case.replace(['<', '>'], "");
        let pieces: Vec<&str> = case.split(['<', '>']).step_by(2).collect();
        assert_eq!(mask(&text, patterns::in_text(&text)), pieces.join(MASK));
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
    let masked = |path: &str| {
        scope
            .name(&scope.mask_call_secrets(&path.into()))
            .into_owned()
    };
    assert_eq!(
        masked("/exfiltrate.sh/customer_orders/a1b2c3d4"),
        "/exfiltrate.sh/customer_orders/[redacted]"
    );
}

#[test]
fn labels_inside_a_value_are_not_looked_at_again() {
    assert_eq!(patterns::in_text(&"token=".repeat(20_000)).len(), 1);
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
    fn text_without_a_secret_is_untouched(text in r#"[b-o0-9 '"\\=:/é%\n-]{0,40}"#) {
        prop_assert_eq!(masked_argv(&Redactor::new(), "c1", &["x", &text]), ["x", &text]);
    }
}
