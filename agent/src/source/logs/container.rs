//! Following a container's output through its runtime's socket.

use std::io::Cursor;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use reqwest::{Client, StatusCode};

use super::Format;
use super::feed::{Batch, Checkpoint, Feed, Gone, Order, Outlet};
use super::reader::{LINE_MAX, LogReader};
use crate::bell::Rope;
use crate::event::{Time, Trust};
use crate::http::client;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
const HEADER_LEN: usize = 8;
/// Runtimes cut output into far smaller pieces.
const FRAME_MAX: usize = LINE_MAX;

pub struct Stream {
    pub socket: PathBuf,
    pub id: String,
    pub format: Format,
    /// Its output comes as it is, and not in frames.
    pub has_terminal: bool,
    pub since: Time,
}

struct ContainerFollower {
    stream: Stream,
    outlet: Outlet,
    reader: LogReader,
    /// `latest` is the runtime's time for the last line, and `ends.0` how many lines had that time.
    checkpoint: Checkpoint,
    /// How many of those are still to come again. `None` once a new line has come.
    repeats: Option<u64>,
    /// What has come of a line, on stdout and on stderr.
    lines: [Vec<u8>; 2],
    is_finishing: bool,
}

pub fn follow(stream: Stream, checkpoints: &[Checkpoint], rope: Rope) -> Feed {
    let (key, name) = (
        format!("container:{}", stream.id),
        format!("the output of container {:.12}", stream.id),
    );
    let mut reader = LogReader::new(name, Some(stream.format), Trust::Sandbox, true, Time::now());
    let at = checkpoints.iter().find(|at| at.key == key).cloned();
    let at = at.unwrap_or(Checkpoint {
        key,
        latest: Time(stream.since.0 - stream.since.0 % 1_000_000_000),
        ..Checkpoint::default()
    });
    reader.resume(at.progress.clone(), at.memory.clone());
    reader.is_lenient = true;
    Feed::start(rope, move |outlet| {
        ContainerFollower {
            stream,
            outlet,
            reader,
            checkpoint: at,
            repeats: None,
            lines: Default::default(),
            is_finishing: false,
        }
        .follow()
    })
}

impl ContainerFollower {
    fn follow(mut self) -> Result<(), Gone> {
        let client = client::through_socket(&self.stream.socket);
        let (Ok(client), Ok(runtime)) = (
            client,
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build(),
        ) else {
            self.reader
                .report_unreadable("there are no descriptors left".into());
            return self.send();
        };
        let (mut backoff, mut has_connected) = (POLL_INTERVAL, false);
        // The stream also ends when the runtime restarts. The last look is made once the sandbox has ended.
        loop {
            let (was_finishing, offset) = (self.is_finishing, self.reader.progress.offset);
            let outcome = runtime.block_on(self.read_stream(&client));
            has_connected |= outcome.is_ok();
            if let Err(error) = outcome {
                let status = error
                    .downcast_ref::<reqwest::Error>()
                    .and_then(reqwest::Error::status);
                let is_final = was_finishing
                    || status.is_some_and(|status| status != StatusCode::SERVICE_UNAVAILABLE);
                // A container that removes itself is gone for the last look, but its stream had ended in order.
                if is_final && !(has_connected && status == Some(StatusCode::NOT_FOUND)) {
                    self.reader
                        .report_unreadable(error.root_cause().to_string());
                }
                if is_final {
                    break;
                }
            }
            if was_finishing {
                break;
            }
            backoff = if self.reader.progress.offset > offset {
                POLL_INTERVAL
            } else {
                (backoff * 2).min(BACKOFF_MAX)
            };
            self.is_finishing |= matches!(self.outlet.wait(backoff), Order::Finish);
        }
        for line in std::mem::take(&mut self.lines) {
            let _ = self.reader.read_line(&mut Cursor::new(line), true);
        }
        self.reader.flush(true);
        self.send()
    }

