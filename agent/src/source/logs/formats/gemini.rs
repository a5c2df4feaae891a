//! Transcripts of Gemini.

use serde::{Deserialize, Serialize};

use super::{LogParser, ParseOutput, ParsedLine};

#[derive(Default, Serialize, Deserialize)]
pub struct GeminiParser {}

impl LogParser for GeminiParser {
    fn recognises(_: &str) -> bool {
        false
    }

    fn parse(&mut self, _: &str, _: &mut ParseOutput) -> ParsedLine {
        ParsedLine::Unknown(String::new())
    }
}
