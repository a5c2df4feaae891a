//! `sandtrail export`: sends a stored trail to a destination.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::GlobalArgs;
use crate::export::{
    Delivery, ExportCursors, ExportDestination, ExportTarget, FinishTimeout, OtlpSignal,
};
use crate::trail::{TrailFollower, TrailReader};
use crate::view::text::{count, number};

#[derive(Args)]
pub struct ExportArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Send the events to this destination
    ///
    /// The destination is one of these:
    ///   otlp=URL                 an OpenTelemetry receiver
    ///   ocsf=FILE                a file to append OCSF events to, or - for stdout
    ///   hec=URL                  a Splunk HTTP Event Collector
    ///   syslog=tcp://HOST:PORT   a syslog server (use tls:// for TLS)
    ///   webhook=URL              a webhook
    ///
    /// You can add options after it, separated by commas:
    ///   types=file+net.connect   send only these types of event
    ///   severity=low             send only events of at least this severity
    ///   all                      send routine events too
    ///   ca_file=PATH             trust the certificates in this file
    ///   secret_file=PATH         read the token or secret from this file
    ///   secret_env=NAME          read the token or secret from this variable
    ///   protocol=grpc            use gRPC instead of HTTP (otlp only)
    ///   signals=logs+traces      choose from logs, traces and metrics (otlp only)
    #[arg(long, value_name = "KIND=TARGET", verbatim_doc_comment)]
    to: ExportTarget,
    /// Continue from where an earlier export or run to the same destination stopped
    #[arg(long)]
    resume: bool,
    /// Also send routine events, such as reads of system files
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    file_bodies: super::FileBodiesArgs,
}

impl ExportArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let trail = global.open_trail(self.sandbox.as_deref())?;
        let (mut target, last) = (self.to, trail.last_seq()?);
        target
            .signals
            .retain(|signal| *signal != OtlpSignal::Metrics);
        let bar = ProgressBar::new(last).with_style(ProgressStyle::with_template(
            "exporting {wide_bar} {percent}%, {eta} left",
        )?);
        let (mut deliveries, mut first) = (Vec::new(), last + 1);
        for mut destination in ExportDestination::open(&target)? {
            destination.with_routine |= self.all;
            destination.file_bodies = self.file_bodies.or(global.file_bodies);
            let cursors = ExportCursors::of_user(&destination.key, global.data_dir.as_deref());
            let mut reader = TrailReader::open(trail.path())?;
            if self.resume {
                reader.cursor = cursors
                    .load(Path::new(&trail.header.sandbox.id))
                    .unwrap_or(0);
            }
            first = first.min(reader.cursor + 1);
            let shown = if destination.is_first {
                bar.clone()
            } else {
                ProgressBar::hidden()
            };
            let follower = TrailFollower::new(reader, Duration::ZERO, Arc::new(true.into()));
            deliveries.push(Delivery::start_for_trail(
                destination,
                follower,
                cursors,
                move |sent| shown.set_position(sent),
            ));
        }
        let standings: Vec<_> = deliveries
            .iter()
            .map(|delivery| delivery.status.clone())
            .collect();
        let outcome =
            Delivery::finish_all(deliveries, FinishTimeout::Long, &trail.header.sandbox.id)
                .into_iter()
                .collect::<Result<()>>();
        bar.finish_and_clear();
        if super::is_stdout_closed(Duration::ZERO) && target.is_stdout() {
            return Ok(());
        }
        outcome?;
        if first > last {
            log::info!("{} has been sent all of it already", target.name())
        } else {
            let sent = standings.iter().map(|it| it.offered()).max().unwrap_or(0);
            let rest = if sent <= last - first {
                "; the rest are routine, or filtered out"
            } else {
                ""
            };
            log::info!(
                "sent {} of {} to {}{rest}",
                number(sent),
                count(last - first + 1, "event"),
                target.name()
            )
        }
        Ok(())
    }
}
