//! Following a container's output through its runtime's socket.

use std::io::Cursor;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use reqwest::{Client, StatusCode};

use super::LogFormat;
use super::feed::{Checkpoint, ClaimBatch, FeedClosed, FeedCommand, FeedSender, SourceFeed};
use super::reader::{LINE_MAX, LogReader};
use crate::event::{Time, Trust};
use crate::http::client;
use crate::waker::WakerHandle;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
const HEADER_LEN: usize = 8;
/// Runtimes split output into far smaller frames.
const FRAME_MAX: usize = LINE_MAX;

pub struct ContainerLogStream {
    pub socket: PathBuf,
    pub id: String,
    pub format: LogFormat,
    /// With a terminal, the output is raw and not in frames.
    pub has_terminal: bool,
    pub since: Time,
}

struct ContainerFollower {
    stream: ContainerLogStream,
    feed_sender: FeedSender,
    reader: LogReader,
    /// `latest` is the runtime's time for the last line, and `ends.0` how many lines had that time.
    checkpoint: Checkpoint,
    /// How many of those lines the runtime has yet to send again after a reconnect. `None` once a
    /// new line has arrived.
    repeats: Option<u64>,
    /// The incomplete line of stdout, and that of stderr.
    lines: [Vec<u8>; 2],
    is_finishing: bool,
}

pub fn follow(
    stream: ContainerLogStream,
    checkpoints: &[Checkpoint],
    waker: WakerHandle,
) -> SourceFeed {
    let key = format!("container:{}", stream.id);
    let name = format!("the output of container {:.12}", stream.id);
    let mut reader = LogReader::new(name, Some(stream.format), Trust::Sandbox, true, Time::now());
    let at = checkpoints.iter().find(|at| at.key == key).cloned();
    let at = at.unwrap_or(Checkpoint {
        key,
        latest_record: Time(stream.since.0 - stream.since.0 % 1_000_000_000),
        ..Checkpoint::default()
    });
    reader.resume(at.progress.clone(), at.parser_state.clone());
    reader.is_lenient = true;
    SourceFeed::start(waker, move |feed_sender| {
        ContainerFollower {
            stream,
            feed_sender,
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
    fn follow(mut self) -> Result<(), FeedClosed> {
        let client = client::for_unix_socket(&self.stream.socket);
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
        let mut backoff = POLL_INTERVAL;
        let mut has_connected = false;
        // The stream also ends when the runtime restarts, so reconnect. The last request is made
        // after the sandbox has ended.
        loop {
            let was_finishing = self.is_finishing;
            let offset = self.reader.progress.offset;
            let outcome = runtime.block_on(self.read_stream(&client));
            has_connected |= outcome.is_ok();
            if let Err(error) = outcome {
                let status = error
                    .downcast_ref::<reqwest::Error>()
                    .and_then(reqwest::Error::status);
                let is_final = was_finishing
                    || status.is_some_and(|status| status != StatusCode::SERVICE_UNAVAILABLE);
                // A container that removes itself is gone by the last request, but its stream ended
                // normally, so nothing was lost.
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
            self.is_finishing |= matches!(self.feed_sender.wait(backoff), FeedCommand::Finish);
        }
        for line in std::mem::take(&mut self.lines) {
            let _ = self.reader.read_line(&mut Cursor::new(line), true);
        }
        self.reader.flush(true);
        self.send()
    }

    async fn read_stream(&mut self, client: &Client) -> Result<()> {
        let id = &self.stream.id;
        let follow = !self.is_finishing;
        let since = self.checkpoint.latest_record.timestamp().as_second() - 1;
        let url = format!(
            "http://runtime/containers/{id}/logs?stdout=1&stderr=1&timestamps=1&follow={follow}&since={since}"
        );
        let mut response = client.get(url).send().await?.error_for_status()?;
        self.repeats = Some(self.checkpoint.head_and_tail_hashes.0);
        self.lines = Default::default();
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
                || (follow && matches!(self.feed_sender.wait(Duration::ZERO), FeedCommand::Finish))
            {
                self.is_finishing = true;
                return Ok(());
            }
        }
    }

    /// Handles every complete frame, and returns how many bytes those took.
    fn handle_frames(&mut self, bytes: &[u8]) -> usize {
        let split = if self.stream.has_terminal {
            split_raw_line
        } else {
            split_frame
        };
        let mut rest = bytes;
        while let Some((channel, frame, after)) = split(rest) {
            self.handle_frame(channel, frame);
            rest = after;
        }
        bytes.len() - rest.len()
    }

    /// A frame starts with a timestamp, and holds a line or part of one.
    fn handle_frame(&mut self, channel: usize, frame: &[u8]) {
        let (time, text) = split_timestamp(frame).unwrap_or((self.checkpoint.latest_record, frame));
        let line = &mut self.lines[channel];
        if line.len() <= LINE_MAX + 2 || text.ends_with(b"\n") {
            line.extend(text);
        }
        if !text.ends_with(b"\n") {
            return;
        }
        let line = std::mem::take(line);
        match &mut self.repeats {
            Some(_) if time < self.checkpoint.latest_record => return,
            Some(repeats @ 1..) if time == self.checkpoint.latest_record => {
                *repeats -= 1;
                return;
            }
            _ => self.repeats = None,
        }
        if time > self.checkpoint.latest_record {
            self.checkpoint.latest_record = time;
            self.checkpoint.head_and_tail_hashes.0 = 1;
        } else if time == self.checkpoint.latest_record {
            self.checkpoint.head_and_tail_hashes.0 += 1;
        }
        self.reader.set_time(time);
        let mut lines = Cursor::new(line);
        while self.reader.read_line(&mut lines, false).unwrap_or(false) {}
    }

    fn send(&mut self) -> Result<(), FeedClosed> {
        let claims = self.reader.take_claims();
        if claims.is_empty() {
            return Ok(());
        }
        self.checkpoint.saved_at = Time::now();
        self.checkpoint.progress = self.reader.progress.clone();
        self.checkpoint.parser_state = self.reader.saved_state();
        self.feed_sender.send(ClaimBatch {
            claims,
            checkpoint: Some(self.checkpoint.clone()),
        })
    }
}

/// The first frame's channel (0 for stdout, 1 for stderr), its content, and the bytes after it.
fn split_frame(bytes: &[u8]) -> Option<(usize, &[u8], &[u8])> {
    let ([stream, _, _, _, len @ ..], rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
    let (frame, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    Some((usize::from(*stream == 2), frame, rest))
}

/// The same for a terminal, where each line counts as a frame of stdout.
fn split_raw_line(bytes: &[u8]) -> Option<(usize, &[u8], &[u8])> {
    let (line, rest) = bytes.split_at(memchr::memchr(b'\n', bytes)? + 1);
    Some((0, line, rest))
}

fn split_timestamp(frame: &[u8]) -> Option<(Time, &[u8])> {
    let space = memchr::memchr(b' ', frame)?;
    let timestamp: jiff::Timestamp = str::from_utf8(&frame[..space]).ok()?.parse().ok()?;
    Some((timestamp.into(), &frame[space + 1..]))
}
