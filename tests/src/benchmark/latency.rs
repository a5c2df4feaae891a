//! What the tap, the bridge and the proxy add, beside the direct path, with everything recorded.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{ROUNDS, compare, spread};
use crate::harness::http::{
    self, HttpConnection, HttpMessage, STREAM_HEAD, ServerProcess, chunk, read_chunk,
};
use crate::harness::{Fixture, RunExt, action};
use crate::proxy::reply_events;

const SAMPLES: usize = 41;
/// Agents do not call back to back, and an idle core is slower to answer.
const PAUSE: Duration = Duration::from_millis(10);

fn median(mut sample: impl FnMut() -> Duration) -> f64 {
    let once = |_| {
        std::thread::sleep(PAUSE);
        sample().as_nanos() as f64
    };
    spread((0..SAMPLES).map(once).collect()).median
}

fn server() {
    for line in std::io::stdin().lines().map(Result::unwrap) {
        println!(
            "{}",
            json!({
                "jsonrpc": "2.0",
                "id": line.parse::<serde_json::Value>().unwrap()["id"],
                "result": {"content": []},
            })
        );
    }
}

fn call() -> String {
    let arguments = json!({"path": "/home/user/project/src/main.rs", "query": "fn main"});
    json!({
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "search", "arguments": arguments},
    })
    .to_string()
        + "\n"
}

fn over_stdio(mut command: Command) -> f64 {
    let mut server = command
        .args(action::argv(server))
        .stdin(Stdio::piped())
        .spawn_piped();
    let mut to = server.stdin.take().unwrap();
    let mut from = BufReader::new(server.stdout.take().unwrap());
    let call = call();
    let nanoseconds = median(|| {
        let started = Instant::now();
        to.write_all(call.as_bytes()).unwrap();
        from.read_line(&mut String::new()).unwrap();
        started.elapsed()
    });
    drop(to);
    server.wait().unwrap();
    nanoseconds
}

fn first_token(url: &str, prompt: &[u8]) -> f64 {
    let mut client = HttpConnection::open(url);
    median(|| {
        let started = Instant::now();
        client.send("POST", "/v1/messages", &[], prompt);
        HttpMessage::read_head(&mut client.stream);
        read_chunk(&mut client.stream).unwrap();
        let took = started.elapsed();
        while read_chunk(&mut client.stream).is_some() {}
        took
    })
}

pub fn run(fixture: &Fixture) {
    let bridge = ServerProcess::start(
        fixture
            .sandtrail(&["mcp", "--listen", "0", "--allow", "*", "--"])
            .args(action::argv(server)),
    );
    let bridged = || {
        let mut client = bridge.connect();
        let call = call();
        median(|| {
            let started = Instant::now();
            assert_eq!(client.post("", &[], call.as_bytes()).status(), 200);
            started.elapsed()
        })
    };
    let variants: [(&str, &dyn Fn() -> f64); 4] = [
        ("direct, over stdio", &|| {
            over_stdio(fixture.command(["env"]))
        }),
        ("through the tap", &|| {
            over_stdio(fixture.sandtrail(&["mcp", "--"]))
        }),
        ("the tap with a rule", &|| {
            over_stdio(fixture.sandtrail(&["mcp", "--deny", "rm", "--"]))
        }),
        ("through the bridge", &bridged),
    ];
    compare("one tool call", &variants);
    bridge.stop();
    assert!(
        fixture
            .query(&["sandboxes"])
            .iter()
            .all(|it| it["gaps"] == 0 && it["calls"].as_u64() >= Some(SAMPLES as u64))
    );

    let response = [
        STREAM_HEAD,
        &chunk(reply_events().concat().as_bytes()),
        &chunk(b""),
    ]
    .concat();
    let upstream = http::serve(move |_, client| client.write_all(&response).unwrap());
    let proxy = ServerProcess::start(&mut fixture.sandtrail(&[
        "proxy",
        "--listen",
        "0",
        "--upstream",
        &upstream,
    ]));
    for (title, messages) in [
        ("first token, 1 KB prompt", 1),
        ("first token, 1 MB prompt", 1000),
    ] {
        let message = json!({
            "role": "user",
            "content": [{"type": "text", "text": "A line of \"code\".\n".repeat(45)}],
        });
        let prompt = json!({"model": "m", "messages": vec![message; messages]})
            .to_string()
            .into_bytes();
        compare(
            title,
            &[
                ("direct", &|| first_token(&upstream, &prompt)),
                ("through the proxy", &|| first_token(&proxy.url, &prompt)),
            ],
        );
    }
    proxy.stop();
    let ends = fixture.query(&["events", "--type", "inference.end"]);
    let whole = ends
        .iter()
        .filter(|end| end["inference"]["output_tokens"] == 15);
    assert_eq!(
        whole.count(),
        2 * ROUNDS * SAMPLES,
        "not every request was recorded; the gaps are {:?}",
        fixture.query(&["events", "--type", "gap"])
    );
}
