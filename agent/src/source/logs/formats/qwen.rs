//! Transcripts of Qwen.

use serde::{Deserialize, Serialize};

use super::{LogParser, ParseOutput, ParsedLine};

#[derive(Default, Serialize, Deserialize)]
pub struct QwenParser {}

impl LogParser for QwenParser {
    fn recognises(_: &str) -> bool {
        false
    }

    fn parse(&mut self, _: &str, _: &mut ParseOutput) -> ParsedLine {
        ParsedLine::Unknown(String::new())
    }
}
