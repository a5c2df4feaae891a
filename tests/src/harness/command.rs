//! Running a command and checking how it ends.

use std::io::Write;
use std::process::{Child, Command, Output, Stdio};

pub trait RunExt {
    fn assert_success(&mut self) -> Output;
    fn assert_exit_code(&mut self, code: i32) -> Output;
    /// Starts it with its stdout and stderr piped.
    fn spawn_piped(&mut self) -> Child;
    /// Runs it with this on its stdin.
    fn output_with_stdin(&mut self, input: &[u8]) -> Output;
}

impl RunExt for Command {
    #[track_caller]
    fn assert_success(&mut self) -> Output {
        self.assert_exit_code(0)
    }

    #[track_caller]
    fn assert_exit_code(&mut self, code: i32) -> Output {
        let output = self.output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(code),
            "{:?}\n{}",
            self.get_args(),
            stderr(&output)
        );
        output
    }

    fn output_with_stdin(&mut self, input: &[u8]) -> Output {
        let mut child = self.stdin(Stdio::piped()).spawn_piped();
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }

    fn spawn_piped(&mut self) -> Child {
        self.stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }
}

pub fn stdout(output: &Output) -> String {
    String::from_utf8(output.stdout.clone()).unwrap()
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}
