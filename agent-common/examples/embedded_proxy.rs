//! The least that a proxy does to embed the hook. It takes one plain HTTP request on each connection.
//!
//! ```sh
//! cargo run -p sandtrail-common --example embedded_proxy --features inference-hook -- 127.0.0.1:8080 127.0.0.1:11434
//! ```
//!
//! Without the feature it is the same proxy, and nothing of sandtrail is left in it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use sandtrail_common::inference::{Hook, Request};

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, listen, upstream] = &arguments[..] else {
        return Err(io::Error::other(
            "give two addresses: mine, and the server's",
        ));
    };
    let (listener, hook) = (TcpListener::bind(listen)?, Hook::new());
    println!("listening at {}", listener.local_addr()?);
    std::thread::scope(|scope| {
        for client in listener.incoming().flatten() {
            scope
                .spawn(|| relay(client, upstream, &hook).inspect_err(|error| eprintln!("{error}")));
        }
    });
    Ok(())
}

fn relay(client: TcpStream, upstream: &str, hook: &Hook) -> io::Result<()> {
    let (mut from_client, mut to_client) = (BufReader::new(&client), &client);
    let head = read_head(&mut from_client)?;
    let path = head.split(' ').nth(1).unwrap_or_default();
    let mut body = Vec::new();
    from_client
        .take(
            header(&head, "content-length")
                .and_then(|len| len.parse().ok())
                .unwrap_or(0),
        )
        .read_to_end(&mut body)?;

    let mut exchange = hook.request(
        Request::new(path)
            .host(upstream)
            .connection(client.peer_addr()?, client.local_addr()?),
    );
    exchange.request_body(&body);

    // To HTTP/1.0, a server answers without chunks, and closes.
    let mut server = TcpStream::connect(upstream)?;
    server.write_all(&[head.replacen("HTTP/1.1", "HTTP/1.0", 1).as_bytes(), &body].concat())?;
    let mut from_server = BufReader::new(server);
    let head = read_head(&mut from_server)?;
    exchange.response(
        head.split(' ')
            .nth(1)
            .and_then(|status| status.parse().ok())
            .unwrap_or(502),
        header(&head, "content-encoding"),
    );
    to_client.write_all(head.as_bytes())?;

    while let chunk @ [_, ..] = from_server.fill_buf()? {
        exchange.chunk(chunk);
        to_client.write_all(chunk)?;
        let len = chunk.len();
        from_server.consume(len);
    }
    exchange.end();
    Ok(())
}

fn read_head(from: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while from.read_line(&mut head)? > "\r\n".len() {}
    Ok(head)
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(its, _)| its.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.trim())
}
