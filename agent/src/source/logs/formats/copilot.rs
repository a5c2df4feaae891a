//! Transcripts of Copilot.

use serde::{Deserialize, Serialize};

use super::{LogParser, ParseOutput, ParsedLine};

#[derive(Default, Serialize, Deserialize)]
pub struct CopilotParser {}

impl LogParser for CopilotParser {
    fn recognises(_: &str) -> bool {
        false
    }

    fn parse(&mut self, _: &str, _: &mut ParseOutput) -> ParsedLine {
        ParsedLine::Unknown(String::new())
    }
}
