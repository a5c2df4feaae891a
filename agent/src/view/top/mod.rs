//! `top`: the terminal loop and its keys. It shows sandboxes, then the lists of one, then one item.

mod draw;
mod sandbox_list;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self as input, KeyCode, KeyEvent, KeyModifiers};

pub use self::sandbox_list::SandboxList;
use self::sandbox_list::{REFRESH, SandboxRow};
use super::calls;
use super::findings::TrailFindings;
use crate::event::{Entry, Event};
use crate::trail::TrailReader;

/// How many of a sandbox's latest events are read.
const EVENTS_READ: u64 = 4096;

#[derive(Clone, Copy, Default, PartialEq)]
enum Tab {
    #[default]
    Calls,
    Findings,
    Events,
}

impl Tab {
    fn next(self) -> Tab {
        match self {
            Tab::Calls => Tab::Findings,
            Tab::Findings => Tab::Events,
            Tab::Events => Tab::Calls,
        }
    }
}

/// What the user has selected and opened.
#[derive(Default)]
struct Selection {
    /// The id of the selected sandbox. An index would not do, since rows move.
    sandbox: String,
    /// `None` while the list of sandboxes is shown.
    tab: Option<Tab>,
    /// The selected item, counted from the oldest so that new ones do not move it. `None` follows
    /// the newest.
    item: Option<usize>,
    events: Vec<Event>,
    /// A call or a finding in full, and how far it is scrolled.
    page: Option<(Vec<String>, u16)>,
}

pub fn show(board: SandboxList) -> Result<()> {
    // Signals are caught so that the terminal can be restored.
    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    let should_exit = Arc::new(AtomicBool::new(false));
    signals.thread_block()?;
    let flag = should_exit.clone();
    std::thread::spawn(move || {
        flag.store(signals.wait().is_ok(), Ordering::Relaxed);
        // Once the terminal has gone, crossterm never returns from waiting for a key.
        std::thread::sleep(REFRESH * 2);
        let _ = ratatui::try_restore();
        std::process::exit(0);
    });
    let mut terminal = ratatui::try_init()?;
    let outcome = interact(&mut terminal, board, &should_exit);
    let _ = ratatui::try_restore();
    outcome
}

fn interact(
    terminal: &mut DefaultTerminal,
    mut board: SandboxList,
    should_exit: &AtomicBool,
) -> Result<()> {
    let mut selection = Selection::default();
    let mut refreshed: Option<Instant> = None;
    while !should_exit.load(Ordering::Relaxed) {
        if refreshed.is_none_or(|last| last.elapsed() >= REFRESH) {
            board.refresh();
            selection.read_events(&mut board);
            refreshed = Some(Instant::now());
        }
        let width = terminal
            .draw(|frame| draw::screen(frame, &board, &selection))?
            .area
            .width;
        if input::poll(REFRESH.saturating_sub(refreshed.map_or(REFRESH, |last| last.elapsed())))?
            && let Some(key) = input::read()?.as_key_press_event()
            && !selection.handle_key(key, &mut board, width.into())
        {
            break;
        }
    }
    Ok(())
}

impl Selection {
    fn index(&self, board: &SandboxList) -> usize {
        board
            .rows
            .iter()
            .position(|row| row.id() == self.sandbox)
            .unwrap_or(0)
    }

    fn len(&self, row: &SandboxRow) -> usize {
        match self.tab.unwrap_or_default() {
            Tab::Calls => row.calls.as_slice().len(),
            Tab::Findings => row.findings.len(),
            Tab::Events => self.events.len(),
        }
    }

    /// Counted from the oldest.
    fn selected(&self, row: &SandboxRow) -> Option<usize> {
        self.len(row)
            .checked_sub(1)
            .map(|last| self.item.map_or(last, |item| item.min(last)))
    }

