//! A plain MCP client and server, for actions.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use super::action;

/// Runs each call's `command` in a shell, with its `password` as `$1`, and answers when that ends.
/// It lists the tools that it is asked to.
pub fn server() {
    std::thread::scope(|scope| {
        for line in std::io::stdin().lines() {
            let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
            if request["id"].is_null() {
                continue;
            }
            if request["method"] == "tools/list" {
                println!(
                    "{}",
                    json!({"id": request["id"], "result": request["params"]})
                );
                continue;
            }
            scope.spawn(move || {
                let result = json!({"isError": !run_tool(&request["params"]["arguments"])});
                println!("{}", json!({"id": request["id"], "result": result}));
            });
        }
    });
}

/// Runs a call's `command`, and returns whether it succeeded. A call without one succeeds.
fn run_tool(arguments: &Value) -> bool {
    let Some(command) = arguments["command"].as_str() else {
        return true;
    };
    let mut shell = Command::new("sh");
    shell.args(["-c", command]);
    if let Some(password) = arguments["password"].as_str() {
        shell.args(["sh", password]);
    }
    shell.stdin(Stdio::null()).stdout(Stdio::null());
    shell.status().unwrap().success()
}

pub struct McpClient {
    tap: Child,
    responses: BufReader<ChildStdout>,
    sent: u64,
}

impl McpClient {
    /// Starts the server behind a tap, with no environment but `PATH`.
    pub fn start() -> McpClient {
        let mut tap = Command::new(std::env::var_os("SANDTRAIL").unwrap());
        tap.env_clear().env("PATH", super::PATH);
        McpClient::start_with(tap)
    }

    pub fn start_with(mut tap: Command) -> McpClient {
        tap.args(["mcp", "--name", "shell", "--"])
            .args(action::argv(server));
        let mut tap = tap
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut client = McpClient {
            responses: BufReader::new(tap.stdout.take().unwrap()),
            tap,
            sent: 0,
        };
        client.write(json!({"id": 0, "method": "initialize"}));
        client.receive();
        client
    }

    pub fn send(&mut self, arguments: Value) {
        self.sent += 1;
        self.write(json!({
            "id": self.sent,
            "method": "tools/call",
            "params": {"name": "sh", "arguments": arguments},
        }));
    }

    pub fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.responses.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn call(&mut self, command: &str) -> Value {
        self.send(json!({"command": command}));
        self.receive()
    }

    pub fn list_tools(&mut self, tools: &Value) {
        self.write(json!({"id": "list", "method": "tools/list", "params": {"tools": tools}}));
        self.receive();
    }

    fn write(&mut self, message: Value) {
        self.tap
            .stdin
            .as_ref()
            .unwrap()
            .write_all(format!("{message}\n").as_bytes())
            .unwrap();
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        assert!(self.tap.wait().unwrap().success());
    }
}

/// Runs the JSON array in `STEPS`. A string is a command to call, an array is a list of tools, and
/// a number is seconds to wait. `{"own": FILE}` makes the client write a file outside any call. Any
/// other object is the arguments of a call.
fn run_steps() {
    let mut client = McpClient::start_with(Command::new(std::env::var_os("SANDTRAIL").unwrap()));
    for step in serde_json::from_str::<Vec<Value>>(&std::env::var("STEPS").unwrap()).unwrap() {
        match &step {
            Value::String(command) => assert_eq!(
                client.call(command)["result"]["isError"],
                false,
                "{command}"
            ),
            Value::Array(_) => client.list_tools(&step),
            Value::Number(seconds) => std::thread::sleep(std::time::Duration::from_secs_f64(
                seconds.as_f64().unwrap(),
            )),
            _ if step["own"].is_string() => {
                std::fs::write(step["own"].as_str().unwrap(), "").unwrap()
            }
            _ => {
                client.send(step);
                client.receive();
            }
        }
    }
}

impl super::Fixture {
    /// `sandtrail run` of a client that takes these steps, with the whole environment.
    pub fn mcp_session(&self, options: &[&str], steps: &Value) -> Command {
        let mut run = self.sandtrail(&[&["run", "--require-kernel"], options, &["--"]].concat());
        run.args(action::argv(run_steps))
            .env("STEPS", steps.to_string());
        run
    }
}
