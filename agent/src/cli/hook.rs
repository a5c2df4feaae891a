//! `sandtrail hook`: records one tool call that an agent's hook passes on stdin.

use std::fs::{DirBuilder, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Map, Value, json};

use super::GlobalArgs;
use crate::collector::control;
use crate::data_dir::DataDir;
use crate::event::VERSION;
use crate::source::{Claim, hook};
use crate::trail;
use crate::view::text::command_line;

#[derive(Args)]
pub struct HookArgs {
    /// Print the hook settings to add to Claude Code's settings.json
    #[arg(long)]
    pub print_settings: bool,
}

impl HookArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<()> {
        if self.print_settings {
            return print_settings(global);
        }
        if io::stdin().is_terminal() {
            log::info!("an agent runs this command; `sandtrail hook --print-settings` shows how");
            return Ok(());
        }
        // An agent shows what a hook prints, and blocks the tool if it fails.
        std::panic::set_hook(Box::new(|_| std::process::exit(0)));
        let Some(claim) = hook::read(io::stdin().lock()) else {
            return Ok(());
        };
        let collector = control::find_collector(global.data_dir.as_deref());
        if let Some(collector) = collector
            && hook::report(&claim.event, collector).is_ok()
        {
            return Ok(());
        }
        if let Err(error) = append_to_log(claim, global) {
            log::debug!("the call is not recorded: {error:#}");
        }
        Ok(())
    }
}

/// One file for each conversation, and one write for each line, so that hooks that run at once do
/// not mix.
fn append_to_log(mut claim: Claim, global: &GlobalArgs) -> Result<()> {
    // Nobody has asked for prompts to be stored here.
    if let Some(turn) = claim.event.detail.as_mut().and_then(|it| it.turn.as_mut()) {
        turn.prompt = None;
    }
    if global.file_bodies == trail::FileBodies::Omit {
        trail::omit_file_bodies(&mut claim.event);
    }
    let folder = DataDir::chosen_or_default(global.data_dir.clone())?;
    folder.prepare("")?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder.hooks())?;
    let session = claim
        .address
        .session
        .as_deref()
        .filter(|session| !session.is_empty())
        .unwrap_or("unknown");
    let name: String = session
        .chars()
        .take(64)
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
        .collect();
    let mut line = Map::from_iter([("v".to_owned(), VERSION.into())]);
    line.append(
        serde_json::to_value(trail::redacted(claim.event))?
            .as_object_mut()
            .context("an event is an object")?,
    );
    let mut log = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NONBLOCK)
        .open(folder.hooks().join(name + ".jsonl"))?;
    Ok(log.write_all(format!("{}\n", Value::Object(line)).as_bytes())?)
}

fn print_settings(global: &GlobalArgs) -> Result<()> {
    let mut command = vec![
        std::env::current_exe()?.display().to_string(),
        "hook".into(),
    ];
    command.extend(
        global
            .data_dir
            .iter()
            .flat_map(|folder| ["--data-dir".into(), folder.display().to_string()]),
    );
    let handler = json!({"type": "command", "command": command_line(&command), "timeout": 5});
    let entry = json!([{"matcher": "*", "hooks": [handler]}]);
    let hooks = Map::from_iter(hook::HOOK_EVENTS.map(|event| (event.to_owned(), entry.clone())));
    Ok(super::print_json(&json!({"hooks": hooks}), global)?)
}
