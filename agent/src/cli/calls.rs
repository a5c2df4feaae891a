use anyhow::{Result, ensure};
use clap::Args;

use super::GlobalArgs;
use crate::event::Mode;
use crate::trail::Reader;
use crate::view::calls::{gather, is_call};

#[derive(Args)]
pub struct CallsArgs {
    /// A name, an id or its start, or a trail file [default: the newest sandbox]
    sandbox: Option<String>,
    /// Only this call, with nothing left out
    call: Option<String>,
}

impl CallsArgs {
    pub fn execute(mut self, global: &GlobalArgs) -> Result<()> {
        let (catalog, mut printer) = (global.catalog(), global.printer());
        let mut reader = match catalog.find(self.sandbox.as_deref()) {
            // A lone argument may be a call of the newest sandbox.
            Err(error) if self.call.is_none() => {
                self.call = self.sandbox.take();
                let has_it = |newest: &mut Reader| {
                    let is_wanted = |call: &str| {
                        self.call
                            .as_ref()
                            .is_some_and(|wanted| is_call(call, wanted))
                    };
                    newest.has_call(is_wanted) || newest.call_behind(is_wanted).is_some()
                };
                catalog.find(None).ok().take_if(has_it).ok_or(error)?
            }
            found => found?,
        };
        let mut calls = gather(&mut reader)?;
        if reader.mode() == Some(Mode::Logs) && !calls.is_empty() {
            log::info!(
                "these are the calls as logs and taps tell of them; what they did was not observed"
            );
        }
        let name = &reader.about.sandbox.name;
        if let Some(wanted) = &self.call {
            calls.retain(|call| call.is(wanted));
            ensure!(
                !calls.is_empty(),
                "{name} has no call {wanted:?}; leave it out to list them all"
            );
        } else if calls.is_empty() {
            log::info!(
                "{name} has no tool calls; record them with `run --inference`, or have an MCP client start `sandtrail mcp -- SERVER`"
            );
        }
        for (index, call) in calls.iter().enumerate() {
            if global.json {
                printer.object(call)?;
            } else {
                let space = (index > 0).then(String::new);
                printer.lines(
                    space
                        .into_iter()
                        .chain(call.lines(printer.width(), self.call.is_some())),
                )?;
            }
        }
        Ok(())
    }
}