    /// Returns false to quit.
    fn handle_key(
        &mut self,
        KeyEvent {
            code, modifiers, ..
        }: KeyEvent,
        board: &mut SandboxList,
        width: usize,
    ) -> bool {
        match code {
            KeyCode::Char('q') => return false,
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1, board),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1, board),
            KeyCode::PageUp => self.move_by(-10, board),
            KeyCode::PageDown => self.move_by(10, board),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if self.page.is_some() => {
                self.page = None
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => self.tab = None,
            KeyCode::Tab if self.page.is_none() => {
                self.tab = self.tab.map(Tab::next);
                self.item = None;
                self.read_events(board);
            }
            KeyCode::Enter | KeyCode::Right if self.page.is_none() => {
                self.open_selected(board, width)
            }
            _ => {}
        }
        true
    }

    fn move_by(&mut self, down: i16, board: &SandboxList) {
        let index = self.index(board);
        let Some(row) = board.rows.get(index) else {
            return;
        };
        match (&mut self.page, self.tab) {
            (Some((lines, scroll)), _) => {
                *scroll = scroll
                    .saturating_add_signed(down)
                    .min(lines.len().saturating_sub(1).min(60_000) as u16)
            }
            // The newest is on top.
            (_, Some(_)) => {
                let item = self
                    .selected(row)
                    .map(|item| item.saturating_add_signed((-down).into()));
                self.item = item.filter(|item| item + 1 < self.len(row));
            }
            _ => {
                let last = board.rows.len() - 1;
                let index = index.saturating_add_signed(down.into()).min(last);
                self.sandbox = board.rows[index].id().to_owned();
            }
        }
    }

    fn open_selected(&mut self, board: &SandboxList, width: usize) {
        let Some(row) = board.rows.get(self.index(board)) else {
            return;
        };
        match (self.tab, self.selected(row)) {
            (None, _) => {
                self.sandbox = row.id().to_owned();
                self.tab = Some(Tab::Calls);
                self.item = None;
            }
            (Some(tab), Some(item)) => {
                let lines = self
                    .in_full(row, tab, item, width)
                    .unwrap_or_else(|error| vec![super::text::escape(&format!("{error:#}"))]);
                self.page = Some((
                    lines
                        .iter()
                        .map(|line| anstream::adapter::strip_str(line).to_string())
                        .collect(),
                    0,
                ));
            }
            _ => {}
        }
    }

    fn in_full(
        &self,
        row: &SandboxRow,
        tab: Tab,
        item: usize,
        width: usize,
    ) -> Result<Vec<String>> {
        let mut reader = TrailReader::open(row.reader.path())?;
        Ok(match tab {
            Tab::Calls => {
                let mut calls = calls::with_effects(&mut reader)?.into_iter();
                calls
                    .find(|call| call.id == row.calls.as_slice()[item].id)
                    .map(|call| call.lines(width, true))
                    .unwrap_or_default()
            }
            Tab::Findings => {
                let entries = TrailFindings::stored(&mut reader)?
                    .entries
                    .into_iter()
                    .filter(|entry| entry.event == row.findings[item]);
                TrailFindings {
                    entries: entries.collect(),
                    coverage_problems: Vec::new(),
                }
                .detailed_lines(&mut reader, width)?
            }
            Tab::Events => serde_json::to_string_pretty(&self.events[item])?
                .lines()
                .map(super::text::escape)
                .collect(),
        })
    }

    /// Reloads the events, unless one is selected.
    fn read_events(&mut self, board: &mut SandboxList) {
        if self.tab != Some(Tab::Events) || self.item.is_some() {
            return;
        }
        let index = self.index(board);
        let Some(SandboxRow { reader, .. }) = board.rows.get_mut(index) else {
            return;
        };
        reader.cursor = reader.last_seq().unwrap_or(0).saturating_sub(EVENTS_READ);
        reader.with_routine = false;
        self.events.clear();
        let _ = reader.for_each(|Entry { event, .. }| {
            if !super::is_hidden_by_default(&event) {
                self.events.push(event);
            }
            Ok(())
        });
    }
}
