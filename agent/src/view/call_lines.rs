//! Formats one call and its effects for `sandtrail calls`.

use anstyle::Style;

use super::calls::CallDetails;
use super::changes::label_style;
use super::describe::outcome;
use super::effects::Effects;
use super::style::{CALL, CHANGE, ERROR, PLAIN, QUIET, STRONG, labelled_line, paint};
use super::text::{and_more, clip, clip_middle, escape};
use crate::event::{Status, Trust, name_of};

/// How many effects of each kind the overview shows for a call.
const EFFECTS_SHOWN: usize = 4;
const LABEL_WIDTH: usize = 10;

/// The lines of one call, and how much room they have.
struct CallLines {
    lines: Vec<String>,
    text_width: usize,
    effects_shown: usize,
}

impl CallDetails {
    /// With `in_full`, nothing is left out or clipped.
    pub fn lines(&self, width: usize, in_full: bool) -> Vec<String> {
        let width = if in_full {
            usize::MAX / 4
        } else {
            width.clamp(60, 400)
        };
        let mut out = CallLines {
            lines: vec![self.title()],
            text_width: width - LABEL_WIDTH - 3,
            effects_shown: if in_full { usize::MAX } else { EFFECTS_SHOWN },
        };
        if in_full {
            out.add_sources(self);
        }
        if self.hosted {
            out.add(
                "ran at",
                PLAIN,
                "the model's provider, outside the sandbox".into(),
            );
        }
        if let Some(parent) = &self.parent {
            out.add("part of", PLAIN, escape(parent));
        }
        if let Some(preamble) = &self.preamble {
            out.add("said", QUIET, clip(&escape(preamble), out.text_width));
        }
        if let Some(arguments) = &self.arguments {
            let text = clip(&escape(&arguments.to_string()), out.text_width);
            out.add("arguments", PLAIN, text);
        }
        out.add_effects(&self.effects, PLAIN, "");
        if let Some(possible) = &self.possible_effects {
            out.add_effects(possible, CHANGE, "?");
        }
        out.lines
    }

    fn title(&self) -> String {
        let tool = if self.tool.is_empty() {
            "?"
        } else {
            &self.tool
        };
        let status = match self.status {
            Some(status) => outcome(status, self.duration_ms),
            None => "running".into(),
        };
        let status_style = if self.status == Some(Status::Ok) {
            QUIET
        } else {
            ERROR
        };
        format!(
            "{} {} {}",
            paint(CALL, escape(&self.id)),
            paint(STRONG, escape(tool)),
            paint(status_style, format!("({status})"))
        )
    }
}

impl CallLines {
    fn add(&mut self, label: &str, style: Style, text: String) {
        self.lines
            .push(labelled_line(label, LABEL_WIDTH, paint(style, text)));
    }

    fn add_sources(&mut self, call: &CallDetails) {
        if let Some(server) = &call.server {
            self.add("server", PLAIN, escape(server));
        }
        let sources: Vec<_> = call.sources.iter().map(name_of).collect();
        let trust = if call.trust == Trust::Host {
            "on the host"
        } else {
            "inside the sandbox, which could have forged it"
        };
        self.add("seen by", PLAIN, format!("{}, {trust}", sources.join(", ")));
        for alias in &call.aliases {
            self.add("alias", PLAIN, escape(alias));
        }
    }

    fn add_effects(&mut self, effects: &Effects, style: Style, label_suffix: &str) {
        for (label, items) in effects.by_label() {
            let is_command = matches!(label, "ran" | "running");
            let shorten = if is_command { clip } else { clip_middle };
            let style = if style == PLAIN {
                label_style(label)
            } else {
                style
            };
            let label = format!("{label}{label_suffix}");
            for (index, item) in items.iter().take(self.effects_shown).enumerate() {
                let label = if index == 0 { &label } else { "" };
                self.add(label, style, shorten(&escape(item), self.text_width));
            }
            if items.len() > self.effects_shown {
                self.add("", QUIET, and_more(items.len() - self.effects_shown));
            }
        }
    }
}
