//! `sandtrail top`: shows a live table of sandboxes.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;

use super::GlobalArgs;
use crate::view::top::{self, SandboxList};

#[derive(Args)]
pub struct TopArgs {
    /// Print the table once and exit. This is the default when stdout is not a terminal
    #[arg(long)]
    once: bool,
}

impl TopArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        // Each live trail takes three descriptors.
        crate::sandbox::host::raise_descriptor_limit();
        let mut board = SandboxList::new(global.catalog());
        let mut printer = global.printer();
        if !self.once && !global.json && io::stdout().is_terminal() && io::stdin().is_terminal() {
            return top::show(board);
        }
        board.measure_once();
        for message in &board.unreadable {
            log::warn!("{message}");
        }
        if global.json {
            for row in &board.rows {
                printer.object(&row.json())?;
            }
        } else {
            printer.lines(board.table())?;
        }
        Ok(())
    }
}
