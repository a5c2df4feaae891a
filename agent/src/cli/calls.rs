//! `sandtrail calls`: shows tool calls and their effects.

use anyhow::{Result, ensure};
use clap::Args;

use super::GlobalArgs;
use crate::event::Mode;
use crate::trail::TrailReader;
use crate::view::call_sources::CallSources;
use crate::view::calls::{matches_call_id, with_effects};
use crate::view::turns::TurnTable;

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
        let mut turns = TurnTable::default();
        let mut sources = CallSources::default();
        for entry in reader.landmarks(0)? {
            turns.add(&entry.event);
            sources.add(&entry.event);
        }
        let name = &reader.header.sandbox.name;
        if let Some(wanted) = &self.call {
            calls.retain(|call| call.has_id(wanted));
            ensure!(
                !calls.is_empty(),
                "{name} has no call {wanted:?}; leave it out to list them all"
            );
        } else if let Some((statement, advice)) = sources.absence() {
            log::info!("{name} has no tool calls; {statement}: {advice}");
        }
        if !global.json {
            calls.sort_by_key(|call| call.turn);
        }
        let heading_width = if self.call.is_some() {
            usize::MAX
        } else {
            printer.width().clamp(60, 400)
        };
        for (index, call) in calls.iter().enumerate() {
            if global.json {
                printer.object(call)?;
            } else {
                if index > 0 {
                    printer.lines([String::new()])?;
                }
                let starts_turn = index == 0 || calls[index - 1].turn != call.turn;
                if starts_turn && !turns.is_empty() {
                    printer.lines([turns.heading(call.turn, heading_width), String::new()])?;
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
