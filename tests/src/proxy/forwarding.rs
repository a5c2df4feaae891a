//! How the proxy forwards requests, responses and failures.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::{Mutex, mpsc};

use super::{REQUEST, model, proxy, proxy_command, replies, reply_events};
use crate::harness::guards::check_guards;
use crate::harness::http::{self, HttpMessage, STREAM_HEAD, ServerProcess, chunk, read_chunk};
use crate::harness::{Fixture, RunExt, field_text, stderr, wait_until};

tests! {
    responses_are_streamed_and_other_paths_pass_unchanged,
    failures_reach_the_client_and_the_trail,
    honours_the_standard_proxy_variables,
    trusts_the_certificates_in_ssl_cert_file ["openssl", "python3"],
    the_end_of_the_upstreams_path_is_not_doubled,
    its_guards_hold,
}

fn responses_are_streamed_and_other_paths_pass_unchanged(fixture: &Fixture) {
    let (resume, resume_signal) = mpsc::channel();
    let resume_signal = Mutex::new(resume_signal);
    let upstream = http::serve(move |request, client| {
        client
            .write_all(
                &[
                    STREAM_HEAD,
                    &chunk(&[request.head.as_bytes(), &request.body].concat()),
                ]
                .concat(),
            )
            .unwrap();
        resume_signal.lock().unwrap().recv().unwrap();
        client.write_all(&chunk(b"")).unwrap();
    });
    let proxy = proxy(fixture, &format!("{upstream}/base"), &[]);
    let mut client = proxy.connect();
    client.send(
        "PUT",
        "/a%2Fb/?q=1&r=%20",
        &["X-Mine: é", "Accept: x/y", "Connection: x-hop", "X-Hop: 1"],
        b"\0\xff",
    );
    assert_eq!(HttpMessage::read_head(&mut client.stream).status(), 200);
    let echo = HttpMessage::read(&mut &read_chunk(&mut client.stream).unwrap()[..]);
    resume.send(()).unwrap();
    let mut lines: Vec<_> = echo.head.trim().lines().collect();
    lines.sort_unstable();
    let host = format!("host: {}", upstream.trim_start_matches("http://"));
    assert_eq!(
        lines,
        [
            "PUT /base/a%2Fb/?q=1&r=%20 HTTP/1.1",
            "accept: x/y",
            "content-length: 2",
            &host,
            "x-mine: é"
        ]
    );
    assert_eq!(
        (echo.body, read_chunk(&mut client.stream)),
        (b"\0\xff".to_vec(), None)
    );
    proxy.stop();
    assert!(fixture.sandbox_names().is_empty());
}

fn failures_reach_the_client_and_the_trail(fixture: &Fixture) {
    const RATE_LIMITED: &[u8] =
        b"HTTP/1.1 429 Slow\r\nretry-after: 3\r\ncontent-length: 31\r\n\r\n\
        {\"error\":{\"type\":\"rate_limit\"}}";
    let upstream = http::serve(|request, client| match request.header("x-do").unwrap() {
        "refuse" => client.write_all(RATE_LIMITED).unwrap(),
        "hang up" => client.shutdown(Shutdown::Both).unwrap(),
        other => {
            let first_event = chunk(reply_events()[0].as_bytes());
            client
                .write_all(&[STREAM_HEAD, &first_event].concat())
                .unwrap();
            if other == "break off" {
                let _ = client.shutdown(Shutdown::Both);
            } else {
                let _ = client.read(&mut [0]);
            }
        }
    });
    let proxy = proxy(fixture, &upstream, &[]);
    let ask = |what: &str| {
        proxy
            .connect()
            .post("/v1/messages", &[&format!("X-Do: {what}")], REQUEST)
    };
    assert_eq!(ask("refuse").header("retry-after"), Some("3"));
    assert!(field_text(&ask("hang up").json(), "error.message").contains("cannot reach"));
    ask("break off");
    let mut client = proxy.connect();
    client.send("POST", "/v1/messages", &["X-Do: wait"], REQUEST);
    HttpMessage::read_head(&mut client.stream);
    read_chunk(&mut client.stream);
    drop(client);
    wait_until("the last end", || {
        !fixture.sandbox_names().is_empty()
            && fixture.query(&["events", "--type", "inference.end"]).len() == 4
    });
    proxy.stop();
    let expected = [
        "error 429 rate_limit",
        "error unreachable",
        "error 200 broken_off 7",
        "cancelled 200 7",
    ];
    assert_eq!(
        replies(
            fixture,
            &[
                "status",
                "http_status",
                "error",
                "input_tokens",
                "output_tokens"
            ]
        ),
        expected
    );
}

