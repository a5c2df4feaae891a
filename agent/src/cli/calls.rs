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
        let mut printer = global.printer();
        let mut reader = find_sandbox_or_call(global, self.sandbox, &mut self.call)?;
        super::warn_if_cut_short(&reader)?;
        let mut calls = with_effects(&mut reader)?;
        if reader.mode() == Some(Mode::Logs) && !calls.is_empty() {
            log::info!(
                "these calls are known only from logs and taps; what they did was not observed"
            );
        }
        let mut turns = TurnTable::default();
        let mut sources = CallSources::default();
        reader.for_each_landmark(|entry| {
            turns.add(&entry.event);
            sources.add(&entry.event);
        })?;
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
            // This sorts the keys, and so needs no second copy of the calls.
            calls.sort_by_cached_key(|call| call.turn);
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

/// Opens the trail of `[SANDBOX] [CALL]`. A lone argument may be a call of the newest sandbox.
pub fn find_sandbox_or_call(
    global: &GlobalArgs,
    sandbox: Option<String>,
    call: &mut Option<String>,
) -> Result<TrailReader> {
    let catalog = global.catalog();
    let found = catalog.find(sandbox.as_deref());
    if found.is_err()
        && call.is_none()
        && let Some(wanted) = sandbox
        && let Ok(mut newest) = catalog.find(None)
        && has_call(&mut newest, |id| matches_call_id(id, &wanted))
    {
        *call = Some(wanted);
        return Ok(newest);
    }
    found
}

fn has_call(reader: &mut TrailReader, is_wanted: impl Fn(&str) -> bool + Copy) -> bool {
    reader.has_call(is_wanted) || reader.call_with_alias(is_wanted).is_some()
}
