use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::Global;
use crate::export::{Cursors, Delivery, Destination, Target};
use crate::trail::Follower;

#[derive(Args)]
pub struct Export {
    /// A name, an id or its start, or a trail file [default: the newest sandbox]
    sandbox: Option<String>,
    /// otlp=URL, ocsf=FILE (or -), hec=URL, syslog=tcp://HOST:PORT (or tls://) or webhook=URL. Options follow commas:
    /// types=file+net.connect, severity=low, all, ca_file=PATH, secret_file=PATH, secret_env=NAME
    #[arg(long, value_name = "KIND=TARGET")]
    to: Target,
    /// Go on from where an earlier export or run to the same target stopped
    #[arg(long)]
    resume: bool,
    /// Routine events too
    #[arg(long)]
    all: bool,
}

impl Export {
    pub fn execute(self, global: &Global) -> Result<()> {
        let (mut reader, mut destination) =
            (global.catalog().find(self.sandbox.as_deref())?, Destination::open(&self.to)?);
        destination.with_routine |= self.all;
        let cursors = Cursors::of_user(&destination.key, global.data_dir.as_deref());
        reader.cursor = cursors.load(Path::new(&reader.about.sandbox.id)).filter(|_| self.resume).unwrap_or(0);
        let (first, last, name) = (reader.cursor + 1, reader.last_seq()?, destination.name.clone());
        let bar = ProgressBar::new(last)
            .with_style(ProgressStyle::with_template("exporting {wide_bar} {percent}%, {eta} left")?);
        let (follower, shown) = (Follower::new(reader, Duration::ZERO, Arc::new(true.into())), bar.clone());
        let outcome = Delivery::of_trail(destination, follower, cursors, move |sent| shown.set_position(sent)).finish();
        bar.finish_and_clear();
        outcome.map_err(|error| anyhow::anyhow!("{error:#}; --resume sends what it has not had"))?;
        if first > last {
            log::info!("{name} has had all of it already")
        } else {
            log::info!("sent seq {first} to {last} to {name}")
        }
        Ok(())
    }
}