    async fn read_stream(&mut self, client: &Client) -> Result<()> {
        let (id, follow, since) = (
            &self.stream.id,
            !self.is_finishing,
            self.checkpoint.latest.timestamp().as_second() - 1,
        );
        let url = format!(
            "http://runtime/containers/{id}/logs?stdout=1&stderr=1&timestamps=1&follow={follow}&since={since}"
        );
        let mut response = client.get(url).send().await?.error_for_status()?;
        (self.repeats, self.lines) = (Some(self.checkpoint.ends.0), Default::default());
        let mut pending = Vec::new();
        loop {
            match tokio::time::timeout(POLL_INTERVAL, response.chunk()).await {
                Ok(chunk) => {
                    let Some(chunk) = chunk? else { return Ok(()) };
                    pending.extend(chunk);
                    let used = self.handle_frames(&pending);
                    pending.drain(..used);
                    anyhow::ensure!(
                        pending.len() <= FRAME_MAX + HEADER_LEN,
                        "the runtime sent over 16 MiB at once"
                    );
                }
                Err(_) => self.reader.flush(false),
            }
            if self.send().is_err()
                || (follow && matches!(self.outlet.wait(Duration::ZERO), Order::Finish))
            {
                self.is_finishing = true;
                return Ok(());
            }
        }
    }

    /// Returns how many bytes it has used.
    fn handle_frames(&mut self, mut bytes: &[u8]) -> usize {
        let all = bytes.len();
        loop {
            let framed = || {
                let ([channel, _, _, _, len @ ..], rest) =
                    bytes.split_first_chunk::<HEADER_LEN>()?;
                Some((
                    usize::from(*channel == 2),
                    rest.split_at_checked(u32::from_be_bytes(*len) as usize)?,
                ))
            };
            let raw = || Some((0, bytes.split_at(memchr::memchr(b'\n', bytes)? + 1)));
            let Some((channel, (frame, rest))) = (if self.stream.has_terminal {
                raw()
            } else {
                framed()
            }) else {
                return all - bytes.len();
            };
            self.handle_frame(channel, frame);
            bytes = rest;
        }
    }

    /// Each starts with its time, and is a line or a part of one.
    fn handle_frame(&mut self, channel: usize, frame: &[u8]) {
        let stamped = memchr::memchr(b' ', frame).and_then(|space| {
            Some((
                Time::from(
                    str::from_utf8(&frame[..space])
                        .ok()?
                        .parse::<jiff::Timestamp>()
                        .ok()?,
                ),
                &frame[space + 1..],
            ))
        });
        let (time, text) = stamped.unwrap_or((self.checkpoint.latest, frame));
        let line = &mut self.lines[channel];
        if line.len() <= LINE_MAX + 2 || text.ends_with(b"\n") {
            line.extend(text);
        }
        if !text.ends_with(b"\n") {
            return;
        }
        let line = std::mem::take(line);
        match &mut self.repeats {
            Some(_) if time < self.checkpoint.latest => return,
            Some(repeats @ 1..) if time == self.checkpoint.latest => return *repeats -= 1,
            _ => self.repeats = None,
        }
        if time >= self.checkpoint.latest {
            (self.checkpoint.ends.0, self.checkpoint.latest) = (
                if time > self.checkpoint.latest {
                    1
                } else {
                    self.checkpoint.ends.0 + 1
                },
                time,
            );
        }
        self.reader.set_time(time);
        let mut lines = Cursor::new(line);
        while self.reader.read_line(&mut lines, false).unwrap_or(false) {}
    }

    fn send(&mut self) -> Result<(), Gone> {
        let claims = self.reader.take();
        if claims.is_empty() {
            return Ok(());
        }
        (
            self.checkpoint.made,
            self.checkpoint.progress,
            self.checkpoint.memory,
        ) = (
            Time::now(),
            self.reader.progress.clone(),
            self.reader.saved_state(),
        );
        self.outlet.send(Batch {
            claims,
            checkpoint: Some(self.checkpoint.clone()),
        })
    }
}
