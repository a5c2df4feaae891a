//! The turns of a trail, and how views speak of them.

use std::collections::BTreeMap;

use super::style::{STRONG, paint};
use super::text::{clip, escape};
use crate::event::{Event, Turn};

#[derive(Default)]
pub struct TurnTable(BTreeMap<u32, Turn>);

impl TurnTable {
    pub fn add(&mut self, event: &Event) {
        if let Some(turn) = &event.detail().turn {
            self.0.insert(turn.number, turn.clone());
        }
    }

    pub fn get(&self, number: u32) -> Option<&Turn> {
        self.0.get(&number)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One escaped line, such as `2, you asked: fix the tests`.
    pub fn describe(&self, number: u32) -> String {
        match self.get(number).and_then(|turn| turn.prompt.as_ref()) {
            Some(prompt) => format!("{number}, you asked: {}", escape(prompt)),
            None => number.to_string(),
        }
    }

    /// The line above the calls of a turn.
    pub fn heading(&self, number: Option<u32>, width: usize) -> String {
        let text = number.map_or("in no known turn".into(), |number| {
            format!("turn {}", self.describe(number))
        });
        paint(STRONG, clip(&text, width))
    }
}
