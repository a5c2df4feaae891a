//! What `run` and its collector say to each other: one JSON object a line. Both ends are the same binary.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::event::{Coverage, Lack};
use crate::sandbox::User;
use crate::sandbox::process::Survivor;

const LINE_MAX: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    /// Heeded only from root. Anyone else records as themselves.
    pub user: User,
    pub data_folder: Option<PathBuf>,
    /// Why the probes are not to be tried, if they are not.
    pub without_probes: Option<Lack>,
    pub require_kernel: bool,
    pub ring_bytes: u32,
    pub verbose: bool,
}

/// From `run`, in this order. Closing the socket then lets the collector seal the trail.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Prepare(Plan),
    /// This child of `run` is about to become the command.
    Admit(u32),
    /// The command has ended. May come again, to stop waiting.
    Finish {
        wait: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Prepared {
        socket: PathBuf,
    },
    Recording {
        trail: PathBuf,
        coverage: Coverage,
    },
    Stopped {
        survivors: Vec<Survivor>,
    },
    Failed(String),
    /// For the user's terminal, which the collector does not have.
    Log(String),
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, vec![b'\n']].concat())
}

/// `None` once the other end has gone. Reads no further than the line, so that polling the socket stays truthful.
#[expect(clippy::unbuffered_bytes)]
pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> Option<T> {
    let line: Vec<u8> = stream.bytes().map_while(Result::ok).take_while(|byte| *byte != b'\n').take(LINE_MAX).collect();
    serde_json::from_slice(&line).ok()
}
