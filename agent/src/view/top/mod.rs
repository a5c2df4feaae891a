//! The live overview: from the sandboxes, to one sandbox's calls and findings, to one of those in full.

mod board;
mod draw;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self as input, KeyCode, KeyEvent, KeyModifiers};

pub use self::board::Board;
use self::board::{REFRESH, SandboxRow};
use super::calls;
use super::findings::Verdict;
use crate::event::{Entry, Event};
use crate::trail::Reader;

/// How far back the events of a sandbox are looked for.
const EVENTS_READ: u64 = 4096;

#[derive(Clone, Copy, Default, PartialEq)]
enum Tab {
    #[default]
    Calls,
    Findings,
    Events,
}

#[derive(Default)]
struct Selection {
    /// The id of the chosen sandbox, since rows move.
    sandbox: String,
    /// `None` among the sandboxes.
    tab: Option<Tab>,
    /// Counted from the oldest, so that it stays put as more come; `None` follows the newest.
    item: Option<usize>,
    events: Vec<Event>,
    /// A call or a finding in full, and how far it is scrolled.
    page: Option<(Vec<String>, u16)>,
}

pub fn show(board: Board) -> Result<()> {
    // The terminal must be put back as it was.
    let (signals, should_exit) = (
        SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]),
        Arc::<AtomicBool>::default(),
    );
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
    mut board: Board,
    should_exit: &AtomicBool,
) -> Result<()> {
    let (mut selection, mut refreshed) = (Selection::default(), None::<Instant>);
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
    fn index(&self, board: &Board) -> usize {
        board
            .rows
            .iter()
            .position(|row| row.id() == self.sandbox)
            .unwrap_or(0)
    }

    fn len(&self, row: &SandboxRow) -> usize {
        match self.tab.unwrap_or_default() {
            Tab::Calls => row.calls.list.len(),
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

    /// Returns whether to go on.
    fn handle_key(
        &mut self,
        KeyEvent {
            code, modifiers, ..
        }: KeyEvent,
        board: &mut Board,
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
                let tabs = [Tab::Findings, Tab::Events, Tab::Calls];
                (self.tab, self.item) = (self.tab.map(|tab| tabs[tab as usize]), None);
                self.read_events(board);
            }
            KeyCode::Enter | KeyCode::Right if self.page.is_none() => {
                self.open_selected(board, width)
            }
            _ => {}
        }
        true
    }

    fn move_by(&mut self, down: i16, board: &Board) {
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
                self.sandbox = board.rows[index
                    .saturating_add_signed(down.into())
                    .min(board.rows.len() - 1)]
                .id()
                .to_owned()
            }
        }
    }

    fn open_selected(&mut self, board: &Board, width: usize) {
        let Some(row) = board.rows.get(self.index(board)) else {
            return;
        };
        match (self.tab, self.selected(row)) {
            (None, _) => {
                (self.sandbox, self.tab, self.item) = (row.id().to_owned(), Some(Tab::Calls), None)
            }
            (Some(tab), Some(item)) => {
                let lines = self
                    .in_full(row, tab, item, width)
                    .unwrap_or_else(|error| vec![super::text::inert(&format!("{error:#}"))]);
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
        let mut reader = Reader::open(row.reader.path())?;
        Ok(match tab {
            Tab::Calls => {
                let mut calls = calls::gather(&mut reader)?.into_iter();
                calls
                    .find(|call| call.call == row.calls.list[item].call)
                    .map(|call| call.lines(width, true))
                    .unwrap_or_default()
            }
            Tab::Findings => {
                let entries = Verdict::stored(&mut reader)?
                    .entries
                    .into_iter()
                    .filter(|entry| entry.event == row.findings[item]);
                Verdict {
                    entries: entries.collect(),
                    doubts: Vec::new(),
                }
                .in_full(&mut reader, width)?
            }
            Tab::Events => serde_json::to_string_pretty(&self.events[item])?
                .lines()
                .map(super::text::inert)
                .collect(),
        })
    }

    /// The list stands still while one of its events is chosen.
    fn read_events(&mut self, board: &mut Board) {
        let (index, is_following) = (
            self.index(board),
            self.tab == Some(Tab::Events) && self.item.is_none(),
        );
        let Some(SandboxRow { reader, .. }) = board.rows.get_mut(index).filter(|_| is_following)
        else {
            return;
        };
        (reader.cursor, reader.with_routine) = (
            reader.last_seq().unwrap_or(0).saturating_sub(EVENTS_READ),
            false,
        );
        self.events.clear();
        let _ = reader.for_each(|Entry { event, .. }| {
            self.events
                .extend((!super::is_folded(&event)).then_some(event));
            Ok(())
        });
    }
}
