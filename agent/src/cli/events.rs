use anyhow::Result;
use clap::Args;

use super::Global;
use crate::view::Filter;

#[derive(Args)]
pub struct Events {
    /// A name, an id or its start, or a trail file [default: the newest sandbox]
    sandbox: Option<String>,
    #[command(flatten)]
    filter: Filter,
}

impl Events {
    pub fn execute(self, global: &Global) -> Result<()> {
        let (mut reader, mut printer) = (global.catalog().find(self.sandbox.as_deref())?, global.printer());
        reader.with_routine = self.filter.all;
        let last = reader.last_seq()?;
        while let Some(mut entries) = reader.read_up_to(last)? {
            entries.retain(|entry| self.filter.admits(&entry.event));
            printer.print(&entries)?;
        }
        Ok(())
    }
}
