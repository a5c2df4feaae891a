//! What the tap, the bridge and the proxy add, beside the direct path, with everything recorded.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{ROUNDS, compare, spread};
use crate::harness::http::{self, Connection, Listener, Message, STREAM_HEAD, chunk, read_chunk};
use crate::harness::{Scene, SpawnExt, act};
use crate::proxy::reply_events;

const TURNS: usize = 41;
/// Agents do not call back to back, and an idle core is slower to answer.
const PAUSE: Duration = Duration::from_millis(10);

fn median(mut turn: impl FnMut() -> Duration) -> f64 {
    let once = |_| {
        std::thread::sleep(PAUSE);
        turn().as_nanos() as f64
    };
    spread((0..TURNS).map(once).collect()).0
}

fn server() {
    for line in std::io::stdin().lines().map(Result::unwrap) {
        println!(
            "{}",
            json!({"jsonrpc": "2.0", "id": line.parse::<serde_json::Value>().unwrap()["id"], "result": {"content": []}})
        );
    }
}

fn call() -> String {
    let arguments = json!({"path": "/home/user/project/src/main.rs", "query": "fn main"});
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search", "arguments": arguments}})
        .to_string()
        + "\n"
}

fn over_stdio(mut command: Command) -> f64 {
    let mut server = command
        .args(act::argv(server))
        .stdin(Stdio::piped())
        .start();
    let mut to = server.stdin.take().unwrap();
    let mut from = BufReader::new(server.stdout.take().unwrap());
    let call = call();
    let nanoseconds = median(|| {
        let began = Instant::now();
        to.write_all(call.as_bytes()).unwrap();
        from.read_line(&mut String::new()).unwrap();
        began.elapsed()
    });
    drop(to);
    server.wait().unwrap();
    nanoseconds
}

fn first_token(url: &str, prompt: &[u8]) -> f64 {
    let mut client = Connection::to(url);
    median(|| {
        let began = Instant::now();
        client.send("POST", "/v1/messages", &[], prompt);
        Message::read_head(&mut client.line);
        read_chunk(&mut client.line).unwrap();
        let took = began.elapsed();
        while read_chunk(&mut client.line).is_some() {}
        took
    })
}

pub fn run(scene: &Scene) {
    let bridge = Listener::start(
        scene
            .sandtrail(&["mcp", "--listen", "0", "--allow", "*", "--"])
            .args(act::argv(server)),
    );
    let bridged = || {
        let mut client = bridge.connect();
        let call = call();
        median(|| {
            let began = Instant::now();
            assert_eq!(client.post("", &[], call.as_bytes()).status(), 200);
            began.elapsed()
        })
    };
    let contenders: [(&str, &dyn Fn() -> f64); 4] = [
        ("direct, over stdio", &|| over_stdio(scene.command(["env"]))),
        ("through the tap", &|| {
            over_stdio(scene.sandtrail(&["mcp", "--"]))
        }),
        ("the tap with a rule", &|| {
            over_stdio(scene.sandtrail(&["mcp", "--deny", "rm", "--"]))
        }),
        ("through the bridge", &bridged),
    ];
    compare("one tool call", &contenders);
    bridge.stop();
    assert!(
        scene
            .json(&["sandboxes"])
            .iter()
            .all(|it| it["gaps"] == 0 && it["calls"].as_u64() >= Some(TURNS as u64))
    );

    let response = [
        STREAM_HEAD,
        &chunk(reply_events().concat().as_bytes()),
        &chunk(b""),
    ]
    .concat();
    let upstream = http::serve(move |_, client| client.write_all(&response).unwrap());
    let proxy =
        Listener::start(&mut scene.sandtrail(&["proxy", "--listen", "0", "--upstream", &upstream]));
    for (title, messages) in [
        ("first token, 1 KB prompt", 1),
        ("first token, 1 MB prompt", 1000),
    ] {
        let message = json!({"role": "user", "content": [{"type": "text", "text": "A line of \"code\".\n".repeat(45)}]});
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
    let ends = scene.json(&["events", "--type", "inference.end"]);
    assert!(
        ends.len() == 2 * ROUNDS * TURNS
            && ends
                .iter()
                .all(|end| end["inference"]["output_tokens"] == 15)
    );
}
