//! A plain MCP client and server, for acts.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use super::act;

/// Runs each call's `command` in a shell, with its `password` as `$1`, and answers when that ends. It lists
/// the tools that it is asked to.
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

pub struct Client {
    tap: Child,
    answers: BufReader<ChildStdout>,
    sent: u64,
}

impl Client {
    /// Starts the server behind a tap, with no environment but `PATH`.
    pub fn start() -> Client {
        let mut tap = Command::new(std::env::var_os("SANDTRAIL").unwrap());
        tap.env_clear().env("PATH", super::PATH);
        Client::start_as(tap)
    }

    pub fn start_as(mut tap: Command) -> Client {
        tap.args(["mcp", "--name", "shell", "--"])
            .args(act::argv(server));
        let mut tap = tap
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut client = Client {
            answers: BufReader::new(tap.stdout.take().unwrap()),
            tap,
            sent: 0,
        };
        client.write(json!({"id": 0, "method": "initialize"}));
        client.answer();
        client
    }

    pub fn send(&mut self, arguments: Value) {
        self.sent += 1;
        self.write(json!({"id": self.sent, "method": "tools/call", "params": {"name": "sh", "arguments": arguments}}));
    }

    pub fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn call(&mut self, command: &str) -> Value {
        self.send(json!({"command": command}));
        self.answer()
    }

    pub fn list(&mut self, tools: &Value) {
        self.write(json!({"id": "list", "method": "tools/list", "params": {"tools": tools}}));
        self.answer();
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

impl Drop for Client {
    fn drop(&mut self) {
        assert!(self.tap.wait().unwrap().success());
    }
}

/// Takes the steps in `STEPS`: a command or the arguments of a call, a list of tools, seconds to wait, or a file
/// that the client is to write on its `own`.
fn take_steps() {
    let mut client = Client::start_as(Command::new(std::env::var_os("SANDTRAIL").unwrap()));
    for step in serde_json::from_str::<Vec<Value>>(&std::env::var("STEPS").unwrap()).unwrap() {
        match &step {
            Value::String(command) => assert_eq!(
                client.call(command)["result"]["isError"],
                false,
                "{command}"
            ),
            Value::Array(_) => client.list(&step),
            Value::Number(seconds) => std::thread::sleep(std::time::Duration::from_secs_f64(
                seconds.as_f64().unwrap(),
            )),
            _ if step["own"].is_string() => {
                std::fs::write(step["own"].as_str().unwrap(), "").unwrap()
            }
            _ => {
                client.send(step);
                client.answer();
            }
        }
    }
}

impl super::Scene {
    /// `sandtrail run` of a client that takes these steps, with the whole environment.
    pub fn session(&self, options: &[&str], steps: &Value) -> Command {
        let mut run = self.sandtrail(&[&["run", "--require-kernel"], options, &["--"]].concat());
        run.args(act::argv(take_steps))
            .env("STEPS", steps.to_string());
        run
    }
}
