use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;

use super::Global;
use crate::view::top::{self, Board};

#[derive(Args)]
pub struct Top {
    /// Print one table and end, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
}

impl Top {
    pub fn execute(self, global: &Global) -> Result<()> {
        // Each live trail takes three descriptors.
        crate::sandbox::host::raise_descriptor_limit();
        let (mut board, mut printer) = (Board::new(global.catalog()), global.printer());
        if !self.once && !global.json && io::stdout().is_terminal() && io::stdin().is_terminal() {
            return top::show(board);
        }
        board.measure_once();
        match global.json {
            true => board
                .rows
                .iter()
                .try_for_each(|row| printer.object(&row.json()))?,
            false => printer.lines(board.table())?,
        }
        Ok(())
    }
}
