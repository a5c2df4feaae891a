//! `sandtrail events`: prints a trail's stored events.

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use clap::Args;

use super::GlobalArgs;
use crate::view::EventFilter;
use crate::view::calls::matches_call_id;
use crate::view::text::{count, number};

#[derive(Args)]
pub struct EventsArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    #[command(flatten)]
    filter: EventFilter,
}

impl EventsArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        let mut reader = global.open_trail(self.sandbox.as_deref())?;
        let mut printer = global.printer();
        let filter = self.filter.for_trail(&mut reader);
        if let Some(wanted) = &filter.call {
            ensure!(
                reader.has_call(|call| matches_call_id(call, wanted)),
                "there is no call {wanted:?}; `sandtrail calls` lists them"
            );
        }
        reader.with_routine = self.filter.all;
        let (last, mut shown) = (reader.last_seq()?, 0);
        while let Some(mut entries) = reader.read_up_to(last)? {
            entries.retain(|entry| filter.matches(&entry.event, !printer.json));
            printer.print(&entries)?;
            shown += entries.len() as u64;
        }
        if shown < last && std::io::stdout().is_terminal() {
            let hint = if self.filter.all {
                ""
            } else {
                "; --all adds the routine ones"
            };
            log::info!(
                "that is {} of {}{hint}",
                number(shown),
                count(last, "event")
            );
        }
        Ok(())
    }
}
