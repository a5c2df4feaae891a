//! The collector that a tap or a proxy embeds when it finds no other. It records only calls.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use std::thread::{self, JoinHandle};

use anyhow::Result;

use super::RecordingSettings;
use super::{Collector, Recording};
use crate::clock::Clock;
use crate::data_dir::DataDir;
use crate::event::{Coverage, Mode, Time, Trust};

use crate::sandbox::{User, host};
use crate::source::ingest::Ingest;
use crate::trail::{TrailHeader, TrailWriter};

/// Returns the stream to report on, and the thread that seals the trail once that is closed.
pub fn standalone(
    name: String,
    folder: Option<PathBuf>,
    settings: RecordingSettings,
) -> Result<(UnixStream, JoinHandle<Result<()>>)> {
    let user = User::current();
    let clock = Clock::new();
    let folder = DataDir::chosen_or_default(folder)?;
    let header = TrailHeader::new(name, Some(user.name()), clock.now());
    let writer = TrailWriter::create(&folder.prepare_trails(&user, None)?, &header, None)?;

    let (tap, stream) = UnixStream::pair()?;
    let mut ingest = Ingest::new(clock, Time(header.started));
    ingest.add_connection(stream, None, Trust::Host);
    let missing = host::missing_kernel_events(
        "no run and no daemon records its client".into(),
        Some("start that with `sandtrail run`".into()),
    );
    let coverage = Coverage {
        mode: Mode::Logs,
        inference: false,
        missing: vec![missing],
    };
    let collect = move || {
        let mut collector = Collector::new(clock, None)?;
        let waker = collector.waker_handle();

        let key = collector.open(Recording::start(writer, ingest, coverage, settings, waker));
        while collector.recordings.values().any(has_senders) {
            collector.wait(&[], None);
            collector.collect();
        }
        collector
            .stop(key, |_| {})
            .map_or(Ok(()), TrailWriter::seal)
    };
    Ok((tap, thread::spawn(collect)))
}

fn has_senders(recording: &Recording) -> bool {
    recording.ingest.connection_count() > 0 || recording.logs.is_following()
}
