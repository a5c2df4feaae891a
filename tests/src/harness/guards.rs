//! Checks of the HTTP guards that the proxy and the bridge share.

use std::process::Command;

use super::http::{HttpConnection, HttpMessage, ServerProcess};

/// Checks the `Host`, `Origin`, size, token and timeout guards of the server that `command` starts.
pub fn check_guards(command: &dyn Fn(&[&str]) -> Command, path: &str) {
    let plain = ServerProcess::start(&mut command(&["--allow-host", "host.docker.internal"]));
    let origin = |listener: &ServerProcess| listener.url.trim_end_matches("/mcp").to_owned();
    let mut silent = HttpConnection::open(&origin(&plain));
    let mut slow = HttpConnection::open(&origin(&plain));
    slow.send("POST", path, &["Content-Length: 99"], b"{");
    let status = |listener: &ServerProcess, prefix: &str, headers: &[&str]| {
        HttpConnection::open(&origin(listener))
            .post(
                &format!("{prefix}{path}"),
                headers,
                br#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#,
            )
            .status()
    };
    let cases = [
        ("Host: localhost:1", 200),
        ("Host: host.docker.internal", 200),
        ("Host: rebound.example", 403),
        ("Host: 127.0.0.1.example", 403),
        ("Origin: http://[::1]:3000", 200),
        ("Origin: http://localhost.example", 403),
        ("Origin: null", 403),
        ("Content-Length: 67108865", 413),
    ];
    assert_eq!(
        cases.map(|(header, _)| (header, status(&plain, "", &[header]))),
        cases
    );

    let guarded = ServerProcess::start(command(&[]).env("SANDTRAIL_TOKEN", "sesame"));
    let cases = [
        ("", "X-Other: 1", 401),
        ("", "Authorization: Bearer sesam", 401),
        ("/token/other", "X-Other: 1", 401),
        ("", "Authorization: Bearer sesame", 200),
        ("", "X-Sandtrail-Token: sesame", 200),
        ("/token/sesame", "Host: any.example", 200),
        ("/token/sesame", "Origin: http://any.example", 403),
    ];
    assert_eq!(
        cases.map(|(prefix, header, _)| (prefix, header, status(&guarded, prefix, &[header]))),
        cases
    );
    assert_eq!(
        [
            HttpMessage::read(&mut slow.stream).status(),
            HttpMessage::read(&mut silent.stream).status() % 408
        ],
        [408, 0]
    );
}