fn honours_the_standard_proxy_variables(fixture: &Fixture) {
    let forward_proxy = http::serve(|request, client| {
        write!(
            client,
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{}",
            request.head.len(),
            request.head
        )
        .unwrap()
    });
    let proxy = ServerProcess::start(
        proxy_command(fixture, "http://models.invalid", &[]).env("HTTP_PROXY", forward_proxy),
    );
    assert!(
        proxy
            .connect()
            .post("/v1/models", &[], b"")
            .body
            .starts_with(b"POST http://models.invalid/v1/models ")
    );
}

fn trusts_the_certificates_in_ssl_cert_file(fixture: &Fixture) {
    let make = "for name in own other; do openssl req -x509 -newkey ec -pkeyopt \
        ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout $name.key \
        -out $name.pem; done";
    fixture.command(["sh", "-ec", make]).assert_success();
    let serve = "import http.server as h, ssl\ns = h.HTTPServer(('127.0.0.1', 0), \
        h.SimpleHTTPRequestHandler)\n\
        c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\nc.load_cert_chain('own.pem', \
        'own.key')\ns.socket = c.wrap_socket(s.socket, server_side=True)\n\
        print(f'https://127.0.0.1:{s.server_port}', flush=True)\ns.serve_forever()";
    let server = ServerProcess::start(&mut fixture.command(["python3", "-c", serve]));
    for (trusted, status) in [("own.pem", 200), ("other.pem", 502)] {
        let mut client = ServerProcess::start(
            proxy_command(fixture, &server.url, &[]).env("SSL_CERT_FILE", trusted),
        )
        .connect();
        client.send("GET", "/own.pem", &[], b"");
        assert_eq!(HttpMessage::read(&mut client.stream).status(), status);
    }
}

fn the_end_of_the_upstreams_path_is_not_doubled(fixture: &Fixture) {
    let (sender, heads) = mpsc::channel();
    let upstream = http::serve(move |request, client| {
        sender.send(format!("{request:?}")).unwrap();
        client
            .write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
            .unwrap()
    });
    let proxy = proxy(fixture, &format!("{upstream}/api/v1"), &[]);
    for path in ["/a", "/v1/a", "/api/v1/a"] {
        let mut client = proxy.connect();
        client.send("GET", path, &[], b"");
        assert!(heads.recv().unwrap().contains("GET /api/v1/a "), "{path}");
    }
}

fn its_guards_hold(fixture: &Fixture) {
    let upstream = model();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    check_guards(
        &|options| proxy_command(fixture, &upstream, options),
        "/v1/messages",
    );
    let taken = listener.local_addr().unwrap().to_string();
    assert!(
        stderr(
            &fixture
                .sandtrail(&["proxy", "--upstream", &upstream, "--listen", &taken])
                .assert_exit_code(1)
        )
        .contains("in use")
    );
    let open = stderr(
        &fixture
            .sandtrail(&["proxy", "--upstream", &upstream, "--listen", "0.0.0.0:0"])
            .assert_exit_code(1),
    );
    assert!(open.contains("SANDTRAIL_TOKEN"), "{open}");
}
