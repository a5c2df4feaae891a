//! `sandtrail calls`: shows tool calls and their effects.

use anyhow::{Result, ensure};
use clap::Args;

use super::GlobalArgs;
use crate::event::Mode;
use crate::trail::TrailReader;
use crate::view::calls::{matches_call_id, with_effects};

#[derive(Args)]
pub struct CallsArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Show only the call with this id, in full detail
    call: Option<String>,
}

impl CallsArgs {
    pub fn execute(mut self, global: &GlobalArgs) -> Result<()> {
        let catalog = global.catalog();
        let mut printer = global.printer();
        let mut reader = match catalog.find(self.sandbox.as_deref()) {
            // A lone argument may be a call of the newest sandbox.
            Err(error) if self.call.is_none() => {
                self.call = self.sandbox.take();
                let is_wanted = |call: &str| {
                    self.call
                        .as_ref()
                        .is_some_and(|wanted| matches_call_id(call, wanted))
                };
                let Ok(mut newest) = catalog.find(None) else {
                    return Err(error);
                };
                if !has_call(&mut newest, is_wanted) {
                    return Err(error);
                }
                newest
            }
            found => found?,
        };
        let mut calls = with_effects(&mut reader)?;
        if reader.mode() == Some(Mode::Logs) && !calls.is_empty() {
            log::info!(
                "these calls are known only from logs and taps; what they did was not observed"
            );
        }
        let name = &reader.header.sandbox.name;
        if let Some(wanted) = &self.call {
            calls.retain(|call| call.has_id(wanted));
            ensure!(
                !calls.is_empty(),
                "{name} has no call {wanted:?}; leave it out to list them all"
            );
        } else if calls.is_empty() {
            log::info!(
                "{name} has no tool calls; record them with `run --inference`, \
                 or have an MCP client start `sandtrail mcp -- SERVER`"
            );
        }
        for (index, call) in calls.iter().enumerate() {
            if global.json {
                printer.object(call)?;
            } else {
                if index > 0 {
                    printer.lines([String::new()])?;
                }
                printer.lines(call.lines(printer.width(), self.call.is_some()))?;
            }
        }
        Ok(())
    }
}

fn has_call(reader: &mut TrailReader, is_wanted: impl Fn(&str) -> bool + Copy) -> bool {
    reader.has_call(is_wanted) || reader.call_with_alias(is_wanted).is_some()
}
