//! The hidden command that `run` starts as its collector, and as its proxy. Its stdin is the
//! control socket.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use anyhow::{Result, bail};
use clap::Args;
use nix::sys::signal::{SigSet, Signal};

use super::logging;
use crate::collector::control::{self, ControlReply, ControlRequest};
use crate::{collector, run};

#[derive(Args)]
pub struct CollectArgs {
    #[arg(long)]
    call_back: Option<String>,
    /// Serve the proxies of a run instead
    #[arg(long)]
    proxy: bool,
}

impl CollectArgs {
    pub fn execute(self) -> Result<()> {
        if let Some(name) = self.call_back {
            return run::relaunch_detached(&name);
        }
        // It ends when its sandbox does. A signal meant for everything, as at shutdown, must not
        // cut the trail short.
        SigSet::from_iter([
            Signal::SIGHUP,
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGXFSZ,
        ])
        .thread_block()?;
        if self.proxy {
            return run::serve_for_run();
        }
        std::env::set_current_dir("/")?;
        let control = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let Some(ControlRequest::Prepare(plan)) = control::receive(&control) else {
            bail!("this command is internal; use `sandtrail run`")
        };

        // `run` may be stopped and not reading. Then messages are dropped, and recording goes on.
        let (sender, lines) = mpsc::sync_channel(256);
        logging::to_sink(move |_, line| drop(sender.try_send(line)), plan.verbose);
        let to_run = control.try_clone()?;
        std::thread::spawn(move || {
            lines
                .iter()
                .try_for_each(|line| control::send(&to_run, &ControlReply::Log(line)))
        });
        collector::serve(&control, &plan);
        Ok(())
    }
}
